//! What ranks tell one another besides their data, so that no mistake ends in a silent hang.
//!
//! Before any data moves, the ranks of a group compare what they ask for. A rank that has waited a
//! while sends a probe to the one that it waits for, which passes it on if it is waiting too. A
//! probe that comes back proves a deadlock (Chandy, Misra and Haas), and one that does not shows
//! which rank is late.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure, error};
use crate::transport::{Event, Incoming, Outgoing, Transport};

/// How long a rank waits before it first asks whether the job is deadlocked. A guess.
const FIRST_PROBE: Duration = Duration::from_millis(100);
const IF_SLOW: &str = "if it is only slow, raise the timeout";
/// Data travels in pieces that the allocator reuses. The number is a guess.
const PIECE_BYTES: usize = 1 << 20;

/// What a rank is doing.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Intent {
    pub what: String,
    pub origin: String,
}

/// Between two ranks, each lane keeps its order.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Lane {
    Intents,
    Data,
    Parcels,
    Receipts,
}

/// `rank` waits for `peer` to send more than `seen` messages in `lane`.
#[derive(Clone, Serialize, Deserialize)]
struct Wait {
    rank: u32,
    peer: u32,
    lane: Lane,
    seen: u64,
    intent: Intent,
}

#[derive(Serialize, Deserialize)]
enum Note {
    Intent(Intent),
    Data,
    /// What a send carries. It never blocks its sender.
    Parcel(Intent),
    Receipt,
    Probe(Vec<Wait>),
    /// Tells a probe's sender how far it has come.
    Trail(Vec<Wait>),
    Abort {
        cause: String,
    },
}

#[derive(Default)]
struct Peer {
    sent: [u64; 4],
    seen: [u64; 4],
    queues: [VecDeque<(Intent, Vec<u8>)>; 3],
    /// The sends that it has yet to receive.
    unreceived: VecDeque<Intent>,
    lost: bool,
}

pub(crate) struct Mail {
    transport: Box<dyn Transport>,
    rank: u32,
    /// Is added to the ranks that callers name.
    pub first: u32,
    timeout: Duration,
    peers: HashMap<u32, Peer>,
    intent: Intent,
    /// Another rank has told everyone of a failure.
    aborted: bool,
}

impl Intent {
    fn of(&self, rank: u32) -> String {
        let at = if self.origin.is_empty() {
            String::new()
        } else {
            format!("\n    at {}", self.origin)
        };
        format!("\n  rank {rank}: {}{at}", self.what)
    }
}

impl Note {
    fn lane(&self) -> Option<Lane> {
        match self {
            Note::Intent(_) => Some(Lane::Intents),
            Note::Data => Some(Lane::Data),
            Note::Parcel(_) => Some(Lane::Parcels),
            Note::Receipt => Some(Lane::Receipts),
            _ => None,
        }
    }

    /// The payload, the note as JSON, and the note's length.
    fn pack(&self, payload: &[u8]) -> Vec<u8> {
        let note = serde_json::to_vec(self).expect("a note is plain data");
        [payload, &note, &(note.len() as u32).to_le_bytes()].concat()
    }

    fn unpack(mut message: Vec<u8>, ranks: u32) -> Option<(Note, Vec<u8>)> {
        let (rest, length) = message.split_last_chunk()?;
        let start = rest
            .len()
            .checked_sub(u32::from_le_bytes(*length) as usize)?;
        let note = serde_json::from_slice(&rest[start..]).ok()?;
        if let Note::Probe(chain) | Note::Trail(chain) = &note
            && chain.iter().any(|wait| wait.rank.max(wait.peer) >= ranks)
        {
            return None;
        }
        message.truncate(start);
        Some((note, message))
    }
}

impl Mail {
    pub fn new(transport: Box<dyn Transport>, timeout: Duration) -> Mail {
        Mail {
            rank: transport.rank(),
            transport,
            first: 0,
            timeout,
            peers: HashMap::new(),
            intent: Intent::default(),
            aborted: false,
        }
    }

    fn peer(&mut self, rank: u32) -> &mut Peer {
        self.peers.entry(rank).or_default()
    }

    fn post(&mut self, peer: u32, note: &Note, payload: &[u8]) -> Result {
        if let Some(lane) = note.lane() {
            self.peer(peer).sent[lane as usize] += 1;
        }
        self.transport.post(peer, note.pack(payload))
    }

