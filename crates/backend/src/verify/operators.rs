//! The rules of custom operators.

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
    Ok(())
}
