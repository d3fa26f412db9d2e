//! The modelled time of each execution, which `OPENTRN_TIMES` asks for.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::json;

use crate::profile::{self, Data};
use crate::{Error, Fault, Model, Options, Rank, settings};

impl Model {
    /// Makes `plain` the program whose time counts, where this one also poisons new tensors, as a
    /// chip would not. They have the same inputs. For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn time_as(&self, plain: &[u8]) -> Result<(), Error> {
        if self.timed.get().is_none() {
            let _ = self.timed.set(crate::load::parse(plain)?);
        }
        Ok(())
    }

    /// Does `execute`, and then notes how long a chip would have taken.
    pub(crate) fn noting_time<T>(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
        execute: impl FnOnce(&mut [&mut [u8]]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let is_noted = options.notes_time && !options.is_preview;
        let Some(path) = is_noted.then(settings::times).flatten() else {
            return execute(outputs);
        };
        // An input that is updated in place is in its output, and only until the run.
        let mut given = inputs.to_vec();
        for (spec, output) in self.outputs().iter().zip(outputs.iter()) {
            if let Some(input) = spec.alias {
                given[input] = output;
            }
        }
        let report = match self.timed.get() {
            Some(plain) => profile::time(plain, None, Data::Given(&given), options),
            None => self.time(Data::Given(&given), options),
        };
        // A program's own fault is told better by its run.
        let done = execute(outputs)?;
        let line = json!({
            "program": self.neff.origin.name,
            "pid": std::process::id(),
            "rank": options.rank.map(Rank::index),
            "total_ns": report?.total_ns(),
        });
        append_line("OPENTRN_TIMES", &path, &line.to_string())?;
        Ok(done)
    }
}

/// Adds a line to the file that `variable` names, in one write, so that the lines of several
/// processes do not mix.
pub fn append_line(variable: &str, path: &Path, line: &str) -> Result<(), Error> {
    let file = File::options().append(true).create(true).open(path);
    file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()))
        .map_err(|cause| {
            let message = format!("{variable}: {path:?} cannot be written: {cause}");
            Error::new(Fault::Input, message)
        })
}
