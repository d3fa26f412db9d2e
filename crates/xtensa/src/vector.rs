//! The operations on vector registers that the vendor's library uses.
//!
//! A scalar float lies in the first lane of one; writing it clears the others. Alignment registers
//! buffer the ends of unaligned loads and stores. Here those reach memory at once, which a program
//! that primes and flushes as it must cannot tell, so the registers hold nothing.

use crate::Cause;
use crate::core::Core;
use crate::instruction::{Instruction, Op};
use crate::memory::{Shared, Who};

const VECTOR_BYTES: usize = 64;
/// What `const.s` selects.
const FLOAT_CONSTANTS: [f32; 4] = [0.0, 1.0, 2.0, 0.5];

pub(crate) type Vector = [u8; VECTOR_BYTES];

fn from_lane(bits: u32) -> Vector {
    let mut vector = [0; VECTOR_BYTES];
    vector[..4].copy_from_slice(&bits.to_le_bytes());
    vector
}

impl Core {
    fn lane(&self, register: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|n| self.v[register][n]))
    }

    #[inline(never)]
    pub fn execute_vector(
        &mut self,
        i: &Instruction,
        shared: &mut Shared,
        who: Who,
    ) -> Result<(), Cause> {
        use Op::*;
        let [r, s, t] = [i.r, i.s, i.t].map(usize::from);
        let float = |register| f32::from_bits(self.lane(register));
        let from_float = |value: f32| from_lane(value.to_bits());
        let scaled = |value: f64| from_float((value * 0.5f64.powi(i.imm as i32)) as f32);
        let base = self.a[s];
        let address = base.wrapping_add(i.imm);
        let bytes = match i.op {
            LoadPart | StorePart => (self.a[t] as i32).clamp(0, VECTOR_BYTES as i32) as usize,
            _ => VECTOR_BYTES,
        };
        match i.op {
            MoveVector => self.v[r] = self.v[s],
            Rfr => self.a[r] = self.lane(s),
            Wfr => self.v[r] = from_lane(self.a[s]),
            ConstS => self.v[r] = from_float(FLOAT_CONSTANTS[i.imm as usize % 4]),
            AddS => self.v[r] = from_float(float(s) + float(t)),
            CeilS => self.v[r] = from_float(float(s).ceil()),
            FloatS => self.v[r] = scaled((self.lane(s) as i32).into()),
            UfloatS => self.v[r] = scaled(self.lane(s).into()),

            LoadLane => self.v[r] = from_lane(self.memory.load::<4>(address, shared, who)?),
            StoreLane => self.memory.store::<4>(address, self.lane(r), shared, who)?,
            LoadLaneAndStep => {
                self.v[r] = from_lane(self.memory.load::<4>(base, shared, who)?);
                self.a[s] = address;
            }
            StoreLaneAndStep => {
                self.memory.store::<4>(base, self.lane(r), shared, who)?;
                self.a[s] = address;
            }
            LoadVector | StoreVector if !address.is_multiple_of(VECTOR_BYTES as u32) => {
                return Err(Cause::Unaligned(address));
            }
            LoadVector => self.memory.read(address, &mut self.v[r], shared, who)?,
            StoreVector => self.memory.write(address, &self.v[r], shared, who)?,
            LoadUnaligned | LoadPart => {
                self.v[r] = [0; VECTOR_BYTES];
                self.memory
                    .read(base, &mut self.v[r][..bytes], shared, who)?;
                self.a[s] = base.wrapping_add(bytes as u32);
            }
            StoreUnaligned | StorePart => {
                self.memory.write(base, &self.v[r][..bytes], shared, who)?;
                self.a[s] = base.wrapping_add(bytes as u32);
            }
            Prime | Flush | Zalign => {}
            _ => return Err(Cause::Operation),
        }
        Ok(())
    }
}
