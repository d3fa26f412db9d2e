//! One run of a program: the caller's buffers become regions, and a schedule moves the engines.

use std::cell::OnceCell;

use opentrn_collectives::{Communicator, transport};
use opentrn_isa::Engine;
use opentrn_num::simd::Simd;

use crate::emulator::Emulator;
use crate::error::{Result, ensure, error};
use crate::execute::Scratch;
use crate::host::{Board, CoreNotes, Hire, Host, Pages, RunMemory, Running, Team, with_helpers};
use crate::machine::Machine;
use crate::memory::{Narrowing, Region, Space, Storage};
use crate::observer::Observer;
use crate::plan::{Conditions, Course, Graph, Plan, Progress};
use crate::schedule::Schedule;
use crate::variables::Backing;
use crate::{Options, Place, Program, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub instructions: u64,
    /// Those of custom operators, on all their cores.
    pub gpsimd_instructions: u64,
    /// How many threads took part.
    pub threads: usize,
    /// Whether it followed the recording of an earlier run from start to end.
    pub is_replayed: bool,
}

impl Program {
    /// Buffers come in the NEFF's order. An output that aliases an input must hold that input's
    /// bytes, and the input's own buffer is then not used. On-chip memory and scratch start as
    /// poison.
    pub fn run(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
    ) -> Result<Summary> {
        self.run_observed(inputs, outputs, options, None)
    }

    pub fn run_observed(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
        observer: Option<&mut dyn Observer>,
    ) -> Result<Summary> {
        check_buffers(
            "input",
            &self.inputs,
            inputs.iter().map(|buffer| buffer.len()),
        )?;
        check_buffers(
            "output",
            &self.outputs,
            outputs.iter().map(|buffer| buffer.len()),
        )?;
        let simd = Simd::new(options.simd)
            .ok_or_else(|| error!(BadInput, "this processor has no {}", options.simd.name()))?;
        let needed = self.ranks();
        let ranks = options.peers.map_or(1, Communicator::ranks);
        ensure!(
            needed <= ranks,
            BadInput,
            "the program is for {needed} ranks, but runs on {ranks}"
        );
        let lonely = options.peers.is_none()
            && self
                .cores
                .iter()
                .any(|core| !core.collectives.instructions.is_empty());
        let alone = lonely
            .then(|| transport::threads::connect(1).next())
            .flatten();
        let alone = alone.map(|end| Communicator::new(end, Default::default()));
        let options = &Options {
            peers: options.peers.or(alone.as_ref()),
            ..*options
        };
        let mut memory = self.take_memory(options)?;
        let summary = self.run_in(&mut memory, inputs, outputs, options, simd, observer);
        self.keep_memory(memory);
        if let (Err(error), Some(peers), true) = (&summary, options.peers, self.communicates()) {
            peers.fail(&error.to_string());
        }
        summary
    }

