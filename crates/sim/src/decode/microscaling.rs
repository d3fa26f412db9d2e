//! Trainium3's microscaling instructions, and GPSIMD's widening of small formats.
//!
//! A microscaled element packs four values. The 32 values of one element in eight partitions share
//! a scale, which is a power of two. The scales of a quadrant's four groups lie in four
//! neighbouring partitions of that quadrant.

use opentrn_isa::layouts::{LoadWeightsMx, MatmulMx, QuantizeMx, TensorDequantize};
use opentrn_isa::{Address, Dequantize, Dtype, Memory, Pattern, Tile};
use opentrn_num::fp8::Fp8;
use opentrn_num::{Element, FloatOp, IntegerKind, IntegerOp};

use super::Decoder;
use super::staging::Axis::{Across, Down};
use super::staging::{floats, sweep, walk};
use super::tensor::band;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::execute::Packed;
use crate::memory::{Space, View};
use crate::operation::{
    AlongRows, ArrayTile, Computation, Compute, Opening, Operand, Operation, Product, QUAD, Stage,
};
use crate::sequence::Part;

/// The partitions that share a scale.
const GROUP: usize = 8;
const QUADRANT: usize = 32;
/// The array's columns, which is how far apart the planes of its weights lie.
const ARRAY_COLUMNS: i16 = 128;
/// The start of each staging row keeps the weights that `load_weights_mx` gave that row of the
/// array.
pub(super) const WEIGHT_BYTES: usize = 4 * QUAD * ARRAY_COLUMNS as usize;

/// The fields with which an instruction names a microscaled operand.
struct Microscaled {
    data: Address,
    /// Of values, and so four times that of elements.
    count: u16,
    step: i8,
    scales: Address,
    scale_partition: u8,
    dtype: Dtype,
    partitions: u8,
}

macro_rules! microscaled {
    ($op:ident, $data:ident, $dtype:ident, $partitions:ident) => {
        Microscaled {
            data: $op.$data,
            count: $op.count,
            step: $op.step,
            scales: $op.scales,
            scale_partition: $op.scale_partition,
            dtype: $op.$dtype,
            partitions: $op.$partitions,
        }
    };
}

/// The format of the values, or `None` for those of four bits.
fn fp8_format(dtype: Dtype) -> Result<Option<Fp8>> {
    match dtype {
        Dtype::Fp8E4 => Ok(Some(Fp8::E4M3Fn)),
        Dtype::Fp8E5 => Ok(Some(Fp8::E5M2)),
        Dtype::Fp4E2 => Ok(None),
        _ => Err(error!(
            Illegal,
            "there are no microscaled values of `{dtype}`"
        )),
    }
}

/// The same bytes of a staged row, as another type.
fn retyped(row: View, element: Element) -> Result<View> {
    let len = u16::try_from(row.len() * row.element.bytes() / element.bytes());
    let len = len.map_err(|_| {
        error!(
            Unsupported,
            "so many values in a partition for this instruction; split it in two"
        )
    })?;
    Ok(View::row(row.space, element, row.offset, len))
}

/// The loaded weights of some rows of the array, plane after plane.
fn array_weights(first_row: usize, columns: u8) -> View {
    let all = View {
        partition: first_row as u8,
        ..View::row(Space::Staging, Element::F32, 0, 1)
    };
    walk(all, 0, &[(columns.into(), 1), (QUAD as u16, ARRAY_COLUMNS)])
}

