//! From a `custom_call` and its payloads to a checked call.

use opentrn_isa::layouts::{CustomArgument, CustomCall};
use opentrn_isa::{Address, ArgumentKind, Dtype, Engine, Instruction, Memory, Op, WaitMode};
use opentrn_neff::HbmWindow;

use super::{Argument, Call, Functions, Rows};
use crate::decode::Decoder;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::Loop;
use crate::variables::Span;

const IN_SBUF: u8 = 1;
const IN_HBM: u8 = 2;
const EIGHT_SHORT_DIMENSIONS: u8 = 0;
const FOUR_LONG_DIMENSIONS: u8 = 2;
/// The last byte of an address that is a variable's id and an offset.
const VARIABLE_MARK: u32 = 0x10;

impl Decoder<'_> {
    /// `following` are the instructions after the call.
    pub(crate) fn custom_call(
        &self,
        call: &CustomCall,
        following: &[Instruction],
        known: &Functions,
    ) -> Result<Call> {
        ensure!(
            self.engine == Engine::Pool,
            Illegal,
            "the {} engine has no `custom_call`",
            self.engine
        );
        if known.is_kernel_call(following) {
            return self.kernel_call(call.payloads as u8, known);
        }
        let function = known.get(call.function)?;
        self.relies.on(function.rule);
        let mut payloads = (0..usize::from(call.payloads)).map(|n| match following.get(n) {
            Some(Instruction {
                op: Op::CustomArgument(payload),
                wait,
                ..
            }) => {
                ensure!(
                    wait.mode == WaitMode::None,
                    Unsupported,
                    "a `custom_argument` that waits"
                );
                Ok(payload)
            }
            _ => Err(error!(
                Illegal,
                "{n} `custom_argument`s follow this call, not {}", call.payloads
            )),
        });
        // An array counts as one argument, and its tensors follow it.
        let mut groups: Vec<Vec<Argument>> = Vec::new();
        while let Some(payload) = payloads.next().transpose()? {
            groups.push(match payload.kind {
                ArgumentKind::Array => {
                    self.relies.on(Rule::OperatorArguments);
                    let count = [
                        payload.location,
                        payload.shape_kind,
                        payload.dtype,
                        payload.count_high,
                    ];
                    let count = u32::from_le_bytes(count) as usize;
                    ensure!(
                        count <= payloads.len(),
                        Illegal,
                        "an array of {count} tensors passes the call's end"
                    );
                    payloads
                        .by_ref()
                        .take(count)
                        .map(|payload| self.argument(payload?))
                        .collect::<Result<_>>()?
                }
                _ => vec![self.argument(payload)?],
            });
        }
        let outputs = groups.len().checked_sub(call.arguments.into());
        let outputs = outputs.ok_or_else(|| {
            error!(
                Illegal,
                "{} arguments in {} payloads",
                call.arguments,
                groups.len()
            )
        })?;
        let inputs = groups.split_off(outputs).into_iter().flatten().collect();
        let scratch = call.has_scratch.then(|| {
            let rows = call.scratch_partitions;
            let bytes = call.scratch_bytes;
            let shape = [rows.into(), bytes, 0, 0, 0, 0, 0, 0];
            self.relies.on(Rule::OperatorArguments);
            self.in_partitions(call.scratch, (rows, bytes), Dtype::U8, shape)
        });
        let outputs = groups.into_iter().flatten().collect();
        let payloads = following.iter().take(call.payloads.into());
        Ok(Call {
            function,
            outputs,
            inputs,
            scratch: scratch.transpose()?,
            payloads: payloads.map(Instruction::encode).collect(),
            windows: Vec::new(),
        })
    }

    fn kernel_call(&self, number: u8, known: &Functions) -> Result<Call> {
        let (function, windows) = known.kernel(number)?;
        self.relies.on(function.rule);
        let open = |&window: &HbmWindow| {
            let span = self.in_hbm(window.variable, window.offset, window.bytes as usize)?;
            Ok((window, span))
        };
        Ok(Call {
            function,
            outputs: Vec::new(),
            inputs: Vec::new(),
            scratch: None,
            payloads: Vec::new(),
            windows: windows.iter().map(open).collect::<Result<_>>()?,
        })
    }

    fn in_hbm(&self, variable: u32, offset: u32, bytes: usize) -> Result<Span> {
        let variable = self.variables.by_id(variable)?;
        let span = self.variables.span(variable, offset.into(), bytes, &[])?;
        ensure!(
            span.columns.is_none(),
            Illegal,
            "a tensor in HBM names a variable in SBUF"
        );
        Ok(span)
    }

    fn argument(&self, payload: &CustomArgument) -> Result<Argument> {
        ensure!(
            payload.kind == ArgumentKind::Tensor,
            Illegal,
            "a tensor must stand where this `custom_argument` is"
        );
        let dtype = Dtype::ALL
            .iter()
            .copied()
            .find(|dtype| *dtype as u8 == payload.dtype);
        let dtype =
            dtype.ok_or_else(|| error!(Illegal, "no type has the code {}", payload.dtype))?;
        let half = |n: usize| payload.shape.get(n).map_or(0, |&half| u32::from(half));
        let shape: [u32; 8] = match payload.shape_kind {
            EIGHT_SHORT_DIMENSIONS => std::array::from_fn(half),
            FOUR_LONG_DIMENSIONS => std::array::from_fn(|n| half(2 * n) | half(2 * n + 1) << 16),
            kind => {
                return Err(error!(
                    Unsupported,
                    "a custom operator's tensor whose shape is of kind {kind}"
                ));
            }
        };
        let argument = match (payload.location, payload.storage) {
            (IN_SBUF, [address, _, partitions, row_elements]) => {
                self.relies
                    .on_if(partitions as u8 != 1, Rule::OperatorArguments);
                self.in_partitions(
                    Address(address),
                    (partitions as u8, row_elements),
                    dtype,
                    shape,
                )?
            }
            (IN_HBM, [offset, variable, elements, _]) => {
                ensure!(
                    variable >> 24 == VARIABLE_MARK,
                    Unsupported,
                    "the address form {variable:#010x}{offset:08x}"
                );
                self.relies.on(Rule::OperatorArguments);
                let element = self.element(dtype)?;
                let span = self.in_hbm(
                    variable & 0xff_ffff,
                    offset,
                    elements as usize * element.bytes(),
                )?;
                Argument {
                    span,
                    element,
                    dtype: payload.dtype,
                    shape,
                    rows: None,
                }
            }
            (location, _) => {
                return Err(error!(
                    Illegal,
                    "a tensor is in SBUF (1) or HBM (2), not in {location}"
                ));
            }
        };
        let dimensions = &shape[..shape
            .iter()
            .rposition(|&size| size != 0)
            .map_or(0, |last| last + 1)];
        let shaped = dimensions
            .iter()
            .fold(1usize, |all, &size| all.saturating_mul(size as usize));
        let stored = argument.elements();
        ensure!(
            stored == shaped || stored == 0,
            Illegal,
            "a tensor of shape {dimensions:?} has {stored} elements"
        );
        Ok(argument)
    }

    fn in_partitions(
        &self,
        address: Address,
        (count, elements): (u8, u32),
        dtype: Dtype,
        shape: [u32; 8],
    ) -> Result<Argument> {
        ensure!(
            address.register().is_none(),
            Unsupported,
            "a custom operator's tensor whose address is in a register"
        );
        let element = self.element(dtype)?;
        let (memory, partition, offset) = self.locate(address)?;
        ensure!(memory == Memory::Sbuf, Illegal, "GpSimd cannot reach PSUM");
        let aligned = (offset as usize).is_multiple_of(element.bytes());
        ensure!(
            aligned,
            Illegal,
            "offset {offset:#x} of SBUF is not aligned for `{dtype}`"
        );
        let down = Loop {
            count: count.into(),
            step: Memory::Sbuf.stride() as isize,
        };
        let span = self.variables.span(
            self.variables.sbuf(),
            address.0.into(),
            elements as usize * element.bytes(),
            &[down],
        )?;
        let rows = Rows {
            partition,
            offset,
            count: count.into(),
            elements,
        };
        Ok(Argument {
            span,
            element,
            dtype: dtype as u8,
            shape,
            rows: Some(rows),
        })
    }
}
