//! Carrying out a schedule.

use opentrn_num::simd::Simd;

use crate::Call;
use crate::compose::{Buffer, RankStep, Schedule, Slice, Sum};
use crate::error::Result;
use crate::mail::Mail;
use crate::transport::{Incoming, Outgoing};

pub(crate) struct Buffers<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    pub scratch: &'a mut [u8],
}

impl Buffers<'_> {
    pub fn get(&self, slice: Slice) -> &[u8] {
        match slice.buffer {
            Buffer::Input => &self.input[slice.range()],
            Buffer::Output => &self.output[slice.range()],
            Buffer::Scratch => &self.scratch[slice.range()],
        }
    }

    pub fn get_mut(&mut self, slice: Slice) -> &mut [u8] {
        match slice.buffer {
            Buffer::Input => unreachable!("no schedule writes its input"),
            Buffer::Output => &mut self.output[slice.range()],
            Buffer::Scratch => &mut self.scratch[slice.range()],
        }
    }

    /// Borrows all that a step sends and receives at once. What it receives overlaps nothing else
    /// of the step.
    fn lend(&mut self, step: &RankStep) -> (Vec<Outgoing<'_>>, Vec<Incoming<'_>>) {
        let mut order: Vec<_> = step
            .receives
            .iter()
            .enumerate()
            .filter(|(_, (_, slice))| slice.len > 0)
            .collect();
        order.sort_unstable_by_key(|(_, (_, slice))| slice.start);
        let mut receives = Vec::new();
        let mut gaps = vec![((Buffer::Input as u8, 0), self.input)];
        for (buffer, mut rest) in [
            (Buffer::Output, &mut *self.output),
            (Buffer::Scratch, &mut *self.scratch),
        ] {
            let mut at = 0;
            for &(number, &(peer, slice)) in order
                .iter()
                .filter(|(_, (_, slice))| slice.buffer == buffer)
            {
                let (gap, tail) = rest.split_at_mut(slice.start - at);
                let (piece, tail) = tail.split_at_mut(slice.len);
                gaps.push(((buffer as u8, at), gap));
                receives.push((number, (peer, piece)));
                at = slice.start + slice.len;
                rest = tail;
            }
            gaps.push(((buffer as u8, at), rest));
        }
        receives.sort_unstable_by_key(|&(number, _)| number);
        let sends = step
            .sends
            .iter()
            .filter(|(_, slice)| slice.len > 0)
            .map(|&(peer, slice)| {
                let ((_, at), gap) = gaps[gaps
                    .partition_point(|&(key, _)| key <= (slice.buffer as u8, slice.start))
                    - 1];
                (peer, &gap[slice.start - at..][..slice.len])
            });
        (
            sends.collect(),
            receives.into_iter().map(|(_, receive)| receive).collect(),
        )
    }
}

pub(crate) fn execute(
    mail: &mut Mail,
    call: &Call,
    schedule: &Schedule,
    simd: Simd,
    mut buffers: Buffers,
) -> Result {
    for step in &schedule.steps {
        let (mut sends, mut receives) = buffers.lend(step);
        mail.exchange(&mut sends, &mut receives)?;
        for sum @ Sum { dst, terms } in &step.sums {
            match call.kind.reduction().filter(|_| terms.len() > 1) {
                Some(reduction) => reduction.sum(simd, call.element, sum, &mut buffers),
                None => {
                    buffers.output[dst.range()].copy_from_slice(&buffers.input[terms[0].range()])
                }
            }
        }
    }
    Ok(())
}
