//! A loaded program, and one execution of it.

use std::fmt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use opentrn_isa::Evidence;
use opentrn_neff::Neff;
use opentrn_sim::observer::Observer;
use opentrn_sim::{Program, Route, Summary};
use opentrn_tensors::poison::{FirstWriter, HugePages};
use opentrn_tensors::{Buffer, REUSED_SIZES};

use crate::check::Guard;
use crate::options::Selection;
use crate::ranks::Membership;
use crate::streams::RandomSource;
use crate::{
    Error, Fallback, Fault, Findings, Loaded, Options, Target, TensorSpec, Tensors, load, settings,
    tensors,
};

/// A decoded program. It holds no state between executions, so threads can share it.
pub struct Model {
    pub(crate) program: Program,
    pub(crate) neff: Neff,
    /// For each input, whether an output shares its buffer.
    aliased: Vec<bool>,
    pub(crate) guard: Guard,
    route: Route,
    /// The program whose modelled time counts, if it is another.
    pub(crate) timed: OnceLock<Neff>,
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model")
            .field("target", &self.target())
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}

/// What one execution did. [`Model::report`] tells all of it.
#[derive(Debug)]
pub struct Execution {
    pub(crate) selection: Selection,
    pub(crate) summary: Summary,
    pub(crate) elapsed: Duration,
    findings: Option<Findings>,
    pub(crate) job: Option<Membership>,
}

impl Execution {
    /// How many the engines executed, those of custom operators apart.
    pub fn instructions(&self) -> u64 {
        self.summary.instructions
    }

    /// Time on this machine, which says nothing of the time on a chip.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The sanitizer's warnings, if it ran.
    pub fn findings(&self) -> Option<&Findings> {
        self.findings.as_ref()
    }

    /// Empty if all went as it was asked for.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.selection.fallbacks
    }
}

impl Model {
    /// Loads a NEFF, HLO, assembly or a TorchScript file, or the one program in a folder.
    /// HLO is compiled with the default options.
    pub fn load(path: impl AsRef<Path>) -> Result<Model, Error> {
        let path = path.as_ref();
        Model::from_neff(Loaded::open(path)?.neff).map_err(|error| error.in_file(path))
    }

    /// As [`Model::load`], from the bytes of a file that names no other.
    pub fn from_bytes(file: &[u8]) -> Result<Model, Error> {
        Model::from_neff(load::parse(file)?)
    }

    /// For opentrn's own crates, which pass a valid program; no stability promise.
    #[doc(hidden)]
    pub fn from_neff(neff: Neff) -> Result<Model, Error> {
        let program =
            Program::load_with(&neff, settings::arithmetic()?).map_err(Error::of_emulator)?;
        let mut aliased = vec![false; neff.inputs.len()];
        neff.outputs
            .iter()
            .filter_map(|output| output.alias)
            .for_each(|input| aliased[input] = true);
        Ok(Model {
            guard: Guard::of(&neff),
            route: settings::route()?,
            timed: OnceLock::new(),
            program,
            neff,
            aliased,
        })
    }

