//! One core: its registers, and what each instruction does.

use std::ops::Range;

use crate::bundle::REGISTERS;
use crate::code::Code;
use crate::firmware::Firmware;
use crate::instruction::{CONSTANTS, Instruction, Op, UNSIGNED_CONSTANTS};
use crate::memory::{Private, Shared};
use crate::vector::Vector;
use crate::{Cause, map};

/// No stack holds more frames: the Q7's smallest has 32 bytes.
const MAX_WINDOWS: usize = map::STACK_BYTES as usize / 32;
/// A stack pointer further below its stack than this was not brought there by an overflow.
const MAX_OVERFLOW: u32 = map::PRIVATE - map::SBUF;

pub(crate) struct Core {
    pub id: u8,
    pub pc: u32,
    /// The 16 registers of the present window, and spare ones for bundles.
    pub a: [u32; REGISTERS],
    pub v: Box<[Vector; REGISTERS]>,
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
    pub stack: Range<u32>,
    pub memory: Private,
    /// For a library of the vendor's.
    pub firmware: Option<Box<Firmware>>,
    pub steps: u64,
    pub halted: bool,
}

/// Why an instruction gives no next address.
enum Pause {
    Halt,
    /// It has to be decoded first.
    Pending,
    Stop(Cause),
}

impl From<Cause> for Pause {
    fn from(cause: Cause) -> Pause {
        Pause::Stop(cause)
    }
}

impl Core {
    pub fn new(id: u8, stack: Range<u32>, memory: Private) -> Core {
        Core {
            id,
            pc: 0,
            a: [0; REGISTERS],
            v: Box::new([[0; _]; REGISTERS]),
            windows: Vec::new(),
            shift: 0,
            flags: 0,
            loop_begin: 0,
            loop_end: 0,
            loop_count: 0,
            thread_pointer: 0,
            exclusive_address: None,
            exclusive_stored: 0,
            stack,
            memory,
            firmware: None,
            steps: 0,
            halted: true,
        }
    }

    /// Readies it to run from `pc` on an empty stack, with `arguments` from register `first` on.
    pub fn start(&mut self, pc: u32, first: usize, arguments: &[u32]) {
        self.pc = pc;
        self.a = [0; REGISTERS];
        self.a[1] = self.stack.end;
        self.a[first..][..arguments.len()].copy_from_slice(arguments);
        self.windows.clear();
        self.loop_count = 0;
        self.steps = 0;
        self.halted = false;
    }

    /// Calls a function as firmware does, with `callx8`. The core halts when it returns.
    pub fn start_function(&mut self, function: u32, arguments: &[u32]) {
        self.start(function, 10, arguments);
        self.a[8] = map::RETURN;
    }

    /// Executes `steps` instructions, or fewer if the core halts. After a stop, `pc` is the
    /// instruction at fault.
    pub fn run(&mut self, code: &mut Code, shared: &mut Shared, steps: u64) -> Result<(), Cause> {
        let end = self.steps + steps;
        // An open library ends at `halt`, and has no firmware to return to.
        let has_caller = self.firmware.is_some() || code.is_for_trn3;
        while self.steps < end && !self.halted {
            match self.run_decoded(code, shared, end - self.steps) {
                Ok(()) => {}
                Err(Pause::Halt) => self.halted = true,
                Err(Pause::Pending) => {
                    self.steps -= 1;
                    code.decode(self.pc);
                }
                Err(Pause::Stop(Cause::NotCode)) if has_caller && self.pc == map::RETURN => {
                    self.halted = true
                }
                Err(Pause::Stop(Cause::NotCode)) => self.serve(shared)?,
                Err(Pause::Stop(Cause::Unmapped(_) | Cause::Psum(_) | Cause::WriteToCode(_)))
                    if self.has_overflowed(self.a[1]) =>
                {
                    return Err(Cause::StackOverflow);
                }
                Err(Pause::Stop(cause)) => return Err(cause),
            }
        }
        Ok(())
    }

    fn has_overflowed(&self, stack_pointer: u32) -> bool {
        (1..=MAX_OVERFLOW).contains(&self.stack.start.wrapping_sub(stack_pointer))
    }

    #[inline(never)]
    fn run_decoded(&mut self, code: &Code, shared: &mut Shared, steps: u64) -> Result<(), Pause> {
        let mut pc = self.pc;
        let mut left = steps;
        let instructions = &code.instructions[..];
        let start = code.start;
        let outcome = loop {
            if left == 0 {
                break Ok(());
            }
            let Some(instruction) = instructions.get(pc.wrapping_sub(start) as usize) else {
                break Err(Cause::NotCode.into());
            };
            left -= 1;
            match self.execute::<false>(instruction, (pc, None), code, shared, steps - left) {
                Ok(next) => pc = next,
                Err(exit) => break Err(exit),
            }
        };
        self.pc = pc;
        self.steps += steps - left;
        outcome
    }

