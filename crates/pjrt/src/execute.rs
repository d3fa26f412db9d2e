//! Runs a program on its devices.

use std::sync::Arc;

use opentrn_runtime::{BEYOND_F32, Error, Execution, Fault, Model, Options, Rank, overflows_f32};
use opentrn_tensors::Buffer as Memory;

use crate::array::{Array, allocate, converted};
use crate::{Ending, Program, frontend};

/// What one device reads and writes, in the NEFF's order. An input that became its output's memory
/// is `None`.
struct Ports {
    inputs: Vec<Option<Arc<Memory>>>,
    outputs: Vec<Memory>,
}

impl Program {
    /// Takes each device's arguments, and gives each one's results. The arguments at `kept` are not
    /// donated.
    pub(crate) fn execute(
        &self,
        arguments: &[&[&Array]],
        kept: &[i64],
    ) -> Result<Vec<Vec<Array>>, Error> {
        if arguments.len() != self.devices.len() {
            let message = format!(
                "{} runs on {} devices, not {}",
                self.name,
                self.devices.len(),
                arguments.len()
            );
            return Err(Error::new(Fault::Input, message));
        }
        let inputs = arguments
            .iter()
            .map(|own| self.inputs(own))
            .collect::<Result<Vec<_>, _>>()?;
        for &position in self
            .donated
            .iter()
            .filter(|&&position| !kept.contains(&(position as i64)))
        {
            arguments.iter().for_each(|own| own[position].delete());
        }
        let mut ports = inputs
            .into_iter()
            .map(|inputs| self.ports(inputs))
            .collect::<Result<Vec<_>, _>>()?;
        let ending = frontend().execute(&mut |options, job, with_reports| {
            let executions = match &mut ports[..] {
                [only] => {
                    let mut options = *options;
                    options.core = self.devices[0];
                    vec![self.run(only, &options)?]
                }
                all => Rank::each_polling(all, job, options.give_up, |rank, own| {
                    let mut options = *options;
                    options.rank = Some(rank);
                    self.run(own, &options)
                })?,
            };
            Ok(executions
                .iter()
                .filter(|_| with_reports)
                .map(|each| self.model.report(each).to_json())
                .collect())
        })?;
        let results = ports
            .into_iter()
            .zip(&self.devices)
            .map(|(own, &device)| self.results(own.outputs, device));
        let results: Vec<_> = results.collect::<Result<_, _>>()?;
        if ending == Ending::Interrupted {
            results.iter().flatten().for_each(Array::delete);
        }
        Ok(results)
    }

    fn inputs(&self, arguments: &[&Array]) -> Result<Vec<Option<Arc<Memory>>>, Error> {
        let sizes = arguments.iter().map(|argument| argument.shape.bytes());
        if !sizes.eq(self.arguments.iter().map(|shape| shape.bytes())) {
            return Err(Error::new(
                Fault::Input,
                format!("{} was compiled for arguments of other shapes", self.name),
            ));
        }
        let input = |argument: &&Array| match argument.shape.is_narrowed() {
            true => self.narrowed(&argument.data()?).map(Arc::new).map(Some),
            false => argument.data().map(Some),
        };
        arguments
            .iter()
            .filter(|argument| argument.shape.bytes() > 0)
            .map(input)
            .collect()
    }

    fn narrowed(&self, data: &[u8]) -> Result<Memory, Error> {
        if let Some(value) = data
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(f64::from_le_bytes)
            .find(|&x| overflows_f32(x))
        {
            return Err(Error::new(
                Fault::Input,
                format!(
                    "an f64 argument of {} holds {value:e}, {BEYOND_F32}",
                    self.name
                ),
            ));
        }
        converted(data, |wide| (f64::from_le_bytes(wide) as f32).to_le_bytes())
    }

    /// An aliased output takes over its input's memory if nothing else holds it.
    fn ports(&self, mut inputs: Vec<Option<Arc<Memory>>>) -> Result<Ports, Error> {
        let mut outputs = Vec::new();
        for spec in self.model.outputs() {
            let unshared = |input: &mut Arc<Memory>| Arc::strong_count(input) == 1;
            let reused = spec
                .alias
                .and_then(|input| inputs[input].take_if(unshared))
                .and_then(Arc::into_inner);
            outputs.push(reused.map_or_else(|| Model::new_output(spec), Ok)?);
        }
        Ok(Ports { inputs, outputs })
    }

    fn run(&self, ports: &mut Ports, options: &Options) -> Result<Execution, Error> {
        let inputs: Vec<&[u8]> = ports
            .inputs
            .iter()
            .map(|input| input.as_ref().map_or(&[][..], |data| data))
            .collect();
        let mut outputs: Vec<&mut [u8]> = ports
            .outputs
            .iter_mut()
            .map(|output| &mut output[..])
            .collect();
        self.model.execute(&inputs, &mut outputs, options)
    }

    fn results(&self, outputs: Vec<Memory>, device: usize) -> Result<Vec<Array>, Error> {
        let mut outputs = outputs.into_iter();
        let mut results = Vec::new();
        for shape in &self.results {
            let data = match (shape.bytes() > 0).then(|| outputs.next()).flatten() {
                Some(data) if shape.is_narrowed() => {
                    converted(&data, |x| f64::from(f32::from_le_bytes(x)).to_le_bytes())?
                }
                Some(data) => data,
                None => allocate(0)?,
            };
            results.push(Array::new(shape.clone(), device, Arc::new(data)));
        }
        Ok(results)
    }
}
