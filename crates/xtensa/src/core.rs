//! One core: its registers, and what each instruction does.

use crate::instruction::{CONSTANTS, Instruction, Op, UNSIGNED_CONSTANTS};
use crate::library::Code;
use crate::memory::{Private, Shared};
use crate::{Cause, map};

/// No stack holds more frames: the Q7's smallest has 32 bytes.
const MAX_WINDOWS: usize = (map::STACK_TOP - map::PRIVATE) as usize / 32;

pub(crate) struct Core {
    pub id: u8,
    pub pc: u32,
    /// The registers of the present window.
    pub a: [u32; 16],
    /// The callers' `a0` to `a7`. The chip spills these to the stack; a program that keeps to the
    /// ABI cannot tell.
    windows: Vec<[u32; 8]>,
    shift: u32,
    flags: u32,
    loop_begin: u32,
    loop_end: u32,
    loop_count: u32,
    thread_pointer: u32,
    exclusive_address: Option<u32>,
    exclusive_stored: u32,
    pub memory: Private,
    pub steps: u64,
    pub halted: bool,
}

impl Core {
    pub fn new(id: u8, pc: u32, memory: Private) -> Core {
        let mut a = [0; 16];
        let windows = Vec::new();
        let exclusive_address = None;
        a[1] = map::STACK_TOP;
        let [
            shift,
            flags,
            loop_begin,
            loop_end,
            loop_count,
            thread_pointer,
            exclusive_stored,
        ] = [0; 7];
        Core {
            id,
            pc,
            a,
            windows,
            shift,
            flags,
            loop_begin,
            loop_end,
            loop_count,
            thread_pointer,
            exclusive_address,
            exclusive_stored,
            memory,
            steps: 0,
            halted: false,
        }
    }

    /// Executes `steps` instructions, or fewer if the core halts. After a stop, `pc` is the
    /// instruction at fault.
    pub fn run(&mut self, code: &Code, shared: &mut Shared, steps: u64) -> Result<(), Cause> {
        let mut pc = self.pc;
        let mut left = steps;
        let instructions = &code.instructions[..];
        let start = code.start;
        let outcome = loop {
            if left == 0 {
                break Ok(());
            }
            let Some(instruction) = instructions.get(pc.wrapping_sub(start) as usize) else {
                break Err(Cause::NotCode);
            };
            left -= 1;
            match self.execute(instruction, pc, shared, steps - left) {
                Ok(next) => pc = next,
                Err(None) => break Ok(()),
                Err(Some(cause)) => break Err(cause),
            }
        };
        self.pc = pc;
        self.steps += steps - left;
        outcome.map_err(|cause| match cause {
            Cause::Unmapped(_) | Cause::Psum(_)
                if (map::SBUF..map::PRIVATE).contains(&self.a[1]) =>
            {
                Cause::StackOverflow
            }
            cause => cause,
        })
    }

