//! Calls of custom operators, and the manifest of their libraries.

use opentrn_isa::{self as isa, ArgumentKind, layouts};
use opentrn_neff::{UcodeFunction, UcodeLib};

use super::Declarations;
use crate::ir::*;

const CUSTOM_CALL_OPCODE: u8 = 0x85;
/// The last byte of an address that is a variable's id and an offset.
const VARIABLE_MARK: u32 = 0x10 << 24;

impl Declarations<'_> {
    pub fn operator(
        &mut self,
        code: &Operator,
        outputs: &[Region],
        inputs: &[Region],
        ops: &mut Vec<isa::Op>,
    ) {
        let function = self.function(code);
        let arguments = inputs.len() as u8;
        let payloads = code.tensors.len() as u16;
        ops.push(isa::Op::CustomCall(layouts::CustomCall {
            function,
            arguments,
            payloads,
            ..Default::default()
        }));
        for (view, (dtype, shape)) in outputs.iter().chain(inputs).zip(&code.tensors) {
            let elements = shape.iter().product::<u32>();
            let rows = u32::from(view.partitions);
            let (location, storage) = match self.variable(view.buffer) {
                0 => (
                    1,
                    [
                        self.operands.address(view).0,
                        elements,
                        rows,
                        elements / rows,
                    ],
                ),
                id => (2, [view.offset as u32, VARIABLE_MARK | id, elements, 0]),
            };
            let size = |n: usize| shape.get(n).copied().unwrap_or(0);
            let (shape_kind, shape) = match is_short(shape) {
                true => (0, std::array::from_fn(|n| size(n) as u16)),
                false => (
                    2,
                    std::array::from_fn(|n| (size(n / 2) >> (n % 2 * 16)) as u16),
                ),
            };
            let kind = ArgumentKind::Tensor;
            let dtype = *dtype as u8;
            let payload = layouts::CustomArgument {
                kind,
                location,
                shape_kind,
                dtype,
                count_high: 0,
                shape,
                storage,
            };
            ops.push(isa::Op::CustomArgument(payload));
        }
    }

    /// Lists the operator, once for each of its cores, when it is first needed. Returns its number.
    fn function(&mut self, code: &Operator) -> u8 {
        let entries = &mut self.core.ucode_libs;
        let firsts = || entries.iter().filter(|entry| entry.cpu_id == 0);
        let own = firsts().find(|entry| entry.elf == code.library);
        if let Some(known) = own.and_then(|own| {
            own.functions
                .iter()
                .find(|function| function.name == code.name)
        }) {
            return known.sub_opcode as u8;
        }
        let sub_opcode = firsts().map(|entry| entry.functions.len() as u32).sum();
        if own.is_none() {
            let library = format!("operators{}.elf", firsts().count());
            entries.extend((0..code.cores).map(|cpu_id| UcodeLib {
                library: library.clone(),
                elf: code.library.clone(),
                cpu_id,
                total_cpus: code.cores,
                ulib_to_isa_version: "1.x.x.x".into(),
                ulib_to_ucode_version: "1.x.x.x".into(),
                ..UcodeLib::default()
            }));
        }
        for entry in entries.iter_mut().filter(|entry| entry.elf == code.library) {
            entry.functions.push(UcodeFunction {
                name: code.name.clone(),
                opcode: CUSTOM_CALL_OPCODE,
                sub_opcode,
            });
        }
        sub_opcode as u8
    }
}
