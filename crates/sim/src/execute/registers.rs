//! Each engine's own registers.

use opentrn_isa::Register;
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane};

use crate::emulator::Emulator;
use crate::error::Result;
use crate::memory::{Cursor, Region};
use crate::operation::{Alu, Exchange, RegisterInput, Registers, ScalarOp};
use crate::plan::Use;
use crate::variables::Span;

impl RegisterInput {
    pub fn value(self, registers: &Registers) -> u64 {
        let read = |register: Register| u64::from(registers[usize::from(register.0)]);
        match self {
            RegisterInput::Constant(value) => value,
            RegisterInput::Registers(low, high) => read(low) | high.map_or(0, read) << 32,
        }
    }
}

impl Alu {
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
        let word = if element.bytes() == 8 {
            Element::U32
        } else {
            element
        };
        let bytes = &mut [0; 128][..length];
        let values = &mut [0; 32][..length / word.bytes()];
        if direction == Exchange::Load {
            self.settle(span, Use::Read);
            Cursor::new(self.machine.regions[span.region], span.stream)
                .copy_to(&mut Cursor::over(Region::exclusive(bytes)), length);
            i64::widen(self.host.simd, word, bytes, values);
            values
                .iter()
                .zip(data)
                .for_each(|(&value, &register)| registers[usize::from(register)] = value as u32);
            return Ok(());
        }
        if direction == Exchange::Store {
            values
                .iter_mut()
                .zip(data)
                .for_each(|(value, &register)| *value = registers[usize::from(register)].into());
            i64::narrow(self.host.simd, word, values, bytes);
        } else {
            bytes.copy_from_slice(&data[..length]);
        }
        self.prepare_write(span)?;
        self.settle(span, Use::Overwrite);
        Cursor::over(Region::shared(bytes)).copy_to(
            &mut Cursor::new(self.machine.regions[span.region], span.stream),
            length,
        );
        Ok(())
    }
}
