//! Why a core did not reach the end of its operator.

use std::fmt;

use crate::allowance::BYTES_IN_A_STEP;
use crate::bundle::FORMATS;
use crate::map;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A position in the table of formats.
    Bundle(u8),
    /// A bundle with an operation that is decoded, but not executed.
    Operation,
    /// Any bundle on trn3, whose encodings differ.
    NewerBundle,
    UnknownInstruction,
    /// An instruction or register that belongs to the firmware.
    Privileged,
    /// `syscall` or `simcall`.
    HostCall,
    /// A function of the firmware, by its number.
    Service(u32),
    /// A register of a DMA engine, used in another way than the known one.
    Device(u32),
    /// A vendor's library that does not start as the known ones do.
    NoStart,
    /// A vendor's library that did not register the function.
    NoOperator,
    SharedExclusive(u32),
    /// An exclusive access on trn3.
    Hang,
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
            Bundle(_)
                | Operation
                | NewerBundle
                | UnknownInstruction
                | Privileged
                | HostCall
                | Service(_)
                | Device(_)
                | NoStart
                | SharedExclusive(_)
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
    pub(crate) fn explain(
        self,
        max_steps: u64,
        stack_bytes: usize,
        argument: impl Fn(u16) -> (String, u64),
    ) -> String {
        match self {
            Cause::Bundle(format) => {
                let bundle = &FORMATS[usize::from(format)];
                format!(
                    "a bundle (format {}, {} bytes) whose encoding is not known",
                    bundle.name, bundle.bytes
                )
            }
            Cause::Operation => "a bundle with a vector operation that is not executed".into(),
            Cause::NewerBundle => "a bundle, and trn3's encodings of them are not known".into(),
            Cause::Service(number) => format!("a call of the firmware's function {number}"),
            Cause::Device(address) => format!("this use of the DMA register at {address:#x}"),
            Cause::NoStart => "a library that does not start as the vendor's do, and that \
                               `opentrn custom-op build` did not build"
                .into(),
            Cause::NoOperator => "the library has no function of this name".into(),
            Cause::Hang => "an exclusive access, which hangs trn3's cores".into(),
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
            Cause::StackOverflow => format!("the stack of {} KiB overflowed", stack_bytes >> 10),
            Cause::Psum(address) => {
                format!("address {address:#x} is in PSUM, which GpSimd cannot reach")
            }
            Cause::Unmapped(address) => format!("address {address:#x} is not mapped"),
            Cause::Unaligned(address) => {
                format!("address {address:#x} is not aligned for this access")
            }
            Cause::WriteToCode(address) if map::trn3::FIRMWARE_DATA.contains(&address) => {
                format!("a store to {address:#x}, which holds the firmware's data")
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
                format!(
                    "it has not finished after {max_steps} instructions, counting one for each \
                     {BYTES_IN_A_STEP} bytes that it copied (see --max-steps)"
                )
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
            "{}\n  on GpSimd core {} at {}",
            self.explanation, self.core, self.place
        )
    }
}
