//! Modelled time on the chip. For opentrn's own commands and bindings; no stability promise.

use std::path::Path;

use opentrn_collectives::Communicator;
use opentrn_neff::{Neff, Provenance};
use opentrn_sim::Program;
use opentrn_tensors::text;
pub use opentrn_timing::{Diff, Needs, Report, Summary};
use opentrn_timing::{Recorder, Trace, Workload};

use crate::{Error, Fault, Model, Options, Rank, Tensors, tensors};

#[doc(hidden)]
impl From<opentrn_timing::Error> for Error {
    fn from(error: opentrn_timing::Error) -> Error {
        let fault = match error {
            opentrn_timing::Error::BadInput(_) => Fault::Input,
            opentrn_timing::Error::Unsupported(_) => Fault::Unsupported,
            opentrn_timing::Error::Program(_) => Fault::Program,
        };
        Error::new(fault, error)
    }
}

/// What a program runs on, if its path depends on its data.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    /// In the order of the program's inputs, and of their sizes.
    Given(&'a [&'a [u8]]),
    MadeUp {
        seed: u64,
    },
}

/// The report has the source lines.
pub fn profile(neff: &Neff, data: Data, options: &Options) -> Result<Report, Error> {
    std::thread::scope(|scope| {
        // Damaged debug info only costs the source lines.
        let decode = |core| neff.origin.provenance.decode(core).unwrap_or_default();
        let sources = scope.spawn(move || (0..neff.cores.len()).map(decode).collect());
        let mut report = time(neff, None, data, options)?;
        report.set_sources(
            sources
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        );
        Ok(report)
    })
}

pub(crate) fn time(
    neff: &Neff,
    loaded: Option<&Program>,
    data: Data,
    options: &Options,
) -> Result<Report, Error> {
    let workload = Workload::new(neff)?;
    if workload.needs() == Needs::Nothing {
        return Ok(Report::new(workload)?);
    }
    let (fresh, made_up, zeros);
    let registers_only = workload.needs() == Needs::Registers;
    let program = match loaded {
        Some(program) => program,
        None => {
            fresh = Program::load(neff).map_err(Error::of_emulator)?;
            &fresh
        }
    };
    let inputs: Vec<&[u8]> = match data {
        Data::Given(inputs) => inputs.into(),
        Data::MadeUp { .. } if registers_only => {
            zeros = neff
                .inputs
                .iter()
                .map(tensors::allocate)
                .collect::<Result<Vec<_>, _>>()?;
            zeros.iter().map(|buffer| &**buffer).collect()
        }
        Data::MadeUp { seed } => {
            made_up = Tensors::random(&neff.inputs, seed)?;
            made_up.iter().map(|(_, data)| data).collect()
        }
    };
    let mut buffers = neff
        .outputs
        .iter()
        .map(tensors::allocate)
        .collect::<Result<Vec<_>, _>>()?;
    let mut outputs: Vec<&mut [u8]> = buffers.iter_mut().map(|buffer| &mut **buffer).collect();
    for (spec, output) in neff
        .outputs
        .iter()
        .zip(&mut outputs)
        .filter(|_| !registers_only)
    {
        let input = spec
            .alias
            .and_then(|input| inputs.get(input))
            .filter(|input| input.len() == output.len());
        input
            .into_iter()
            .for_each(|input| output.copy_from_slice(input));
    }
    let mut recorder = Recorder::new(workload);
    let threads = options.select().threads;
    // No other rank runs, even if the caller has some.
    let alone = match options.rank.map(Rank::communicator) {
        Some(real) => Communicator::imagined(real.rank(), real.ranks(), *real.settings()),
        None => Communicator::imagined(0, program.ranks(), Default::default()),
    };
    let peers = Some(&alone);
    let mut settings = opentrn_sim::Options {
        registers_only,
        threads,
        peers,
        give_up: options.give_up,
        ..Default::default()
    };
    settings.max_steps = options.max_steps.unwrap_or(settings.max_steps);
    program
        .run_observed(&inputs, &mut outputs, &settings, Some(&mut recorder))
        .map_err(Error::of_emulator)?;
    Ok(Report::new(recorder.finish()?)?)
}

/// Adds the run that an NTFF file recorded.
pub fn add_trace(report: &mut Report, path: &Path) -> Result<(), Error> {
    let added =
        Trace::parse(opentrn_tensors::map(path)?).and_then(|trace| report.set_trace(&trace));
    added.map_err(|error| Error::from(error).in_file(path))
}

/// The profile whose JSON a file holds. `None` for anything else, such as a program or a pipe.
pub fn saved_summary(path: &Path) -> Result<Option<Summary>, Error> {
    if !path.is_file() {
        return Ok(None);
    }
    let file = opentrn_tensors::map(path)?;
    if !text::is_json(path, &file) {
        return Ok(None);
    }
    let summary = Summary::from_json(&text::decode(&file));
    Ok(Some(
        summary.map_err(|error| Error::from(error).in_file(path))?,
    ))
}

#[doc(hidden)]
impl Model {
    /// As [`profile`].
    pub fn profile(&self, data: Data, options: &Options) -> Result<Report, Error> {
        profile(&self.neff, data, options)
    }

    /// The report has no source lines, and is made sooner.
    pub fn time(&self, data: Data, options: &Options) -> Result<Report, Error> {
        time(&self.neff, Some(&self.program), data, options)
    }

    /// A NEFF of the same program.
    pub fn to_neff(&self) -> Result<Vec<u8>, Error> {
        let debug_info = if let Provenance::Members(members) = &self.neff.origin.provenance {
            &members[..]
        } else {
            &[]
        };
        Ok(self.neff.to_bytes(debug_info)?)
    }
}
