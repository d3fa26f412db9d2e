//! Carrying out a collective on this rank's memory.

use opentrn_collectives::{Call, Communicator, Fabric, Kind, Portion};
use opentrn_num::Element;
use smallvec::smallvec;

use crate::Place;
use crate::decode::{Peers, Request, Second};
use crate::emulator::Emulator;
use crate::error::{Result, ensure, error};
use crate::memory::{Cursor, Loop, Region};
use crate::observer::{Access, Flow};
use crate::operation::Window;
use crate::plan::Use;
use crate::variables::{Span, Variables};

/// A request with its ranks known and its bounds checked. Each span lists its chunks one after
/// another.
pub(crate) struct Prepared {
    request: Request,
    group: Vec<u32>,
    pairs: Vec<[u32; 2]>,
    elements: usize,
    src: Option<Span>,
    dst: Option<Span>,
    /// A term; or the counts to send, their offsets, the counts received and perhaps their offsets.
    second: Vec<Span>,
}

impl Prepared {
    /// The two cores of one rank both name a collective on the memory that they share, and mean it
    /// once.
    pub fn is_same(&self, other: &Prepared) -> bool {
        let key = |each: &Prepared| {
            [each.src, each.dst].map(|span| span.map(|span| (span.region, span.stream)))
        };
        (self.request.kind, &self.group, key(self))
            == (other.request.kind, &other.group, key(other))
    }
}

fn elements(window: &Window) -> u128 {
    window.loops.iter().map(|each| each.count as u128).product()
}

/// With one loop cut into `chunks` parts, which become the outermost loop.
fn chunked(
    variables: &Variables,
    window: &Window,
    dimension: usize,
    chunks: usize,
) -> Result<Span> {
    let mut loops = [window.loops[0], window.loops[1], Loop::ONCE];
    let along = window.loops[dimension];
    ensure!(
        along.count.is_multiple_of(chunks),
        Illegal,
        "{} elements do not split evenly among {chunks} ranks; pad them to a multiple of {chunks}",
        along.count
    );
    let fits = elements(window) <= 1 << 40;
    ensure!(
        fits,
        OutOfBounds,
        "{} elements of variable {:?}",
        elements(window),
        variables.name(window.var)
    );
    loops[dimension].count /= chunks;
    loops[2] = Loop {
        count: chunks,
        step: along.step.saturating_mul(loops[dimension].count as isize),
    };
    variables.span(window.var, window.offset, window.run, &loops)
}

type Exchanged<R> = std::result::Result<R, opentrn_collectives::Error>;

