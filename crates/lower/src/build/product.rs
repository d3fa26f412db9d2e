//! Dots and convolutions, which are both sums of products of two strided operands.

use std::cmp::Reverse;

use opentrn_backend::ir::OriginId;
use opentrn_hlo::{
    ArrayShape, BinaryOp, Computation, Convolution, DotDims, ElementType, Op, WindowDim, other_dims,
};

use super::Builder;
use super::array::{Array, Factors, Source, common_sizes, factors, joined, size_of, strides_for};
use super::reduce::slide;
use crate::nest::{Axis, AxisKind, Nest, NodeOp, PerAxis, Product, Slide, Store};

/// A loop of the product, and the dimension of each operand that it walks.
#[derive(Clone, Copy)]
struct Loop {
    axis: Axis,
    /// For the stationary operand, then the moving one.
    dims: [Option<usize>; 2],
}

struct Problem {
    operands: [Array; 2],
    /// The result has a dimension for each loop that is not reduced, in this order.
    loops: Vec<Loop>,
    slides: Vec<Slide>,
}

impl Problem {
    fn add(&mut self, kind: AxisKind, dims: [Option<usize>; 2]) {
        let sizes = self
            .operands
            .iter()
            .zip(dims)
            .filter_map(|(x, dim)| Some(size_of(&x.dims[dim?])));
        self.loops.push(Loop {
            axis: Axis::new(sizes.max().unwrap_or(1), kind),
            dims,
        });
    }

    fn extent(&self, kind: AxisKind) -> usize {
        self.loops
            .iter()
            .filter(|one| one.axis.kind == kind)
            .map(|one| one.axis.size)
            .product()
    }

    /// A loop's factors in one operand.
    fn factors(&self, one: &Loop, side: usize) -> Factors {
        one.dims[side].map_or_else(
            || factors(one.axis.size, 0),
            |dim| self.operands[side].dims[dim].clone(),
        )
    }
}

