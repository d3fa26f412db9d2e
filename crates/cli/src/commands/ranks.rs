//! The options of commands that work with several ranks.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use opentrn_runtime::settings::values::seconds;
use opentrn_runtime::{Algorithm, Error, Fault, JobOptions, Model, Rank};

const PLACEHOLDER: &str = "{rank}";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct Job {
    /// How many ranks there are [default: as many as the program names]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub ranks: Option<u32>,
    /// Use this for every collective that supports it [default: $OPENTRN_COLLECTIVE_ALGORITHM, or
    /// as the SDK chooses]
    #[arg(long, ignore_case = true, value_parser = algorithm_parser())]
    algorithm: Option<Algorithm>,
    /// How many consecutive ranks share a node [default: $OPENTRN_RANKS_PER_NODE, or those of the
    /// largest instance]
    #[arg(long, value_name = "N")]
    ranks_per_node: Option<NonZeroU32>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Transport {
    /// Every rank is a thread of this process
    Threads,
    /// This process is one of those that mpiexec started
    Mpi,
    /// This process is rank --rank, and meets the others at --root
    Tcp,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct Launch {
    #[command(flatten)]
    pub job: Job,
    /// What connects the ranks
    #[arg(long, value_enum, ignore_case = true, default_value = "threads")]
    transport: Transport,
    /// This process's rank, with --transport tcp
    #[arg(
        long,
        value_name = "N",
        required_if_eq("transport", "tcp"),
        requires = "ranks"
    )]
    rank: Option<u32>,
    /// Where rank 0 listens, with --transport tcp [default: $NEURON_RT_ROOT_COMM_ID]
    #[arg(long, value_name = "HOST:PORT")]
    root: Option<String>,
    /// The longest that a rank waits for another [default: $OPENTRN_COLLECTIVE_TIMEOUT, or 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

fn algorithm_parser() -> impl TypedValueParser<Value = Algorithm> {
    PossibleValuesParser::new(Algorithm::ALL.iter().map(|it| it.name()))
        .try_map(|name| Algorithm::from_name(&name).ok_or("unknown"))
}

impl Job {
    pub fn count(&self, model: &Model) -> usize {
        self.ranks
            .map_or(model.ranks().get(), |ranks| ranks as usize)
    }

    pub fn options(&self) -> JobOptions {
        let mut options = crate::settings().job;
        options.algorithm = self.algorithm.or(options.algorithm);
        options.ranks_per_node = self.ranks_per_node.or(options.ranks_per_node);
        options
    }
}

impl Launch {
    pub fn options(&self) -> JobOptions {
        let mut options = self.job.options();
        options.timeout = self.timeout.unwrap_or(options.timeout);
        options
    }

    /// This process's rank, unless it holds them all.
    pub fn join(&self) -> Result<Option<Rank>, Error> {
        let count = self.job.ranks;
        match (self.transport, self.rank) {
            (Transport::Tcp, Some(index)) => {
                let settings = crate::settings();
                let missing = || {
                    Error::new(
                        Fault::Input,
                        "--transport tcp needs --root, or NEURON_RT_ROOT_COMM_ID",
                    )
                };
                let root = self
                    .root
                    .as_ref()
                    .or(settings.root.as_ref())
                    .ok_or_else(missing)?;
                Rank::tcp(
                    root,
                    &settings.job_token,
                    index,
                    count.unwrap_or(1),
                    &self.options(),
                )
                .map(Some)
            }
            (_, Some(_)) => Err(Error::new(
                Fault::Input,
                "--rank goes only with --transport tcp",
            )),
            (Transport::Mpi, _) => {
                let rank = Rank::mpi(&self.options())?;
                match count.filter(|&count| count as usize != rank.count()) {
                    Some(count) => {
                        let message = format!(
                            "--ranks is {count}, but MPI has {}; use `mpiexec -n {count}`",
                            rank.count()
                        );
                        rank.conclude(|_| Err(Error::new(Fault::Input, message)))
                    }
                    None => Ok(Some(rank)),
                }
            }
            _ => Ok(None),
        }
    }
}

pub fn names_rank(path: &Path) -> bool {
    path.to_string_lossy().contains(PLACEHOLDER)
}

/// With the rank in place of each `{rank}`.
pub fn of_rank(path: &Path, rank: usize) -> PathBuf {
    let part = |part: &std::ffi::OsStr| -> OsString {
        part.to_str().map_or_else(
            || part.into(),
            |text| text.replace(PLACEHOLDER, &rank.to_string()).into(),
        )
    };
    if names_rank(path) {
        path.iter().map(part).collect()
    } else {
        path.into()
    }
}
