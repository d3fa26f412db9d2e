//! Calls of custom operators, and the manifest of their libraries.

use opentrn_isa::{self as isa, ArgumentKind, layouts};
use opentrn_neff::{GpsimdKernel, HbmWindow, UcodeFunction, UcodeLib};
use opentrn_xtensa::{self as xtensa, Kernels, Site, Storage};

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
        if code.kernel_sizes.is_some() {
            return ops.push(self.kernel_call(code, outputs, inputs));
        }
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

    /// trn3's call, which names a kernel where trn1's counts its payloads, and passes nothing.
    fn kernel_call(&mut self, code: &Operator, outputs: &[Region], inputs: &[Region]) -> isa::Op {
        let views = || outputs.iter().chain(inputs);
        let variables: Vec<u32> = views().map(|view| self.variable(view.buffer)).collect();
        let in_hbm = views()
            .zip(&variables)
            .filter(|(_, variable)| **variable != 0);
        let sizes = in_hbm.map(|(view, _)| view.elements() * bytes_of(view.dtype));
        let addresses = Site::windows(sizes).expect("the verifier has found room");
        let mut windows: Vec<HbmWindow> = Vec::new();
        let mut tensors = Vec::new();
        for ((view, (dtype, shape)), variable) in views().zip(&code.tensors).zip(variables) {
            let elements = shape.iter().product::<u32>();
            let element_bytes = bytes_of(*dtype) as u32;
            let storage = if variable == 0 {
                let address = self.operands.address(view).0;
                Storage::Sbuf {
                    partition: address / isa::Memory::Sbuf.stride(),
                    offset: address % isa::Memory::Sbuf.stride(),
                    partitions: view.partitions.into(),
                    row_elements: elements / u32::from(view.partitions),
                }
            } else {
                let address = addresses[windows.len()];
                windows.push(HbmWindow {
                    address,
                    variable,
                    offset: view.offset as u32,
                    bytes: elements * element_bytes,
                    writable: tensors.len() < outputs.len(),
                });
                Storage::Hbm(address)
            };
            tensors.push(xtensa::Tensor {
                storage,
                dtype: *dtype as u8,
                element_bytes,
                elements,
                shape: std::array::from_fn(|n| shape.get(n).copied().unwrap_or(0)),
            });
        }
        let kernels = &mut self.core.gpsimd_kernels;
        let number = kernels.len();
        let first = kernels.iter().position(|known| known.elf == code.library);
        kernels.push(GpsimdKernel {
            name: format!("{}__s{number}", code.name),
            lib: format!("kernels{}.so", first.unwrap_or(number)),
            elf: code.library.clone(),
            external_lib: None,
            windows,
        });
        self.sites.push(Site {
            operator: code.name.clone(),
            outputs: outputs.len(),
            tensors,
        });
        isa::Op::CustomCall(layouts::CustomCall {
            payloads: number as u16,
            ..Default::default()
        })
    }

    /// Puts the kernels that were listed into their libraries.
    pub(super) fn add_kernels(&mut self) {
        let mut all: Vec<_> = self
            .core
            .gpsimd_kernels
            .iter_mut()
            .zip(&self.sites)
            .collect();
        all.sort_by(|(a, _), (b, _)| a.lib.cmp(&b.lib));
        for calls in all.chunk_by_mut(|(a, _), (b, _)| a.lib == b.lib) {
            let admitted = "`Operator::new` has admitted the library and the name";
            let mut library = Kernels::parse(&calls[0].0.elf).expect(admitted);
            for (kernel, site) in &*calls {
                library.add(kernel.name.clone(), site).expect(admitted);
            }
            let elf = Bytes::from(library.to_bytes());
            calls
                .iter_mut()
                .for_each(|(kernel, _)| kernel.elf = elf.clone());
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