    /// Returns the next address. An error without a cause is the end of the program.
    ///
    /// Each arm knows its instruction's length, so that the next fetch never waits for this one's.
    #[inline(always)]
    fn execute(
        &mut self,
        i: &Instruction,
        pc: u32,
        shared: &mut Shared,
        step: u64,
    ) -> Result<u32, Option<Cause>> {
        use Op::*;
        let mut next = pc.wrapping_add(3);
        macro_rules! a {
            ($field:ident) => {
                self.a[usize::from(i.$field & 15)]
            };
        }
        macro_rules! signed {
            ($field:ident) => {
                (a!($field) as i32)
            };
        }
        macro_rules! narrow {
            ($($effect:expr)?) => {{
                $($effect;)?
                next = pc.wrapping_add(2);
            }};
        }
        macro_rules! branch {
            ($taken:expr) => {
                if $taken {
                    return Ok(i.imm);
                }
            };
        }
        macro_rules! move_if {
            ($holds:expr) => {
                a!(r) = if $holds { a!(s) } else { a!(r) }
            };
        }
        macro_rules! load {
            ($bytes:literal, $address:expr) => {
                self.memory
                    .load::<$bytes>($address, shared, (self.id, pc))?
            };
            ($bytes:literal) => {
                load!($bytes, a!(s).wrapping_add(i.imm))
            };
        }
        macro_rules! store {
            ($bytes:literal) => {
                self.memory.store::<$bytes>(
                    a!(s).wrapping_add(i.imm),
                    a!(t),
                    shared,
                    (self.id, pc),
                )?
            };
        }
        macro_rules! flag {
            ($field:ident) => {
                (self.flags >> (i.$field & 15) & 1 == 1)
            };
        }
        let divisor = |value: u32| {
            if value == 0 {
                Err(Cause::DivisionByZero)
            } else {
                Ok(value)
            }
        };
        match i.op {
            Add => a!(r) = a!(s).wrapping_add(a!(t)),
            Addx2 => a!(r) = (a!(s) << 1).wrapping_add(a!(t)),
            Addx4 => a!(r) = (a!(s) << 2).wrapping_add(a!(t)),
            Addx8 => a!(r) = (a!(s) << 3).wrapping_add(a!(t)),
            Sub => a!(r) = a!(s).wrapping_sub(a!(t)),
            Subx2 => a!(r) = (a!(s) << 1).wrapping_sub(a!(t)),
            Subx4 => a!(r) = (a!(s) << 2).wrapping_sub(a!(t)),
            Subx8 => a!(r) = (a!(s) << 3).wrapping_sub(a!(t)),
            And => a!(r) = a!(s) & a!(t),
            Or => a!(r) = a!(s) | a!(t),
            Xor => a!(r) = a!(s) ^ a!(t),
            Neg => a!(r) = a!(t).wrapping_neg(),
            Abs => a!(r) = signed!(t).unsigned_abs(),
            Salt => a!(r) = (signed!(s) < signed!(t)).into(),
            Saltu => a!(r) = (a!(s) < a!(t)).into(),
            Min => a!(r) = signed!(s).min(signed!(t)) as u32,
            Max => a!(r) = signed!(s).max(signed!(t)) as u32,
            Minu => a!(r) = a!(s).min(a!(t)),
            Maxu => a!(r) = a!(s).max(a!(t)),
            Sext => a!(r) = (signed!(s) << (31 - i.imm) >> (31 - i.imm)) as u32,
            Clamps => a!(r) = signed!(s).max(-1 << i.imm).min(!(-1 << i.imm)) as u32,
            Nsa => a!(t) = (signed!(s) ^ signed!(s) >> 31).leading_zeros() - 1,
            Nsau => a!(t) = a!(s).leading_zeros(),
            Extui => a!(r) = a!(t) >> i.s & i.imm,
            Addi | Addmi => a!(t) = a!(s).wrapping_add(i.imm),
            AddiA | MovA => a!(r) = a!(s).wrapping_add(i.imm),
            Movi => a!(t) = i.imm,
            Const16 => a!(t) = a!(t) << 16 | i.imm,
            Moveqz => move_if!(a!(t) == 0),
            Movnez => move_if!(a!(t) != 0),
            Movltz => move_if!(signed!(t) < 0),
            Movgez => move_if!(signed!(t) >= 0),
            Movf => move_if!(!flag!(t)),
            Movt => move_if!(flag!(t)),

            Mull => a!(r) = a!(s).wrapping_mul(a!(t)),
            Muluh => a!(r) = ((u64::from(a!(s)) * u64::from(a!(t))) >> 32) as u32,
            Mulsh => a!(r) = ((i64::from(signed!(s)) * i64::from(signed!(t))) >> 32) as u32,
            Mul16u => a!(r) = (a!(s) & 0xffff) * (a!(t) & 0xffff),
            Mul16s => a!(r) = (i32::from(a!(s) as i16) * i32::from(a!(t) as i16)) as u32,
            Quou => a!(r) = a!(s) / divisor(a!(t))?,
            Remu => a!(r) = a!(s) % divisor(a!(t))?,
            Quos => a!(r) = signed!(s).wrapping_div(divisor(a!(t))? as i32) as u32,
            Rems => a!(r) = signed!(s).wrapping_rem(divisor(a!(t))? as i32) as u32,

            Slli => a!(r) = a!(s).wrapping_shl(i.imm),
            Srai => a!(r) = (signed!(t) >> i.imm) as u32,
            Srli => a!(r) = a!(t) >> i.imm,
            Src => a!(r) = ((u64::from(a!(s)) << 32 | u64::from(a!(t))) >> self.shift) as u32,
            Sll => a!(r) = (u64::from(a!(s)) << 32 >> self.shift) as u32,
            Srl => a!(r) = (u64::from(a!(t)) >> self.shift) as u32,
            Sra => a!(r) = (i64::from(signed!(t)) >> self.shift) as u32,
            Ssr => self.shift = a!(s) & 31,
            Ssl => self.shift = 32 - (a!(s) & 31),
            Ssa8l => self.shift = (a!(s) & 3) << 3,
            Ssa8b => self.shift = 32 - ((a!(s) & 3) << 3),
            Ssai => self.shift = i.imm,

            L8ui => a!(t) = load!(1),
            L16ui => a!(t) = load!(2),
            L16si => a!(t) = load!(2) as i16 as u32,
            L32i | L32ai => a!(t) = load!(4),
            L32r => a!(t) = load!(4, i.imm),
            S8i => store!(1),
            S16i => store!(2),
            S32i | S32ri => store!(4),
            L32ex | S32ex if !Private::holds(a!(s)) => {
                return Err(Some(Cause::SharedExclusive(a!(s))));
            }
            L32ex => (self.exclusive_address, a!(t)) = (Some(a!(s)), load!(4)),
            S32ex => {
                let stores = self.exclusive_address.take() == Some(a!(s));
                if stores {
                    store!(4);
                }
                a!(t) = std::mem::replace(&mut self.exclusive_stored, stores.into());
            }
            Getex => a!(t) = std::mem::replace(&mut self.exclusive_stored, a!(t) & 1),
            Clrex => self.exclusive_address = None,

            Bnone => branch!(a!(s) & a!(t) == 0),
            Bany => branch!(a!(s) & a!(t) != 0),
            Ball => branch!(!a!(s) & a!(t) == 0),
            Bnall => branch!(!a!(s) & a!(t) != 0),
            Beq => branch!(a!(s) == a!(t)),
            Bne => branch!(a!(s) != a!(t)),
            Blt => branch!(signed!(s) < signed!(t)),
            Bge => branch!(signed!(s) >= signed!(t)),
            Bltu => branch!(a!(s) < a!(t)),
            Bgeu => branch!(a!(s) >= a!(t)),
            Bbc => branch!(a!(s).wrapping_shr(a!(t)) & 1 == 0),
            Bbs => branch!(a!(s).wrapping_shr(a!(t)) & 1 == 1),
            Bbci => branch!(a!(s) >> i.t & 1 == 0),
            Bbsi => branch!(a!(s) >> i.t & 1 == 1),
            Beqz => branch!(a!(s) == 0),
            Bnez => branch!(a!(s) != 0),
            Bltz => branch!(signed!(s) < 0),
            Bgez => branch!(signed!(s) >= 0),
            Beqi => branch!(signed!(s) == CONSTANTS[usize::from(i.r & 15)]),
            Bnei => branch!(signed!(s) != CONSTANTS[usize::from(i.r & 15)]),
            Blti => branch!(signed!(s) < CONSTANTS[usize::from(i.r & 15)]),
            Bgei => branch!(signed!(s) >= CONSTANTS[usize::from(i.r & 15)]),
            Bltui => branch!(a!(s) < UNSIGNED_CONSTANTS[usize::from(i.r & 15)]),
            Bgeui => branch!(a!(s) >= UNSIGNED_CONSTANTS[usize::from(i.r & 15)]),
            Bf => branch!(!flag!(s)),
            Bt => branch!(flag!(s)),
            Loop | Loopnez | Loopgtz => {
                self.loop_begin = next;
                self.loop_end = i.imm;
                self.loop_count = a!(s).wrapping_sub(1);
                branch!(i.op == Loopnez && a!(s) == 0 || i.op == Loopgtz && signed!(s) <= 0);
                return Ok(next);
            }

            J => return Ok(i.imm),
            Jx => return Ok(a!(s)),
            Ret | RetN => return Ok(self.a[0]),
            Call0 => return Ok(self.call(0, next, i.imm)),
            Callx0 => return Ok(self.call(0, next, a!(s))),
            Call8 => return Ok(self.call(8, next, i.imm)),
            Callx8 => return Ok(self.call(8, next, a!(s))),
            Entry => a!(s) = self.enter(a!(s).wrapping_sub(i.imm))?,
            Retw | RetwN => return Ok(self.leave()?),
            Movsp => a!(t) = a!(s),

            Andb => self.set_flag(i.r, flag!(s) & flag!(t)),
            Andbc => self.set_flag(i.r, flag!(s) & !flag!(t)),
            Orb => self.set_flag(i.r, flag!(s) | flag!(t)),
            Orbc => self.set_flag(i.r, flag!(s) | !flag!(t)),
            Xorb => self.set_flag(i.r, flag!(s) ^ flag!(t)),
            Any4 | Any8 => self.set_flag(i.t, self.flags & i.imm != 0),
            All4 | All8 => self.set_flag(i.t, self.flags & i.imm == i.imm),

            L32iN => narrow!(a!(t) = load!(4)),
            S32iN => narrow!(store!(4)),
            AddN => narrow!(a!(r) = a!(s).wrapping_add(a!(t))),
            AddiN => narrow!(a!(r) = a!(s).wrapping_add(i.imm)),
            MoviN => narrow!(a!(s) = i.imm),
            MovN => narrow!(a!(t) = a!(s)),
            BeqzN => narrow!(branch!(a!(s) == 0)),
            BnezN => narrow!(branch!(a!(s) != 0)),
            NopN => narrow!(),

            Rsr if i.imm == 0xeb => a!(t) = self.id.into(),
            // The cycle counter counts instructions.
            Rsr if i.imm == 0xea => a!(t) = (self.steps + step) as u32,
            Rsr => a!(t) = *self.special(i.imm)?.0,
            Wsr | Xsr => {
                let value = a!(t);
                let (register, mask) = self.special(i.imm)?;
                let old = std::mem::replace(register, value & mask);
                a!(t) = if i.op == Xsr { old } else { value };
            }
            Rur => a!(r) = self.thread_pointer,
            Wur => self.thread_pointer = a!(t),
            Isync | Rsync | Esync | Dsync | Excw | Memw | Extw | Nop | Ipf | Ihi => {}

            Halt | HaltN => {
                self.halted = true;
                return Err(None);
            }
            Ill | IllN => return Err(Some(Cause::Illegal)),
            Break | BreakN => return Err(Some(Cause::Abort)),
            Syscall | Simcall => return Err(Some(Cause::HostCall)),
            Bundle => return Err(Some(Cause::Bundle(i.imm as u8))),
            Unknown => return Err(Some(Cause::UnknownInstruction)),
            Waiti | Rotw | Setw | Spillw | Tossw | Exit | L32e | S32e | Rer | Wer | Iii | Lict
            | Sict | Licw | Sicw | Rfdo | Lddr | Sddr | Rptlb0 | Pptlb | Wptlb | Rptlb1 => {
                return Err(Some(Cause::Privileged));
            }
        }
        // Only falling through to a loop's end repeats it; a jump there leaves it.
        if next == self.loop_end && self.loop_count != 0 {
            std::hint::cold_path();
            self.loop_count -= 1;
            return Ok(self.loop_begin);
        }
        Ok(next)
    }

