use std::path::PathBuf;

use opentrn_neff::Neff;
use opentrn_runtime::{Error, Fault, Tensors};
use opentrn_verify::{Comparison, Divergence, Pair, Verdict};

use super::inputs::Inputs;
use crate::mistaken::{Kind, advise};
use crate::{stablehlo, terminal};

/// Compares a NEFF with the graph that it was compiled from
#[derive(clap::Args)]
pub struct Verify {
    /// A NEFF from any compiler
    neff: PathBuf,
    /// An HloModuleProto or HLO text; where jaxlib is installed, also StableHLO
    #[arg(long, value_name = "FILE")]
    hlo: PathBuf,
    #[command(flatten)]
    inputs: Inputs,
    /// The largest relative L2 error of a float output [default: what the NEFF's arithmetic allows]
    #[arg(long, value_name = "T", value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f64::INFINITY).contains(value))
        .ok_or("expected a number from 0, such as 1e-3")
}

impl Verify {
    pub fn execute(self) -> Result<(), Error> {
        let (file, hlo) = (opentrn_tensors::map(&self.neff)?, opentrn_tensors::map(&self.hlo)?);
        let of_neff = |error: Error| error.in_file(&self.neff);
        let neff = Neff::parse(&file).map_err(|error| advise(of_neff(error.into()), &self.neff, &[Kind::Neff]))?;
        let of_graph = |error: Error| advise(error.in_file(&self.hlo), &self.hlo, &[Kind::Graph]);
        let hlo = stablehlo::as_hlo(&hlo).map_err(of_graph)?;
        let module = opentrn_hlo::read(&hlo).map_err(|error| of_graph(error.into()))?;
        let pair = Pair::new(neff, (&hlo, module)).map_err(of_neff)?;
        let inputs = match &self.inputs.path {
            Some(path) => Tensors::read(path, pair.model().inputs())?,
            None => pair.random_inputs(self.inputs.seed)?,
        };
        let verdict = pair.verify(&inputs, self.tolerance).map_err(of_neff)?;
        let json = || serde_json::to_string_pretty(&verdict).expect("plain data") + "\n";
        terminal::print(&if self.json { json() } else { verdict.outputs.iter().map(line).collect() })?;
        if verdict.matches { Ok(()) } else { Err(of_neff(Error::new(Fault::Program, self.mismatch(&verdict)))) }
    }

    fn mismatch(&self, Verdict { outputs, first_divergence, .. }: &Verdict) -> String {
        let wrong = outputs.iter().filter(|output| !output.matches).count();
        let mut message = format!("{wrong} of {} outputs do not match {}", outputs.len(), self.hlo.display());
        if let Some(Divergence { operation, source, is_current, .. }) = first_divergence {
            message += &format!("\n  the first operation that diverges is {operation}");
            message.extend(source.iter().map(|source| format!("\n  from {source}")));
            message += match is_current {
                true => "\n  unless the tolerance is too tight for it, this is a bug in opentrn's compiler",
                false => "\n  the NEFF is not what this version makes of this graph: compile it again",
            };
        }
        message
    }
}

fn line(Comparison { name, shape, error, tolerance, matches, worst }: &Comparison) -> String {
    let (verdict, worst) = if *matches { ("ok", &None) } else { ("MISMATCH", worst) };
    let worst = worst.as_ref().map(|at| format!("; {:?} is {} and should be {}", at.index, at.actual, at.expected));
    format!("{verdict:8} {name} {shape}: error {error:.1e}, tolerance {tolerance:.1e}{}\n", worst.unwrap_or_default())
}
