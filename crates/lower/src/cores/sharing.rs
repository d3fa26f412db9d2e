//! Gives each core its steps, and finds the buffers that both must reach.
//!
//! A temporary is private, and each core has one of its own, unless a core reads bytes that only
//! the other writes. The test ignores the order of the steps, so it holds for loops too. An output
//! is shared if both cores reach it. Afterwards, no step has a byte of a shared buffer that one
//! core writes and the other reaches, apart from a kernel of two cores, which sees to that itself.
//!
//! A window stays a window. If the second core reaches one that is written, what lies under it is
//! shared.

use std::borrow::Cow;

use index_vec::index_vec;
use opentrn_backend::ir::{Chip, SharedId, Space};

use super::footprint::Trail;
use super::halve::{Piece, Use, pieces};
use super::price::fits_on_chip;
use super::{Choice, Split};
use crate::nest::{Buffer, Home, NestBufferId, PerBuffer, Program, ProgramStep, SharedHome, Store};

/// A core's program while its steps are still in line with the other's.
pub struct CoreProgram {
    /// With no steps.
    pub program: Program,
    /// `None` where only the other core has one.
    pub steps: Vec<Option<ProgramStep>>,
    /// Kernels have the shared memory that is numbered below this.
    pub first_slot: usize,
}

impl CoreProgram {
    pub fn finish(self) -> Program {
        let mut steps: Vec<ProgramStep> = self.steps.into_iter().flatten().collect();
        for step in &mut steps {
            if let ProgramStep::Nest(nest) = step {
                nest.simplify_axes();
            }
        }
        Program {
            steps,
            ..self.program
        }
    }
}

pub fn distribute(mut program: Program, choices: &[Choice], chip: &Chip) -> [CoreProgram; 2] {
    let mut all: Vec<Piece> = Vec::new();
    for (step, &choice) in std::mem::take(&mut program.steps).into_iter().zip(choices) {
        let home = || Home::Temporary;
        let declare = |bytes| {
            program.buffers.push(Buffer {
                home: home(),
                bytes,
            })
        };
        all.extend(pieces(Cow::Owned(step), choice, declare));
    }
    place_windows(&mut all, program.buffers.len());
    place_control(&mut all);
    let first_slot = number_kernels_memory(&mut all);
    keep_own_copies(&mut program, &mut all, chip);

    let shared = loop {
        let uses = uses_of(&all);
        let shared = find_shared(&program, &all, &uses);
        let mut is_settled = true;
        for (piece, uses) in all.iter_mut().zip(&uses) {
            if races(piece, uses, |buffer| {
                shared[buffer] || program.buffers[buffer].home.is_result()
            }) {
                piece.split = Split::Alone(0);
                is_settled = false;
            }
        }
        if is_settled {
            break shared;
        }
    };
    for (id, buffer) in program
        .buffers
        .iter_mut_enumerated()
        .filter(|(id, _)| shared[*id])
    {
        buffer.home = Home::Shared(match buffer.home {
            Home::Output(number) | Home::Aliased(number) => SharedHome::Output(number),
            _ => SharedHome::Slot(SharedId::new(first_slot + id.index())),
        });
    }
    [0, 1].map(|core| CoreProgram {
        steps: all
            .iter()
            .map(|piece| step_of(&program, piece, core))
            .collect(),
        program: program.clone(),
        first_slot,
    })
}

fn uses_of(pieces: &[Piece]) -> Vec<Vec<Use>> {
    pieces
        .iter()
        .map(|piece| piece.uses(&piece.halves()))
        .collect()
}

