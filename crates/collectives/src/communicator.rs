//! One rank's end of a job.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use opentrn_num::simd::Simd;

use crate::compose::compose;
use crate::error::{Result, ensure, error};
use crate::execute::{Buffers, execute};
use crate::mail::{Intent, Mail};
use crate::transport::{MAX_PAYLOAD_BYTES, Transport};
use crate::{Algorithm, Call, Error, Kind, cost};

/// How the ranks of a job work together. All must have the same.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Used wherever it can serve, in place of the choice that the SDK documents.
    pub algorithm: Option<Algorithm>,
    /// By default, as many as the chip's largest instance has.
    pub ranks_per_node: Option<NonZeroU32>,
    /// The longest that a rank waits for another.
    pub timeout: Duration,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            algorithm: None,
            ranks_per_node: None,
            timeout: Duration::from_secs(300),
        }
    }
}

/// What was carried out.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// By the name of the kind, and the algorithm.
    pub calls: BTreeMap<(&'static str, Algorithm), u64>,
    /// Why the algorithm that was asked for did not serve.
    pub fallbacks: BTreeSet<String>,
}

/// After one error, every later call gives the same, and the other ranks fail too.
pub struct Communicator {
    rank: u32,
    ranks: u32,
    transport: &'static str,
    settings: Settings,
    /// The transport's number for rank 0.
    first: u32,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub(crate) struct State {
    /// `None` where the other ranks are only imagined.
    pub mail: Option<Mail>,
    scratch: Vec<u8>,
    usage: Usage,
    failure: Option<Error>,
}

impl Communicator {
    pub fn new(transport: Box<dyn Transport>, settings: Settings) -> Communicator {
        let rank = transport.rank();
        let ranks = transport.ranks();
        let name = transport.name();
        let state = State {
            mail: Some(Mail::new(transport, settings.timeout)),
            ..State::default()
        };
        Communicator {
            rank,
            ranks,
            transport: name,
            settings,
            first: 0,
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// One rank of many that do not run. Each output is filled from the rank's own input, so its
    /// values mean nothing, but its work and its cost are real.
    pub fn imagined(rank: u32, ranks: u32, settings: Settings) -> Communicator {
        Communicator {
            rank,
            ranks,
            transport: "none",
            settings,
            first: 0,
            state: Arc::default(),
        }
    }

    /// The `ranks` consecutive ranks among which this one is `rank`, as a job of their own on the
    /// same connections.
    pub fn part(&self, rank: u32, ranks: u32) -> Option<Communicator> {
        let start = self
            .rank
            .checked_sub(rank)
            .filter(|start| rank < ranks && ranks <= self.ranks - start)?;
        Some(Communicator {
            rank,
            ranks,
            first: self.first + start,
            state: self.state.clone(),
            ..*self
        })
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    pub fn transport(&self) -> &'static str {
        self.transport
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What has been done since this was last asked.
    pub fn take_usage(&self) -> Usage {
        std::mem::take(&mut self.state().usage)
    }

    pub fn failure(&self) -> Option<Error> {
        self.state().failure.clone()
    }

    /// Tells the other ranks that this one cannot go on.
    pub fn fail(&self, cause: &str) {
        self.state().fail(&error!(Program, "{cause}"));
    }

    pub(crate) fn guarded<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        let mut state = self.state();
        state.failure.clone().map_or(Ok(()), Err)?;
        state
            .mail
            .iter_mut()
            .for_each(|mail| mail.first = self.first);
        work(&mut state).inspect_err(|error| state.fail(error))
    }

    /// The call on this job's nodes, its algorithm, and why that is not the one that was asked for.
    fn plan<'a>(&self, call: &Call<'a>) -> (Call<'a>, Algorithm, Option<String>) {
        let mut call = *call;
        call.fabric.ranks_per_node = self
            .settings
            .ranks_per_node
            .map_or(call.fabric.ranks_per_node, u32::from);
        match self
            .settings
            .algorithm
            .map(|wanted| (wanted, wanted.lacks(&call)))
        {
            None => (call, Algorithm::choose(&call), None),
            Some((wanted, None)) => (call, wanted, None),
            Some((wanted, Some(need))) => {
                let chosen = Algorithm::choose(&call);
                let wanted = wanted.name();
                let used = chosen.name();
                let kind = call.kind.name();
                let size = call.group.len();
                (
                    call,
                    chosen,
                    Some(format!(
                        "{wanted} needs {need}, so the {kind} of {size} ranks uses {used}"
                    )),
                )
            }
        }
    }

    /// The algorithm that serves a call, and its modelled time in nanoseconds.
    pub fn estimate(&self, call: &Call) -> (Algorithm, f64) {
        let (call, algorithm, _) = self.plan(call);
        (algorithm, cost::nanoseconds(&call, algorithm))
    }

    /// Checks and counts the call, and waits until its whole group has made the same one.
    pub(crate) fn begin<'a>(
        &self,
        state: &mut State,
        call: &Call<'a>,
    ) -> Result<(Call<'a>, Algorithm, usize)> {
        let position = call.check(self.rank, self.ranks)?;
        let (call, algorithm, fallback) = self.plan(call);
        *state
            .usage
            .calls
            .entry((call.kind.name(), algorithm))
            .or_default() += 1;
        state.usage.fallbacks.extend(fallback);
        if let Some(mail) = state
            .mail
            .as_mut()
            .filter(|_| !matches!(call.kind, Kind::Send | Kind::Receive))
        {
            let name = algorithm.name();
            let chip = call.fabric.ranks_per_chip;
            let node = call.fabric.ranks_per_node;
            let what = format!("{call}, by {name} with {chip} ranks a chip and {node} a node");
            mail.agree(
                call.group,
                position,
                Intent {
                    what,
                    origin: call.origin.into(),
                },
            )?;
        }
        Ok((call, algorithm, position))
    }

