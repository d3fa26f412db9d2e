//! Fits the table of costs to hardware traces, and says how well it then predicts them.
//!
//!     cargo run --release --example fit -- CLONES [--write] [--leave-out] [--keep]
//!
//! `CLONES` holds git clones of the repositories in `traces.txt`, as `owner/name` or
//! `owner+name/repo`. `--write` puts the result in the table, and what the traces cover in
//! `src/covered.txt`. `--leave-out` fits again without each
//! repository, and predicts that one. `--keep` fits nothing, and judges the table as it is. The
//! same traces always give the same table.

mod sample;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::Path;

use opentrn_isa::cost::{Costs, Parameter};
use opentrn_isa::{Chip, Generation};
use opentrn_timing::Coverage;

use self::sample::Sample;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TABLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../isa/src/cost/table.rs");
const COVERED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/covered.txt");
/// The factors by which the search tries to change a parameter, one after another.
const STEPS: [f64; 4] = [1.5, 1.2, 1.07, 1.02];
/// Keeps a parameter about which the traces say little near its start. It weighs less the more
/// programs there are.
const PULL: f64 = 0.04;

/// The mean over programs, so that one which was traced often counts once.
fn mean_by_program<'a>(values: impl IntoIterator<Item = (&'a Sample, f64)>) -> f64 {
    let mut programs: BTreeMap<&str, (f64, f64)> = BTreeMap::new();
    for (sample, value) in values {
        let (sum, count) = programs.entry(sample.program).or_default();
        (*sum, *count) = (*sum + value, *count + 1.0);
    }
    programs
        .values()
        .map(|(sum, count)| sum / count)
        .sum::<f64>()
        / programs.len().max(1) as f64
}

fn three_digits(value: f64) -> f64 {
    format!("{value:.2e}").parse().expect("a number")
}

fn fitted() -> impl Iterator<Item = &'static Parameter> {
    Costs::PARAMETERS
        .iter()
        .filter(|parameter| parameter.fitted_from.is_some())
}

/// One step of the search.
struct Move {
    parameter: &'static Parameter,
    factor: f64,
    /// Gives up what `parameter` gains. Traces often fix the sum of two times more firmly than
    /// either.
    payer: Option<&'static Parameter>,
}

impl Move {
    fn all(step: f64) -> impl Iterator<Item = Move> {
        let part = |it: &Parameter| it.name.strip_suffix("_ns")?.split('_').next();
        fitted().flat_map(move |parameter| {
            let alike = move |it: &&Parameter| {
                it.name != parameter.name && part(it).is_some_and(|_| part(it) == part(parameter))
            };
            let trades = fitted()
                .filter(alike)
                .map(move |payer| (1.0 / step, Some(payer)));
            let moves = [(step, None), (1.0 / step, None)].into_iter().chain(trades);
            moves.map(move |(factor, payer)| Move {
                parameter,
                factor,
                payer,
            })
        })
    }

    fn made(&self, mut costs: Costs) -> Costs {
        let value = (self.parameter.field)(&mut costs);
        let before = std::mem::replace(value, three_digits(*value * self.factor));
        let gain = *value - before;
        if let Some(payer) = self.payer.map(|payer| (payer.field)(&mut costs)) {
            *payer = three_digits(*payer - gain);
        }
        costs
    }
}

/// Makes one move after another for as long as that helps.
fn descend(samples: &[&Sample], mut start: Costs) -> Costs {
    let mut costs = start.clone();
    let pull = PULL
        / samples
            .iter()
            .map(|sample| sample.program)
            .collect::<BTreeSet<_>>()
            .len()
            .max(1) as f64;
    let mut loss = |costs: &mut Costs| {
        let drift: f64 = fitted()
            .map(|it| (*(it.field)(costs) / *(it.field)(&mut start)).ln().abs())
            .sum();
        mean_by_program(samples.iter().map(|&sample| (sample, sample.loss(costs)))) + pull * drift
    };
    let mut best = loss(&mut costs);
    for step in STEPS {
        let mut before = f64::INFINITY;
        while before - best > 1e-4 {
            before = best;
            for each in Move::all(step) {
                loop {
                    let mut trial = each.made(costs.clone());
                    let now = loss(&mut trial);
                    if now >= best {
                        break;
                    }
                    (costs, best) = (trial, now);
                }
            }
        }
    }
    costs
}