/// The second core opens and closes the windows that it reaches.
fn place_windows(pieces: &mut [Piece], buffers: usize) {
    let window_of = |piece: &Piece| match &*piece.step {
        ProgramStep::Open(opening) | ProgramStep::Close(opening) => Some(opening.window.buffer),
        _ => None,
    };
    let mut is_reached: PerBuffer<bool> = index_vec![false; buffers];
    // A window may lie on another, which is opened before it.
    for piece in pieces.iter().rev() {
        if window_of(piece).map_or(piece.split != Split::Alone(0), |window| is_reached[window]) {
            (piece.step).for_each_access(|access, _| is_reached[access.buffer] = true);
        }
    }
    for piece in pieces {
        if let Some(window) = window_of(piece) {
            piece.split = if is_reached[window] {
                Split::Paired
            } else {
                Split::Alone(0)
            };
        }
    }
}

/// The second core has the loops and branches in which it has work.
fn place_control(pieces: &mut [Piece]) {
    // For each open construct, its control steps and whether the second core works in it.
    let mut open: Vec<(Vec<usize>, bool)> = Vec::new();
    for at in 0..pieces.len() {
        let step = &*pieces[at].step;
        if matches!(step, ProgramStep::Loop | ProgramStep::If(_)) {
            open.push(Default::default());
        }
        let Some((controls, is_on_both)) = open.last_mut() else {
            continue;
        };
        if step.is_control() {
            controls.push(at);
        } else {
            *is_on_both |= pieces[at].split != Split::Alone(0);
        }
        if let Some((controls, is_on_both)) = open.pop_if(|_| *step == ProgramStep::End) {
            let split = if is_on_both {
                Split::Repeated
            } else {
                Split::Alone(0)
            };
            controls
                .into_iter()
                .for_each(|control| pieces[control].split = split);
            open.last_mut()
                .into_iter()
                .for_each(|outer| outer.1 |= is_on_both);
        }
    }
}

/// Gives each call of a kernel of two cores shared memory of its own. Returns the next number.
fn number_kernels_memory(pieces: &mut [Piece]) -> usize {
    let mut next = 0;
    for piece in pieces
        .iter_mut()
        .filter(|piece| piece.split == Split::Paired)
    {
        let ProgramStep::Kernel(call) = piece.step.to_mut() else {
            continue;
        };
        let mut numbers = rustc_hash::FxHashMap::default();
        let kernels = std::iter::once(&mut call.kernel).chain(&mut call.partner);
        for buffer in kernels.flat_map(|kernel| &mut kernel.buffers) {
            if let Space::Shared(id) = &mut buffer.space {
                let new = SharedId::new(next + numbers.len());
                *id = *numbers.entry(*id).or_insert(new);
            }
        }
        next += numbers.len();
    }
    next
}

/// A shared buffer is never in SBUF. So where one nest makes a buffer that will be shared, and some
/// steps read only what their own core has made, the nest also stores a private copy for those.
fn keep_own_copies(program: &mut Program, pieces: &mut [Piece], chip: &Chip) {
    let uses = uses_of(pieces);
    let mut writes: PerBuffer<Vec<(usize, &Use)>> = index_vec![Vec::new(); program.buffers.len()];
    let mut reads = writes.clone();
    for (at, each) in uses
        .iter()
        .enumerate()
        .flat_map(|(at, own)| own.iter().map(move |each| (at, each)))
    {
        let list = if each.writes { &mut writes } else { &mut reads };
        list[each.buffer].push((at, each));
    }
    for (buffer, reads) in reads.iter_enumerated() {
        let [(writer, write)] = writes[buffer][..] else {
            continue;
        };
        let by_step = reads.chunk_by(|a, b| a.0 == b.0);
        let (remote, local): (Vec<_>, Vec<_>) =
            by_step.partition(|reads| reads.iter().any(|(_, read)| write.crosses_to(read)));
        let Buffer { home, bytes } = &program.buffers[buffer];
        let is_shared = match home {
            Home::Temporary => !remote.is_empty(),
            Home::Output(_) => !remote.is_empty() || pieces[writer].split != Split::Alone(0),
            _ => false,
        };
        let ProgramStep::Nest(nest) = pieces[writer].step.to_mut() else {
            continue;
        };
        let is_read_after = local.first().is_some_and(|reads| reads[0].0 > writer);
        if !is_shared || !is_read_after || !fits_on_chip(chip, *bytes) {
            continue;
        }
        let copy = program.buffers.push(Buffer {
            home: Home::Temporary,
            bytes: *bytes,
        });
        let store = nest.stores.iter().find(|store| store.to.buffer == buffer);
        let mut store: Store = store.expect("it writes the buffer").clone();
        store.to.buffer = copy;
        nest.stores.push(store);
        for reads in local {
            let rename = |other| if other == buffer { copy } else { other };
            pieces[reads[0].0].step.to_mut().rename_buffers(rename);
        }
    }
}