impl Decoder<'_> {
    /// The packed elements, and the scales of the first group.
    fn elements_and_scales(&self, operand: &Microscaled) -> Result<[View; 2]> {
        let Microscaled {
            count,
            step,
            scale_partition,
            partitions,
            ..
        } = *operand;
        let whole = usize::from(count).is_multiple_of(QUAD)
            && usize::from(partitions).is_multiple_of(QUADRANT);
        ensure!(
            whole,
            Illegal,
            "microscaled values come in fours, in whole quadrants of 32 partitions"
        );
        ensure!(matches!(step, 1 | -1), Illegal, "`step` must be 1 or -1");
        ensure!(
            matches!(scale_partition, 0 | 4 | 8 | 12),
            Illegal,
            "`scale_partition` must be 0, 4, 8 or 12"
        );
        self.relies.on(Rule::MicroscaledOperand);
        let pattern = Pattern {
            steps: [step.into()],
            counts: [count / QUAD as u16],
        };
        let container = if fp8_format(operand.dtype)?.is_some() {
            Dtype::U32
        } else {
            Dtype::U16
        };
        let elements = self.view(
            &Tile {
                address: operand.data,
                pattern,
            },
            container,
            partitions,
        )?;

        let (memory, partition, offset) = self.locate(operand.scales)?;
        ensure!(
            memory == Memory::Sbuf && elements.space == Space::Sbuf,
            Illegal,
            "microscaled operands are in SBUF"
        );
        let within = partition % QUADRANT as u32;
        let agree = within == 0 || within == u32::from(scale_partition);
        ensure!(
            agree,
            Unsupported,
            "scales whose address and `scale_partition` name different partitions"
        );
        let address = Address::new(
            memory,
            partition - within + u32::from(scale_partition),
            offset,
        );
        let spanned = partitions - (QUADRANT - QUADRANT / GROUP) as u8;
        Ok([
            elements,
            self.view(&Tile { address, pattern }, Dtype::U8, spanned)?,
        ])
    }

    /// Writes each value times its scale to `dst`, plane after plane.
    fn dequantized(
        &self,
        operand: &Microscaled,
        dst: impl FnOnce(usize) -> Result<View>,
    ) -> Result<Compute> {
        let [elements, scales] = self.elements_and_scales(operand)?;
        let partitions = operand.partitions;
        let len = elements.len();
        let quadrants = usize::from(partitions) / QUADRANT;
        let own_scales = self.staged(Element::U8, len)?;
        let groups = [
            Down(GROUP, 0),
            Down(QUADRANT / GROUP, 1),
            Down(quadrants, QUADRANT as isize),
        ];
        self.first(Part::Rearrange {
            from: sweep(
                scales,
                &[
                    Across(len, operand.step.into()),
                    groups[0],
                    groups[1],
                    groups[2],
                ],
            ),
            to: sweep(own_scales, &[Across(len, 1), Down(partitions.into(), 1)]),
        });
        let unpack = |format, len, bytes: View| {
            let computation = Computation::Along(AlongRows::Unpack(format));
            self.stage(
                computation,
                partitions,
                (Element::F32, len),
                &[Operand::View(bytes)],
            )
        };
        let factors = unpack(Packed::E8m0, len, own_scales)?;
        let packed = self.packed(elements, partitions)?;
        let values = match fp8_format(operand.dtype)? {
            Some(format) => retyped(packed, Element::Fp8(format))?,
            None => unpack(Packed::E2m1, QUAD * len, retyped(packed, Element::U8)?)?,
        };
        let values = walk(values, 0, &[(len as u16, QUAD as i16), (QUAD as u16, 1)]);
        let factors = walk(factors, 0, &[(len as u16, 1), (QUAD as u16, 0)]);
        Ok(self.compute(
            floats(&[FloatOp::Multiply]),
            partitions,
            dst(len)?,
            &[values, factors].map(Operand::View),
        ))
    }

    pub(super) fn load_weights_mx(&self, op: &LoadWeightsMx) -> Result<Compute> {
        let rows = band(op.row_groups, op.rows, "row")?;
        ensure!(
            op.column_groups == 15,
            Illegal,
            "a microscaled matmul takes all column groups"
        );
        let columns = band(op.column_groups, op.columns, "column")?;
        self.first(Part::HoldWeights(ArrayTile {
            rows: rows.clone(),
            columns,
        }));
        let values = QUAD * usize::from(op.columns);
        ensure!(
            usize::from(op.count) == values,
            Illegal,
            "`count` is {}, not four for each column",
            op.count
        );
        // Plain weights are walked from the last column to the first. No source says what the other
        // direction means.
        ensure!(
            op.step != 1,
            Unsupported,
            "microscaled weights with a `step` of 1"
        );
        self.dequantized(&microscaled!(op, src, dtype, rows), |columns| {
            let weights = array_weights(rows.start, op.columns);
            Ok(walk(
                weights,
                columns - 1,
                &[(columns as u16, -1), weights.loops[1]],
            ))
        })
    }

    pub(super) fn matmul_mx(&self, op: &MatmulMx) -> Result<Operation> {
        let rows = band(op.row_groups, op.rows, "row")?;
        ensure!(
            op.column_groups == 15,
            Illegal,
            "a microscaled matmul takes all column groups"
        );
        let columns = band(op.column_groups, op.columns, "column")?;
        self.first(Part::RequireWeights(ArrayTile {
            rows: rows.clone(),
            columns,
        }));
        ensure!(
            matches!(op.dst_type, Dtype::F32 | Dtype::Bf16),
            Illegal,
            "the results are f32 or bf16"
        );
        let dst = self.view(&op.dst, op.dst_type, op.columns)?;
        ensure!(dst.space == Space::Psum, Illegal, "a matmul writes PSUM");
        ensure!(
            dst.stream(0..1).is_disjoint(),
            Unsupported,
            "a matmul whose destination may repeat elements"
        );
        ensure!(
            usize::from(op.count) == QUAD * dst.len(),
            Illegal,
            "`count` is {}, not four for each result",
            op.count
        );
        let moving = self.dequantized(&microscaled!(op, src, dtype, rows), |len| {
            Ok(walk(
                self.staged(Element::F32, QUAD * len)?,
                0,
                &[(len as u16, 1), (QUAD as u16, len as i16)],
            ))
        })?;
        self.first_compute(moving);

        let fresh_banks = if op.begin {
            1 << op.zero_banks as usize
        } else {
            0
        };
        self.relies.on(Rule::MicroscaledSums);
        self.relies.on_if(
            fresh_banks > 1 || op.begin_adding || op.dst_type == Dtype::Bf16,
            Rule::RareAccumulation,
        );
        let opening = Opening {
            fresh_banks,
            always_add: op.begin_adding,
        };
        let product = Product {
            depth: rows.len(),
            ..Product::default()
        };
        let inputs = [moving.dst, array_weights(rows.start, op.columns)].map(Operand::View);
        let compute = self.compute(Computation::MatmulMx(product), op.columns, dst, &inputs);
        Ok(Operation::MatmulMx(compute, opening))
    }

    /// The largest magnitude of each group, in a row for each group.
    fn largest_of_groups(&self, src: View, partitions: u8) -> Result<View> {
        let len = src.len() / QUAD;
        let groups = partitions / GROUP as u8;
        let largest = Computation::ReduceFloats {
            op: FloatOp::AbsMax,
            scale: 1.0,
        };
        let of_elements = self.stage(
            largest,
            partitions,
            (Element::F32, len),
            &[Operand::View(src)],
        )?;
        let side_by_side = self.staged(Element::F32, GROUP * len)?;
        self.first(Part::Rearrange {
            from: sweep(of_elements, &[Across(len, 1), Down(partitions.into(), 1)]),
            to: sweep(
                side_by_side,
                &[Across(GROUP * len, 1), Down(groups.into(), 1)],
            ),
        });
        let by_group = walk(
            side_by_side,
            0,
            &[(GROUP as u16, len as i16), (len as u16, 1)],
        );
        self.stage(
            largest,
            groups,
            (Element::F32, len),
            &[Operand::View(by_group)],
        )
    }

    /// A scale is twice the one that the OCP's specification suggests, so no finite value
    /// saturates.
    pub(super) fn quantize_mx(&self, op: &QuantizeMx) -> Result<Compute> {
        let [dst, scales] =
            self.elements_and_scales(&microscaled!(op, dst, dst_type, partitions))?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        ensure!(
            matches!(op.src_type, Dtype::Bf16 | Dtype::F16),
            Illegal,
            "the source is bf16 or f16"
        );
        ensure!(src.space != Space::Psum, Illegal, "the source is in SBUF");
        ensure!(
            src.len == u32::from(op.count),
            Illegal,
            "`count` is {}, but the source has {} elements",
            op.count,
            src.len
        );
        let format =
            fp8_format(op.dst_type)?.ok_or_else(|| error!(Illegal, "the results are fp8"))?;
        let top_exponent = format.format().max_exponent() as f32;
        let top_value = format.format().largest() as f32;
        self.relies.on(Rule::Fp8);

        let partitions = op.partitions;
        let len = dst.len();
        let groups = partitions / GROUP as u8;
        let quadrants = usize::from(partitions) / QUADRANT;
        let largest = Operand::View(self.largest_of_groups(src, partitions)?.raw());
        let shift = Stage {
            op: IntegerOp {
                kind: IntegerKind::ShiftRight,
                signed: false,
                bits: 31,
            },
            reversed: false,
        };
        let inputs = [largest, Operand::Constant(23)];
        let exponents = self.stage(
            Computation::Integers([Some(shift), None]),
            groups,
            (Element::U8, len),
            &inputs,
        )?;
        let inputs = [
            Operand::View(exponents),
            Operand::float(top_exponent - 1.0),
            Operand::float(0.0),
        ];
        let codes = self.stage(
            floats(&[FloatOp::Subtract, FloatOp::Max]),
            groups,
            (Element::U8, len),
            &inputs,
        )?;

        let own_codes = self.staged(Element::U8, len)?;
        self.first(Part::Rearrange {
            from: sweep(
                codes,
                &[Across(len, 1), Down(GROUP, 0), Down(groups.into(), 1)],
            ),
            to: sweep(own_codes, &[Across(len, 1), Down(partitions.into(), 1)]),
        });
        let unpack = Computation::Along(AlongRows::Unpack(Packed::E8m0));
        let divisors = self.stage(
            unpack,
            partitions,
            (Element::F32, len),
            &[Operand::View(own_codes)],
        )?;
        let inputs =
            [src, walk(divisors, 0, &[(QUAD as u16, 0), (len as u16, 1)])].map(Operand::View);
        let quantized = (Element::Fp8(format), src.len());
        let values = if op.saturate {
            let exact = self.stage(
                floats(&[FloatOp::Divide]),
                partitions,
                (Element::F32, src.len()),
                &inputs,
            )?;
            let inputs = [
                Operand::View(exact),
                Operand::float(top_value),
                Operand::float(-top_value),
            ];
            self.stage(
                floats(&[FloatOp::Min, FloatOp::Max]),
                partitions,
                quantized,
                &inputs,
            )?
        } else {
            self.stage(floats(&[FloatOp::Divide]), partitions, quantized, &inputs)?
        };

        let places = [
            Across(len, op.step.into()),
            Down(QUADRANT / GROUP, 1),
            Down(quadrants, QUADRANT as isize),
        ];
        let from = sweep(codes, &[Across(len, 1), Down(groups.into(), 1)]);
        self.first(Part::Rearrange {
            from,
            to: sweep(scales, &places),
        });
        Ok(self.compute(
            Computation::Move,
            partitions,
            dst,
            &[Operand::View(retyped(values, Element::U32)?)],
        ))
    }

    /// Both sides are words that pack the values, from their low bits on.
    pub(super) fn dequantize(&self, op: &TensorDequantize) -> Result<Compute> {
        let (packed, format) = match op.format {
            Dequantize::E2m1ToE5m2 => (Packed::E2m1, Fp8::E5M2),
            Dequantize::Int4ToE5m2 => (Packed::Int4, Fp8::E5M2),
            Dequantize::E2m3ToE4m3 => (Packed::E2m3, Fp8::E4M3),
            Dequantize::Nf4ToE4m3 => {
                return Err(error!(
                    Unsupported,
                    "`nf4_to_e4m3`, whose table is not public"
                ));
            }
            Dequantize::Invalid => {
                return Err(error!(Illegal, "this instruction needs a `format`"));
            }
        };
        ensure!(
            op.group_size == 0,
            Unsupported,
            "a `group_size`, since no source says where the scales lie"
        );
        ensure!(
            op.src_type == Dtype::U32 && op.dst_type == Dtype::U32,
            Illegal,
            "both sides are packed in u32"
        );
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        let matches = 8 * src.len() == packed.bits() * dst.len();
        ensure!(
            matches,
            Illegal,
            "the values of {} words do not fill {} as fp8",
            src.len,
            dst.len
        );
        self.relies.on(Rule::PackingOrder);
        let bytes = Operand::View(retyped(self.packed(src, op.partitions)?, Element::U8)?);
        let unpack = Computation::Along(AlongRows::Unpack(packed));
        let values = self.stage(
            unpack,
            op.partitions,
            (Element::Fp8(format), 4 * dst.len()),
            &[bytes],
        )?;
        Ok(self.compute(
            Computation::Move,
            op.partitions,
            dst,
            &[Operand::View(retyped(values, Element::U32)?)],
        ))
    }
}
