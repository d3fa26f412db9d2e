//! Runs a program on its devices.

use std::sync::Arc;

use opentrn_runtime::framework::{Signals, Stop};
use opentrn_runtime::settings::Settings;
use opentrn_runtime::{Error, Fault, Rank};

use crate::array::{Array, Data, allocate};
use crate::host;
use crate::machine::{Device, Machine};
use crate::program::RankProgram;
use crate::routine::Runner;
use crate::unsupported;

/// Runs a callback as a [`Runner`] asks, for the device at a position in the call.
type Channels<'a> = &'a (dyn Fn(usize, usize, Vec<u8>, usize) -> Result<Vec<u8>, Error> + Sync);

pub struct Call<'a> {
    /// All of the program's devices that this process runs, in its order, or else one.
    pub devices: &'a [&'static Device],
    /// Each device's.
    pub arguments: &'a [&'a [&'a Array]],
    /// The positions of arguments that are not donated after all.
    pub kept: &'a [i64],
    pub channels: Channels<'a>,
}

/// Who else takes part in a call.
enum Company {
    Nobody,
    Threads,
    Processes(&'static Rank),
}

impl RankProgram {
    /// Gives each device's results.
    ///
    /// After an interruption the host raises an exception of its own, which an error from here
    /// would come before. So that call succeeds, with results that are deleted.
    pub fn execute(&self, call: &Call) -> Result<Vec<Vec<Array>>, Error> {
        let signals = host::watch_signals();
        let outputs = match self.run(call, &signals) {
            Ok(outputs) => Some(outputs),
            Err(Stop::Failed(error)) if !signals.poll_now() => return Err(error),
            Err(_) => None,
        };
        let is_interrupted = outputs.is_none();
        let mut outputs = outputs.unwrap_or_default().into_iter();
        let results = (call.devices.iter())
            .map(|device| self.results(outputs.next().unwrap_or_default(), device))
            .collect::<Result<Vec<_>, _>>()?;
        if is_interrupted {
            results.iter().flatten().for_each(Array::delete);
        }
        Ok(results)
    }

    fn run(&self, call: &Call, signals: &Signals<Stop>) -> Result<Vec<Vec<Data>>, Stop> {
        let settings = Settings::from_environment()?;
        let company = self.company(call)?;
        let mut inputs = (call.arguments.iter())
            .map(|own| self.inputs(own))
            .collect::<Result<Vec<_>, _>>()?;
        for &position in &self.donated {
            if !call.kept.contains(&(position as i64)) {
                call.arguments.iter().for_each(|own| own[position].delete());
            }
        }

        let with_reports = host::wants_reports(&settings);
        let is_interrupted = || signals.poll();
        let run = |position: usize, rank: Option<&Rank>, inputs| {
            let mut options = settings.options();
            options.give_up = Some(&is_interrupted);
            options.rank = rank;
            if rank.is_none() {
                options.core = call.devices[position].id;
            }
            let callbacks = |index, sent, bytes| (call.channels)(position, index, sent, bytes);
            let mut runner = Runner::new(&options, &callbacks, with_reports);
            let outputs = runner.run(&self.routine, inputs)?;
            Ok((outputs, runner.into_reports()))
        };
        let finished = match company {
            Company::Nobody => vec![run(0, None, inputs.remove(0))?],
            Company::Processes(rank) => vec![run(0, Some(rank), inputs.remove(0))?],
            Company::Threads => {
                Rank::each_polling(inputs, &settings.job, Some(&is_interrupted), |rank, own| {
                    run(rank.index(), Some(rank), own)
                })?
            }
        };
        if signals.has_raised() {
            return Err(Stop::Interrupted);
        }
        for report in finished.iter().flat_map(|(_, reports)| reports) {
            host::record(report, &settings)?;
        }
        Ok(finished.into_iter().map(|(outputs, _)| outputs).collect())
    }

    fn company(&self, call: &Call) -> Result<Company, Error> {
        if call.arguments.len() != call.devices.len() || call.devices.is_empty() {
            let message = format!(
                "{} runs on {} devices of this process, not {}",
                self.name,
                call.devices.len(),
                call.arguments.len()
            );
            return Err(Error::new(Fault::Input, message));
        }
        let ranks = &self.options.devices;
        match &Machine::get().job {
            _ if call.devices.len() > 1 => Ok(Company::Threads),
            _ if ranks.len() == 1 || !self.needs_all_ranks => Ok(Company::Nobody),
            Some(rank) if ranks.iter().copied().eq(0..rank.count()) => Ok(Company::Processes(rank)),
            Some(_) => Err(unsupported(
                "a collective program that is not on all processes, in their order",
            )),
            None => Err(unsupported(&format!(
                "running one of the {} replicas of a collective program alone. Start a process \
                 for each with torchrun, or set NEURON_RT_NUM_CORES=1",
                ranks.len()
            ))),
        }
    }

    fn inputs(&self, arguments: &[&Array]) -> Result<Vec<Data>, Error> {
        let sizes = arguments.iter().map(|argument| argument.shape.bytes());
        if !sizes.eq(self.arguments.iter().map(|shape| shape.bytes())) {
            return Err(Error::new(
                Fault::Input,
                format!("{} was compiled for arguments of other shapes", self.name),
            ));
        }
        (self.arguments.iter().zip(arguments))
            .filter(|(shape, _)| shape.bytes() > 0)
            .map(|(shape, argument)| shape.narrow(argument.data()?, &self.name))
            .collect()
    }

    fn results(&self, outputs: Vec<Data>, device: &'static Device) -> Result<Vec<Array>, Error> {
        let mut outputs = outputs.into_iter();
        let mut results = Vec::new();
        for shape in &self.results {
            let data = match (shape.bytes() > 0).then(|| outputs.next()).flatten() {
                Some(data) => shape.widen(data)?,
                None => Arc::new(allocate(0)?),
            };
            results.push(Array::new(shape.clone(), device, data));
        }
        Ok(results)
    }
}
