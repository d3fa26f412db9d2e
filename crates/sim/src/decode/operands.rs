//! Locating and checking operands.

use opentrn_isa::{
    Address, Chip, Dtype, Engine, Generation, Memory, Pattern, Register, Scalar, Tile, Word,
};
use opentrn_num::Element;
use opentrn_num::fp8::Fp8;

use super::Decoder;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::{Space, View};
use crate::operation::{Computation, Compute, Operand};
use crate::variables::check_on_chip;

/// No partition holds more, so a longer stream only repeats itself.
const MAX_ELEMENTS: u64 = 256 << 10;

/// The bits of an immediate as a lane of the given type.
pub(super) trait Immediate: Copy {
    fn lane(self, element: Element) -> u64;
    fn from_register(value: u32) -> Self;
}

impl Immediate for Word {
    fn lane(self, element: Element) -> u64 {
        if element.is_signed_integer() {
            i64::from(self.0 as i32) as u64
        } else {
            self.0.into()
        }
    }

    fn from_register(value: u32) -> Word {
        Word(value)
    }
}

impl Immediate for i64 {
    fn lane(self, element: Element) -> u64 {
        if element.bytes() == 8 {
            self as u64
        } else {
            Word(self as u32).lane(element)
        }
    }

    fn from_register(value: u32) -> i64 {
        value.into()
    }
}

pub(super) fn checked_register(register: Register) -> Result<Register> {
    let exists = usize::from(register.0) < Chip::REGISTERS;
    ensure!(
        exists,
        Illegal,
        "there is no register r{}; an engine has {}",
        register.0,
        Chip::REGISTERS
    );
    Ok(register)
}

pub(super) fn elements<const N: usize>(pattern: &Pattern<N>) -> u64 {
    pattern
        .counts
        .iter()
        .map(|&count| u64::from(count))
        .product()
}

