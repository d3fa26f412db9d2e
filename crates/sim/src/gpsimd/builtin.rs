//! The vendor's built-in sort and merge, whose own code is in vector bundles and cannot be run.
//!
//! Their meaning is read off programs that call them. Each works on the rows of a `[2, rows,
//! length]` tensor, values and then their indices as floats. A sort leaves eight sorted runs in
//! each row, and merges of 8, 4 and 2 runs join them in pairs. Values ascend in IEEE total order,
//! and equal ones keep their order.

use opentrn_num::Element;
use opentrn_xtensa::CORES;

use super::{Argument, Call};
use crate::error::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Builtin {
    /// Into this many runs, from values, indices and the two settings.
    Sort(usize),
    /// From the last result, its number of runs, and the two settings.
    Merge,
}

/// The only settings that any known program passes. They are an axis and a direction, but which is
/// which is unknown.
const ASCENDING_LAST_AXIS: [i32; 2] = [0, 1];

impl Builtin {
    pub fn named(name: &str) -> Option<Builtin> {
        match name {
            "sort_singlecore_compute" | "sort_multicore_compute" => Some(Builtin::Sort(1)),
            "partial_sort_multicore_compute" => Some(Builtin::Sort(CORES)),
            "partial_merge_multicore_compute" => Some(Builtin::Merge),
            _ => None,
        }
    }

    pub fn check(self, call: &Call) -> Result {
        let name = &call.function.name;
        let outputs = call.outputs.len();
        let inputs = call.inputs.len();
        ensure!(
            (outputs, inputs) == (1, 4),
            Illegal,
            "{name} has 1 output and 4 inputs, not {outputs} and {inputs}"
        );
        let result = &call.outputs[0];
        let shape = call.outputs[0].shape;
        let paired = matches!(shape, [2, (1..), (1..), 0, 0, 0, 0, 0]) && result.elements() > 0;
        ensure!(
            paired,
            Illegal,
            "the result of {name} must have the shape [2, rows, length]"
        );
        let values = [result, &call.inputs[0]];
        ensure!(
            values.iter().all(|each| each.element == Element::F32),
            Unsupported,
            "{name} of values other than f32"
        );
        let all = result.elements();
        let half = result.elements() / 2;
        let sizes = if self == Builtin::Merge {
            [all, 1, 1, 1]
        } else {
            [half, half, 1, 1]
        };
        let given: Vec<_> = call.inputs.iter().map(Argument::elements).collect();
        ensure!(
            given == sizes,
            Illegal,
            "the inputs of {name} must have {sizes:?} elements, not {given:?}"
        );
        let integers = call.inputs[1..]
            .iter()
            .all(|each| matches!(each.element, Element::I32 | Element::U32));
        ensure!(
            integers,
            Unsupported,
            "{name} with indices or settings other than 32-bit integers"
        );
        Ok(())
    }

    /// Takes and gives the bits of the elements.
    pub fn compute(self, call: &Call, inputs: &[Vec<u32>]) -> Result<Vec<u32>> {
        let name = &call.function.name;
        let settings = [inputs[2][0] as i32, inputs[3][0] as i32];
        ensure!(
            settings == ASCENDING_LAST_AXIS,
            Unsupported,
            "{name} with the settings {settings:?}; only [0, 1] is known"
        );
        let half = call.outputs[0].elements() / 2;
        let (runs, indices): (usize, Vec<u32>) = match self {
            Builtin::Sort(runs) => (
                runs,
                inputs[1]
                    .iter()
                    .map(|&index| (index as i32 as f32).to_bits())
                    .collect(),
            ),
            Builtin::Merge => {
                let runs = inputs[1][0];
                ensure!(
                    matches!(runs, 2 | 4 | 8),
                    Unsupported,
                    "{name} of {} runs, not 2, 4 or 8",
                    runs as i32
                );
                (runs as usize / 2, inputs[0][half..].to_vec())
            }
        };
        let mut pairs: Vec<(u32, u32)> = inputs[0].iter().copied().zip(indices).collect();
        let length = call.outputs[0].shape[2] as usize;
        let run = length.div_ceil(CORES) * (CORES / runs);
        for part in pairs.chunks_mut(length).flat_map(|row| row.chunks_mut(run)) {
            part.sort_by(|a, b| f32::from_bits(a.0).total_cmp(&f32::from_bits(b.0)));
        }
        Ok(pairs
            .iter()
            .map(|pair| pair.0)
            .chain(pairs.iter().map(|pair| pair.1))
            .collect())
    }
}