fn find_shared(program: &Program, pieces: &[Piece], uses: &[Vec<Use>]) -> PerBuffer<bool> {
    /// What each core reads, and what it writes that the other does not.
    #[derive(Clone, Default)]
    struct Reached {
        reads: [Trail; 2],
        writes: [Trail; 2],
        is_written: bool,
        is_written_by_a_pair: bool,
    }
    let mut reached: PerBuffer<Reached> = index_vec![Reached::default(); program.buffers.len()];
    for (piece, uses) in pieces.iter().zip(uses) {
        for each in uses {
            let reached = &mut reached[each.buffer];
            reached.is_written |= each.writes;
            reached.is_written_by_a_pair |= each.writes && piece.split == Split::Paired;
            let trails = if each.writes {
                &mut reached.writes
            } else {
                &mut reached.reads
            };
            for (trail, footprint) in trails
                .iter_mut()
                .zip(&each.cores)
                .filter(|_| !each.is_repeated)
            {
                footprint
                    .iter()
                    .for_each(|footprint| trail.add(footprint.clone(), 0));
            }
        }
    }
    let is_shared = |(buffer, it): (&Buffer, &Reached)| match buffer.home {
        Home::Temporary => {
            it.is_written_by_a_pair
                || (0..2).any(|core| it.writes[core].overlaps(&it.reads[1 - core]))
        }
        Home::Window => false,
        _ => it.is_written && !(it.reads[1].is_empty() && it.writes[1].is_empty()),
    };
    program
        .buffers
        .iter()
        .zip(&reached)
        .map(is_shared)
        .collect()
}

/// Whether the cores would meet in a buffer within the piece, which must then run on one.
/// `is_common` says whether a buffer is the same memory for both.
fn races(piece: &Piece, uses: &[Use], is_common: impl Fn(NestBufferId) -> bool) -> bool {
    let mut writes = uses
        .iter()
        .filter(|each| each.writes && is_common(each.buffer));
    let reads = |buffer| {
        uses.iter()
            .filter(move |each| !each.writes && each.buffer == buffer)
    };
    match piece.split {
        Split::Alone(_) | Split::Paired => false,
        // The second core can leave out a nest's store.
        Split::Repeated => writes.any(|write| {
            !matches!(*piece.step, ProgramStep::Nest(_)) || reads(write.buffer).next().is_some()
        }),
        Split::Along(_) => writes.any(|write| {
            let mut pairs = reads(write.buffer).flat_map(|read| read.cores.iter().rev().zip(&write.cores));
            pairs.any(|pair| matches!(pair, (Some(read), Some(written)) if read.loaded().overlaps(written)))
        }),
    }
}

fn step_of(program: &Program, piece: &Piece, core: usize) -> Option<ProgramStep> {
    let mut step = piece.half(core)?.into_owned();
    match &mut step {
        ProgramStep::Kernel(call) => {
            if let Some(partner) = call.partner.take().filter(|_| core == 1) {
                call.kernel = partner;
            }
        }
        ProgramStep::Nest(nest) => {
            if core == 1 && piece.split == Split::Repeated {
                nest.stores
                    .retain(|store| !program.buffers[store.to.buffer].home.is_result());
                nest.drop_unused_nodes();
            }
            if nest.stores.is_empty() {
                return None;
            }
        }
        _ => {}
    }
    Some(step)
}