/// trn2 starts from round figures. trn1, which has far fewer traces, starts from trn2, and trn3
/// stays there. `known` is trn2's result, if its traces are those of an earlier fit.
fn fit(samples: &[&Sample], known: Option<Costs>) -> [Costs; 3] {
    let of = |generation| {
        samples
            .iter()
            .copied()
            .filter(|it| it.generation() == generation)
            .collect::<Vec<_>>()
    };
    let starting = |generation: Generation, mut from: Option<Costs>| {
        let mut costs = Chip::ALL[generation as usize].costs().clone();
        for parameter in Costs::PARAMETERS {
            if let Some(round) = parameter.fitted_from {
                *(parameter.field)(&mut costs) =
                    from.as_mut().map_or(round, |from| *(parameter.field)(from));
            }
        }
        costs
    };
    let trn2 =
        known.unwrap_or_else(|| descend(&of(Generation::Trn2), starting(Generation::Trn2, None)));
    let trn1 = descend(
        &of(Generation::Trn1),
        starting(Generation::Trn1, Some(trn2.clone())),
    );
    [trn1, trn2.clone(), starting(Generation::Trn3, Some(trn2))]
}

/// The rows of the table, by name.
fn rows(mut tables: [Costs; 3]) -> impl Iterator<Item = (&'static str, String)> {
    fitted().map(move |it| {
        (
            it.name,
            format!(
                "{} = {:?};",
                it.name,
                tables.each_mut().map(|costs| *(it.field)(costs))
            ),
        )
    })
}

fn write_table(tables: [Costs; 3]) -> Result<()> {
    let mut text = std::fs::read_to_string(TABLE)?;
    for (name, row) in rows(tables) {
        let start = text
            .find(&format!(") {name} = ["))
            .ok_or(format!("{TABLE} has no row {name}"))?
            + 2;
        let end = start + text[start..].find('\n').unwrap_or(0);
        text.replace_range(start..end, &row);
    }
    Ok(std::fs::write(TABLE, text)?)
}

fn errors<'a>(samples: &[&'a Sample], tables: &[Costs; 3]) -> Vec<(&'a Sample, [f64; 2])> {
    samples
        .iter()
        .filter_map(|&it| Some((it, it.errors(&tables[it.generation() as usize])?)))
        .collect()
}

fn list(errors: &[(&Sample, [f64; 2])]) {
    for (sample, errors) in errors {
        let [span, total] = errors.map(|error| 100.0 * error);
        println!(
            "{:<16} span {span:+6.1}%  total {total:+6.1}%  {}",
            sample.program, sample.repository
        );
    }
}

fn show(title: &str, errors: &[(&Sample, [f64; 2])]) {
    let [span, total] = [0, 1]
        .map(|n| 100.0 * mean_by_program(errors.iter().map(|(it, error)| (*it, error[n].abs()))));
    let worst = errors
        .iter()
        .map(|(_, [span, _])| 100.0 * span.abs())
        .fold(0.0, f64::max);
    println!(
        "{title}: {} traces, mean error {span:.1}% in span (worst {worst:.1}%), {total:.1}% \
         in total time",
        errors.len()
    );
}

fn main() -> Result<()> {
    let (flags, folders): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|argument| argument.starts_with('-'));
    let known = flags
        .iter()
        .all(|flag| ["--write", "--leave-out", "--keep"].contains(&flag.as_str()));
    let ([clones], true) = (&folders[..], known) else {
        return Err("usage: fit CLONES [--write] [--leave-out] [--keep]".into());
    };
    let asked = |flag: &str| flags.iter().any(|given| given == flag);
    let lines = include_str!("traces.txt")
        .lines()
        .filter(|line| !line.starts_with('#'));
    let samples = lines
        .map(|line| Sample::read(Path::new(clones), line))
        .collect::<Result<Vec<_>>>()?;

    let all: Vec<&Sample> = samples.iter().collect();
    let tables = if asked("--keep") {
        std::array::from_fn(|n| Chip::ALL[n].costs().clone())
    } else {
        fit(&all, None)
    };
    rows(tables.clone()).for_each(|(_, row)| println!("{row}"));
    let fitted = errors(&all, &tables);
    list(&fitted);
    show("fitted to all", &fitted);
    if asked("--write") {
        write_table(tables.clone())?;
        let mut coverage = Coverage::default();
        for sample in &samples {
            sample.cover(&mut coverage, &tables[sample.generation() as usize]);
        }
        std::fs::write(COVERED, coverage.to_string())?;
    }
    if asked("--leave-out") {
        let mut predicted = Vec::new();
        for repository in fitted
            .iter()
            .map(|(sample, _)| sample.repository)
            .collect::<BTreeSet<_>>()
        {
            let (own, others): (Vec<_>, Vec<_>) = all
                .iter()
                .partition(|sample| sample.repository == repository);
            let same_trn2 = !asked("--keep")
                && own
                    .iter()
                    .all(|it: &&Sample| it.generation() != Generation::Trn2);
            let errors = errors(&own, &fit(&others, same_trn2.then(|| tables[1].clone())));
            list(&errors);
            show(&format!("{repository}, left out"), &errors);
            predicted.extend(errors);
        }
        show("each left out", &predicted);
    }
    Ok(())
}