    /// Any kind but the variable all-to-all. A send has no output, and a receive no input.
    pub fn run(&self, call: &Call, simd: Simd, input: &[u8], output: &mut [u8]) -> Result {
        self.guarded(|state| {
            call.check(self.rank, self.ranks)?;
            let wanted = if call.kind == Kind::Send {
                0
            } else {
                call.output_bytes()
            };
            ensure!(
                output.len() == wanted,
                Program,
                "the {call} gives {wanted} bytes, not {}",
                output.len()
            );
            let (call, algorithm, position) = self.begin(state, call)?;
            let Some(mail) = &mut state.mail else {
                let fill = |piece: &mut [u8]| piece.copy_from_slice(&input[..piece.len()]);
                if input.is_empty() {
                    output.fill(0)
                } else {
                    output.chunks_mut(input.len()).for_each(fill)
                }
                return Ok(());
            };
            let intent = || Intent {
                what: call.to_string(),
                origin: call.origin.into(),
            };
            match call.kind {
                Kind::Send if input.len() > MAX_PAYLOAD_BYTES => {
                    return Err(error!(
                        Unsupported,
                        "a send of more than {MAX_PAYLOAD_BYTES} bytes; split it"
                    ));
                }
                Kind::Send => return mail.send(call.group[1], intent(), input),
                Kind::Receive => return mail.receive(call.group[0], intent(), output),
                Kind::Permute if !call.pairs.iter().any(|&[_, target]| target == self.rank) => {
                    output.fill(0)
                }
                _ => {}
            }
            let schedule = compose(&call, algorithm, position);
            if state.scratch.len() < schedule.scratch_bytes {
                state.scratch = vec![0; schedule.scratch_bytes];
            }
            execute(
                mail,
                &call,
                &schedule,
                simd,
                Buffers {
                    input,
                    output,
                    scratch: &mut state.scratch,
                },
            )
        })
    }

    /// Waits for all ranks. `what` must be the same on each.
    pub fn barrier(&self, what: &str) -> Result {
        self.agree(&Vec::from_iter(0..self.ranks), what, "")
    }

    /// Waits for the ranks of a group that has this one. `what` must be the same on each, and
    /// `origin` says who asks, for messages.
    pub fn agree(&self, group: &[u32], what: &str, origin: &str) -> Result {
        self.guarded(|state| {
            let position = group.iter().position(|&member| member == self.rank);
            let position = position
                .filter(|_| group.iter().all(|&member| member < self.ranks))
                .ok_or_else(|| error!(Program, "{group:?} is no group of rank {}", self.rank))?;
            let intent = Intent {
                what: what.into(),
                origin: origin.into(),
            };
            let mail = state.mail.as_mut();
            mail.map_or(Ok(()), |mail| mail.agree(group, position, intent))
        })
    }

    /// Makes sure that no rank expects more of this one, and that all it sent was received.
    pub fn finish(&self) -> Result {
        self.guarded(|state| state.mail.as_mut().map_or(Ok(()), Mail::flush))?;
        self.barrier("the end of the program")
    }
}

impl State {
    fn fail(&mut self, error: &Error) {
        if let (None, Some(mail)) = (&self.failure, &mut self.mail) {
            mail.abort(&error.message);
        }
        self.failure.get_or_insert_with(|| error.clone());
    }
}
