//! Which engine or DMA queue moves next.
//!
//! By default each engine runs until it blocks, and a DMA is done as soon as it is started. With a
//! seed, engines move in random bursts and transfers finish at random later times, each queue in
//! order. A program without races gives the same results either way.

mod calls;
mod collectives;
mod deadlock;
mod other_core;
mod transfers;

use std::collections::VecDeque;

use opentrn_isa::{Chip, Engine, UpdateMode, WaitMode};

pub(crate) use self::calls::Call;
use self::calls::Calls;
use crate::emulator::Emulator;
use crate::error::{Result, ensure};
use crate::host::Running;
use crate::observer::{Control, Memories, Observer, Queue, State};
use crate::operation::{Alu, DecodedSlot, Operation, Registers, Task};
use crate::plan::Origin;
use crate::semaphores::{Semaphores, cleared, resolved_update, resolved_wait};
use crate::{Error, Options, Place, Program};

/// Lets the others move even if one engine polls in a loop. The number is a guess.
const BURST: usize = 1024;
/// Often enough for a progress bar and for Ctrl-C. The number is a guess.
const STEPS_BETWEEN_REPORTS: u64 = 256;

pub(crate) struct Sequencer {
    pub next: usize,
    pub registers: Registers,
    /// It has reached the barrier at `next` and waits for the others.
    pub arrived: bool,
    engine_barriers: u64,
    calls: Calls,
}

/// A transfer that has been started, with the registers of that moment.
struct Pending {
    place: Place,
    queue: Queue,
    registers: Registers,
    call: Call,
}

pub(crate) struct Core {
    pub streams: [Sequencer; 5],
    pub semaphores: Semaphores,
    queues: Vec<VecDeque<Pending>>,
    collectives: VecDeque<Pending>,
    /// How often it has reached each core barrier.
    core_barriers: Vec<u64>,
}

#[derive(Clone, Copy)]
enum Actor {
    Engine(usize, Engine),
    Queue(usize, usize),
    Collectives,
}

pub(crate) struct Schedule<'a, 'run, 'scope> {
    program: &'run Program,
    emulator: &'a mut Emulator<'run, 'scope>,
    options: &'a Options<'a>,
    cores: Vec<Core>,
    steps: u64,
    /// The observer has ended the run.
    stopped: bool,
}

impl<'a, 'run, 'scope> Schedule<'a, 'run, 'scope> {
    pub fn new(emulator: &'a mut Emulator<'run, 'scope>, options: &'a Options<'a>) -> Self {
        let program = emulator.program;
        let cores = program.cores.iter().map(|code| Core {
            streams: Engine::ALL.map(|_| Sequencer {
                next: 0,
                registers: [0; Chip::REGISTERS],
                arrived: false,
                engine_barriers: 0,
                calls: Calls::default(),
            }),
            semaphores: Semaphores::new(),
            queues: (0..options.schedule_seed.map_or(0, |_| code.queues.count()))
                .map(|_| VecDeque::new())
                .collect(),
            collectives: VecDeque::new(),
            core_barriers: vec![0; program.core_barriers],
        });
        Schedule {
            program,
            emulator,
            options,
            cores: cores.collect(),
            steps: 0,
            stopped: false,
        }
    }

    /// Runs to the end, and returns the number of instructions executed.
    pub fn run(mut self) -> Result<u64> {
        let mut actors = Vec::new();
        for (number, core) in self.cores.iter().enumerate() {
            actors.extend(Engine::ALL.map(|engine| Actor::Engine(number, engine)));
            actors.extend((0..core.queues.len()).map(|queue| Actor::Queue(number, queue)));
        }
        actors.extend(self.program.communicates().then_some(Actor::Collectives));
        let mut random = self.options.schedule_seed.map(fastrand::Rng::with_seed);
        loop {
            let outcome = match &mut random {
                None => self.run_in_turn(&actors),
                Some(random) => self.run_at_random(&mut actors, random),
            };
            outcome.inspect_err(|error| {
                _ = self.ask(|observer, state| observer.failed(error, state))
            })?;
            if self.stopped {
                return Ok(self.steps);
            }
            if self.ask(|observer, state| observer.stalled(state)) != Some(true)
                && !self.finish_collective(false)?
            {
                break;
            }
        }
        self.check_finished()?;
        if let Some(report) = self.options.progress {
            report(self.steps, self.steps);
        }
        Ok(self.steps)
    }

    #[inline]
    fn ask<R>(&mut self, question: impl FnOnce(&mut dyn Observer, &State) -> R) -> Option<R> {
        let Emulator { machine, host, .. } = &mut *self.emulator;
        let state = State {
            memories: Memories {
                settle: &|_| {},
                regions: &machine.regions,
                simd: host.simd,
            },
            program: self.program,
            cores: &self.cores,
        };
        host.observer
            .as_mut()
            .map(|observer| question(*observer, &state))
    }

