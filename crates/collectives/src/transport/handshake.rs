//! Opening a TCP connection between two members of one job.
//!
//! The listener sends a greeting with a random challenge. The caller answers with who it is and a digest of the
//! challenge and the job's token, so the token never travels. Nothing is encrypted.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use crate::error::{Error, Result, ensure, error};

/// With the version of the protocol.
const GREETING: &[u8; 16] = b"opentrn ranks 1\n";
const WELCOME: u8 = 0;
const REFUSED: u8 = 1;
const DISMISSED: u8 = 2;
/// How long a caller has to say who it is.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(10);
/// Callers that have yet to say who they are. Further ones wait in the backlog.
const MAX_UNKNOWN_CALLERS: usize = 256;

/// Two numbers by which a caller says who it is.
pub type Identity = [u32; 2];

/// Its listener closes when it is dropped.
pub struct Door {
    closed: Arc<AtomicBool>,
    keeper: Option<JoinHandle<()>>,
}

/// A caller that knows the token, and waits to be let in.
pub struct Caller {
    pub identity: Identity,
    pub stream: TcpStream,
}

impl Caller {
    pub fn welcome(mut self) -> io::Result<TcpStream> {
        self.stream.write_all(&[WELCOME, 0])?;
        self.stream.set_read_timeout(None)?;
        Ok(self.stream)
    }

    pub fn refuse(mut self, reason: &str) {
        turn_away(&mut self.stream, REFUSED, reason);
    }

    /// It belongs, but the others did not come in time.
    pub fn dismiss(mut self, reason: &str) {
        turn_away(&mut self.stream, DISMISSED, reason);
    }
}

fn turn_away(stream: &mut impl Write, verdict: u8, reason: &str) {
    let reason = &reason.as_bytes()[..reason.len().min(255)];
    let _ = stream.write_all(&[&[verdict, reason.len() as u8], reason].concat());
}

fn proof(challenge: &[u8], identity: &[u8], token: &str) -> [u8; 32] {
    Sha256::new().chain_update(challenge).chain_update(identity).chain_update(token).finalize().into()
}

fn read<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// Without a token anyone who can reach the address could join, so it must be one that only this host can reach.
pub fn check_token(address: SocketAddr, token: &str) -> Result {
    ensure!(
        !token.is_empty() || address.ip().to_canonical().is_loopback(),
        Input,
        "other hosts may reach {address}, so the job needs a token: set OPENTRN_JOB_TOKEN to the same secret on every \
         rank, or use 127.0.0.1"
    );
    Ok(())
}

impl Door {
    /// Listens at this address alone. Each caller that knows the token is handed to `admit`.
    pub fn open(address: SocketAddr, token: &str, admit: impl Fn(Caller) + Send + Sync + 'static) -> Result<Door> {
        check_token(address, token)?;
        let cannot = |cause: io::Error| error!(Input, "cannot listen at {address}: {cause}");
        let listener = TcpListener::bind(address).map_err(cannot)?;
        listener.set_nonblocking(true).map_err(cannot)?;
        let (closed, shared) = (Arc::new(AtomicBool::new(false)), Arc::new((token.to_owned(), admit)));
        let is_closed = closed.clone();
        let keep = move || {
            while !is_closed.load(Ordering::Relaxed) {
                let room = Arc::strong_count(&shared) <= MAX_UNKNOWN_CALLERS;
                let Some((stream, _)) = room.then(|| listener.accept().ok()).flatten() else {
                    thread::sleep(RETRY);
                    continue;
                };
                // Each has a thread, so that one that stays silent holds up no other.
                let shared = shared.clone();
                let _ = thread::Builder::new().spawn(move || challenge(stream, &shared.0, &shared.1));
            }
        };
        Ok(Door { closed, keeper: Some(thread::Builder::new().spawn(keep).map_err(cannot)?) })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Relaxed);
        self.keeper.take().map(JoinHandle::join);
    }
}

fn challenge(mut stream: TcpStream, token: &str, admit: &dyn Fn(Caller)) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let challenge = [0, 1].map(|half| RandomState::new().hash_one(half).to_le_bytes()).concat();
    if let Some(identity) = examine(&mut stream, &challenge, token)? {
        admit(Caller { identity, stream });
    }
    Ok(())
}

/// The listener's side. Returns who the caller is, if it knows the token.
pub fn examine(stream: &mut (impl Read + Write), challenge: &[u8], token: &str) -> io::Result<Option<Identity>> {
    stream.write_all(&[&GREETING[..], challenge].concat())?;
    if read(stream)? != *GREETING {
        return Ok(None);
    }
    let (words, answer): ([[u8; 4]; 2], [u8; 32]) = ([read(stream)?, read(stream)?], read(stream)?);
    if answer != proof(challenge, words.as_flattened(), token) {
        turn_away(stream, REFUSED, "it belongs to another job (OPENTRN_JOB_TOKEN differs)");
        return Ok(None);
    }
    Ok(Some(words.map(u32::from_le_bytes)))
}

/// Keeps calling until somebody listens, and returns once it is let in. `wanted` is asked between tries.
pub fn call(
    address: SocketAddr,
    token: &str,
    identity: Identity,
    timeout: Duration,
    wanted: &dyn Fn() -> bool,
) -> Result<TcpStream> {
    check_token(address, token)?;
    let start = Instant::now();
    let left = || timeout.saturating_sub(start.elapsed()).max(RETRY);
    let mut stream = loop {
        match TcpStream::connect_timeout(&address, left().min(PATIENCE)) {
            // The system may give a caller the very port that it calls, which connects it to itself.
            Ok(stream) if stream.local_addr().ok() != Some(address) => break stream,
            _ if start.elapsed() < timeout && wanted() => thread::sleep(RETRY),
            _ => return Err(error!(Timeout, "nobody listened at {address} within {timeout:?}")),
        }
    };
    let broken = |cause| broken(cause, address, timeout);
    stream.set_nodelay(true).and_then(|()| stream.set_read_timeout(Some(left()))).map_err(broken)?;
    introduce(&mut stream, address, token, identity, timeout)?;
    stream.set_read_timeout(None).map_err(broken)?;
    Ok(stream)
}

fn broken(cause: io::Error, listener: impl Display, timeout: Duration) -> Error {
    match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            error!(Timeout, "{listener} did not answer within {timeout:?}")
        }
        _ => error!(Peer, "{listener} closed the connection: {cause}"),
    }
}

/// The caller's side. `listener` and `timeout` are for messages.
pub fn introduce(
    stream: &mut (impl Read + Write),
    listener: impl Display,
    token: &str,
    identity: Identity,
    timeout: Duration,
) -> Result {
    let broken = |cause| broken(cause, &listener, timeout);
    let greeting = read(stream).map_err(broken)?;
    ensure!(greeting == *GREETING, Input, "what listens at {listener} is not this version of opentrn");
    let (challenge, words) = (read::<16>(stream).map_err(broken)?, identity.map(u32::to_le_bytes).concat());
    stream.write_all(&[&GREETING[..], &words, &proof(&challenge, &words, token)].concat()).map_err(broken)?;
    let [verdict, length] = read(stream).map_err(broken)?;
    let mut reason = vec![0; length.into()];
    stream.read_exact(&mut reason).map_err(broken)?;
    let reason = String::from_utf8_lossy(&reason);
    ensure!(verdict != DISMISSED, Timeout, "{reason}");
    ensure!(verdict == WELCOME, Input, "{listener} refused this process: {reason}");
    Ok(())
}
