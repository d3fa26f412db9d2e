//! A library's code, decoded as the cores first reach each address.

use std::sync::Arc;

use crate::bundle::Bundle;
use crate::instruction::{Instruction, Op};

pub(crate) struct Code {
    pub start: u32,
    bytes: Arc<[u8]>,
    /// One for every byte, because a jump may land on any.
    pub instructions: Vec<Instruction>,
    /// What the bundles run as.
    pub sequences: Vec<Instruction>,
    pub is_for_trn3: bool,
}

impl Code {
    pub fn new(start: u32, bytes: Arc<[u8]>, is_for_trn3: bool) -> Code {
        Code {
            start,
            instructions: vec![Instruction::bare(Op::Pending); bytes.len()],
            bytes,
            sequences: Vec::new(),
            is_for_trn3,
        }
    }

    /// `pc` must lie in the code.
    pub fn decode(&mut self, pc: u32) {
        let at = (pc - self.start) as usize;
        let plain = Instruction::decode(&self.bytes[at..], pc);
        let bundle = Bundle::decode(&self.bytes[at..], pc).filter(|_| !self.is_for_trn3);
        self.instructions[at] = match bundle.map(|bundle| bundle.sequence()) {
            None => plain,
            Some(None) => Instruction::bare(Op::Listed),
            Some(Some(mut sequence)) => {
                // The last instruction is the one that may repeat a loop.
                sequence.extend(sequence.is_empty().then_some(Instruction::bare(Op::Nop)));
                let first = self.sequences.len();
                self.sequences.extend(&sequence);
                Instruction {
                    r: plain.bytes() as u8,
                    s: sequence.len() as u8,
                    imm: first as u32,
                    ..Instruction::bare(Op::Sequence)
                }
            }
        };
    }
}