impl Decoder<'_> {
    pub(super) fn register(&self, register: Register) -> Result<u32> {
        self.registers_read
            .update(|mask| mask | 1 << (register.0 % 64));
        Ok(self.registers[usize::from(checked_register(register)?.0)])
    }

    pub(crate) fn element(&self, dtype: Dtype) -> Result<Element> {
        ensure!(dtype != Dtype::Invalid, Illegal, "an operand has no type");
        let element = dtype
            .element(self.chip)
            .ok_or_else(|| error!(Unsupported, "the type `{dtype}`"))?;
        self.relies
            .on_if(element == Element::Fp8(Fp8::E4M3Fn), Rule::Fp8Range);
        Ok(element)
    }

    /// Notes the rules by which fp32 results become `element`.
    pub(super) fn rounds_to(&self, element: Element) {
        match element {
            Element::Fp8(_) => {
                self.relies.on(Rule::Fp8);
                self.relies
                    .on_if(self.chip.generation >= Generation::Trn3, Rule::Fp8Range);
            }
            Element::F32R => self.relies.on(Rule::ReducedFp32),
            _ => self.relies.on_if(!element.is_float(), Rule::FloatToInteger),
        }
    }

    /// The memory, partition and offset of an address.
    pub(crate) fn locate(&self, address: Address) -> Result<(Memory, u32, u32)> {
        let Some(register) = address.register() else {
            let marked = address.0 >> 29 != 0;
            ensure!(
                !marked,
                Unsupported,
                "a shape in registers, or indirection in this place ({:#x})",
                address.0
            );
            return address.place().ok_or_else(|| {
                error!(OutOfBounds, "{:#x} is in neither SBUF nor PSUM", address.0)
            });
        };
        self.relies.on(Rule::RegisterOperand);
        let value = self.register(register)?;
        let place = Address(value).place();
        place.ok_or_else(|| {
            error!(
                OutOfBounds,
                "r{} holds {value:#x}, which is in neither SBUF nor PSUM", register.0
            )
        })
    }

    pub(super) fn view<const N: usize>(
        &self,
        tile: &Tile<N>,
        dtype: Dtype,
        partitions: u8,
    ) -> Result<View> {
        if let Some(listed) = tile.listed() {
            return self.listed(listed, dtype, partitions);
        }
        let element = self.element(dtype)?;
        let (memory, partition, offset) = self.locate(tile.address)?;
        let len = elements(&tile.pattern);
        ensure!(partitions > 0, Illegal, "no partition takes part");
        ensure!(
            (1..=MAX_ELEMENTS).contains(&len),
            Illegal,
            "an operand has {len} elements, not 1 to {MAX_ELEMENTS}"
        );
        ensure!(
            memory == Memory::Sbuf || self.engine != Engine::Pool,
            Illegal,
            "GpSimd cannot reach PSUM"
        );
        let (space, name, size) = match memory {
            Memory::Sbuf => (Space::Sbuf, "SBUF", self.chip.sbuf_bytes),
            Memory::Psum => (Space::Psum, "PSUM", Chip::PSUM_BYTES),
        };
        let loops = tile.pattern.loops();
        let loops = std::array::from_fn(|n| loops.get(n).copied().unwrap_or((1, 0)));
        let view = View {
            space,
            element,
            partition: partition as u8,
            offset,
            len: len as u32,
            loops,
        };
        let rows = partition.into()..(partition + u32::from(partitions)).into();
        let columns = view.extent();
        check_on_chip(
            format_args!("{name}"),
            &rows,
            &(columns.start.into()..columns.end.into()),
            size,
        )?;
        let aligned = (offset as usize).is_multiple_of(element.bytes());
        ensure!(
            aligned,
            Illegal,
            "offset {offset:#x} of {name} is not aligned for `{dtype}`"
        );
        Ok(view)
    }

    /// One element of `dtype` in each partition.
    pub(super) fn column(&self, address: Address, dtype: Dtype, partitions: u8) -> Result<Operand> {
        let pattern = Pattern {
            steps: [1],
            counts: [1],
        };
        self.view(&Tile { address, pattern }, dtype, partitions)
            .map(Operand::View)
    }

    /// In the instruction or a register, a float of any type is given as fp32.
    pub(super) fn scalar<I: Immediate>(
        &self,
        scalar: Scalar<I>,
        dtype: Dtype,
        partitions: u8,
    ) -> Result<Operand> {
        let constant = |value: I| {
            Ok(Operand::Constant(
                value.lane(dtype.element(self.chip).unwrap_or(Element::F32)),
            ))
        };
        match scalar {
            Scalar::Immediate(value) => constant(value),
            Scalar::Pointer(address) => self.column(address, dtype, partitions),
            Scalar::PointerIn(register) => {
                self.column(Address::in_register(register), dtype, partitions)
            }
            Scalar::ValueIn(register) => {
                self.relies.on(Rule::RegisterOperand);
                constant(I::from_register(self.register(register)?))
            }
        }
    }

    /// Operands that are walked in step must be equally long.
    pub(super) fn same_length(&self, dst: &View, sources: &[View]) -> Result {
        for source in sources {
            ensure!(
                source.len == dst.len,
                Illegal,
                "operands of {} and {} elements must match",
                source.len,
                dst.len
            );
        }
        Ok(())
    }

    pub(super) fn compute(
        &self,
        computation: Computation,
        partitions: u8,
        dst: View,
        inputs: &[Operand],
    ) -> Compute {
        let crosses_rows = matches!(computation, Computation::Across(_));
        let shifted =
            |input: &View| (1..partitions).contains(&input.partition.abs_diff(dst.partition));
        let whole = crosses_rows
            || inputs
                .iter()
                .filter_map(Operand::view)
                .any(|v| shifted(v) && overlap(v, &dst));
        let inputs = std::array::from_fn(|n| inputs.get(n).copied().unwrap_or(Operand::NONE));
        Compute {
            computation,
            partitions: partitions.into(),
            dst,
            inputs,
            whole,
        }
    }
}

/// Whether two views may share bytes of a row.
pub(super) fn overlap(a: &View, b: &View) -> bool {
    let first = a.extent();
    let second = b.extent();
    a.space == b.space && first.start < second.end && second.start < first.end
}

pub(super) fn floats_in_state(offset: u32, len: u16) -> View {
    View::row(Space::State, Element::F32, offset, len)
}

pub(super) fn check_count(count: u32, dst: &View) -> Result {
    ensure!(
        count == 0 || count == dst.len,
        Illegal,
        "`count` is {count}, but the destination has {} elements",
        dst.len
    );
    Ok(())
}