    fn run_in(
        &self,
        memory: &mut RunMemory,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
        simd: Simd,
        observer: Option<&mut dyn Observer>,
    ) -> Result<Summary> {
        let outputs = Vec::from_iter(outputs.iter_mut().map(|buffer| Region::exclusive(buffer)));
        let regions = self.backings.iter().zip(&memory.storage);
        let regions = Vec::from_iter(regions.map(|(backing, storage)| {
            let owned = storage
                .as_ref()
                .map_or(Region::shared(&[]), Storage::region);
            match backing {
                Backing::Input(index) => Region::shared(inputs[*index]),
                Backing::Output(index) => outputs[*index],
                Backing::Constant(bytes) => Region::shared(bytes),
                Backing::OnChip(_) => owned,
                // An earlier program may have needed more.
                Backing::Scratch(bytes) => owned.part(0, *bytes as usize),
            }
        }));
        let is_planned = options.route != Route::Reference
            && observer
                .as_ref()
                .is_none_or(|observer| observer.seldom_looks())
            && options.schedule_seed.is_none()
            && !options.registers_only;
        // A custom operator may read any byte.
        if !options.registers_only && (!is_planned || self.calls_operators) {
            RunMemory::clear(&mut memory.used, &mut memory.stale, &regions);
        }
        let pages = Pages::of(self, &regions, self.dense && !options.registers_only);
        let copies = Vec::from_iter(self.backings.iter().map(|_| OnceCell::new()));
        let machine = Machine::new(regions, self.cores.len());
        let narrowing = Narrowing {
            simd,
            saturates_fp8: self.saturates_fp8,
        };
        // The graph's tasks borrow its recording, so it is dropped later.
        let course;
        let graph = is_planned.then(|| Graph::of(self, &machine, narrowing, options));
        let conditions = (graph.as_ref())
            .filter(|_| observer.is_none() && self.can_be_replayed(options))
            .map(|graph| graph.conditions(&memory.stale));
        course = conditions.as_ref().map_or(Course::Plan, |conditions| {
            self.history.course(conditions, options.max_steps)
        });
        if !matches!(course, Course::Plan) {
            // A recording has to suit whatever the run before a replay leaves on the chip.
            for (stale, backing) in memory.stale.iter_mut().zip(&self.backings) {
                *stale |= matches!(backing, Backing::OnChip(Space::Sbuf | Space::Psum));
            }
        }
        let board = Board::default();
        let help = |number, scratch: &mut Scratch| match &graph {
            Some(graph) => graph.help(number, scratch),
            None => board.help(number, scratch),
        };
        let lead = |hire: Hire| {
            let [scratch, plan_scratch] = &mut memory.scratch;
            let plan = graph
                .as_ref()
                .map(|graph| Plan::new(graph, hire, options.threads, &memory.stale, plan_scratch));
            let place = Place {
                core: 0,
                engine: Engine::Sp,
                index: 0,
            };
            let mut emulator = Emulator {
                program: self,
                machine,
                host: Host {
                    options,
                    simd,
                    team: Team::new(&board, hire, if is_planned { 1 } else { options.threads }),
                    scratch: std::mem::take(scratch),
                    pages: &pages.in_hbm,
                    copies: &copies,
                    cores: memory.used.iter().map(CoreNotes::after).collect(),
                    observer: observer.map(|observer| observer as _),
                    running: Running { place, queue: None },
                    gpsimd_steps: 0,
                },
                plan,
            };
            let ended = emulator.take(&course, conditions);
            let Emulator { host, plan, .. } = emulator;
            let threads = plan.map_or(host.team.size(), |plan| plan.threads());
            memory.used = host.cores.iter().map(|core| core.used).collect();
            *scratch = host.scratch;
            let (instructions, is_replayed) = ended?;
            Ok(Summary {
                instructions,
                gpsimd_instructions: host.gpsimd_steps,
                threads,
                is_replayed,
            })
        };
        std::thread::scope(|scope| {
            pages.provide_ahead(scope, options.threads > 1);
            with_helpers(&help, lead)
        })
    }

    /// Each execution has other noise to round with, and a recording counts no steps to report.
    fn can_be_replayed(&self, options: &Options) -> bool {
        !self.calls_operators
            && !self.has_collective_instructions()
            && options.stochastic_rounding.is_none()
            && options.progress.is_none()
    }
}

impl<'run> Emulator<'run, '_> {
    /// The whole run. Returns its instructions, and whether it was replayed. A course with a
    /// recording has `conditions`.
    fn take(
        &mut self,
        course: &'run Course,
        conditions: Option<Conditions>,
    ) -> Result<(u64, bool)> {
        let program = self.program;
        let (ahead, keeps) = match course {
            Course::Plan => (None, false),
            Course::Record => (Some(Progress::default()), true),
            Course::Replay(recording) => match self.replay(recording) {
                Ok(()) => {
                    program.history.replayed();
                    return Ok((recording.instructions, true));
                }
                Err(progress) => (Some(progress), program.history.diverged()),
            },
        };
        let mut options = *self.host.options;
        if let (Some(plan), Some(conditions), Some(ahead)) = (&mut self.plan, conditions, ahead) {
            if ahead.is_given_up {
                options.give_up = Some(&|| true);
            }
            plan.start_recording(conditions, ahead);
        }
        let instructions = Schedule::new(self, &options).run();
        // After an error too, since the caller may look at what the reference had written.
        let outputs = (0..program.backings.len())
            .filter(|&region| matches!(program.backings[region], Backing::Output(_)));
        let recorder = self.plan.as_mut().and_then(|plan| plan.finish(outputs));
        let instructions = instructions?;
        if let Some(recorder) = recorder.filter(|_| keeps) {
            let used = self.host.cores.iter().map(|core| core.used).collect();
            if let Some(recording) = recorder.finish(instructions, used) {
                program.history.keep(recording);
            }
        }
        Ok((instructions, false))
    }
}

fn check_buffers(
    role: &str,
    declared: &[(String, Option<usize>)],
    given: impl ExactSizeIterator<Item = usize>,
) -> Result {
    ensure!(
        given.len() == declared.len(),
        BadInput,
        "the program has {} {role}s, not {}",
        declared.len(),
        given.len()
    );
    for ((name, bytes), given) in declared.iter().zip(given) {
        let bytes = bytes.unwrap_or(given);
        ensure!(
            given == bytes,
            BadInput,
            "{role} {name:?} has {bytes} bytes, not {given}"
        );
    }
    Ok(())
}
