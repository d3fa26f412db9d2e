//! Custom operators: the libraries of a core, the instructions that call them, and their execution.

mod builtin;
mod decode;
mod execute;
mod libraries;

use std::collections::BTreeSet;

use opentrn_num::Element;
use opentrn_xtensa::CORES;

use self::libraries::Code;
pub(crate) use self::libraries::{Function, Functions};
use crate::decode::CoreCode;
use crate::observer::Access;
use crate::operation::Operation;
use crate::variables::Span;

/// A `custom_call` with its `custom_argument`s.
pub(crate) struct Call {
    function: Function,
    outputs: Vec<Argument>,
    inputs: Vec<Argument>,
    scratch: Option<Argument>,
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

/// The names of the built-in functions that are called.
pub(crate) fn substitutions(cores: &[CoreCode]) -> Vec<String> {
    let names = cores
        .iter()
        .flat_map(|core| &core.operations)
        .filter_map(|operation| match operation {
            Operation::Custom(call) if matches!(call.function.code, Code::Builtin(_)) => {
                Some(&*call.function.name)
            }
            _ => None,
        });
    names
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(String::from)
        .collect()
}

/// What an observer learns of a custom operator, besides its effects.
#[derive(Clone, Debug)]
pub struct OperatorRun<'a> {
    pub name: &'a str,
    /// The instructions that each GPSIMD core executed. Zeros for a built-in function.
    pub steps: [u64; CORES],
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
