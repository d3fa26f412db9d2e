//! Custom operators: the libraries of a core, the instructions that call them, and their execution.

mod decode;
mod execute;
mod libraries;

use opentrn_neff::HbmWindow;
use opentrn_num::Element;
use opentrn_xtensa::{CORES, Payload};

pub(crate) use self::libraries::{Function, Functions};
use crate::observer::Access;
use crate::variables::Span;

/// A `custom_call` with its `custom_argument`s, or trn3's call of a kernel.
pub(crate) struct Call {
    function: Function,
    outputs: Vec<Argument>,
    inputs: Vec<Argument>,
    scratch: Option<Argument>,
    payloads: Vec<Payload>,
    /// A kernel's, each with its bytes.
    windows: Vec<(HbmWindow, Span)>,
}

struct Argument {
    span: Span,
    element: Element,
    /// The chip's code for `element`.
    dtype: u8,
    /// Zeros follow the last dimension.
    shape: [u32; 8],
    /// `None` in HBM.
    rows: Option<Rows>,
}

#[derive(Clone, Copy)]
struct Rows {
    partition: u32,
    offset: u32,
    count: u32,
    elements: u32,
}

impl Argument {
    fn elements(&self) -> usize {
        self.span.stream.bytes() / self.element.bytes()
    }
}

/// What an observer learns of a custom operator, besides its effects.
#[derive(Clone, Debug)]
pub struct OperatorRun<'a> {
    pub name: &'a str,
    /// The instructions that each GPSIMD core executed.
    pub steps: [u64; CORES],
    /// The call's outputs and then its inputs. trn3's names none.
    pub arguments: Vec<Access>,
    pub races: Vec<CoreRace>,
}

/// Two GPSIMD cores touched the same bytes in one call, and at least one wrote them.
#[derive(Clone, Debug)]
pub struct CoreRace {
    pub access: Access,
    pub sides: [CoreAccess; 2],
}

#[derive(Clone, Debug)]
pub struct CoreAccess {
    pub core: u8,
    pub writes: bool,
    /// The address, the function and the instruction.
    pub code: String,
}