impl<'run> Emulator<'run, '_> {
    pub(crate) fn prepare_collective(
        &self,
        core: usize,
        mut request: Request,
        peers: &Communicator,
    ) -> Result<Prepared> {
        let code = &self.program.cores[core];
        let rank = peers.rank();
        let group = |index| code.collectives.group(index, rank, peers.ranks());
        let (group, pairs) = match request.peers {
            Peers::One(peer) => (
                if request.kind == Kind::Send {
                    vec![rank, peer]
                } else {
                    vec![peer, rank]
                },
                vec![],
            ),
            Peers::Group(index) => (group(index)?, vec![]),
            Peers::Ring(index) => {
                let ring = group(index)?;
                let pairs = (0..ring.len())
                    .map(|n| [ring[n], ring[(n + 1) % ring.len()]])
                    .collect();
                (ring, pairs)
            }
            Peers::Pairs(index) => {
                let pairs = code.collectives.pairs(index)?;
                let mut named = pairs.concat();
                named.sort_unstable();
                named.dedup();
                if named.contains(&rank) {
                    (named, pairs.to_vec())
                } else {
                    (vec![rank], vec![])
                }
            }
        };
        let size = group.len();
        let (src_chunks, dst_chunks) = match request.kind {
            Kind::AllGather => (1, size),
            Kind::ReduceScatter(_) => (size, 1),
            Kind::AllToAll => (size, size),
            _ => (1, 1),
        };
        let checked = |window: &Window, chunks| {
            let span = chunked(&code.variables, window, request.dimension, chunks)?;
            let repeats = span.stream.bytes() > self.machine.regions[span.region].len();
            ensure!(
                !repeats,
                Illegal,
                "a collective's operand is longer than the memory that holds it"
            );
            Ok(span)
        };
        let src = checked(&request.src, src_chunks)?;
        let given = src.stream.bytes() / request.element.bytes();
        let result = given / src_chunks * dst_chunks;
        if request.open_ended {
            request.dst.loops[0].count = result;
        }
        let name = request.kind.name();
        let room = elements(&request.dst);
        let fits = request.kind == Kind::AllToAllV || room == result as u128;
        ensure!(
            fits,
            Illegal,
            "this {name} among {size} ranks gives {result} elements, but its destination has {room}"
        );
        let second = match request.second {
            None => vec![],
            Some(Second::Term(term, _)) => {
                ensure!(
                    elements(&term) == given as u128,
                    Illegal,
                    "the two sources differ in length"
                );
                vec![checked(&term, 1)?]
            }
            Some(Second::Counts {
                rows, has_offsets, ..
            }) => {
                let whole = checked(&rows, 1)?;
                let count = 3 + usize::from(has_offsets);
                let fits = whole.stream.runs() == 1 && whole.stream.run >= 4 * size * count;
                ensure!(
                    fits,
                    Illegal,
                    "the counts must be {count} contiguous rows of {size} words"
                );
                let row = |n: usize| {
                    code.variables.span(
                        rows.var,
                        rows.offset + (4 * size * n) as i64,
                        4 * size,
                        &[],
                    )
                };
                (0..count).map(row).collect::<Result<_>>()?
            }
        };
        let dst = Some(checked(&request.dst, dst_chunks)?).filter(|_| request.kind != Kind::Send);
        let src = Some(src).filter(|_| request.kind != Kind::Receive);
        Ok(Prepared {
            request,
            group,
            pairs,
            elements: given,
            src,
            dst,
            second,
        })
    }

    /// `places` are the instructions that started it, one for each core.
    pub(crate) fn collective(
        &mut self,
        prepared: &Prepared,
        places: &[Place],
        peers: &Communicator,
    ) -> Result {
        let Prepared {
            request,
            group,
            pairs,
            elements,
            src,
            dst,
            second,
        } = prepared;
        let place = self.host.running.place;
        let program = self.program;
        let element = request.element;
        let origin = &format!("{place}: {}", program.text(place));
        let fabric = Fabric::new(program.cores[0].chip, program.cores.len());
        let call = Call {
            kind: request.kind,
            group,
            pairs,
            element,
            elements: *elements,
            fabric,
            origin,
        };
        self.tell(|observer| {
            places
                .iter()
                .for_each(|&place| observer.collective(place, &call, peers))
        });
        if self.host.options.registers_only {
            return Ok(());
        }
        src.iter().for_each(|src| self.settle(src, Use::Read));
        second.iter().for_each(|span| self.settle(span, Use::Read));
        let access = |span: &Span, element| Access::of_span(span, element, program.cores.len());
        if let Some(Second::Counts {
            writes_counts,
            has_offsets,
            same_for_all,
            ..
        }) = request.second
        {
            let flags = [writes_counts, has_offsets, same_for_all];
            return self.variable_collective(
                &call,
                peers,
                [src, dst].map(|span| span.expect("it has both")),
                second,
                flags,
            );
        }
        let effects = |emulator: &Self| {
            let reads = src
                .iter()
                .chain(second)
                .map(|span| (access(span, element), Flow::Each))
                .collect();
            let write = dst.as_ref().map(|span| access(span, element));
            // Only in an all-reduce does each element of the result depend on this rank's own.
            match request.kind {
                Kind::AllReduce(_) => smallvec![emulator.effect(reads, write)],
                _ => smallvec![
                    emulator.effect(reads, None),
                    emulator.effect(smallvec![], write)
                ],
            }
        };
        dst.iter()
            .filter(|dst| dst.stream.bytes() > 0)
            .try_for_each(|dst| self.prepare_update(dst))?;
        self.watched(effects, |emulator| {
            let mut staged = None;
            if let (Some(src), Some(Second::Term(_, reduction))) = (src, request.second) {
                reduction.apply(
                    emulator.host.simd,
                    element,
                    staged.insert(emulator.gather(src)),
                    &emulator.gather(&second[0]),
                );
            }
            emulator.lend(*src, staged, *dst, |input, output| {
                peers.run(&call, emulator.host.simd, input, output)
            })
        })
    }

    fn variable_collective(
        &mut self,
        call: &Call,
        peers: &Communicator,
        [src, dst]: [Span; 2],
        rows: &[Span],
        [writes_counts, has_offsets, same_for_all]: [bool; 3],
    ) -> Result {
        let size = call.group.len();
        let cores = self.program.cores.len();
        let bytes = call.element.bytes();
        let contiguous = [src, dst].iter().all(|span| span.stream.runs() == 1);
        ensure!(
            contiguous,
            Unsupported,
            "a variable all-to-all whose buffers are not contiguous"
        );
        let mut words = |row: Span, used: usize| -> Vec<u32> {
            let row = part(row, 0, 4 * used);
            let _ = self.watched(|emulator| emulator.effects_of_address(&row), |_| Ok(()));
            self.gather(&row)
                .as_chunks()
                .0
                .iter()
                .map(|&word| u32::from_le_bytes(word))
                .cycle()
                .take(size)
                .collect()
        };
        let [counts, starts] =
            [rows[0], rows[1]].map(|row| words(row, if same_for_all { 1 } else { size }));
        let slot = u32::try_from(dst.stream.bytes() / bytes / size).unwrap_or(u32::MAX);
        let places = if has_offsets {
            words(rows[3], size)
        } else {
            (0..size as u32).map(|n| n.saturating_mul(slot)).collect()
        };
        let portion = |n: usize| Portion {
            send_start: starts[n],
            send_count: counts[n],
            receive_start: places[n],
        };
        let portions: Vec<_> = (0..size).map(portion).collect();
        self.prepare_update(&dst)?;
        let received = self.lend(Some(src), None, Some(dst), |input, output| {
            peers.run_variable(call, &portions, input, output)
        })?;

        // Only now is it known which bytes were touched.
        let piece = |span: Span, start: u32, count: u32| {
            let within = (start as usize + count as usize) * bytes <= span.stream.run;
            (count > 0 && within).then(|| {
                Access::of_span(
                    &part(span, start as usize * bytes, count as usize * bytes),
                    call.element,
                    cores,
                )
            })
        };
        let effects = |emulator: &Self| {
            let reads = portions
                .iter()
                .filter_map(|p| piece(src, p.send_start, p.send_count));
            let writes = places
                .iter()
                .zip(&received)
                .filter_map(|(&start, &count)| piece(dst, start, count));
            let writes =
                writes.chain(writes_counts.then(|| Access::of_span(&rows[2], Element::U32, cores)));
            let reads = reads.map(|read| emulator.effect(smallvec![(read, Flow::All)], None));
            reads
                .chain(writes.map(|write| emulator.effect(smallvec![], Some(write))))
                .collect()
        };
        self.watched(effects, |emulator| {
            if writes_counts {
                emulator.prepare_update(&rows[2])?;
                emulator.scatter(
                    &Vec::from_iter(received.iter().flat_map(|count| count.to_le_bytes())),
                    &rows[2],
                );
            }
            Ok(())
        })
    }

    /// A collective that fails, or one of varying counts, leaves some bytes as they are.
    fn prepare_update(&mut self, span: &Span) -> Result {
        self.prepare_write(span)?;
        self.settle(span, Use::Update);
        Ok(())
    }

    fn gather(&self, span: &Span) -> Vec<u8> {
        let mut bytes = vec![0; span.stream.bytes()];
        let mut from = Cursor::new(self.machine.regions[span.region], span.stream);
        from.copy_to(
            &mut Cursor::over(Region::exclusive(&mut bytes)),
            span.stream.bytes(),
        );
        bytes
    }

    fn scatter(&self, bytes: &[u8], span: &Span) {
        Cursor::over(Region::shared(bytes)).copy_to(
            &mut Cursor::new(self.machine.regions[span.region], span.stream),
            bytes.len(),
        );
    }

    /// Gives `work` both operands as plain bytes: the memory itself where it is contiguous and they
    /// do not overlap.
    fn lend<R>(
        &self,
        src: Option<Span>,
        staged: Option<Vec<u8>>,
        dst: Option<Span>,
        work: impl FnOnce(&[u8], &mut [u8]) -> Exchanged<R> + Send,
    ) -> Result<R> {
        let [src, dst] = [src, dst].map(|span| span.filter(|span| span.stream.bytes() > 0));
        let contiguous = |span: Span| {
            let region = self.machine.regions[span.region];
            (span.stream.runs() == 1).then(|| region.part(span.stream.start, span.stream.run))
        };
        let target = dst.and_then(contiguous);
        let in_place = src.and_then(contiguous).filter(|source| {
            staged.is_none() && target.is_none_or(|target| !target.overlaps(*source))
        });
        let gathered = match (staged, src) {
            (Some(staged), _) => staged,
            (None, Some(src)) if in_place.is_none() => self.gather(&src),
            _ => Vec::new(),
        };
        let source = in_place.unwrap_or(Region::shared(&gathered));
        let outcome = match (dst, target) {
            (_, Some(target)) => source.read_and_write(target, work),
            (None, None) => source.read(0, source.len(), |input| work(input, &mut [])),
            (Some(dst), None) => {
                let mut output = vec![0; dst.stream.bytes()];
                source
                    .read(0, source.len(), |input| work(input, &mut output))
                    .inspect(|_| self.scatter(&output, &dst))
            }
        };
        outcome.map_err(|cause| match cause.kind {
            opentrn_collectives::ErrorKind::Input => error!(BadInput, "{cause}"),
            opentrn_collectives::ErrorKind::Unsupported => error!(Unsupported, "{cause}"),
            _ => error!(Collective, "{cause}"),
        })
    }
}

/// Some bytes of a contiguous span.
fn part(mut span: Span, start: usize, len: usize) -> Span {
    span.stream.start += start;
    span.stream.run = len;
    span
}