    fn run_in_turn(&mut self, actors: &[Actor]) -> Result {
        while actors.iter().try_fold(false, |moved, &actor| {
            Ok::<_, Error>(self.burst(actor, BURST)? | moved)
        })? {}
        Ok(())
    }

    /// Keeps one order of priority for a while, so that some actors fall far behind.
    fn run_at_random(&mut self, actors: &mut [Actor], random: &mut fastrand::Rng) -> Result {
        loop {
            random.shuffle(actors);
            for _ in 0..1 << random.u32(0..8) {
                let length = 1 << random.u32(0..3);
                if !actors.iter().try_fold(false, |moved, &actor| {
                    Ok::<_, Error>(moved || self.burst(actor, length)?)
                })? {
                    return Ok(());
                }
            }
        }
    }

    /// Returns whether anything changed.
    fn burst(&mut self, actor: Actor, most: usize) -> Result<bool> {
        for done in 0..most {
            let moved = match actor {
                _ if self.stopped => false,
                Actor::Engine(core, engine) => self.advance(core, engine)?,
                Actor::Collectives => self.finish_collective(true)?,
                Actor::Queue(core, queue) => self.finish_transfer(core, queue)?,
            };
            if !moved {
                return Ok(done > 0);
            }
        }
        Ok(true)
    }

