//! Opening a TCP connection between two members of one job.
//!
//! Each side proves that it knows the job's secret, which never travels. Nothing is encrypted.
//!
//! | From | Bytes |
//! |---|---|
//! | listener | the greeting and a nonce |
//! | caller | the greeting, a nonce, its identity, and its proof |
//! | listener | its proof, or zeros if the caller's was wrong. Later, a verdict and its reason |
//!
//! A proof is an HMAC-SHA-256 of the prover's role, both nonces and the identity.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::error::{Error, Result, ensure, error};

/// With the version of the protocol.
const GREETING: &[u8; 16] = b"opentrn ranks 2\n";
const WELCOME: u8 = 0;
const REFUSED: u8 = 1;
const DISMISSED: u8 = 2;
/// How long a caller has to say who it is. The number is a guess.
const PATIENCE: Duration = Duration::from_secs(5);
/// Between attempts. A guess.
const RETRY: Duration = Duration::from_millis(10);
/// Callers that have yet to say who they are. Further ones wait in the backlog. The number is a
/// guess.
const MAX_UNKNOWN_CALLERS: usize = 256;

/// Two numbers by which a caller says who it is.
pub type Identity = [u32; 2];

/// Random bytes that make one handshake unlike any other.
pub type Nonce = [u8; 16];
type Proof = [u8; 32];

/// What the members of a job know, and nobody else.
#[derive(Clone)]
pub enum Secret {
    /// The user chose it for this job, and it holds across hosts and forwarded ports.
    Token(String),
    /// All of a user's jobs on this host have it.
    UserKey([u8; 32]),
}

impl Secret {
    /// A user's key is tied to the listener's address, so that a proof meant for one job opens no
    /// other.
    fn key_at(&self, listener: SocketAddr) -> Vec<u8> {
        match self {
            Secret::Token(token) => token.as_bytes().to_vec(),
            Secret::UserKey(key) => [
                key,
                format!("{} {}", listener.ip().to_canonical(), listener.port()).as_bytes(),
            ]
            .concat(),
        }
    }
}

/// What both proofs are about.
struct Transcript<'a> {
    key: &'a [u8],
    listener: Nonce,
    caller: Nonce,
    identity: [[u8; 4]; 2],
}

impl Transcript<'_> {
    fn signed_by(&self, role: &str) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(self.key).expect("HMAC takes a key of any length");
        mac.chain_update(
            [
                role.as_bytes(),
                &self.listener,
                &self.caller,
                self.identity.as_flattened(),
            ]
            .concat(),
        )
    }

    fn proof(&self, role: &str) -> Proof {
        self.signed_by(role).finalize().into_bytes().into()
    }

    fn is_proved(&self, role: &str, proof: &Proof) -> bool {
        self.signed_by(role).verify_slice(proof).is_ok()
    }
}

/// Its listener closes when it is dropped.
pub struct Door {
    closed: Arc<AtomicBool>,
    keeper: Option<JoinHandle<()>>,
}

/// A caller that knows the secret, and waits to be let in.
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

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)?;
    Ok(nonce)
}

fn read<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

impl Door {
    /// Listens at this address alone. Each caller that knows the secret is handed to `admit`.
    pub fn open(
        address: SocketAddr,
        secret: &Secret,
        admit: impl Fn(Caller) + Send + Sync + 'static,
    ) -> Result<Door> {
        let cannot = |cause: io::Error| error!(Input, "cannot listen at {address}: {cause}");
        let listener = TcpListener::bind(address).map_err(cannot)?;
        listener.set_nonblocking(true).map_err(cannot)?;
        let closed = Arc::new(AtomicBool::new(false));
        let shared = Arc::new((secret.clone(), admit));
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
                let _ =
                    thread::Builder::new().spawn(move || challenge(stream, &shared.0, &shared.1));
            }
        };
        Ok(Door {
            closed,
            keeper: Some(thread::Builder::new().spawn(keep).map_err(cannot)?),
        })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Relaxed);
        self.keeper.take().map(JoinHandle::join);
    }
}

