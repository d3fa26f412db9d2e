//! Follows a routine, as one rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use opentrn_runtime::{Error, Fault, Options};
use serde_json::{Value, json};

use super::{Action, Routine, Slot, Stage};
use crate::array::{Data, Shape, allocate};

/// Takes a callback's index, its operands end to end, and the bytes that its results take. Gives
/// the results end to end.
pub type Callbacks<'a> = &'a dyn Fn(usize, Vec<u8>, usize) -> Result<Vec<u8>, Error>;

pub struct Runner<'a> {
    options: &'a Options<'a>,
    callbacks: Callbacks<'a>,
    /// One for each execution, if they are wanted.
    reports: Option<Vec<Value>>,
    /// How often the host did each thing, by its kind and the user's line.
    on_host: BTreeMap<(&'static str, &'a str), u64>,
}

impl<'a> Runner<'a> {
    pub fn new(options: &'a Options, callbacks: Callbacks<'a>, with_reports: bool) -> Runner<'a> {
        Runner {
            options,
            callbacks,
            reports: with_reports.then(Vec::new),
            on_host: BTreeMap::new(),
        }
    }

    /// Each says all that the host did in this call, if it did anything.
    pub fn into_reports(self) -> Vec<Value> {
        let mut reports = self.reports.unwrap_or_default();
        if !self.on_host.is_empty() {
            let rows = self.on_host.iter();
            let rows: Value = rows
                .map(|((what, at), count)| json!({"what": what, "source": at, "count": count}))
                .collect();
            for report in &mut reports {
                report["host"] = rows.clone();
            }
        }
        reports
    }

    pub fn run(&mut self, routine: &'a Routine, arguments: Vec<Data>) -> Result<Vec<Data>, Error> {
        let mut slots: Vec<Option<Data>> = vec![None; routine.slots];
        let read = |slots: &[Option<Data>], which: &[Slot]| -> Vec<Data> {
            let data = |slot: &Slot| slots[slot.0].clone().expect("written before it is read");
            which.iter().map(data).collect()
        };
        for (slot, argument) in routine.parameters.iter().zip(arguments) {
            slots[slot.0] = Some(argument);
        }
        for stage in &routine.stages {
            let inputs = read(&slots, &stage.inputs);
            stage.released.iter().for_each(|slot| slots[slot.0] = None);
            for (slot, output) in stage.outputs.iter().zip(self.stage(stage, inputs)?) {
                slots[slot.0] = Some(output);
            }
        }
        Ok(read(&slots, &routine.results))
    }

    fn stage(&mut self, stage: &'a Stage, mut inputs: Vec<Data>) -> Result<Vec<Data>, Error> {
        match &stage.action {
            Action::Execute(model) => {
                let (outputs, execution) = model.execute_donating(inputs, self.options)?;
                if let Some(reports) = &mut self.reports {
                    let report = model.report(&execution).to_json();
                    reports.push(serde_json::from_str(&report).map_err(Error::internal)?);
                }
                Ok(outputs.into_iter().map(Arc::new).collect())
            }
            Action::Callback {
                index,
                operands,
                results,
            } => {
                self.note("callback", stage)?;
                self.call_back(*index, operands.iter().zip(inputs), results)
            }
            Action::Call(routine) => self.run(routine, inputs),
            Action::Loop { condition, body } => {
                while self.run(condition, inputs.clone())?[0][0] != 0 {
                    self.note("loop", stage)?;
                    inputs = self.run(body, inputs)?;
                }
                Ok(inputs)
            }
            Action::Branch(branches) => {
                self.note("branch", stage)?;
                // A pred picks the first when true, and an s32 that is out of range the last.
                let chosen = match inputs[0].first_chunk() {
                    Some(&word) => (u32::from_le_bytes(word) as usize).min(branches.len() - 1),
                    None => usize::from(inputs[0][0] == 0),
                };
                let earlier = branches[..chosen].iter().map(|each| each.parameters.len());
                let own = inputs.into_iter().skip(1 + earlier.sum::<usize>());
                let arguments = own.take(branches[chosen].parameters.len()).collect();
                self.run(&branches[chosen], arguments)
            }
        }
    }

    /// Counts a step of the host's, unless the call has been interrupted.
    fn note(&mut self, what: &'static str, stage: &'a Stage) -> Result<(), Error> {
        if self.options.give_up.is_some_and(|give_up| give_up()) {
            return Err(Error::new(Fault::Program, "interrupted"));
        }
        *self.on_host.entry((what, &stage.source)).or_default() += 1;
        Ok(())
    }

    fn call_back<'b>(
        &self,
        index: usize,
        operands: impl Iterator<Item = (&'b Shape, Data)>,
        results: &[Shape],
    ) -> Result<Vec<Data>, Error> {
        let mut sent = Vec::new();
        for (shape, data) in operands {
            sent.extend_from_slice(&shape.widen(data)?);
        }
        let received = (self.callbacks)(index, sent, results.iter().map(Shape::bytes).sum())?;
        let mut rest = &received[..];
        let result = |shape: &Shape| {
            let mut data = allocate(shape.bytes())?;
            data.copy_from_slice(rest.split_off(..shape.bytes()).expect("of the size asked"));
            shape.narrow(Arc::new(data), "the graph after a callback")
        };
        results.iter().map(result).collect()
    }
}
