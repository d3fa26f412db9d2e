use std::path::{Path, PathBuf};

use opentrn_runtime::{Error, Fault, Rank, Tensors};
use opentrn_verify::{Blank, Comparison, Divergence, Output, Pair, Verdict};

use super::inputs::Inputs;
use super::ranks::{Job, names_rank, of_rank};
use crate::sides::Sides;
use crate::terminal;

/// Random inputs that show nothing are drawn again, since a small output may be near zero by
/// chance. The number is a guess.
const DRAWS: u64 = 3;

/// Compares a NEFF with the graph that it was compiled from
#[derive(clap::Args)]
pub struct Verify {
    /// A NEFF from any compiler, a file that holds one, or its folder in a compile cache
    neff: PathBuf,
    /// HLO in any form; where jaxlib is installed, also StableHLO [default: the graph beside the
    /// NEFF]
    #[arg(long, value_name = "FILE")]
    hlo: Option<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
    /// The largest relative L2 error of a float output [default: what the NEFF's arithmetic allows]
    #[arg(long, value_name = "T", value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: Job,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f64::INFINITY).contains(value))
        .ok_or("expected a number from 0, such as 1e-3")
}

impl Verify {
    pub fn execute(self) -> Result<(), Error> {
        let (first, graph) = self.open(0)?;
        let count = self.job.ranks.map_or(first.ranks(), |ranks| ranks as usize);
        Rank::check_thread_count(count)?;
        let is_by_rank = names_rank(&self.neff) || self.hlo.as_deref().is_some_and(names_rank);
        let others = (1..count)
            .filter(|_| is_by_rank)
            .map(|rank| Ok(self.open(rank)?.0));
        let pairs = [Ok(first)]
            .into_iter()
            .chain(others)
            .collect::<Result<Vec<_>, Error>>()?;

        let of_neff = |error: Error| error.in_file(&self.neff);
        let attempt = |draw: u64| {
            let inputs = pairs
                .iter()
                .cycle()
                .zip(0..count)
                .map(|(pair, rank)| self.inputs_of(rank, pair, draw));
            let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
            let ranks = Vec::from_iter(pairs.iter().cycle().zip(&inputs));
            opentrn_verify::verify(&ranks, self.tolerance, &self.job.options()).map_err(of_neff)
        };
        let mut verdict = attempt(0)?;
        for draw in (1..DRAWS).filter(|_| self.inputs.paths(0).is_empty()) {
            if verdict.unproven.is_some() {
                verdict = attempt(draw)?;
            }
        }
        let json = || serde_json::to_string_pretty(&verdict).expect("plain data") + "\n";
        terminal::print(&if self.json { json() } else { table(&verdict) })?;
        match verdict.unproven {
            _ if verdict.matches => Ok(()),
            Some(position) => Err(of_neff(Error::new(
                Fault::Input,
                unproven(&verdict.outputs[position].comparison),
            ))),
            None => Err(of_neff(Error::new(
                Fault::Program,
                Self::mismatch(&verdict, &graph),
            ))),
        }
    }

    /// A rank's program, and the path of its graph.
    fn open(&self, rank: usize) -> Result<(Pair, PathBuf), Error> {
        let path = of_rank(&self.neff, rank);
        let given_graph = self.hlo.as_deref().map(|graph| of_rank(graph, rank));
        let Sides {
            neff,
            graph,
            hlo,
            module,
        } = Sides::open(&path, given_graph.as_deref())?;
        Ok((
            Pair::new(neff, (hlo, module)).map_err(|error| error.in_file(&path))?,
            graph,
        ))
    }

    fn inputs_of(&self, rank: usize, pair: &Pair, draw: u64) -> Result<Tensors, Error> {
        match self.inputs.given(pair.model().inputs(), rank)? {
            Some(inputs) => Ok(inputs),
            None => pair.random_inputs(self.inputs.seed.wrapping_add(rank as u64 + (draw << 32))),
        }
    }

    fn mismatch(
        Verdict {
            ranks,
            outputs,
            first_divergence,
            ..
        }: &Verdict,
        graph: &Path,
    ) -> String {
        let mut wrong = Vec::from_iter(
            outputs
                .iter()
                .filter(|each| !each.comparison.matches)
                .map(|each| each.rank),
        );
        let mut message = format!(
            "{} of {} outputs do not match {}",
            wrong.len(),
            outputs.len(),
            graph.display()
        );
        if *ranks > 1 {
            wrong.dedup();
            message += &format!(
                ", on {} of {ranks} ranks, first on rank {}",
                wrong.len(),
                wrong[0]
            );
        }
        if let Some(Divergence {
            operation,
            source,
            is_current,
            ..
        }) = first_divergence
        {
            message += &format!("\n  the first operation that diverges is {operation}");
            message.extend(source.iter().map(|source| format!("\n  from {source}")));
            message += match is_current {
                true => {
                    "\n  unless the tolerance is too tight for it, this is a bug in opentrn's \
                        compiler"
                }
                false => {
                    "\n  the NEFF is not what this version makes of this graph: compile it again"
                }
            };
        }
        message
    }
}

fn table(verdict: &Verdict) -> String {
    let mut text = String::new();
    for outputs in verdict.outputs.chunk_by(|a, b| a.rank == b.rank) {
        text.extend((verdict.ranks > 1).then(|| format!("rank {}:\n", outputs[0].rank)));
        text.extend(
            outputs
                .iter()
                .map(|Output { comparison, .. }| line(comparison)),
        );
    }
    text
}

fn line(comparison: &Comparison) -> String {
    let Comparison {
        name,
        shape,
        error,
        tolerance,
        element_error,
        element_tolerance,
        ..
    } = comparison;
    let mut details = format!("error {error:.1e}, tolerance {tolerance:.1e}");
    if *element_error > 0.0 {
        details +=
            &format!("; worst element {element_error:.1e}, tolerance {element_tolerance:.1e}");
    }
    let verdict = match comparison.blank {
        Some(blank) => {
            details += &format!("; {}", cause(blank));
            "blank"
        }
        None if comparison.matches => "ok",
        None => {
            let worst = comparison.worst.iter();
            details.extend(worst.map(|at| {
                format!(
                    "; {:?} is {} and should be {}",
                    at.index, at.actual, at.expected
                )
            }));
            "MISMATCH"
        }
    };
    format!("{verdict:8} {name} {shape}: {details}\n")
}

fn cause(blank: Blank) -> &'static str {
    match blank {
        Blank::NotFinite => "the graph gives NaNs or infinities",
        Blank::AllZeros => "the graph gives only zeros",
        Blank::AllOnes => "the graph gives only ones",
        Blank::OnlyRounding => "rounding alone could change it entirely",
    }
}

fn unproven(Comparison { name, blank, .. }: &Comparison) -> String {
    let cause = blank.map_or("", cause);
    format!(
        "the comparison shows nothing of {name}: {cause}. Pass --inputs that suit the graph, \
         or another --seed"
    )
}