fn challenge(mut stream: TcpStream, secret: &Secret, admit: &dyn Fn(Caller)) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let key = secret.key_at(stream.local_addr()?);
    if let Some(identity) = examine(&mut stream, nonce()?, &key)? {
        admit(Caller { identity, stream });
    }
    Ok(())
}

/// The listener's side. Returns who the caller is, if it knows the secret.
pub fn examine(
    stream: &mut (impl Read + Write),
    nonce: Nonce,
    key: &[u8],
) -> io::Result<Option<Identity>> {
    stream.write_all(&[*GREETING, nonce].concat())?;
    if read(stream)? != *GREETING {
        return Ok(None);
    }
    let transcript = Transcript {
        key,
        listener: nonce,
        caller: read(stream)?,
        identity: [read(stream)?, read(stream)?],
    };
    let belongs = transcript.is_proved("caller", &read(stream)?);
    stream.write_all(&if belongs {
        transcript.proof("listener")
    } else {
        Proof::default()
    })?;
    Ok(belongs.then(|| transcript.identity.map(u32::from_le_bytes)))
}

/// Keeps calling until somebody listens, and returns once it is let in. `wanted` is asked between
/// tries. `who` names the listener in messages.
pub fn call(
    who: &str,
    address: SocketAddr,
    secret: &Secret,
    identity: Identity,
    timeout: Duration,
    wanted: &dyn Fn() -> bool,
) -> Result<TcpStream> {
    let start = Instant::now();
    let left = || timeout.saturating_sub(start.elapsed()).max(RETRY);
    let mut stream = loop {
        match TcpStream::connect_timeout(&address, left().min(PATIENCE)) {
            // The system may give a caller the very port that it calls, which connects it to
            // itself.
            Ok(stream) if stream.local_addr().ok() != Some(address) => break stream,
            _ if start.elapsed() < timeout && wanted() => thread::sleep(RETRY),
            _ => {
                return Err(error!(
                    Timeout,
                    "{who} did not listen at {address} within {timeout:?}"
                ));
            }
        }
    };
    let listener = format!("{who} at {address}");
    let broken = |cause| broken(cause, &listener, timeout);
    stream
        .set_nodelay(true)
        .and_then(|()| stream.set_read_timeout(Some(left())))
        .map_err(broken)?;
    let key = secret.key_at(stream.peer_addr().map_err(broken)?);
    introduce(
        &mut stream,
        &listener,
        nonce().map_err(broken)?,
        &key,
        identity,
        timeout,
    )?;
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
    nonce: Nonce,
    key: &[u8],
    identity: Identity,
    timeout: Duration,
) -> Result {
    let broken = |cause| broken(cause, &listener, timeout);
    let greeting = read(stream).map_err(broken)?;
    ensure!(
        greeting == *GREETING,
        Input,
        "what answers for {listener} is not this version of opentrn"
    );
    let identity = identity.map(u32::to_le_bytes);
    let transcript = Transcript {
        key,
        listener: read(stream).map_err(broken)?,
        caller: nonce,
        identity,
    };
    let answer = [
        &GREETING[..],
        &nonce,
        identity.as_flattened(),
        &transcript.proof("caller"),
    ]
    .concat();
    stream.write_all(&answer).map_err(broken)?;
    ensure!(
        transcript.is_proved("listener", &read(stream).map_err(broken)?),
        Input,
        "what answers for {listener} belongs to another job or user. Choose another port; or, \
         if the ranks are on several hosts or in several containers, set OPENTRN_JOB_TOKEN to \
         the same secret on each"
    );
    let [verdict, length] = read(stream).map_err(broken)?;
    let mut reason = vec![0; length.into()];
    stream.read_exact(&mut reason).map_err(broken)?;
    let reason = String::from_utf8_lossy(&reason);
    ensure!(verdict != DISMISSED, Timeout, "{reason}");
    ensure!(
        verdict == WELCOME,
        Input,
        "{listener} refused this process: {reason}"
    );
    Ok(())
}
