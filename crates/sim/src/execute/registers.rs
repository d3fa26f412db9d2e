//! Each engine's own registers.

use opentrn_isa::Register;
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane};

use super::Question;
use crate::emulator::Emulator;
use crate::error::Result;
use crate::memory::Cursor;
use crate::operation::{Alu, Exchange, RegisterInput, Registers, ScalarOp};
use crate::plan::Work;
use crate::variables::Span;

fn mask_of(numbers: impl IntoIterator<Item = u8>) -> u64 {
    numbers.into_iter().fold(0, |mask, n| mask | 1 << n)
}

/// What one register holds of an element.
fn word_of(element: Element) -> Element {
    if element.bytes() == 8 {
        Element::U32
    } else {
        element
    }
}

/// `data` names a register for each element of `bytes`, or two for one of 64 bits.
pub(crate) fn load_registers(
    simd: Simd,
    element: Element,
    data: &[u8; 32],
    bytes: &[u8],
    registers: &mut Registers,
) {
    let word = word_of(element);
    let values = &mut [0; 32][..bytes.len() / word.bytes()];
    i64::widen(simd, word, bytes, values);
    for (&value, &register) in values.iter().zip(data) {
        registers[usize::from(register)] = value as u32;
    }
}

impl RegisterInput {
    /// A bit for each register that it reads.
    fn registers(self) -> u64 {
        match self {
            RegisterInput::Constant(_) => 0,
            RegisterInput::Registers(low, high) => mask_of([low.0, high.unwrap_or(low).0]),
        }
    }

    pub fn value(self, registers: &Registers) -> u64 {
        let read = |register: Register| u64::from(registers[usize::from(register.0)]);
        match self {
            RegisterInput::Constant(value) => value,
            RegisterInput::Registers(low, high) => read(low) | high.map_or(0, read) << 32,
        }
    }
}

impl Alu {
    /// A bit for each.
    pub fn registers_read(&self) -> u64 {
        self.inputs[0].registers() | self.inputs[1].registers()
    }

    /// A bit for each.
    pub fn registers_written(&self) -> u64 {
        let pair = |(low, high)| RegisterInput::Registers(low, high).registers();
        self.dst.map_or(0, pair)
    }

    /// Returns the result, and stores it if there is a destination.
    pub fn execute(&self, registers: &mut Registers) -> u64 {
        let [left, right] = self.inputs.map(|input| input.value(registers));
        let result = match self.op {
            ScalarOp::Left => left,
            ScalarOp::Float(op) => {
                let mut value = [f32::from_bits(left as u32)];
                let mut bytes = [0; 8];
                f32::combine(
                    Simd::PORTABLE,
                    op,
                    &mut value,
                    &[f32::from_bits(right as u32)],
                );
                f32::narrow(Simd::PORTABLE, Element::F32, &value, &mut bytes);
                u64::from_le_bytes(bytes)
            }
            ScalarOp::Integer(op) => {
                let mut value = [left as i64];
                i64::combine(Simd::PORTABLE, op, &mut value, &[right as i64]);
                value[0] as u64
            }
        };
        if let Some((low, high)) = self.dst {
            registers[usize::from(low.0)] = result as u32;
            if let Some(high) = high {
                registers[usize::from(high.0)] = (result >> 32) as u32;
            }
        }
        result
    }
}

impl Emulator<'_, '_> {
    pub fn alu(&mut self, alu: &Alu, registers: &mut Registers) {
        self.record(|recorder| recorder.alu(alu, registers));
        alu.execute(registers);
    }

    /// All values are read before any target is written.
    pub fn set_registers(
        &mut self,
        targets: &[Register],
        values: &[RegisterInput; 8],
        registers: &mut Registers,
    ) {
        if let &[target] = targets {
            let copy = Alu {
                op: ScalarOp::Left,
                inputs: [values[0], RegisterInput::Constant(0)],
                dst: Some((target, None)),
            };
            return self.alu(&copy, registers);
        }
        self.record(|recorder| {
            for value in &values[..targets.len()] {
                recorder.expect(value.registers(), registers);
            }
            recorder.fix(mask_of(targets.iter().map(|target| target.0)));
        });
        let values = values.map(|input| input.value(registers) as u32);
        for (target, value) in targets.iter().zip(values) {
            registers[usize::from(target.0)] = value;
        }
    }

    /// `data` names a register for each element, or two for one of 64 bits.
    pub fn exchange(
        &mut self,
        span: &Span,
        element: Element,
        data: &[u8; 32],
        direction: Exchange,
        registers: &mut Registers,
    ) -> Result {
        let length = span.stream.bytes();
        let word = word_of(element);
        let count = length / word.bytes();
        let named = || mask_of(data.iter().copied().take(count));
        let mut bytes = [0; Exchange::MAX_BYTES];
        match direction {
            Exchange::Load => {
                let bytes = self.look(&Question::Bytes(*span))?;
                load_registers(self.host.simd, element, data, &bytes, registers);
                self.record(|recorder| recorder.load(element, data, named()));
                return Ok(());
            }
            Exchange::Store => {
                self.record(|recorder| recorder.expect(named(), registers));
                let values = &mut [0; 32][..count];
                for (value, &register) in values.iter_mut().zip(data) {
                    *value = registers[usize::from(register)].into();
                }
                i64::narrow(self.host.simd, word, values, &mut bytes[..length]);
            }
            Exchange::StoreConstants => bytes[..length].copy_from_slice(&data[..length]),
        }
        self.prepare_write(span)?;
        match &mut self.plan {
            Some(plan) if length > 0 => plan.add(Work::Bytes { to: *span, bytes }),
            _ => {
                Cursor::new(self.machine.regions[span.region], span.stream).write(&bytes[..length])
            }
        }
        Ok(())
    }
}
