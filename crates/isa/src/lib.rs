//! Chips, the instruction set, its codec and its text form. Internal: no stability promise.
//!
//! An instruction is one row in `opcodes.rs`, which names a layout in `layouts/` and a class
//! of work. The decoder, encoder, printer, parser, the manual's table, and what the instruction
//! touches and costs all derive from those two declarations.

#[macro_use]
mod declare;

mod chip;
mod codec;
pub mod cost;
mod device_dma;
mod engine;
mod enums;
mod field;
pub mod layouts;
mod opcodes;
mod operand;
mod roles;
pub mod rules;
mod sync;
mod text;
mod types;

pub use chip::{Chip, Generation};
pub use codec::{DecodeError, Instruction, SLOT_BYTES, Slot, decode_stream};
pub use declare::{Evidence, Opcode};
pub use engine::Engine;
pub use enums::*;
pub use field::{Name, Word, parse_integer};
pub use opcodes::{OPCODES, Op};
pub use opentrn_num::fp8::Fp8;
pub use operand::{
    Address, BoundCheck, DmaAddress, Listed, Memory, Pattern, Register, Scalar, Tile,
};
pub use roles::{FieldRole, Operand};
pub use sync::{Update, UpdateMode, Wait, WaitMode};
pub use text::{ParseError, assemble_line, bracketed, disassemble};
