//! Running a model on several ranks.

use std::num::NonZeroUsize;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{fmt, thread};

use opentrn_collectives::transport::handshake::Secret;
use opentrn_collectives::transport::{carried, mpi, tcp, threads};
use opentrn_collectives::{Communicator, ErrorKind};
use serde_json::{Value, json};

use crate::{
    Algorithm, Error, Execution, Fallback, Fault, JobOptions, Model, Options, Tensors, settings,
};

/// Each has a thread, and memory of its own. The number is a guess.
const MAX_THREAD_RANKS: usize = 4096;
/// Well under what a person notices after Ctrl-C.
const BETWEEN_POLLS: Duration = Duration::from_millis(50);

/// One member of a job. Give it to an execution in [`Options::rank`].
///
/// Once a collective has failed on one rank, every later one fails on all.
pub struct Rank(pub(crate) Communicator);

/// A rank's part in one execution, for the report.
#[derive(Debug)]
pub(crate) struct Membership {
    pub transport: &'static str,
    pub account: Value,
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Rank")
            .field("index", &self.index())
            .field("count", &self.count())
            .finish_non_exhaustive()
    }
}

impl Rank {
    /// All the ranks of a job that lives in this process. Each needs a thread of its own.
    pub fn threads(count: usize, job: &JobOptions) -> Result<Vec<Rank>, Error> {
        Rank::check_thread_count(count)?;
        Ok(threads::connect(count as u32)
            .map(|end| Rank(Communicator::new(end, *job)))
            .collect())
    }

    #[doc(hidden)]
    pub fn check_thread_count(count: usize) -> Result<(), Error> {
        match count {
            1..=MAX_THREAD_RANKS => Ok(()),
            _ => Err(Error::new(
                Fault::Input,
                format!("one process runs 1 to {MAX_THREAD_RANKS} ranks, not {count}"),
            )),
        }
    }

    /// This process's rank among those that `mpiexec` started. A process can ask once.
    ///
    /// MPI cannot take back a transfer, so if a peer fails in the middle of one, this process exits
    /// with status 1.
    pub fn mpi(job: &JobOptions) -> Result<Rank, Error> {
        Ok(Rank(Communicator::new(
            mpi::join(&settings::mpi_launcher()?, job.timeout)?,
            *job,
        )))
    }

    /// Meets the other ranks at `host:port`, where rank 0 listens. Only ranks with the same `token`
    /// are let in. With an empty one, only this user's processes on this host are.
    pub fn tcp(
        root: &str,
        token: &str,
        index: u32,
        count: u32,
        job: &JobOptions,
    ) -> Result<Rank, Error> {
        Ok(Rank(Communicator::new(
            tcp::join(root, &job_secret(token)?, index, count, job.timeout)?,
            *job,
        )))
    }

    /// A rank whose messages the caller moves, by way of PyTorch's Gloo. It is given those that go
    /// out in `post`, and hands over each that comes in, with its sender, to the function that it
    /// gets. For opentrn's own crates.
    #[doc(hidden)]
    pub fn gloo(
        index: u32,
        count: u32,
        job: &JobOptions,
        post: carried::Post,
    ) -> (Rank, impl Fn(u32, Option<Vec<u8>>) + Send + Sync + use<>) {
        let (end, inbox) = carried::join("gloo", index, count, post);
        let deliver = move |peer, message| inbox.deliver(peer, message);
        (Rank(Communicator::new(end, *job)), deliver)
    }

    /// Rank 0 of so many, of which no other runs. For opentrn's own crates.
    #[doc(hidden)]
    pub fn imagined(count: u32, job: &JobOptions) -> Rank {
        Rank(Communicator::imagined(0, count, *job))
    }