    fn step(&self, place: Place) -> Option<&'run DecodedSlot> {
        self.program.step(place)
    }

    fn advance(&mut self, core: usize, engine: Engine) -> Result<bool> {
        let Core {
            streams,
            semaphores,
            ..
        } = &self.cores[core];
        let stream = &streams[engine as usize];
        let place = Place {
            core,
            engine,
            index: stream.next,
        };
        let Some(step) = self.step(place) else {
            return Ok(false);
        };
        let arrived = stream.arrived;
        // A wait that is not met decides the order too.
        self.emulator.record(|recorder| {
            recorder.enter(place);
            recorder.expect(step.registers_of_semaphores(), &stream.registers);
        });
        if !arrived {
            if !step
                .waits
                .iter()
                .all(|wait| semaphores.allows(wait, &stream.registers))
            {
                return Ok(false);
            }
            if self.emulator.host.observer.is_some() && !self.announce(place, step) {
                return Ok(false);
            }
            step.waits
                .iter()
                .for_each(|wait| self.cores[core].semaphores.pass(wait));
        }
        self.program.look_ahead(place);
        let next = self
            .perform(place, step.task)
            .map_err(|error| self.program.cores[core].blame(error, place))?;
        let Core {
            streams,
            semaphores,
            ..
        } = &mut self.cores[core];
        let stream = &mut streams[engine as usize];
        stream.arrived = next.is_none();
        let Some(next) = next else {
            return Ok(!arrived);
        };
        stream.next = next;
        self.emulator
            .record(|recorder| recorder.expect(step.registers_of_semaphores(), &stream.registers));
        step.updates
            .iter()
            .for_each(|update| semaphores.update(update, &stream.registers));
        self.emulator.tell(|observer| {
            step.task
                .barrier()
                .inspect(|&barrier| observer.released(place, barrier));
            let updates = step
                .updates
                .iter()
                .filter(|update| update.mode != UpdateMode::None);
            updates.for_each(|update| {
                observer.signalled(place, resolved_update(update, &stream.registers))
            });
            observer.retired(place);
        });
        self.steps += 1;
        if self.steps.is_multiple_of(STEPS_BETWEEN_REPORTS) {
            self.report()?;
        }
        Ok(true)
    }

    /// Tells the caller how far the run is, and lets it stop the run.
    fn report(&mut self) -> Result {
        if let Some(report) = self.options.progress {
            report(self.steps, self.program.instructions.max(self.steps));
        }
        // Memory is then ahead of the loop, so a stop would leave what no count of steps gives.
        let mut is_catching_up = false;
        (self.emulator).record(|recorder| is_catching_up = recorder.is_catching_up());
        ensure!(
            is_catching_up || !self.options.give_up.is_some_and(|give_up| give_up()),
            StepLimit,
            "the program was stopped after {} instructions",
            self.steps
        );
        Ok(())
    }

    /// Returns whether the observer lets the instruction run.
    fn announce(&mut self, place: Place, step: &DecodedSlot) -> bool {
        let control = self.ask(|observer, state| observer.admit(place, state));
        self.stopped = control == Some(Control::Stop);
        if control != Some(Control::Go) {
            return false;
        }
        let registers = &self.cores[place.core].streams[place.engine as usize].registers;
        self.emulator.host.running = Running { place, queue: None };
        self.emulator.tell(|observer| {
            let waits = step.waits.iter().filter(|wait| wait.mode != WaitMode::None);
            waits.for_each(|wait| observer.waited(place, resolved_wait(wait, registers)));
            observer.issued(place);
            step.task
                .barrier()
                .inspect(|&barrier| observer.arrived(place, barrier));
        });
        true
    }

    /// Returns the position to go on from, or `None` at a barrier that others have yet to reach.
    fn perform(&mut self, place: Place, task: Task) -> Result<Option<usize>> {
        let Place {
            core,
            engine,
            index,
        } = place;
        let limit = self.options.max_steps;
        ensure!(
            self.steps < limit,
            StepLimit,
            "the program is still running after the limit of {limit} instructions"
        );
        let program = self.program;
        let state = &mut self.cores[core];
        let stream = &mut state.streams[engine as usize];
        let arrives = u64::from(!stream.arrived);
        let call = stream.calls.current();
        let everyone_is_here = match task {
            Task::Nothing => true,
            Task::Collective(index) => self.start_collective(place, index).map(|()| true)?,
            Task::Trigger(trigger) => {
                self.start_transfer(place, program.cores[core].block(trigger, call)?.completion)?;
                true
            }
            Task::Call { start, arguments } => {
                return stream.calls.enter(index, start, arguments).map(Some);
            }
            Task::Exit => {
                stream.calls = Calls::default();
                return Ok(Some(program.cores[core].steps[engine as usize].len()));
            }
            Task::CopyToCore { barrier, operation } => {
                self.copy_to_core(place, barrier, operation)?
            }
            Task::End => {
                ensure!(
                    !stream.calls.in_function(),
                    Illegal,
                    "the function before this one has no return"
                );
                return Ok(Some(program.cores[core].steps[engine as usize].len()));
            }
            Task::Operation(operation) => {
                let shared = program.cores[core].repeated[operation as usize].then_some(operation);
                let delays = !state.queues.is_empty() || self.emulator.host.observer.is_some();
                let emulator = &mut *self.emulator;
                let semaphores = &mut state.semaphores;
                let fixed = !matches!(
                    program.cores[core].operations[operation as usize],
                    Operation::Late(_)
                );
                emulator.watch_operands(&program.cores[core].operations[operation as usize]);
                let origin = |read| Origin::Registers {
                    place,
                    call,
                    operation,
                    read,
                };
                let started = Emulator::resolved(
                    program,
                    (core, engine, call),
                    operation,
                    &mut stream.registers,
                    |operation, read, registers| {
                        if read != 0 {
                            emulator.record(|to| to.decoded(operation, origin(read), registers));
                        }
                        match operation {
                            Operation::Dma(dma) if delays => return Ok(Some(dma.completion)),
                            Operation::Dma(dma) => {
                                semaphores.add(dma.completion.semaphore, dma.completion.amount)
                            }
                            Operation::ClearSemaphores { mask, events } => {
                                semaphores.clear(mask, *events);
                                emulator.tell(|observer| {
                                    cleared(mask, *events)
                                        .for_each(|update| observer.signalled(place, update))
                                });
                            }
                            _ => {}
                        }
                        emulator
                            .execute(core, operation, shared.filter(|_| fixed), registers)
                            .map(|()| None)
                    },
                )?;
                started
                    .map(|completion| self.start_transfer(place, completion))
                    .transpose()?;
                true
            }
            Task::Branch { target, test } => {
                let taken = Emulator::resolved(
                    program,
                    (core, engine, call),
                    test,
                    &mut stream.registers,
                    |test, read, registers| {
                        let alu = match test {
                            Operation::Alu(alu) => Some(alu),
                            _ => None,
                        };
                        self.emulator.record(|recorder| {
                            recorder.expect(read | alu.map_or(0, Alu::registers_read), registers)
                        });
                        let taken = alu.is_some_and(|alu| alu.execute(registers) != 0);
                        self.emulator
                            .watched(|emulator| emulator.effects_of(test), |_| Ok(taken))
                    },
                )?;
                return Ok(Some(if taken { target as usize } else { index + 1 }));
            }
            Task::EngineBarrier | Task::Return { .. } => {
                stream.engine_barriers += arrives;
                let reached = stream.engine_barriers;
                state
                    .streams
                    .iter()
                    .all(|other| other.engine_barriers >= reached)
            }
            Task::CoreBarrier(id) => {
                state.core_barriers[id as usize] += arrives;
                let reached = state.core_barriers[id as usize];
                self.cores
                    .iter()
                    .all(|other| other.core_barriers[id as usize] >= reached)
            }
        };
        match task {
            Task::EngineBarrier | Task::Return { .. } if everyone_is_here => {
                if arrives == 1 {
                    self.reset_semaphores_if_asked(place)?;
                }
                if matches!(task, Task::EngineBarrier) {
                    Ok(Some(index + 1))
                } else {
                    self.leave_function(place).map(Some)
                }
            }
            _ => Ok(everyone_is_here.then_some(index + 1)),
        }
    }
}
