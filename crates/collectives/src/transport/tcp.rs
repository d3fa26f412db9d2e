//! Ranks that meet at an address, with no launcher.
//!
//! Rank 0 listens there until all have come, and relays every message. So the job has no other open
//! port. It also sends each rank an empty message now and then, by which they tell its stalling
//! from another rank's.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::handshake::{Caller, Door, Secret, call};
use super::{Event, MAX_PAYLOAD_BYTES, Transport};
use crate::MAX_RANKS;
use crate::error::{Result, ensure, error};

/// In place of a frame's length: its rank is lost.
const LOST: u32 = u32::MAX;
/// Lets rank 0's own timeout come first, since it knows who is missing. The number is a guess.
const GRACE: Duration = Duration::from_millis(500);
/// Between rank 0's empty messages. The number is a guess.
const HEARTBEAT: Duration = Duration::from_millis(100);
/// A busy host may hold a thread back for a while, but one that is silent for longer has stalled.
/// The number is a guess.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

/// At rank 0, one for each other rank. Elsewhere, the one to rank 0.
type Links = Arc<Vec<Mutex<TcpStream>>>;

struct Tcp {
    rank: u32,
    ranks: u32,
    links: Links,
    inbox: Receiver<Event>,
    /// How long leaving may wait for the others.
    linger: Duration,
    /// When a frame last came from rank 0.
    heard: Arc<Mutex<Instant>>,
    timeout: Duration,
}

/// `root` is `host:port`. Returns once all ranks have come.
pub fn join(
    root: &str,
    secret: &Secret,
    rank: u32,
    ranks: u32,
    timeout: Duration,
) -> Result<Box<dyn Transport>> {
    ensure!(
        rank < ranks && ranks as usize <= MAX_RANKS,
        Input,
        "there is no rank {rank} among {ranks}"
    );
    let found = root
        .trim()
        .to_socket_addrs()
        .map_err(|cause| cause.to_string());
    let address = found.and_then(|found| found.min().ok_or_else(|| "it names no address".into()));
    let address =
        address.map_err(|cause| error!(Input, "{root:?} is not a host and a port: {cause}"))?;
    ensure!(
        address.port() != 0,
        Input,
        "{root:?} needs a port other than 0"
    );
    let streams = if rank == 0 {
        gather(address, secret, ranks, timeout)?
    } else {
        vec![call(
            "rank 0",
            address,
            secret,
            [rank, ranks],
            timeout.saturating_add(GRACE),
            &|| true,
        )?]
    };
    start(streams, rank, ranks, timeout)
        .map_err(|cause| error!(Input, "cannot keep the job's connections: {cause}"))
}

fn gather(
    address: SocketAddr,
    secret: &Secret,
    ranks: u32,
    timeout: Duration,
) -> Result<Vec<TcpStream>> {
    let start = Instant::now();
    let (arrivals, arrived) = channel();
    let _door = Door::open(address, secret, move |caller| drop(arrivals.send(caller)))?;
    let mut seats: Vec<Option<Caller>> = (1..ranks).map(|_| None).collect();
    while let Some(empty) = seats.iter().position(Option::is_none) {
        let Ok(caller) = arrived.recv_timeout(timeout.saturating_sub(start.elapsed())) else {
            let error = error!(
                Timeout,
                "rank {} did not arrive at {address} within {timeout:?}",
                empty + 1
            );
            seats
                .into_iter()
                .flatten()
                .for_each(|caller| caller.dismiss(&error.message));
            return Err(error);
        };
        let [rank, count] = caller.identity;
        match seats.get_mut((rank as usize).wrapping_sub(1)) {
            _ if count != ranks => {
                caller.refuse(&format!("the job has {ranks} ranks, not {count}"))
            }
            Some(seat @ None) => *seat = Some(caller),
            _ => caller.refuse(&format!("the job already has a rank {rank}")),
        }
    }
    let welcome = |(caller, rank): (Caller, u32)| {
        caller
            .welcome()
            .map_err(|_| error!(Peer, "rank {rank} has gone away"))
    };
    seats.into_iter().flatten().zip(1..).map(welcome).collect()
}

