//! Executing on memory that C or Python owns, where buffers may overlap.
#![allow(unsafe_code, reason = "buffers come through a foreign interface")]

use std::ops::Range;

use crate::{Error, Execution, Model, Options};

fn addresses(buffer: *const [u8]) -> Range<usize> {
    buffer.addr()..buffer.addr() + buffer.len()
}

/// # Safety
/// The buffer is empty or readable, and nothing writes it while the slice lives.
unsafe fn slice<'a>(buffer: *const [u8]) -> &'a [u8] {
    if buffer.is_empty() {
        &[]
    } else {
        // SAFETY: the caller's promise.
        unsafe { &*buffer }
    }
}

impl Model {
    /// As [`Model::execute`], but buffers may overlap: the program sees its inputs as they were at
    /// the start. An aliased output at its input's address is updated with no copy. For opentrn's
    /// own crates.
    ///
    /// # Safety
    /// Every buffer is valid for the whole call, and no other thread writes any of them or reads an
    /// output.
    #[doc(hidden)]
    pub unsafe fn execute_foreign(
        &self,
        inputs: &[*const [u8]],
        outputs: &[*mut [u8]],
        options: &Options,
    ) -> Result<Execution, Error> {
        // The outputs that are written where they lie: disjoint, in order of address. The rest go
        // through a copy.
        let mut order: Vec<usize> = (0..outputs.len())
            .filter(|&n| !outputs[n].is_empty())
            .collect();
        order.sort_by_key(|&n| outputs[n].addr());
        let mut written: Vec<Range<usize>> = Vec::with_capacity(order.len());
        let mut output_copies: Vec<Option<Vec<u8>>> = outputs
            .iter()
            .map(|out| out.is_empty().then(Vec::new))
            .collect();
        for n in order {
            let range = addresses(outputs[n]);
            if written.last().is_some_and(|last| range.start < last.end) {
                // SAFETY: the caller's promise.
                output_copies[n] = Some(unsafe { slice(outputs[n]) }.to_vec());
            } else {
                written.push(range);
            }
        }

        let mut input_copies: Vec<Option<Vec<u8>>> = vec![None; inputs.len()];
        for (spec, &output) in self.outputs().iter().zip(outputs) {
            let in_place = |&n: &usize| {
                inputs
                    .get(n)
                    .is_some_and(|&input| addresses(input) == addresses(output))
            };
            spec.alias
                .filter(in_place)
                .into_iter()
                .for_each(|n| input_copies[n] = Some(Vec::new()));
        }
        for (&input, copy) in inputs.iter().zip(&mut input_copies) {
            let range = addresses(input);
            let next = written.get(written.partition_point(|output| output.end <= range.start));
            if copy.is_none() && next.is_some_and(|output| output.start < range.end) {
                // SAFETY: the caller's promise.
                *copy = Some(unsafe { slice(input) }.to_vec());
            }
        }

        // SAFETY: an input that is not copied overlaps no output that is written in place.
        let read = inputs
            .iter()
            .zip(&input_copies)
            .map(|(&at, copy)| copy.as_deref().unwrap_or_else(|| unsafe { slice(at) }));
        let write = outputs
            .iter()
            .zip(&mut output_copies)
            .map(|(&at, copy)| match copy {
                Some(copy) => &mut copy[..],
                // SAFETY: these are not empty, and are disjoint from each other and from every
                // input slice.
                None => unsafe { &mut *at },
            });
        let execution = self.execute(
            &read.collect::<Vec<_>>(),
            &mut write.collect::<Vec<_>>(),
            options,
        )?;
        for (&output, copy) in outputs.iter().zip(&output_copies) {
            if let Some(copy) = copy.as_ref().filter(|copy| !copy.is_empty()) {
                // SAFETY: the slices above are gone, and the copy has the output's length.
                unsafe { &mut *output }.copy_from_slice(copy);
            }
        }
        Ok(execution)
    }
}