    #[inline(never)]
    fn run_sequence(
        &mut self,
        bundle: &Instruction,
        pc: u32,
        code: &Code,
        shared: &mut Shared,
    ) -> Result<u32, Pause> {
        let sequence = &code.sequences[bundle.imm as usize..][..bundle.s.into()];
        let end = pc.wrapping_add(bundle.r.into());
        let mut next = end;
        for (position, instruction) in sequence.iter().enumerate() {
            let end = (position + 1 == sequence.len()).then_some(end);
            next = self.execute::<true>(instruction, (pc, end), code, shared, 0)?;
        }
        Ok(next)
    }

    /// Returns the next address. Of a bundle's instructions only the last gives one, and it is told
    /// the bundle's `end`.
    ///
    /// Each arm knows its instruction's length, so that the next fetch never waits for this one's.
    #[inline(always)]
    fn execute<const IN_BUNDLE: bool>(
        &mut self,
        i: &Instruction,
        (pc, end): (u32, Option<u32>),
        code: &Code,
        shared: &mut Shared,
        step: u64,
    ) -> Result<u32, Pause> {
        use Op::*;
        let mut next = end.unwrap_or(pc.wrapping_add(3));
        macro_rules! a {
            ($field:ident) => {
                self.a[usize::from(i.$field) % REGISTERS]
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
                next = end.unwrap_or(pc.wrapping_add(2));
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
            Add | AddA => a!(r) = a!(s).wrapping_add(a!(t)),
            Addx2 | Addx2A => a!(r) = (a!(s) << 1).wrapping_add(a!(t)),
            Addx4 | Addx4A => a!(r) = (a!(s) << 2).wrapping_add(a!(t)),
            Addx8 | Addx8A => a!(r) = (a!(s) << 3).wrapping_add(a!(t)),
            Sub | SubA => a!(r) = a!(s).wrapping_sub(a!(t)),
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
            Depbits => a!(t) = a!(t) & !(i.imm << i.r) | (a!(s) & i.imm) << i.r,
            Addi | Addmi => a!(t) = a!(s).wrapping_add(i.imm),
            AddiA | AddmiA | MovA => a!(r) = a!(s).wrapping_add(i.imm),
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
            L32ex | S32ex if code.is_for_trn3 => return Err(Cause::Hang.into()),
            L32ex | S32ex if !self.memory.is_own(a!(s)) => {
                return Err(Cause::SharedExclusive(a!(s)).into());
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
            Brdec => {
                a!(s) = a!(s).wrapping_sub(1);
                branch!(a!(s) != 0)
            }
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
            Rsr if i.imm == 0xf8 => a!(t) = self.stack.start,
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

            Rer => a!(t) = self.memory.read_external(a!(s))?,
            Wer => (self.memory).write_external(a!(s), a!(t), shared, (self.id, pc))?,
            QueueDone | QueuePop | QueueWait | QueuePayloads | QueueRead => self.use_queue(i)?,

            MoveVector | Rfr | Wfr | ConstS | AddS | CeilS | FloatS | UfloatS | LoadLane
            | LoadLaneAndStep | StoreLane | StoreLaneAndStep | LoadVector | StoreVector
            | LoadUnaligned | LoadPart | StoreUnaligned | StorePart | Prime | Flush | Zalign => {
                self.execute_vector(i, shared, (self.id, pc))?
            }
            Sequence => return self.run_sequence(i, pc, code, shared),
            Pending => return Err(Pause::Pending),

            Halt | HaltN => return Err(Pause::Halt),
            Ill | IllN => return Err(Cause::Illegal.into()),
            Break | BreakN => return Err(Cause::Abort.into()),
            Syscall | Simcall => return Err(Cause::HostCall.into()),
            Bundle if code.is_for_trn3 => return Err(Cause::NewerBundle.into()),
            Listed => return Err(Cause::Operation.into()),
            Bundle => return Err(Cause::Bundle(i.imm as u8).into()),
            Unknown => return Err(Cause::UnknownInstruction.into()),
            Waiti | Rotw | Setw | Spillw | Tossw | Exit | L32e | S32e | Iii | Lict | Sict
            | Licw | Sicw | Rfdo | Lddr | Sddr | Rptlb0 | Pptlb | Wptlb | Rptlb1 => {
                return Err(Cause::Privileged.into());
            }
        }
        // Only falling through to a loop's end repeats it; a jump there leaves it.
        if next == self.loop_end {
            // Nested, because one joined condition is worked out whole after every instruction.
            std::hint::cold_path();
            if self.loop_count != 0 && (!IN_BUNDLE || end.is_some()) {
                self.loop_count -= 1;
                return Ok(self.loop_begin);
            }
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
        if self.windows.len() == MAX_WINDOWS || self.has_overflowed(stack) {
            return Err(Cause::StackOverflow);
        }
        self.windows.push(std::array::from_fn(|n| self.a[n]));
        self.a.copy_within(8..16, 0);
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