impl Builder<'_> {
    pub(super) fn dot(
        &mut self,
        lhs: &Array,
        rhs: &Array,
        dims: &DotDims,
        shape: &ArrayShape,
    ) -> Array {
        if lhs.count() == 0 {
            return Array::splat(shape.element, 0, &shape.dims);
        }
        let mut problem = Problem {
            operands: [lhs.clone(), rhs.clone()],
            loops: Vec::new(),
            slides: Vec::new(),
        };
        for (&a, &b) in dims.lhs_batch.iter().zip(&dims.rhs_batch) {
            problem.add(AxisKind::Plain, [Some(a), Some(b)]);
        }
        for dim in other_dims(lhs.dims.len(), &[&dims.lhs_batch, &dims.lhs_contracting]) {
            problem.add(AxisKind::Row, [Some(dim), None]);
        }
        for dim in other_dims(rhs.dims.len(), &[&dims.rhs_batch, &dims.rhs_contracting]) {
            problem.add(AxisKind::Column, [None, Some(dim)]);
        }
        for (&a, &b) in dims.lhs_contracting.iter().zip(&dims.rhs_contracting) {
            problem.add(AxisKind::Reduced, [Some(a), Some(b)]);
        }
        let [batch, rows, columns, depth] = [
            AxisKind::Plain,
            AxisKind::Row,
            AxisKind::Column,
            AxisKind::Reduced,
        ]
        .map(|kind| problem.extent(kind));
        let tiny_matrices = batch > 1
            && rows * columns * depth <= 64 * batch.min(128)
            && (rows.min(columns) <= 8 || batch >= 64);
        let few_long_sums = rows * columns <= 16 && depth > 1024;
        // The Tensor Engine would have to transpose the whole matrix byte by byte, to use each
        // element once.
        let matrix = usize::from(columns > rows);
        let along_rows = problem.loops.iter().any(|one| {
            one.axis.size == depth
                && one.axis.is_reduced()
                && problem.factors(one, matrix) == factors(depth, 1)
        });
        let with_vector = rows.min(columns) == 1
            && along_rows
            && (32..=4096).contains(&depth)
            && lhs.element == ElementType::F32
            && !self.chip.transpose_mode;
        if tiny_matrices || few_long_sums || with_vector {
            return self.multiply_and_add(problem, shape.element);
        }
        self.gather_scattered_loops(&mut problem);
        self.product(problem, shape.element)
    }

    pub(super) fn convolution(
        &mut self,
        input: &Array,
        kernel: &Array,
        conv: &Convolution,
        shape: &ArrayShape,
    ) -> Array {
        if input.count() == 0 || kernel.count() == 0 {
            return Array::splat(shape.element, 0, &shape.dims);
        }
        let spatial = conv.window.len();
        let groups = conv.feature_groups * conv.batch_groups;
        let reversed: Vec<usize> = (0..spatial)
            .filter(|&n| conv.window[n].reversed)
            .map(|n| conv.kernel_spatial[n])
            .collect();
        let kernel = self.unsplit(kernel).reverse(&reversed);
        let channels = kernel.sizes()[conv.kernel_input_feature];
        let rows = shape.dims[conv.output_feature] / groups;

        // The partitions hold input channels, unless there are few of them and either the taps can
        // stand in, or the groups are too small for the tensor engine.
        let depthwise = groups >= 4 && channels * rows <= 4;
        let long_taps = conv
            .window
            .iter()
            .any(|window| window.size > 16.max(channels));
        let taps_as_depth = long_taps
            || is_worth_unfolding(conv, input.element, channels, rows, shape.count() / rows);
        let pointwise = |window: &WindowDim| {
            window.size == 1 && (window.pad_low, window.pad_high, window.base_dilation) == (0, 0, 1)
        };
        let mut input = input.clone();
        let positions: usize = conv
            .output_spatial
            .iter()
            .map(|&dim| shape.dims[dim])
            .product();
        if taps_as_depth
            && !depthwise
            && (2..shape.dims[conv.output_batch]).contains(&positions)
            && input.stride(conv.input_batch) != 1
        {
            // As in a kernel's gradient. One transpose here saves one for each position.
            input = self.pack(
                &input,
                &[
                    &[conv.input_feature],
                    &conv.input_spatial[..],
                    &[conv.input_batch],
                ]
                .concat(),
            );
        }
        if depthwise || taps_as_depth {
            input = self.pad_for(
                &input,
                &Array::splat(input.element, 0, &[]),
                &conv.input_spatial,
                &conv.window,
            );
        }
        let input = self.unsplit(&input);
        let input = if matches!(input.source, Source::Buffer(_)) {
            input
        } else {
            self.pack_row_major(&input)
        };

        let grouped = if conv.batch_groups > 1 {
            conv.input_batch
        } else {
            conv.input_feature
        };
        let operands = [
            split_groups(kernel, conv.kernel_output_feature, groups),
            split_groups(input, grouped, groups),
        ];
        let mut problem = Problem {
            operands,
            loops: Vec::new(),
            slides: Vec::new(),
        };
        problem.add(AxisKind::Plain, [Some(spatial + 2); 2]);
        problem.add(AxisKind::Row, [Some(conv.kernel_output_feature), None]);
        problem.add(AxisKind::Column, [None, Some(conv.input_batch)]);
        problem.add(
            AxisKind::Reduced,
            [Some(conv.kernel_input_feature), Some(conv.input_feature)],
        );
        for (n, window) in conv.window.iter().enumerate() {
            let dim = conv.input_spatial[n];
            let taps = Some(conv.kernel_spatial[n]);
            let input = &mut problem.operands[1];
            let positions = shape.dims[conv.output_spatial[n]];
            if depthwise || taps_as_depth || pointwise(window) {
                slide(input, dim, window, positions);
                let input_taps = input.dims.len() - 1;
                problem.add(AxisKind::Column, [None, Some(dim)]);
                problem.add(AxisKind::Reduced, [taps, Some(input_taps)]);
            } else {
                let slide = Some(problem.slides.len() as u8);
                let window = WindowDim {
                    size: 0,
                    pad_high: 0,
                    reversed: false,
                    ..*window
                };
                problem.slides.push(Slide {
                    size: size_of(&input.dims[dim]),
                    stride: input.stride(dim),
                    window,
                });
                problem.loops.push(Loop {
                    axis: Axis {
                        size: positions,
                        kind: AxisKind::Column,
                        slide,
                    },
                    dims: [None; 2],
                });
                let size = conv.window[n].size;
                problem.loops.push(Loop {
                    axis: Axis {
                        size,
                        kind: AxisKind::Reduced,
                        slide,
                    },
                    dims: [taps, None],
                });
            }
        }
        if taps_as_depth && !depthwise {
            self.gather_scattered_loops(&mut problem);
        }
        let result = if depthwise {
            self.multiply_and_add(problem, shape.element)
        } else {
            self.product(problem, shape.element)
        };

        let mut dims = vec![Factors::new(); spatial + 2];
        dims[conv.output_feature] = joined(result.dims[..2].iter().flatten().copied());
        for (&place, dim) in [conv.output_batch]
            .iter()
            .chain(&conv.output_spatial)
            .zip(&result.dims[2..])
        {
            dims[place].clone_from(dim);
        }
        result.with_dims(dims)
    }

    /// Packs an operand whose rows, columns or depth are spread over short loops, which would make
    /// tiles small.
    fn gather_scattered_loops(&mut self, problem: &mut Problem) {
        let outermost_first = |problem: &Problem, kind, side: usize| {
            let mut loops: Vec<Loop> = problem
                .loops
                .iter()
                .copied()
                .filter(|one| one.axis.kind == kind)
                .collect();
            loops.sort_by_key(|one| {
                Reverse(one.dims[side].map(|dim| problem.operands[side].stride(dim).abs()))
            });
            loops
        };
        let of_kind = |kind| {
            problem
                .loops
                .iter()
                .copied()
                .filter(|one| one.axis.kind == kind)
                .collect::<Vec<_>>()
        };
        let batch = of_kind(AxisKind::Plain);
        let rows = of_kind(AxisKind::Row);
        let larger = usize::from(
            problem.operands[1].count() > problem.operands[0].count() && problem.slides.is_empty(),
        );
        let depth = outermost_first(problem, AxisKind::Reduced, larger);
        let columns = outermost_first(problem, AxisKind::Column, 1);
        // An instruction walks three loops of columns, and one of anything else.
        for (side, groups) in [[(&rows, 1), (&depth, 1)], [(&depth, 1), (&columns, 3)]]
            .into_iter()
            .enumerate()
        {
            let scattered = |&(loops, most): &(&Vec<Loop>, usize)| {
                let all = joined(loops.iter().flat_map(|one| problem.factors(one, side)));
                all.len() > most && all.iter().all(|factor| factor.size < 64)
            };
            // The smaller operand alone must not keep the depth from filling the partitions.
            let [own, other] = [side, 1 - side]
                .map(|side| joined(depth.iter().flat_map(|one| problem.factors(one, side))));
            let cuts_depth = other.len() == 1
                && own.len() > 1
                && own.iter().all(|factor| factor.size < 128)
                && problem.operands[side].count() <= problem.operands[1 - side].count();
            if cuts_depth || groups.iter().any(scattered) {
                let loops = batch.iter().chain(groups[0].0).chain(groups[1].0);
                let order: Vec<usize> = loops.filter_map(|one| one.dims[side]).collect();
                problem.operands[side] = self.pack(&problem.operands[side], &order);
            }
        }
    }

    fn product(&mut self, mut problem: Problem, element: ElementType) -> Array {
        for x in &mut problem.operands {
            if !matches!(x.source, Source::Buffer(_)) {
                *x = self.pack_row_major(x);
            }
        }
        self.sum_of_products(problem, element, |nest, operands, slides, origin| {
            let [NodeOp::Load(stationary), NodeOp::Load(moving)] = operands.map(|(op, _)| op)
            else {
                unreachable!("both operands are in buffers")
            };
            nest.push(
                NodeOp::Product(Box::new(Product {
                    stationary,
                    moving,
                    slides,
                })),
                ElementType::F32,
                &[],
                origin,
            );
        })
    }

    /// On the vector engine, where each partition can work on a matrix of its own.
    fn multiply_and_add(&mut self, problem: Problem, element: ElementType) -> Array {
        self.sum_of_products(problem, element, |nest, operands, _, origin| {
            for axis in nest.axes.iter_mut().filter(|axis| !axis.is_reduced()) {
                axis.kind = AxisKind::Plain;
            }
            let wide = operands.map(|(op, element)| {
                let value = nest.push(op, element, &[], origin);
                if element == ElementType::F32 {
                    value
                } else {
                    nest.push(NodeOp::Convert, ElementType::F32, &[value], origin)
                }
            });
            let terms = nest.push(
                NodeOp::Binary(BinaryOp::Multiply),
                ElementType::F32,
                &wide,
                origin,
            );
            if nest.extent(Axis::is_reduced) > 1 {
                nest.push(
                    NodeOp::Reduce(BinaryOp::Add),
                    ElementType::F32,
                    &[terms],
                    origin,
                );
            }
        })
    }

    /// Makes the nest and its result. `sum` is given the reads of both operands, and adds the nodes
    /// up to the sum.
    fn sum_of_products(
        &mut self,
        mut problem: Problem,
        element: ElementType,
        sum: impl FnOnce(&mut Nest, [(NodeOp, ElementType); 2], Vec<Slide>, OriginId),
    ) -> Array {
        let sizes_of = |problem: &Problem, one: &Loop| {
            common_sizes(&[0, 1].map(|side| problem.factors(one, side)))
        };
        if problem
            .loops
            .iter()
            .any(|one| sizes_of(&problem, one).is_none())
        {
            problem.operands = [0, 1].map(|side| self.unsplit(&problem.operands[side]));
        }
        let kept: Vec<Axis> = problem
            .loops
            .iter()
            .map(|one| one.axis)
            .filter(|axis| !axis.is_reduced())
            .collect();
        let mut order: Vec<usize> = (0..kept.len()).collect();
        order.sort_by_key(|&dim| kept[dim].kind as u8);
        // A bank's columns can be those of either operand, but not a batch.
        let has_runs = |order: &&[usize]| {
            let innermost = order
                .iter()
                .map(|&dim| kept[dim])
                .rfind(|axis| axis.size > 1);
            innermost.is_some_and(|axis| axis.kind != AxisKind::Plain)
        };
        let order = self.next_order.filter(has_runs).unwrap_or(&order);
        let result = self.temporary(
            element,
            &kept.iter().map(|axis| axis.size).collect::<Vec<_>>(),
            order,
        );

        let mut nest = Nest::default();
        let mut result_dims = result.dims.iter();
        let mut strides: [PerAxis<i64>; 3] = Default::default();
        for one in &problem.loops {
            let mut sizes = sizes_of(&problem, one).unwrap_or_default();
            sizes.extend((sizes.is_empty() && one.axis.slide.is_some()).then_some(1));
            nest.axes
                .extend(sizes.iter().map(|&size| Axis { size, ..one.axis }));
            let in_result = if one.axis.is_reduced() {
                None
            } else {
                result_dims.next().cloned()
            };
            let dims = [
                problem.factors(one, 0),
                problem.factors(one, 1),
                in_result.unwrap_or_default(),
            ];
            for (strides, dim) in strides.iter_mut().zip(dims) {
                strides.extend(strides_for(&dim, &sizes));
                strides.resize(nest.axes.len(), 0);
            }
        }
        let [a, b, to] = strides;
        let [x, y] = &problem.operands;
        let origin = self.origin();
        sum(
            &mut nest,
            [(x.read(a), x.element), (y.read(b), y.element)],
            problem.slides,
            origin,
        );
        if element != ElementType::F32 {
            nest.push(NodeOp::Convert, element, &[nest.nodes.last_idx()], origin);
        }
        if let NodeOp::Load(to) = result.read(to) {
            nest.stores.push(Store {
                value: nest.nodes.last_idx(),
                to,
            });
        }
        self.emit(nest);
        result
    }
}