    /// For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn communicator(&self) -> &Communicator {
        &self.0
    }

    /// From 0.
    pub fn index(&self) -> usize {
        self.0.rank() as usize
    }

    /// How many ranks the job has.
    pub fn count(&self) -> usize {
        self.0.ranks() as usize
    }

    /// Does `work`, which is all that this rank has to do. If it fails, so do the others. If it
    /// succeeds, waits for them, and makes sure that none expects more of this rank.
    pub fn conclude<R>(&self, work: impl FnOnce(&Rank) -> Result<R, Error>) -> Result<R, Error> {
        let result = work(self).inspect_err(|error| self.0.fail(&error.to_string()))?;
        self.0.finish()?;
        Ok(result)
    }

    /// Runs a job of threads, in which rank `n` does `work` on the nth item. Returns the results in
    /// that order, or the error of the rank that failed first.
    pub fn each<T: Send, R: Send>(
        items: impl IntoIterator<Item = T>,
        job: &JobOptions,
        work: impl Fn(&Rank, T) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        Rank::each_polling(items, job, None, work)
    }

    /// As [`Rank::each`], while this thread calls `poll` now and then: Python sees Ctrl-C only
    /// there. For opentrn's own crates.
    #[doc(hidden)]
    pub fn each_polling<T: Send, R: Send>(
        items: impl IntoIterator<Item = T>,
        job: &JobOptions,
        poll: Option<&(dyn Fn() -> bool + Sync)>,
        work: impl Fn(&Rank, T) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let items = Vec::from_iter(items);
        let work = &work;
        let ranks = Rank::threads(items.len(), job)?;
        let run = move |rank: Rank, item| {
            rank.conclude(|rank| work(rank, item))
                .map_err(|error| (rank.is_echo(), rank.blame(error)))
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            // Nothing is sent. The channel closes when the last rank has ended.
            let (running, ended) = channel::<()>();
            let spawn = move |(rank, item): (Rank, T)| {
                let running = running.clone();
                thread::Builder::new()
                    .name(format!("rank {}", rank.index()))
                    .spawn_scoped(scope, move || {
                        let _running = running;
                        run(rank, item)
                    })
            };
            let started: Vec<_> = ranks.into_iter().zip(items).map(spawn).collect();
            while let Some(poll) = poll
                && ended.recv_timeout(BETWEEN_POLLS) == Err(RecvTimeoutError::Timeout)
            {
                poll();
            }
            let join = |started: std::io::Result<thread::ScopedJoinHandle<_>>| match started {
                Ok(thread) => thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(cause) => Err((
                    false,
                    Error::new(
                        Fault::Input,
                        format!("cannot start a rank's thread: {cause}"),
                    ),
                )),
            };
            started.into_iter().map(join).collect()
        });
        match outcomes
            .iter()
            .filter_map(|outcome| outcome.as_ref().err())
            .min_by_key(|(is_echo, _)| *is_echo)
        {
            Some((_, error)) => Err(error.clone()),
            None => Ok(outcomes.into_iter().flatten().collect()),
        }
    }

    /// Whether it has failed only because another rank did.
    #[doc(hidden)]
    pub fn is_echo(&self) -> bool {
        self.0
            .failure()
            .is_some_and(|failure| failure.kind == ErrorKind::Peer)
    }

    /// Names this rank in an error, unless it is the only one or the error already does.
    #[doc(hidden)]
    pub fn blame(&self, error: Error) -> Error {
        let name = format!("rank {}", self.index());
        if self.count() == 1 || error.to_string().contains(&format!("\n  {name}:")) {
            return error;
        }
        error.in_file(name.as_ref())
    }

    pub(crate) fn membership(&self, fallbacks: &mut Vec<Fallback>) -> Membership {
        let usage = self.0.take_usage();
        let job = self.0.settings();
        fallbacks.extend(usage.fallbacks.into_iter().map(|why| Fallback {
            what: "algorithm",
            why,
        }));
        let call = |((kind, algorithm), count): ((_, Algorithm), _)| {
            json!({
                "kind": kind,
                "algorithm": algorithm.name(),
                "count": count,
            })
        };
        let account = json!({
            "rank": self.index(),
            "ranks": self.count(),
            "requested": job.algorithm.map(Algorithm::name),
            "executed": Vec::from_iter(usage.calls.into_iter().map(call)),
        });
        Membership {
            transport: self.0.transport(),
            account,
        }
    }

    /// The CPUs that each rank gets where all are threads of this process.
    pub(crate) fn share_of(&self, cpus: usize) -> usize {
        if self.0.transport() == "threads" {
            (cpus / self.count()).max(1)
        } else {
            cpus
        }
    }
}

/// The token, or without one the key of this user on this host. For opentrn's own crates.
pub fn job_secret(token: &str) -> Result<Secret, Error> {
    Ok(if token.is_empty() {
        Secret::UserKey(opentrn_driver::user_key(&settings::state_folder())?)
    } else {
        Secret::Token(token.into())
    })
}

impl Model {
    /// One more than the highest rank that the program names. A program whose groups are "all
    /// ranks" names none, and runs on any number.
    pub fn ranks(&self) -> NonZeroUsize {
        NonZeroUsize::new(self.program.ranks() as usize).unwrap_or(NonZeroUsize::MIN)
    }

    /// Whether it moves data between ranks.
    pub fn communicates(&self) -> bool {
        self.program.communicates()
    }

    /// Runs one rank for each set of inputs, as threads. [`Rank::each`] does the same for buffers
    /// that the caller owns, or for a different model on each rank.
    pub fn run_on_ranks(
        &self,
        inputs: &[Tensors],
        options: &Options,
        job: &JobOptions,
    ) -> Result<Vec<(Tensors, Execution)>, Error> {
        Rank::each(inputs, job, |rank, inputs| {
            self.run(
                inputs,
                &Options {
                    rank: Some(rank),
                    ..*options
                },
            )
        })
    }
}

#[doc(hidden)]
impl From<Communicator> for Rank {
    fn from(communicator: Communicator) -> Rank {
        Rank(communicator)
    }
}

#[doc(hidden)]
impl From<opentrn_collectives::Error> for Error {
    fn from(error: opentrn_collectives::Error) -> Error {
        match error.kind {
            ErrorKind::Input => Error::new(Fault::Input, error),
            ErrorKind::Unsupported => {
                Error::new(Fault::Unsupported, format!("not supported: {error}"))
            }
            _ => Error::new(Fault::Program, error),
        }
    }
}