    /// For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn neff(&self) -> &Neff {
        &self.neff
    }

    /// In the order in which [`Model::execute`] takes them.
    pub fn inputs(&self) -> &[TensorSpec] {
        &self.neff.inputs
    }

    /// In the order in which [`Model::execute`] takes them.
    pub fn outputs(&self) -> &[TensorSpec] {
        &self.neff.outputs
    }

    /// The chip that the program is for.
    pub fn target(&self) -> Target {
        self.neff.target
    }

    /// The name of [`Model::target`], such as `trn2`.
    pub fn chip(&self) -> &'static str {
        self.target().name()
    }

    /// Physical cores that the program takes.
    pub fn cores(&self) -> usize {
        self.neff.cores.len()
    }

    /// Executes into new tensors. Bytes that the program does not write are 0xff, which is NaN in
    /// every float type.
    pub fn run(&self, inputs: &Tensors, options: &Options) -> Result<(Tensors, Execution), Error> {
        self.allocating(
            &self.buffers_of(inputs)?,
            options,
            |inputs, outputs, options| self.execute(inputs, outputs, options),
        )
    }

    /// As [`Model::run`], with `emulate` in the emulator's place. For opentrn's own crates; no
    /// stability promise.
    #[doc(hidden)]
    pub fn run_with(
        &self,
        inputs: &Tensors,
        options: &Options,
        emulate: impl FnOnce(
            &[&[u8]],
            &mut [&mut [u8]],
            &opentrn_sim::Options,
        ) -> Result<Summary, Error>,
    ) -> Result<(Tensors, Execution), Error> {
        self.allocating(
            &self.buffers_of(inputs)?,
            options,
            |inputs, outputs, options| self.execute_with(inputs, outputs, options, emulate),
        )
    }

    /// As [`Model::run`], watched by `observer`. For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn run_observed(
        &self,
        inputs: &Tensors,
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Result<(Tensors, Execution), Error> {
        self.run_with(inputs, options, |inputs, outputs, settings| {
            self.program
                .run_observed(inputs, outputs, settings, Some(observer))
                .map_err(Error::of_emulator)
        })
    }

    pub(crate) fn buffers_of<'a>(&self, inputs: &'a Tensors) -> Result<Vec<&'a [u8]>, Error> {
        if inputs.specs() != self.inputs() {
            return Err(Error::new(
                Fault::Input,
                "these tensors were made for another model; use `model.inputs()`",
            ));
        }
        Ok(inputs.iter().map(|(_, data)| data).collect())
    }

    /// Memory for an output, which nothing may use before an execution. What that leaves unwritten
    /// is poison only if its [`Options::new_outputs`] says so. For opentrn's own crates; no
    /// stability promise.
    #[doc(hidden)]
    pub fn new_output(spec: &TensorSpec) -> Result<Buffer, Error> {
        // One that aliases an input is overwritten with it.
        let buffer = if spec.alias.is_some() || starts_stale(spec) {
            Buffer::stale(spec.bytes())
        } else {
            Buffer::poisoned(spec.bytes(), FirstWriter::Program)
        };
        buffer.map_err(|error| tensors::no_room(spec, error))
    }

    pub(crate) fn allocating(
        &self,
        inputs: &[&[u8]],
        options: &Options,
        execute: impl FnOnce(&[&[u8]], &mut [&mut [u8]], &Options) -> Result<Execution, Error>,
    ) -> Result<(Tensors, Execution), Error> {
        let mut buffers = self
            .outputs()
            .iter()
            .map(Model::new_output)
            .collect::<Result<Vec<_>, _>>()?;
        let mut outputs: Vec<&mut [u8]> = buffers.iter_mut().map(|buffer| &mut **buffer).collect();
        let options = Options {
            new_outputs: &vec![true; outputs.len()],
            ..*options
        };
        let execution = execute(inputs, &mut outputs, &options)?;
        Ok((
            Tensors::from_parts(
                self.outputs(),
                buffers.into_iter().map(Into::into).collect(),
            ),
            execution,
        ))
    }

    /// Executes on the caller's buffers, which are in the order of [`Model::inputs`] and
    /// [`Model::outputs`], little-endian and in C order. Bytes that the program does not write stay
    /// as they were.
    ///
    /// An output that aliases an input starts as a copy of it. To update in place with no copy, put
    /// the data in the output and pass an empty slice for the input.
    pub fn execute(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
    ) -> Result<Execution, Error> {
        let options = &options.completed()?;
        let mut findings = None;
        let execution =
            self.execute_with(inputs, outputs, options, |inputs, outputs, settings| {
                self.noting_time(inputs, outputs, options, |outputs| {
                    self.emulate(inputs, outputs, settings, options, &mut findings)
                })
            })?;
        Ok(Execution {
            findings,
            ..execution
        })
    }

    pub(crate) fn execute_with(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
        emulate: impl FnOnce(
            &[&[u8]],
            &mut [&mut [u8]],
            &opentrn_sim::Options,
        ) -> Result<Summary, Error>,
    ) -> Result<Execution, Error> {
        let start = Instant::now();
        let may_be_empty = |n: usize| self.aliased[n] && inputs[n].is_empty();
        check_lengths(
            "input",
            self.inputs(),
            inputs.iter().map(|data| data.len()),
            may_be_empty,
        )?;
        check_lengths(
            "output",
            self.outputs(),
            outputs.iter().map(|data| data.len()),
            |_| false,
        )?;
        let mut selection = options.completed()?.select();
        if options.strict {
            self.check_strictly(&selection)?;
        }
        for (spec, output) in self.outputs().iter().zip(outputs.iter_mut()) {
            if let Some(input) = spec
                .alias
                .map(|input| inputs[input])
                .filter(|input| !input.is_empty())
            {
                HugePages::provide_all(output);
                output.copy_from_slice(input);
            }
        }
        let stale_outputs: Vec<_> = (self.outputs().iter().zip(options.new_outputs))
            .map(|(spec, &is_new)| is_new && starts_stale(spec))
            .collect();
        let mut settings = opentrn_sim::Options {
            route: self.route,
            stale_outputs: &stale_outputs,
            simd: selection.simd,
            threads: selection.threads,
            schedule_seed: options.schedule_seed,
            progress: options.progress,
            ..Default::default()
        };
        if self.program.draws_random_numbers() && !options.restarts_generators {
            settings.generator_seed = RandomSource::Generators.advance(options) as u32;
        }
        selection.stochastic_rounding = options.rounding.next_stream(options);
        settings.stochastic_rounding = selection.stochastic_rounding;
        settings.give_up = options.give_up;
        settings.peers = options.rank.map(|rank| &rank.0);
        settings.max_steps = options.max_steps.unwrap_or(settings.max_steps);
        let summary = emulate(inputs, outputs, &settings)?;
        let job = options
            .rank
            .map(|rank| rank.membership(&mut selection.fallbacks));
        if options.strict {
            self.check_strictly(&selection)?;
        }
        Ok(Execution {
            selection,
            summary,
            elapsed: start.elapsed(),
            findings: None,
            job,
        })
    }

    fn check_strictly(&self, selection: &Selection) -> Result<(), Error> {
        let inferred = self
            .program
            .evidence()
            .iter()
            .filter(|(evidence, _)| *evidence == Evidence::Inferred);
        let inferred =
            inferred.map(|(_, rule)| format!("it relies on what is only inferred: {rule}"));
        let reasons: Vec<String> = selection
            .fallbacks
            .iter()
            .map(|each| each.why.clone())
            .chain(inferred)
            .collect();
        if reasons.is_empty() {
            return Ok(());
        }
        Err(Error::new(
            Fault::Unsupported,
            format!("strict mode refuses this run:\n  {}", reasons.join("\n  ")),
        ))
    }
}

/// Whether a new output gets an earlier one's memory, so that the run has to poison what it leaves
/// unwritten.
fn starts_stale(output: &TensorSpec) -> bool {
    output.alias.is_none() && REUSED_SIZES.contains(&output.bytes())
}

pub(crate) fn check_lengths(
    role: &str,
    specs: &[TensorSpec],
    lengths: impl ExactSizeIterator<Item = usize>,
    exempt: impl Fn(usize) -> bool,
) -> Result<(), Error> {
    if lengths.len() != specs.len() {
        return Err(Error::new(
            Fault::Input,
            format!(
                "the model has {} {role}s, not {}",
                specs.len(),
                lengths.len()
            ),
        ));
    }
    for (n, (spec, length)) in specs.iter().zip(lengths).enumerate() {
        if length != spec.bytes() && !exempt(n) {
            let TensorSpec {
                name, dtype, shape, ..
            } = spec;
            let message = format!(
                "{role} {name:?} is {dtype}{shape:?} and takes {} bytes, not {length}",
                spec.bytes()
            );
            return Err(Error::new(Fault::Input, message));
        }
    }
    Ok(())
}
