//! Following a recording, for as long as the run is like the one that was recorded.

use opentrn_isa::{Chip, Engine};

use super::super::graph::Errand;
use super::super::work::{Runs, Work};
use super::{Event, Origin, Progress, Recording, RegisterFile};
use crate::emulator::Emulator;
use crate::execute::load_registers;
use crate::operation::{Dma, DmaWork, Operation, Registers};

/// The longest task takes a few milliseconds, and Ctrl-C should not wait for many more.
const EVENTS_BETWEEN_ASKING: usize = 32;

struct Player<'a, 'run, 'scope> {
    emulator: &'a mut Emulator<'run, 'scope>,
    recording: &'run Recording,
    /// By register file. Only those that vary are kept up to date.
    registers: Vec<Registers>,
    worked_out: Option<Box<Work>>,
    progress: Progress,
}

impl<'run> Emulator<'run, '_> {
    /// Stands for a whole run, or else says how far it came. Either way, all its work is finished.
    pub fn replay(&mut self, recording: &'run Recording) -> Result<(), Progress> {
        for (notes, used) in self.host.cores.iter_mut().zip(&recording.used) {
            (notes.used.iter_mut().zip(used)).for_each(|(own, more)| own.take_in(*more));
        }
        let give_up = self.host.options.give_up;
        let files = self.machine.cores.len() * Engine::ALL.len();
        let mut player = Player {
            emulator: self,
            recording,
            registers: vec![[0; Chip::REGISTERS]; files],
            worked_out: None,
            progress: Progress::default(),
        };
        let ended = (1usize..)
            .zip(&recording.events)
            .try_for_each(|(n, event)| {
                player.progress.is_given_up =
                    n.is_multiple_of(EVENTS_BETWEEN_ASKING) && give_up.is_some_and(|asks| asks());
                (!player.progress.is_given_up).then(|| player.follow(event))?
            });
        player.emulator.planned().dispatcher.wait_for_all();
        ended.ok_or(player.progress)
    }
}

impl Player<'_, '_, '_> {
    /// `None` if the run differs from the recording here. The event has then changed no memory.
    fn follow(&mut self, event: &Event) -> Option<()> {
        let recording = self.recording;
        match event {
            Event::Task {
                works,
                demand,
                earlier,
            } => {
                let errand = Errand::Recorded(&recording.works[works.clone()]);
                let earlier = &recording.earlier[earlier.clone()];
                self.emulator
                    .planned()
                    .dispatcher
                    .replay(errand, *demand, earlier);
                self.progress.works += works.len();
            }
            Event::WorkOut(transfer) => {
                let work = self.work_out(&transfer.origin)?;
                if transfer.origin.touches(&work, self.emulator.planned().site) != transfer.touches
                {
                    return None;
                }
                work.written().for_each(|to| self.emulator.provide(&to));
                self.worked_out = Some(Box::new(work));
            }
            Event::Transfer { demand, earlier } => {
                let errand = Errand::Planned(self.worked_out.take().expect("that comes first"));
                let earlier = &recording.earlier[earlier.clone()];
                self.emulator
                    .planned()
                    .dispatcher
                    .replay(errand, *demand, earlier);
                self.progress.works += 1;
            }
            Event::Look { question, earlier } => {
                let earlier = &recording.earlier[earlier.clone()];
                self.emulator.planned().dispatcher.wait_for_tasks(earlier);
                let answer = self.emulator.answer(question).ok()?;
                self.progress.answers.push_back(answer);
            }
            Event::ExpectAnswer(answer) => {
                return (self.progress.answers.back() == Some(answer)).then_some(());
            }
            Event::Load(file, element, data) => {
                let bytes = self.progress.answers.back().expect("a look comes first");
                let registers = &mut self.registers[file.0];
                load_registers(self.emulator.host.simd, *element, data, bytes, registers);
            }
            &Event::Set(file, register, value) => {
                self.registers[file.0][usize::from(register.0)] = value;
            }
            Event::Alu(file, alu) => _ = alu.execute(&mut self.registers[file.0]),
            &Event::Expect(file, register, value) => {
                return (self.registers[file.0][usize::from(register.0)] == value).then_some(());
            }
            Event::Provide(region, bytes) => {
                if let Some(pages) = &self.emulator.host.pages[*region] {
                    pages.provide(bytes.clone());
                }
            }
        }
        Some(())
    }

    /// `None` if the transfer fails, or is no longer one piece of work.
    fn work_out(&mut self, origin: &Origin) -> Option<Work> {
        let program = self.emulator.program;
        match *origin {
            Origin::Registers {
                place,
                call,
                operation,
                read,
            } => {
                let registers = &mut self.registers[RegisterFile::of(place).0];
                let issuer = (place.core, place.engine, call);
                let direct = |operation: &Operation, now_read, _: &mut Registers| match operation {
                    Operation::Dma(Dma {
                        work: DmaWork::Direct(transfer),
                        ..
                    }) if now_read == read => Ok(Some(Work::Transfer(transfer.clone()))),
                    _ => Ok(None),
                };
                Emulator::resolved(program, issuer, operation, registers, direct).ok()?
            }
            Origin::Indices { core, ref dma } => {
                let variables = &program.cores[core].variables;
                let site = self.emulator.planned().site;
                let answers = self.progress.answers.make_contiguous();
                let lists = &answers[answers.len() - dma.lists(variables)?.len()..];
                Some(Work::Runs(Box::new(Runs::of(dma, lists, variables, site)?)))
            }
        }
    }
}
