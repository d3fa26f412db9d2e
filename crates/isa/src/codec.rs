//! Instructions to and from their 64 bytes.

use crate::declare::Layout;
use crate::field::both;
use crate::layouts::CollectiveExtension;
use crate::{OPCODES, Op, Update, Wait, WaitMode};

pub const SLOT_BYTES: usize = 64;
pub type Slot = [u8; SLOT_BYTES];

layouts! {
    Header { wait: Wait = both(4, 8), update: Update = both(6, 8), debug: u16 = 2 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    pub op: Op,
    /// A wait and an update that both take a value must take the same one: the slot has room for
    /// only one.
    pub wait: Wait,
    pub update: Update,
    pub debug: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("opcode {0:#04x} has no public layout")]
    UnknownOpcode(u8),
    #[error("the `{field}` field of `{name}` has an unknown value")]
    UnknownValue {
        name: &'static str,
        field: &'static str,
    },
    #[error("byte {byte} of `{name}` has bits ({bits:#04x}) that no known field explains")]
    UnknownBits {
        name: &'static str,
        byte: usize,
        bits: u8,
    },
}

impl From<Op> for Instruction {
    fn from(op: Op) -> Instruction {
        Instruction {
            op,
            wait: Wait::default(),
            update: Update::default(),
            debug: 0,
        }
    }
}

impl Instruction {
    /// `previous` is the opcode of the slot before, which decides how an extension reads.
    pub fn decode(slot: &Slot, previous: u8) -> Result<Instruction, DecodeError> {
        let first =
            Op::ROW_OF_CODE[usize::from(slot[0])].ok_or(DecodeError::UnknownOpcode(slot[0]))?;
        let row = match (previous, slot[0]) {
            (0xd9, 0xda) => Op::CollectiveExtension(CollectiveExtension::default()).row(),
            _ => usize::from(first),
        };
        let name = OPCODES[row].name;
        let unknown = |field| DecodeError::UnknownValue { name, field };
        let mut instruction = Instruction::from(Op::READERS[row](slot).map_err(unknown)?);
        if !instruction.op.is_extension() {
            let Header {
                mut wait,
                mut update,
                debug,
            } = Header::read(slot).map_err(unknown)?;
            if !update.mode.takes_value() {
                update.value = 0;
            } else if wait.mode == WaitMode::None {
                wait.value = 0;
            }
            instruction = Instruction {
                wait,
                update,
                debug,
                ..instruction
            };
        }
        // Whatever does not survive encoding is a bit that no field owns.
        let encoded = instruction.encode();
        if encoded != *slot {
            let byte = (0..SLOT_BYTES)
                .find(|&n| encoded[n] != slot[n])
                .unwrap_or_default();
            return Err(DecodeError::UnknownBits {
                name,
                byte,
                bits: encoded[byte] ^ slot[byte],
            });
        }
        Ok(instruction)
    }

    pub fn encode(&self) -> Slot {
        let mut slot = [0; SLOT_BYTES];
        slot[0] = self.op.opcode().code;
        if !self.op.is_extension() {
            slot[1] = (SLOT_BYTES / 4) as u8;
            self.header().write(&mut slot);
        }
        self.op.write(&mut slot);
        slot
    }

    pub(crate) fn header(&self) -> Header {
        Header {
            wait: self.wait,
            update: self.update,
            debug: self.debug,
        }
    }
}

/// Decodes each whole slot of one engine's stream.
pub fn decode_stream(
    stream: &[u8],
) -> impl ExactSizeIterator<Item = Result<Instruction, DecodeError>> {
    let mut previous = 0;
    stream
        .as_chunks()
        .0
        .iter()
        .map(move |slot| Instruction::decode(slot, std::mem::replace(&mut previous, slot[0])))
}
