//! Element-wise operations and copies.

use opentrn_backend::ir::OriginId;
use opentrn_hlo::{ArrayShape, ElementType};

use super::Builder;
use super::array::{Array, Factor, Source, common_sizes, joined, strides_for};
use crate::nest::{Access, Affine, Axis, AxisKind, Home, Nest, NodeId, NodeOp, PerAxis, Store};

/// Arrays of one shape, seen over the same axes.
pub struct Aligned {
    pub arrays: Vec<Array>,
    /// Each axis's dimension and size.
    pub axes: PerAxis<(usize, usize)>,
    /// For each array.
    pub strides: Vec<PerAxis<i64>>,
}

impl Aligned {
    fn new(arrays: Vec<Array>) -> Result<Aligned, Vec<Array>> {
        let mut axes = PerAxis::new();
        let mut strides = vec![PerAxis::new(); arrays.len()];
        for dim in 0..arrays[0].dims.len() {
            let Some(sizes) = common_sizes(arrays.iter().map(|array| &array.dims[dim])) else {
                return Err(arrays);
            };
            axes.extend(sizes.iter().map(|&size| (dim, size)));
            for (strides, array) in strides.iter_mut().zip(&arrays) {
                strides.extend(strides_for(&array.dims[dim], &sizes));
            }
        }
        Ok(Aligned {
            arrays,
            axes,
            strides,
        })
    }

    /// A nest whose first nodes read the first `count` arrays.
    pub fn nest(&self, count: usize, origin: OriginId) -> Nest {
        let axes = self
            .axes
            .iter()
            .map(|&(_, size)| Axis::new(size, AxisKind::Plain))
            .collect();
        let mut nest = Nest {
            axes,
            ..Nest::default()
        };
        for (array, strides) in self.arrays.iter().zip(&self.strides).take(count) {
            nest.push(array.read(strides.clone()), array.element, &[], origin);
        }
        nest
    }
}

impl Builder<'_> {
    /// Packs those arrays whose dimensions are split in ways that do not agree.
    pub(super) fn align(&mut self, mut arrays: Vec<Array>) -> Aligned {
        loop {
            match Aligned::new(arrays) {
                Ok(aligned) => return aligned,
                Err(split) => arrays = split.iter().map(|array| self.unsplit(array)).collect(),
            }
        }
    }

    /// The same array, with at most one factor in each dimension.
    pub(super) fn unsplit(&mut self, x: &Array) -> Array {
        if x.dims.iter().all(|dim| dim.len() <= 1) {
            x.clone()
        } else {
            self.pack(x, &x.order())
        }
    }

    /// A copy in a buffer of its own.
    pub(super) fn pack(&mut self, x: &Array, order: &[usize]) -> Array {
        let packed = self.temporary(x.element, &x.sizes(), order);
        self.copy(&packed, x);
        packed
    }

    /// `to` has at most one factor in each dimension.
    pub(super) fn copy(&mut self, to: &Array, from: &Array) {
        let (Source::Buffer(buffer), 1..) = (to.source, to.count()) else {
            return;
        };
        let mut aligned = self.align(vec![from.clone(), to.clone()]);
        let mut nest = aligned.nest(1, self.origin());
        nest.stores.push(Store {
            value: NodeId::new(0),
            to: to.access(buffer, aligned.strides.swap_remove(1)),
        });
        self.emit(nest);
    }

    /// Makes each (to, from) copy as if all happened at once.
    pub(super) fn assign_all(&mut self, mut pairs: Vec<(Array, Array)>) {
        pairs.retain(|(to, from)| to != from);
        let staged: Vec<Array> = pairs
            .iter()
            .map(|(to, from)| self.pack(from, &to.order()))
            .collect();
        pairs
            .iter()
            .zip(&staged)
            .for_each(|((to, _), from)| self.copy(to, from));
    }

    pub(super) fn convert(&mut self, x: &Array, element: ElementType) -> Array {
        if x.element == element {
            return x.clone();
        }
        self.elementwise(NodeOp::Convert, &ArrayShape::new(element, x.sizes()), &[x])
    }

    /// Scalar operands are broadcast. Axes along which no operand varies are left out, and
    /// broadcast afterwards.
    pub(super) fn elementwise(
        &mut self,
        op: NodeOp,
        shape: &ArrayShape,
        operands: &[&Array],
    ) -> Array {
        let spread = |x: &&Array| {
            if x.dims.is_empty() {
                x.broadcast(&shape.dims, &[])
            } else {
                (*x).clone()
            }
        };
        let aligned = self.align(operands.iter().map(spread).collect());
        let origin = self.origin();
        let mut nest = aligned.nest(operands.len(), origin);
        let first_alike = |node| {
            nest.nodes
                .position(|other| other == node)
                .expect("it is one of them")
        };
        let reads: Vec<NodeId> = nest.nodes.iter().map(first_alike).collect();
        let value = nest.push(op, shape.element, &reads, origin);
        for (number, axis) in nest.axes.iter_mut().enumerate() {
            axis.size = if aligned.strides.iter().all(|strides| strides[number] == 0) {
                1
            } else {
                axis.size
            };
        }
        self.store_new(nest, value, &aligned)
    }

    /// Emits `nest` with `value` stored in a new array, laid out like the largest operand. The
    /// array does not vary along axes that are reduced or have been shrunk to 1.
    pub(super) fn store_new(&mut self, mut nest: Nest, value: NodeId, operands: &Aligned) -> Array {
        let in_memory =
            |array: &&Array| (matches!(array.source, Source::Buffer(_)), array.footprint());
        let order = operands
            .arrays
            .iter()
            .rev()
            .max_by_key(in_memory)
            .map(Array::order)
            .unwrap_or_default();
        let mut strides = PerAxis::from_elem(0, nest.axes.len());
        let mut count = 1;
        for &dim in order.iter().rev() {
            for (number, axis) in nest.axes.iter().enumerate().rev() {
                if operands.axes[number].0 == dim && axis.size > 1 && !axis.is_reduced() {
                    strides[number] = count as i64;
                    count *= axis.size;
                }
            }
        }
        let dims = (0..order.len()).map(|dim| {
            let axes = operands
                .axes
                .iter()
                .zip(&strides)
                .filter(|((owner, _), _)| *owner == dim);
            joined(axes.map(|(&(_, size), &stride)| Factor { size, stride }))
        });
        let element = nest.nodes[value].element;
        let buffer = self.buffer(Home::Temporary, count * element.bytes());
        let result = Array {
            source: Source::Buffer(buffer),
            element,
            offset: 0,
            dims: dims.collect(),
        };
        nest.stores.push(Store {
            value,
            to: Access {
                buffer,
                element,
                at: Affine { offset: 0, strides },
            },
        });
        self.emit(nest);
        result
    }
}