    #[inline(always)]
    fn call(&mut self, link: usize, next: u32, target: u32) -> u32 {
        self.a[link] = next;
        target
    }

    /// Turns the window, and passes `stack` on.
    fn enter(&mut self, stack: u32) -> Result<u32, Cause> {
        if self.windows.len() == MAX_WINDOWS {
            return Err(Cause::StackOverflow);
        }
        self.windows.push(std::array::from_fn(|n| self.a[n]));
        self.a.copy_within(8.., 0);
        Ok(stack)
    }

    /// Turns the window back, and gives the address to return to.
    fn leave(&mut self) -> Result<u32, Cause> {
        let caller = self.windows.pop().ok_or(Cause::WindowUnderflow)?;
        self.a.copy_within(..8, 8);
        self.a[..8].copy_from_slice(&caller);
        Ok(self.a[8])
    }

    fn set_flag(&mut self, number: u8, value: bool) {
        self.flags = self.flags & !(1 << number) | u32::from(value) << number;
    }

    /// A special register that programs may write, and the bits that it has.
    fn special(&mut self, number: u32) -> Result<(&mut u32, u32), Cause> {
        Ok(match number {
            0 => (&mut self.loop_begin, !0),
            1 => (&mut self.loop_end, !0),
            2 => (&mut self.loop_count, !0),
            3 => (&mut self.shift, 63),
            4 => (&mut self.flags, 0xffff),
            _ => return Err(Cause::Privileged),
        })
    }
}
