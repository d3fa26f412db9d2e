//! What an instruction does with each field that names SBUF or PSUM.
//!
//! A layout gives each such field a role, which is a method of [`Roles`]. Every role turns its field
//! into the same kind of [`Operand`], so whoever asks what an instruction touches needs to know no
//! opcode.

use crate::{Address, Dtype, Pattern, Scalar, Tile};

/// Microscaled values in one element of memory.
const PACKED: u16 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldRole {
    Read,
    Write,
    /// Reads one value for each partition, before the elements start.
    Scalar,
}

/// The elements that an instruction touches in each of its partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub role: FieldRole,
    pub address: Address,
    pub element_bytes: u8,
    pub pattern: Pattern<4>,
    /// Indices say where its elements lie, and the pattern only how many there are.
    pub is_listed: bool,
}

impl Operand {
    pub fn elements(&self) -> u32 {
        let counts = self.pattern.counts.into_iter();
        counts.map(u32::from).fold(1, u32::saturating_mul)
    }
}

pub(crate) struct Roles<Visit>(pub Visit);

impl<Visit: FnMut(Operand)> Roles<Visit> {
    pub fn reads<const N: usize>(&mut self, tile: Tile<N>, dtype: Dtype) {
        self.visit(FieldRole::Read, tile, dtype);
    }

    pub fn writes<const N: usize>(&mut self, tile: Tile<N>, dtype: Dtype) {
        self.visit(FieldRole::Write, tile, dtype);
    }

    /// The result of a matmul, which is fp32 unless it names a type.
    pub fn sums<const N: usize>(&mut self, tile: Tile<N>, dtype: Dtype) {
        let is_named = dtype != Dtype::Invalid;
        self.writes(tile, if is_named { dtype } else { Dtype::F32 });
    }

    /// `count` microscaled values.
    pub fn reads_packed(&mut self, address: Address, count: u16, step: i8, dtype: Dtype) {
        self.reads(line(address, count / PACKED, step), packing(dtype));
    }

    pub fn writes_packed(&mut self, address: Address, count: u16, step: i8, dtype: Dtype) {
        self.writes(line(address, count / PACKED, step), packing(dtype));
    }

    /// A scalar, which touches memory only if it is a pointer.
    pub fn fetches<Value>(&mut self, scalar: Scalar<Value>) {
        let address = match scalar {
            Scalar::Immediate(_) | Scalar::ValueIn(_) => return,
            Scalar::Pointer(address) => address,
            Scalar::PointerIn(register) => Address::in_register(register),
        };
        self.visit(FieldRole::Scalar, line(address, 1, 1), Dtype::F32);
    }

    /// A field that the layout has room for, and its instruction does not use.
    pub fn ignores<Field>(&mut self, _: Field) {}

    fn visit<const N: usize>(&mut self, role: FieldRole, tile: Tile<N>, dtype: Dtype) {
        let mut operand = Operand {
            role,
            address: tile.address,
            element_bytes: dtype.bytes() as u8,
            pattern: Pattern {
                steps: [1; 4],
                counts: [1; 4],
            },
            is_listed: false,
        };
        if let Some(listed) = tile.listed() {
            operand.address = listed.origin;
            operand.pattern.counts[0] = listed.count;
            operand.is_listed = true;
        } else {
            operand.pattern.steps[..N].copy_from_slice(&tile.pattern.steps);
            operand.pattern.counts[..N].copy_from_slice(&tile.pattern.counts);
        }
        (self.0)(operand);
    }
}

fn line(address: Address, count: u16, step: i8) -> Tile<1> {
    let pattern = Pattern {
        steps: [step.into()],
        counts: [count],
    };
    Tile { address, pattern }
}

/// A type as wide as [`PACKED`] values of a microscaled one.
fn packing(dtype: Dtype) -> Dtype {
    match dtype {
        Dtype::Fp4E2 => Dtype::U16,
        _ => Dtype::U32,
    }
}