/// For each dot whose result is transposed, as an einsum's is, the order that the program asks for.
pub(super) fn next_orders(computation: &Computation) -> Vec<Option<&[usize]>> {
    let mut orders = vec![None; computation.instructions.len()];
    for (_, instruction) in computation.iter() {
        if let (Op::Transpose { permutation }, &[dot]) =
            (&instruction.op, &instruction.operands[..])
            && matches!(computation[dot].op, Op::Dot(_))
        {
            orders[dot.index()].get_or_insert(&permutation[..]);
        }
    }
    orders
}

/// Whether a matrix of the input's patches, which fills the partitions, saves more in products than
/// it costs to move.
fn is_worth_unfolding(
    conv: &Convolution,
    element: ElementType,
    channels: usize,
    rows: usize,
    columns: usize,
) -> bool {
    let taps: usize = conv.window.iter().map(|window| window.size).product();
    let dense = conv.feature_groups * conv.batch_groups == 1
        && conv.window.iter().all(|window| window.base_dilation == 1);
    let few_channels = channels <= 4 * element.bytes() * rows.div_ceil(128).min(4);
    dense
        && few_channels
        && taps >= 4
        && (4096..(1 << 28) / channels).contains(&taps.saturating_mul(columns))
}

/// Leaves one group's share in `dim`, and appends a dimension that counts the groups.
fn split_groups(mut x: Array, dim: usize, groups: usize) -> Array {
    let size = size_of(&x.dims[dim]) / groups;
    let stride = x.stride(dim);
    x.dims[dim] = factors(size, stride);
    x.dims.push(factors(groups, stride * size as i64));
    x
}