    /// Returns once every rank of the group is known to have the same intent, after a round for
    /// each doubling.
    pub fn agree(&mut self, group: &[u32], position: usize, intent: Intent) -> Result {
        self.intent = intent;
        let size = group.len();
        let note = Note::Intent(self.intent.clone());
        for distance in (0..)
            .map(|round| 1 << round)
            .take_while(|&distance| distance < size)
        {
            self.post(self.first + group[(position + distance) % size], &note, &[])?;
            let peer = self.first + group[(position + size - distance) % size];
            let (theirs, _) = self.next(peer, Lane::Intents)?;
            ensure!(
                theirs.what == self.intent.what,
                Program,
                "{}",
                self.disagreement(peer, &theirs)
            );
        }
        Ok(())
    }

    fn disagreement(&self, peer: u32, theirs: &Intent) -> String {
        let mut sides = [(self.rank, &self.intent), (peer, theirs)];
        sides.sort_by_key(|&(rank, _)| rank);
        let [(one, first), (other, second)] = sides;
        format!(
            "ranks {one} and {other} disagree{}{}",
            first.of(one),
            second.of(other)
        )
    }

    /// Only among ranks that have agreed.
    pub fn exchange(&mut self, sends: &mut [Outgoing], receives: &mut [Incoming]) -> Result {
        sends.iter_mut().for_each(|(peer, _)| *peer += self.first);
        receives
            .iter_mut()
            .for_each(|(peer, _)| *peer += self.first);
        let context = || self.intent.of(self.rank);
        if self
            .transport
            .exchange(sends, receives, self.timeout, &context)
        {
            return Ok(());
        }
        for &(peer, data) in &*sends {
            data.chunks(PIECE_BYTES)
                .try_for_each(|piece| self.post(peer, &Note::Data, piece))?;
        }
        for (peer, data) in receives {
            for piece in data.chunks_mut(PIECE_BYTES) {
                let (_, payload) = self.next(*peer, Lane::Data)?;
                ensure!(
                    payload.len() == piece.len(),
                    Peer,
                    "rank {peer} sent data that does not fit its schedule"
                );
                piece.copy_from_slice(&payload);
            }
        }
        Ok(())
    }

    pub fn send(&mut self, peer: u32, intent: Intent, data: &[u8]) -> Result {
        let peer = self.first + peer;
        self.peer(peer).unreceived.push_back(intent.clone());
        self.post(peer, &Note::Parcel(intent), data)
    }

    pub fn receive(&mut self, peer: u32, intent: Intent, data: &mut [u8]) -> Result {
        self.intent = intent;
        let peer = self.first + peer;
        let (theirs, payload) = self.next(peer, Lane::Parcels)?;
        ensure!(
            payload.len() == data.len(),
            Program,
            "{}",
            self.disagreement(peer, &theirs)
        );
        data.copy_from_slice(&payload);
        self.post(peer, &Note::Receipt, &[])
    }

    /// Waits until all that was sent has been received.
    pub fn flush(&mut self) -> Result {
        let oldest = |(&rank, peer): (&u32, &Peer)| Some((rank, peer.unreceived.front()?.clone()));
        while let Some((peer, intent)) = self
            .peers
            .iter()
            .filter_map(oldest)
            .min_by_key(|&(rank, _)| rank)
        {
            self.intent = intent;
            self.wait(peer, Lane::Receipts)?;
        }
        Ok(())
    }

    /// Fails every other rank at its next wait.
    pub fn abort(&mut self, cause: &str) {
        let rank = self.rank;
        let note = Note::Abort {
            cause: cause.into(),
        };
        let uninformed = if self.aborted {
            0
        } else {
            self.transport.ranks()
        };
        for peer in (0..uninformed).filter(|&peer| peer != rank) {
            // A rank that cannot be reached has failed already.
            let _ = self.post(peer, &note, &[]);
        }
        self.transport.give_up();
    }

    fn next(&mut self, peer: u32, lane: Lane) -> Result<(Intent, Vec<u8>)> {
        loop {
            match self.peer(peer).queues[lane as usize].pop_front() {
                Some(message) => return Ok(message),
                None => self.wait(peer, lane)?,
            }
        }
    }

