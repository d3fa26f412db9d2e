//! The vendor's status codes, and our fuller account of a failure.

use std::ffi::CStr;

use opentrn_runtime::Fault;
use opentrn_runtime::settings::values::BadSetting;
use opentrn_sim::ErrorKind;

macro_rules! statuses {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        #[allow(dead_code, reason = "some codes tell of faults that only hardware has")]
        pub enum Status { $($variant = $code),* }

        pub fn name(code: u32) -> &'static CStr {
            match code {
                $($code => $name,)*
                _ => c"UNKNOWN STATUS",
            }
        }
    };
}

statuses! {
    Success = 0 c"NRT_SUCCESS",
    Failure = 1 c"NRT_FAILURE",
    Invalid = 2 c"NRT_INVALID",
    InvalidHandle = 3 c"NRT_INVALID_HANDLE",
    Resource = 4 c"NRT_RESOURCE",
    Timeout = 5 c"NRT_TIMEOUT",
    Hardware = 6 c"NRT_HW_ERROR",
    QueueFull = 7 c"NRT_QUEUE_FULL",
    NotEnoughCores = 9 c"NRT_LOAD_NOT_ENOUGH_NC",
    NeffVersion = 10 c"NRT_UNSUPPORTED_NEFF_VERSION",
    HostMemory = 11 c"NRT_FAIL_HOST_MEM_ALLOC",
    Uninitialized = 13 c"NRT_UNINITIALIZED",
    Closed = 14 c"NRT_CLOSED",
    QueueEmpty = 15 c"NRT_QUEUE_EMPTY",
    Unrecoverable = 101 c"NRT_EXEC_UNIT_UNRECOVERABLE",
    BadInput = 1002 c"NRT_EXEC_BAD_INPUT",
    Numerical = 1003 c"NRT_EXEC_COMPLETED_WITH_NUM_ERR",
    CompletedWithError = 1004 c"NRT_EXEC_COMPLETED_WITH_ERR",
    CoreBusy = 1005 c"NRT_EXEC_NC_BUSY",
    OutOfBounds = 1006 c"NRT_EXEC_OOB",
    CollectivePending = 1100 c"NRT_COLL_PENDING",
    CollectiveStuck = 1200 c"NRT_EXEC_HW_ERR_COLLECTIVES",
    HbmFault = 1201 c"NRT_EXEC_HW_ERR_HBM_UE",
    CoreFault = 1202 c"NRT_EXEC_HW_ERR_NC_UE",
    DmaAbort = 1203 c"NRT_EXEC_HW_ERR_DMA_ABORT",
    NotificationOverflow = 1204 c"NRT_EXEC_SW_NQ_OVERFLOW",
    RepairableHbmFault = 1205 c"NRT_EXEC_HW_ERR_REPAIRABLE_HBM_UE",
    NetworkProxy = 1206 c"NRT_NETWORK_PROXY_FAILURE",
}

/// The caller gets the status, and the log gets the message.
#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub message: String,
    /// An answer that a correct program polls for, and so no error in the log.
    pub routine: bool,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl Status {
    pub fn because(self, message: impl ToString) -> Failure {
        Failure {
            status: self,
            message: message.to_string(),
            routine: false,
        }
    }

    pub fn routinely(self, message: impl ToString) -> Failure {
        Failure {
            routine: true,
            ..self.because(message)
        }
    }

    pub fn of<T>(result: &Result<T>) -> Status {
        result
            .as_ref()
            .map_or_else(|failure| failure.status, |_| Status::Success)
    }
}

/// Fails with this status and message unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $status:ident, $($message:tt)*) => {
        if !$holds {
            return Err($crate::status::Status::$status.because(format_args!($($message)*)));
        }
    };
}
pub(crate) use ensure;

pub fn unsupported<T>(what: &str) -> Result<T> {
    Err(Status::Failure.because(format_args!("not supported: {what}")))
}

/// For a variable whose value is bad, or cannot be honoured.
pub fn of_setting(error: opentrn_runtime::Error) -> Failure {
    if error.fault() == Fault::Input {
        Status::Invalid
    } else {
        Status::Failure
    }
    .because(error)
}

/// For a NEFF that cannot be decoded.
pub fn of_load(error: opentrn_runtime::Error) -> Failure {
    if error.fault() == Fault::Internal {
        error.into()
    } else {
        Status::Invalid.because(error)
    }
}

impl From<BadSetting> for Failure {
    fn from(BadSetting(message): BadSetting) -> Failure {
        Status::Invalid.because(message)
    }
}

impl From<opentrn_driver::Error> for Failure {
    fn from(error: opentrn_driver::Error) -> Failure {
        let status = match error {
            opentrn_driver::Error::Setting(_) => Status::Invalid,
            opentrn_driver::Error::Exhausted(_) => Status::Resource,
            opentrn_driver::Error::System(_) => Status::Failure,
        };
        status.because(error)
    }
}

/// For a stop during an execution.
impl From<opentrn_runtime::Error> for Failure {
    fn from(error: opentrn_runtime::Error) -> Failure {
        let status = match (error.stop(), error.fault()) {
            // On a chip, a deadlock shows as a timeout.
            (Some(ErrorKind::Deadlock | ErrorKind::StepLimit), _) => Status::Timeout,
            (Some(ErrorKind::Collective), _) => Status::CollectiveStuck,
            (Some(ErrorKind::OutOfBounds), _) => Status::OutOfBounds,
            // The tensors were checked before, which leaves the host's memory.
            (Some(ErrorKind::BadInput), _) => Status::Resource,
            (_, Fault::Program) => Status::CompletedWithError,
            (_, Fault::Input) => Status::BadInput,
            // The emulator is the hardware here, and no other status says that the runtime itself
            // is at fault.
            (_, Fault::Internal) => Status::Hardware,
            _ => Status::Failure,
        };
        status.because(error)
    }
}