fn start(
    streams: Vec<TcpStream>,
    rank: u32,
    ranks: u32,
    timeout: Duration,
) -> io::Result<Box<dyn Transport>> {
    streams
        .iter()
        .try_for_each(|stream| stream.set_write_timeout(Some(timeout)))?;
    let readers = streams
        .iter()
        .map(TcpStream::try_clone)
        .collect::<io::Result<Vec<_>>>()?;
    let links: Links = Arc::new(streams.into_iter().map(Mutex::new).collect());
    let (events, inbox) = channel();
    let heard = Arc::new(Mutex::new(Instant::now()));
    let thread = || thread::Builder::new().name("opentrn-tcp".into());
    for (reader, from) in readers.into_iter().map(BufReader::new).zip(1..) {
        let links = links.clone();
        let events = events.clone();
        if rank == 0 {
            // Each link has its own, since a write to a rank that has stalled blocks.
            let beating = links.clone();
            thread().spawn(move || beat(&beating[from as usize - 1]))?;
            thread().spawn(move || relay(reader, from, &links, &events))?;
        } else {
            let heard = heard.clone();
            thread().spawn(move || listen(reader, ranks, &events, &heard))?;
        }
    }
    Ok(Box::new(Tcp {
        rank,
        ranks,
        links,
        inbox,
        linger: if rank == 0 { timeout } else { GRACE },
        heard,
        timeout,
    }))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn beat(link: &Mutex<TcpStream>) {
    while write_frame(link, 0, Some(&[])) {
        thread::sleep(HEARTBEAT);
    }
}

/// A frame names its target on the way to rank 0, and its source on the way from there. Returns
/// whether it went.
fn write_frame(link: &Mutex<TcpStream>, rank: u32, message: Option<&[u8]>) -> bool {
    let mut stream = lock(link);
    let head = [rank, message.map_or(LOST, |message| message.len() as u32)].map(u32::to_le_bytes);
    let written = stream
        .write_all(head.as_flattened())
        .and_then(|()| stream.write_all(message.unwrap_or(&[])));
    // Its reader then reports the rank as lost.
    written
        .inspect_err(|_| _ = stream.shutdown(Shutdown::Both))
        .is_ok()
}

/// A rank and its message, which a lost rank lacks. `None` ends the connection.
pub fn read_frame(reader: &mut impl Read, ranks: u32) -> Option<(u32, Option<Vec<u8>>)> {
    let mut head = [[0; 4]; 2];
    reader.read_exact(head.as_flattened_mut()).ok()?;
    match head.map(u32::from_le_bytes) {
        [rank, _] if rank >= ranks => None,
        [rank, LOST] => Some((rank, None)),
        [_, length] if length as usize >= 2 * MAX_PAYLOAD_BYTES => None,
        [rank, length] => {
            let mut message = Vec::new();
            message.try_reserve_exact(length as usize).ok()?;
            reader.take(length.into()).read_to_end(&mut message).ok()?;
            (message.len() == length as usize).then_some((rank, Some(message)))
        }
    }
}

fn relay(mut reader: impl Read, from: u32, links: &Links, events: &Sender<Event>) {
    while let Some((target, Some(message))) = read_frame(&mut reader, links.len() as u32 + 1) {
        match target {
            0 => drop(events.send(Event::Message(from, message))),
            _ => _ = write_frame(&links[target as usize - 1], from, Some(&message)),
        }
    }
    let _ = links[from as usize - 1]
        .lock()
        .map(|stream| stream.shutdown(Shutdown::Both));
    links
        .iter()
        .for_each(|link| _ = write_frame(link, from, None));
    let _ = events.send(Event::Lost(from));
}

fn listen(mut reader: impl Read, ranks: u32, events: &Sender<Event>, heard: &Mutex<Instant>) {
    while let Some((from, message)) = read_frame(&mut reader, ranks) {
        *lock(heard) = Instant::now();
        match message {
            Some(heartbeat) if heartbeat.is_empty() => {}
            Some(message) => _ = events.send(Event::Message(from, message)),
            None => _ = events.send(Event::Lost(from)),
        }
    }
}

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn rank(&self) -> u32 {
        self.rank
    }

    fn ranks(&self) -> u32 {
        self.ranks
    }

    fn post(&mut self, peer: u32, message: Vec<u8>) -> Result {
        let (link, named) = if self.rank == 0 {
            (peer as usize - 1, 0)
        } else {
            (0, peer)
        };
        write_frame(&self.links[link], named, Some(&message));
        Ok(())
    }

    fn poll(&mut self, patience: Duration) -> Result<Option<Event>> {
        match self.inbox.recv_timeout(patience) {
            Err(std::sync::mpsc::RecvTimeoutError::Disconnected) => {
                let who = if self.rank == 0 {
                    "every other rank"
                } else {
                    "rank 0"
                };
                Err(error!(
                    Peer,
                    "{who} has {}",
                    if self.stalled_relay().is_some() {
                        "stalled"
                    } else {
                        "gone away"
                    }
                ))
            }
            event => Ok(event.ok()),
        }
    }

    fn stalled_relay(&self) -> Option<u32> {
        let patience = (self.timeout / 2).clamp(3 * HEARTBEAT, LONGEST_SILENCE);
        (self.rank != 0 && lock(&self.heard).elapsed() > patience).then_some(0)
    }

    fn give_up(&mut self) {
        self.linger = GRACE;
    }
}

/// Rank 0 goes on relaying until the others have left. They read to the end, as closing with data
/// unread would discard what they sent last.
impl Drop for Tcp {
    fn drop(&mut self) {
        let shut = |how| {
            self.links
                .iter()
                .for_each(|link| drop(link.lock().map(|stream| stream.shutdown(how))))
        };
        match self.rank {
            0 => self
                .links
                .iter()
                .for_each(|link| _ = write_frame(link, 0, None)),
            _ => shut(Shutdown::Write),
        }
        let start = Instant::now();
        while self
            .inbox
            .recv_timeout(self.linger.saturating_sub(start.elapsed()))
            .is_ok()
        {}
        shut(Shutdown::Both);
    }
}