    /// Until one more message has come from `peer` in `lane`.
    fn wait(&mut self, peer: u32, lane: Lane) -> Result {
        let start = Instant::now();
        let seen = self.peer(peer).seen[lane as usize];
        let mut probe_at = FIRST_PROBE.min(self.timeout / 2);
        let mut trail = Vec::new();
        let link = |mail: &Mail| Wait {
            rank: mail.rank,
            peer,
            lane,
            seen,
            intent: mail.intent.clone(),
        };
        while self.peer(peer).seen[lane as usize] == seen {
            ensure!(
                !self.peer(peer).lost,
                Peer,
                "rank {peer} has gone away{}",
                self.intent.of(self.rank)
            );
            let waited = start.elapsed();
            if waited >= probe_at {
                probe_at = waited + (self.timeout / 4).min(Duration::from_secs(2));
                self.post(peer, &Note::Probe(vec![link(self)]), &[])?;
            }
            let Some((from, note)) =
                self.fetch(probe_at.min(self.timeout).saturating_sub(waited))?
            else {
                let late = trail.last().map_or(peer, |last: &Wait| last.peer);
                let limit = self.timeout;
                let here = self.intent.of(self.rank);
                if start.elapsed() >= limit {
                    let cause = match self.transport.stalled_relay() {
                        Some(relay) => {
                            format!("rank {relay}, which relays every message, has stalled")
                        }
                        None => format!("rank {late} did not arrive within {limit:?}"),
                    };
                    return Err(error!(Timeout, "{cause}; {IF_SLOW}{here}"));
                }
                continue;
            };
            match note {
                Note::Abort { cause } => {
                    self.aborted = true;
                    return Err(error!(Peer, "rank {from} failed: {cause}"));
                }
                Note::Trail(chain)
                    if chain
                        .first()
                        .is_some_and(|w| (w.peer, w.lane, w.seen) == (peer, lane, seen)) =>
                {
                    trail = chain;
                }
                Note::Probe(chain) => self.pass_on(from, chain, link(self))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, from: u32, mut chain: Vec<Wait>, own: Wait) -> Result {
        // What the sender waits for may be on its way.
        if chain
            .last()
            .is_none_or(|last| self.peer(from).sent[last.lane as usize] != last.seen)
        {
            return Ok(());
        }
        if let Some(start) = chain.iter().position(|wait| wait.rank == self.rank) {
            let cycle = &mut chain[start..];
            cycle.rotate_left(
                (0..cycle.len())
                    .min_by_key(|&at| cycle[at].rank)
                    .unwrap_or(0),
            );
            let mut message = String::from("deadlock: the ranks disagree on what comes next");
            for wait in cycle {
                let _ = write!(
                    message,
                    "{}\n    waits for rank {}",
                    wait.intent.of(wait.rank),
                    wait.peer
                );
            }
            return Err(error!(Program, "{message}"));
        }
        let sender = chain[0].rank;
        let next = own.peer;
        chain.push(own);
        self.post(sender, &Note::Trail(chain.clone()), &[])?;
        self.post(next, &Note::Probe(chain), &[])
    }

    /// Files one message. Returns it only if it belongs to no lane.
    fn fetch(&mut self, patience: Duration) -> Result<Option<(u32, Note)>> {
        let (from, message) = match self.transport.poll(patience)? {
            None => return Ok(None),
            Some(Event::Message(from, message)) => (from, message),
            Some(Event::Lost(rank)) => {
                self.peer(rank).lost = true;
                return Ok(None);
            }
        };
        let (note, payload) = Note::unpack(message, self.transport.ranks())
            .ok_or_else(|| error!(Peer, "rank {from} sent a message that cannot be read"))?;
        let peer = self.peer(from);
        let Some(lane) = note.lane() else {
            return Ok(Some((from, note)));
        };
        peer.seen[lane as usize] += 1;
        match note {
            Note::Receipt => drop(peer.unreceived.pop_front()),
            Note::Intent(intent) | Note::Parcel(intent) => {
                peer.queues[lane as usize].push_back((intent, payload))
            }
            _ => peer.queues[lane as usize].push_back((Intent::default(), payload)),
        }
        Ok(None)
    }
}
