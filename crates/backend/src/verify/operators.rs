//! The rules of custom operators.

use opentrn_isa::Generation;
use opentrn_xtensa::Site;
use opentrn_xtensa::map::trn3;

use super::Checked;
use crate::ir::*;

/// A call names its function in one byte.
const MOST_FUNCTIONS: usize = 256;

pub(super) fn check(
    kernel: &Kernel,
    code: &Operator,
    outputs: &[Region],
    inputs: &[Region],
) -> Checked {
    let described = !code.library.is_empty() && code.tensors.len() == outputs.len() + inputs.len();
    ensure!(described, "`code` must describe each output and input");
    for (view, (dtype, shape)) in outputs.iter().chain(inputs).zip(&code.tensors) {
        ensure!(
            *kernel.space(view) != Space::Psum,
            "an operator cannot reach PSUM"
        );
        ensure!(
            dtype.element(kernel.chip).is_some(),
            "an operator's tensor cannot have a packed type"
        );
        let is_run = matches!(view.dims[..], [] | [Dim { step: 1, .. }]);
        ensure!(
            is_run && view.offset < 1 << 32,
            "an operator's tensor is one run that starts within 4 GiB"
        );
        let row = view.elements() * bytes_of(view.dtype);
        let size = bytes_of(*dtype);
        let bytes = shape.iter().map(|&each| u64::from(each)).product::<u64>() * size;
        let fits = row * u64::from(view.partitions) == bytes
            && row.is_multiple_of(size)
            && view.offset.is_multiple_of(size);
        ensure!(
            fits || bytes == 0,
            "a view does not hold a {dtype} tensor of shape {shape:?}"
        );
    }
    Ok(())
}

pub(super) fn count(kernel: &Kernel) -> Checked {
    let mut distinct = Vec::new();
    for statement in &kernel.statements {
        if let Op::Operator { code, .. } = &statement.op
            && !distinct.contains(&(&code.name, &code.library))
        {
            ensure!(
                distinct.len() < MOST_FUNCTIONS,
                "a program can call at most {MOST_FUNCTIONS} different operators"
            );
            distinct.push((&code.name, &code.library));
        }
    }
    kernels_fit(kernel)
}

/// On trn3 each call is a kernel, and all libraries are loaded at once.
fn kernels_fit(kernel: &Kernel) -> Checked {
    let mut libraries = Vec::new();
    let mut calls = 0;
    let mut code_bytes = 0;
    let mut data_bytes = 0;
    for statement in &kernel.statements {
        let Op::Operator {
            code,
            outputs,
            inputs,
        } = &statement.op
        else {
            continue;
        };
        let Some([library_code, library_data]) = code.kernel_sizes else {
            continue;
        };
        ensure!(
            kernel.chip.generation == Generation::Trn3,
            "the operator {:?} is built for trn3, and this program is for {}; give both one target",
            code.name,
            kernel.chip.name
        );
        if !libraries.contains(&&code.library) {
            libraries.push(&code.library);
            code_bytes += library_code;
            data_bytes += library_data;
        }
        calls += 1;
        code_bytes += Site::code_bytes(code.tensors.len());
        ensure!(
            calls <= MOST_FUNCTIONS
                && code_bytes <= trn3::CODE_BYTES
                && data_bytes <= trn3::DATA_BYTES,
            "trn3 has room for {MOST_FUNCTIONS} calls of operators, in {} bytes of code and {} of \
             data; the first {calls} need {code_bytes} and {data_bytes}",
            trn3::CODE_BYTES,
            trn3::DATA_BYTES
        );
        let views = outputs.iter().chain(inputs);
        let in_hbm = views.filter(|view| *kernel.space(view) != Space::Sbuf);
        ensure!(
            Site::windows(in_hbm.map(|view| view.elements() * bytes_of(view.dtype))).is_some(),
            "on trn3 a call's tensors in HBM must fit in 512 MiB, each at a multiple of 16 MiB"
        );
    }
    Ok(())
}
