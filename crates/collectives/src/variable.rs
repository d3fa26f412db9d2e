//! The all-to-all whose counts are known only when it runs.

use opentrn_num::simd::Simd;

use crate::compose::{Buffer, Slice, exchange};
use crate::error::{Result, ensure};
use crate::execute::{Buffers, execute};
use crate::{Call, Communicator};

/// What passes between this rank and one other, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    pub send_start: u32,
    pub send_count: u32,
    pub receive_start: u32,
}

impl Communicator {
    /// Takes a portion for each rank of the group, and returns how many elements came from each.
    /// The rest of the output stays as it was.
    pub fn run_variable(
        &self,
        call: &Call,
        portions: &[Portion],
        input: &[u8],
        output: &mut [u8],
    ) -> Result<Vec<u32>> {
        self.guarded(|state| {
            let (call, ..) = self.begin(state, call)?;
            let rank = self.rank();
            let size = call.element.bytes();
            let peers = || call.group.iter().copied();
            let slice = |buffer, start: u32, count: u32| Slice {
                buffer,
                start: start as usize * size,
                len: count as usize * size,
            };
            let sends: Vec<_> = portions
                .iter()
                .map(|p| slice(Buffer::Input, p.send_start, p.send_count))
                .collect();
            for (peer, send) in peers().zip(&sends) {
                check_bounds(format_args!("sends rank {peer}"), *send, size, input.len())?;
            }
            let mut counts: Vec<_> = portions
                .iter()
                .map(|portion| portion.send_count.to_le_bytes())
                .collect();
            let Some(mail) = &mut state.mail else {
                return Ok(counts.into_iter().map(u32::from_le_bytes).collect());
            };

            let words = |buffer| {
                peers().zip(0..).map(move |(peer, n)| {
                    (
                        peer,
                        Slice {
                            buffer,
                            start: 4 * n,
                            len: 4,
                        },
                    )
                })
            };
            let schedule = exchange(rank, words(Buffer::Input), words(Buffer::Output));
            let sent = counts.concat();
            let buffers = Buffers {
                input: &sent,
                output: counts.as_flattened_mut(),
                scratch: &mut [],
            };
            execute(mail, &call, &schedule, Simd::PORTABLE, buffers)?;
            let counts: Vec<_> = counts.into_iter().map(u32::from_le_bytes).collect();

            let arrivals = portions
                .iter()
                .zip(&counts)
                .map(|(p, &count)| slice(Buffer::Output, p.receive_start, count));
            let receives: Vec<_> = peers()
                .zip(arrivals)
                .filter(|(_, slice)| slice.len > 0)
                .collect();
            check_receives(receives.clone(), size, output.len())?;
            let sends = peers().zip(sends).filter(|(_, slice)| slice.len > 0);
            let schedule = exchange(rank, sends, receives.into_iter());
            execute(
                mail,
                &call,
                &schedule,
                Simd::PORTABLE,
                Buffers {
                    input,
                    output,
                    scratch: &mut [],
                },
            )?;
            Ok(counts)
        })
    }
}

fn check_bounds(what: std::fmt::Arguments, slice: Slice, size: usize, bytes: usize) -> Result {
    let start = slice.start / size;
    let end = slice.range().end / size;
    let has = bytes / size;
    ensure!(
        start == end || end <= has,
        Program,
        "this all-to-all {what} elements {start}..{end} of a buffer of {has}"
    );
    Ok(())
}

fn check_receives(mut receives: Vec<(u32, Slice)>, size: usize, bytes: usize) -> Result {
    receives.sort_unstable_by_key(|(_, slice)| slice.start);
    for (n, &(peer, slice)) in receives.iter().enumerate() {
        check_bounds(
            format_args!("receives from rank {peer}"),
            slice,
            size,
            bytes,
        )?;
        if let Some((other, next)) = receives.get(n + 1) {
            let count = slice.len / size;
            let room = (next.start - slice.start) / size;
            ensure!(
                count <= room,
                Program,
                "rank {peer} sends {count} elements, but only {room} fit before rank {other}'s"
            );
        }
    }
    Ok(())
}
