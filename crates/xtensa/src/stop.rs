//! Why a core did not reach the end of its operator.

use std::fmt;

use crate::bundle::BUNDLES;
use crate::map;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A position in the table of formats.
    Bundle(u8),
    UnknownInstruction,
    /// An instruction or register that belongs to the firmware.
    Privileged,
    /// `syscall` or `simcall`.
    HostCall,
    SharedExclusive(u32),
    Illegal,
    /// `abort`, a failed check, or a breakpoint.
    Abort,
    DivisionByZero,
    NotCode,
    WindowUnderflow,
    StackOverflow,
    Psum(u32),
    Unmapped(u32),
    Unaligned(u32),
    WriteToCode(u32),
    /// The last two give an argument's position among the outputs and inputs together.
    WriteToInput(u16),
    OutsideArgument {
        argument: u16,
        offset: i32,
    },
    StepLimit,
    GivenUp,
}

impl Cause {
    /// Whether a real core might have gone on.
    pub fn is_unsupported(self) -> bool {
        use Cause::*;
        matches!(
            self,
            Bundle(_) | UnknownInstruction | Privileged | HostCall | SharedExclusive(_)
        )
    }

    pub fn is_out_of_bounds(self) -> bool {
        use Cause::*;
        matches!(
            self,
            Psum(_)
                | Unmapped(_)
                | OutsideArgument { .. }
                | WriteToInput(_)
                | StackOverflow
                | NotCode
        )
    }

    /// `argument` gives an argument's name and size.
    pub(crate) fn explain(self, max_steps: u64, argument: impl Fn(u16) -> (String, u64)) -> String {
        match self {
            Cause::Bundle(format) => {
                let bundle = &BUNDLES[usize::from(format)];
                format!(
                    "a vector bundle (format {}, {} bytes), whose layout is not public",
                    bundle.name, bundle.bytes
                )
            }
            Cause::UnknownInstruction => "an instruction with no public encoding".into(),
            Cause::Privileged => "an instruction or register that belongs to the firmware".into(),
            Cause::HostCall => "a call to the host, which operators cannot reach".into(),
            Cause::SharedExclusive(address) => {
                format!("an exclusive access to {address:#x}, which is not private")
            }
            Cause::Illegal => "an `ill` instruction".into(),
            Cause::Abort => "the operator aborted".into(),
            Cause::DivisionByZero => "an integer division by zero".into(),
            Cause::NotCode => "a jump to an address that holds no code".into(),
            Cause::WindowUnderflow => "a `retw` with no `entry` before it".into(),
            Cause::StackOverflow => format!(
                "the stack of {} KiB overflowed",
                (map::STACK_TOP - map::PRIVATE) >> 10
            ),
            Cause::Psum(address) => {
                format!("address {address:#x} is in PSUM, which GPSIMD cannot reach")
            }
            Cause::Unmapped(address) => format!("address {address:#x} is not mapped"),
            Cause::Unaligned(address) => {
                format!("address {address:#x} is not aligned for this access")
            }
            Cause::WriteToCode(address) => format!("a store to {address:#x}, which holds code"),
            Cause::WriteToInput(position) => {
                format!("a store to {}, which is read-only", argument(position).0)
            }
            Cause::OutsideArgument {
                argument: position,
                offset,
            } => {
                let (name, bytes) = argument(position);
                format!("an access at byte {offset} of {name}, which has {bytes} bytes")
            }
            Cause::GivenUp => "the run was stopped from outside".into(),
            Cause::StepLimit => {
                format!("it has not finished after {max_steps} instructions (see --max-steps)")
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Stop {
    pub core: usize,
    pub cause: Cause,
    pub(crate) explanation: String,
    /// The address, with the function and the instruction where they are known.
    pub(crate) place: String,
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}\n  on GPSIMD core {} at {}",
            self.explanation, self.core, self.place
        )
    }
}
