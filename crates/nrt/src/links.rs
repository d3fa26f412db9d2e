//! Sending tensors from one core to another, perhaps on another host: one TCP connection and one
//! thread for each link.
//!
//! A receiving core listens at the bootstrap port plus its own number, on the one local address
//! that faces its peer.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use opentrn_collectives::transport::handshake::{Caller, Door, Secret, call};
use opentrn_runtime::settings::Settings;
use opentrn_runtime::settings::values::setting;

use crate::handles::Object;
use crate::lock;
use crate::status::{Result, Status, ensure, of_setting};
use crate::storage::Span;

pub const MAX_LINKS: usize = 256;
pub const MAX_PENDING: usize = 128;
const PORT: &str = "NEURON_RT_ASYNC_SENDRECV_BOOTSTRAP_PORT";
const UNEXPECTED: &str = "it is not expected";
/// Between looks at a connection that is not there yet. A guess.
const PAUSE: Duration = Duration::from_millis(20);

/// A failure that can be reported more than once.
type Outcome<T> = std::result::Result<T, (Status, String)>;
/// Peers by address and core, and who waits for each.
type Expected = Arc<Mutex<Vec<((IpAddr, u32), Sender<Caller>)>>>;

/// One core's links, from `nrt_async_sendrecv_init` to `nrt_async_sendrecv_close`.
pub struct Station {
    core: u32,
    first_port: u16,
    secret: Secret,
    timeout: Duration,
    doors: Vec<(IpAddr, Door)>,
    expected: Expected,
    links: Vec<(Link, JoinHandle<()>)>,
}

#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    sends: bool,
    connection: OnceLock<Outcome<TcpStream>>,
    /// `None` once it is closed.
    requests: Mutex<Option<Sender<(Span, Request)>>>,
    closed: AtomicBool,
    pending: AtomicUsize,
}

/// The bytes that were moved, once it is done.
#[derive(Clone, Default)]
pub struct Request(Arc<OnceLock<Outcome<usize>>>);

impl Object for Link {
    const KIND: &str = "communicator";
}

impl Object for Request {
    const KIND: &str = "request";
}

fn reported<T>(outcome: Option<&Outcome<T>>) -> Result<Option<&T>> {
    outcome
        .map(|outcome| {
            outcome
                .as_ref()
                .map_err(|(status, message)| status.because(message))
        })
        .transpose()
}

fn broken(cause: io::Error) -> (Status, String) {
    match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            (Status::Timeout, "the peer did not answer in time".into())
        }
        _ => (Status::Failure, format!("the link has broken: {cause}")),
    }
}

impl Station {
    pub fn new(core: u32) -> Result<Station> {
        let settings = Settings::from_environment().map_err(of_setting)?;
        let port = setting(&[PORT], |text| {
            text.parse()
                .ok()
                .filter(|&port: &u16| port > 0)
                .ok_or(format!("{text:?} is no port"))
        })?;
        let first_port = port.ok_or_else(|| {
            Status::Failure.because(format_args!("set {PORT}, the same on both hosts"))
        })?;
        let (doors, expected, links) = Default::default();
        let secret = opentrn_runtime::job_secret(&settings.job_token).map_err(of_setting)?;
        Ok(Station {
            core,
            first_port,
            timeout: settings.job.timeout,
            secret,
            doors,
            expected,
            links,
        })
    }

    fn address(&self, host: IpAddr, core: u32) -> Result<SocketAddr> {
        let port = u16::try_from(core)
            .ok()
            .and_then(|core| self.first_port.checked_add(core));
        let port = port.ok_or_else(|| {
            Status::Failure.because(format_args!("{PORT} leaves no port for core {core}"))
        })?;
        Ok(SocketAddr::new(host, port))
    }

    pub fn connect(&mut self, host: IpAddr, core: u32) -> Result<Link> {
        let address = self.address(host, core)?;
        let identity = [self.core, core];
        let timeout = self.timeout;
        let secret = self.secret.clone();
        self.add(true, move |wanted| {
            let start = Instant::now();
            loop {
                match call(
                    &format!("core {core}"),
                    address,
                    &secret,
                    identity,
                    timeout.saturating_sub(start.elapsed()),
                    wanted,
                ) {
                    // The peer may yet ask for this link.
                    Err(error)
                        if error.message.ends_with(UNEXPECTED)
                            && start.elapsed() < timeout
                            && wanted() =>
                    {
                        thread::sleep(PAUSE);
                    }
                    Err(error) if start.elapsed() >= timeout => {
                        return Err((Status::Timeout, error.message));
                    }
                    outcome => return outcome.map_err(|error| (Status::Failure, error.message)),
                }
            }
        })
    }

    pub fn accept(&mut self, host: IpAddr, core: u32) -> Result<Link> {
        let facing = facing(host).map_err(|cause| {
            Status::Failure.because(format_args!("no route to {host}: {cause}"))
        })?;
        if !self.doors.iter().any(|(known, _)| *known == facing) {
            let expected = self.expected.clone();
            let own = self.core;
            let admit = move |caller: Caller| {
                let [core, target] = caller.identity;
                let mut expected = lock(&expected);
                let peer = caller
                    .stream
                    .peer_addr()
                    .ok()
                    .filter(|_| target == own)
                    .map(|peer| (peer.ip(), core));
                match expected.iter().position(|(known, _)| Some(*known) == peer) {
                    Some(at) => drop(expected.remove(at).1.send(caller)),
                    None => caller.refuse(UNEXPECTED),
                }
            };
            self.doors.push((
                facing,
                Door::open(self.address(facing, self.core)?, &self.secret, admit)?,
            ));
        }
        let (arrival, arrived) = channel::<Caller>();
        let timeout = self.timeout;
        let link = self.add(false, move |wanted| {
            let start = Instant::now();
            while start.elapsed() < timeout && wanted() {
                if let Ok(caller) = arrived.recv_timeout(PAUSE) {
                    return caller.welcome().map_err(broken);
                }
            }
            Err((
                Status::Timeout,
                format!("core {core} of {host} did not connect within {timeout:?}"),
            ))
        })?;
        lock(&self.expected).push(((host, core), arrival));
        Ok(link)
    }

    fn add(
        &mut self,
        sends: bool,
        open: impl FnOnce(&dyn Fn() -> bool) -> Outcome<TcpStream> + Send + 'static,
    ) -> Result<Link> {
        ensure!(
            self.links.len() < MAX_LINKS,
            Resource,
            "a core has at most {MAX_LINKS} communicators"
        );
        let (requests, queue) = channel();
        let (connection, closed, pending) = Default::default();
        let link = Link(Arc::new(Shared {
            sends,
            connection,
            requests: Mutex::new(Some(requests)),
            closed,
            pending,
        }));
        let shared = link.0.clone();
        let timeout = self.timeout;
        let work = move || {
            let stream = open(&|| !shared.closed.load(Acquire)).and_then(|stream| {
                let limited = stream
                    .set_read_timeout(Some(timeout))
                    .and(stream.set_write_timeout(Some(timeout)));
                limited.map(|()| stream).map_err(broken)
            });
            if let Ok(stream) = shared.connection.get_or_init(|| stream) {
                shared.serve(stream, queue);
            }
        };
        let worker = thread::Builder::new()
            .name("opentrn-link".into())
            .spawn(work);
        self.links.push((
            link.clone(),
            worker.map_err(|cause| Status::Resource.because(format_args!("no thread: {cause}")))?,
        ));
        Ok(link)
    }

    /// Whether every link is connected and has nothing in flight.
    pub fn is_idle(&self) -> bool {
        self.links
            .iter()
            .all(|(link, _)| link.0.connection.get().is_some() && link.0.pending.load(Acquire) == 0)
    }
}

/// No tensor is touched after this.
impl Drop for Station {
    fn drop(&mut self) {
        for (Link(shared), _) in &self.links {
            shared.closed.store(true, Release);
            lock(&shared.requests).take();
            shared
                .connection
                .get()
                .into_iter()
                .flatten()
                .for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        }
        self.links
            .drain(..)
            .for_each(|(_, worker)| drop(worker.join()));
    }
}

/// The local address from which `host` is reached. Nothing is sent to find it.
fn facing(host: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if host.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect((host, 9))?;
    Ok(socket.local_addr()?.ip())
}

impl Shared {
    /// After one failure the stream is out of step, so every later request fails too.
    fn serve(&self, mut stream: &TcpStream, queue: Receiver<(Span, Request)>) {
        let mut failure = None;
        for (span, request) in queue {
            let outcome = match &failure {
                Some(failure) => Err(Clone::clone(failure)),
                None if self.sends => span
                    .read(|data| {
                        stream
                            .write_all(&(data.len() as u64).to_le_bytes())
                            .and_then(|()| stream.write_all(data))
                    })
                    .map(|()| span.len())
                    .map_err(broken),
                None => receive(stream, &span),
            };
            failure = outcome.clone().err();
            self.pending.fetch_sub(1, Release);
            let _ = request.0.set(outcome);
        }
    }
}

fn receive(mut stream: &TcpStream, span: &Span) -> Outcome<usize> {
    let mut length = [0; 8];
    stream.read_exact(&mut length).map_err(broken)?;
    let length = u64::from_le_bytes(length) as usize;
    let room = span.len();
    let too_long = || {
        (
            Status::Failure,
            format!("the peer sent {length} bytes, but the receive takes {room}"),
        )
    };
    span.part(0, length)
        .ok_or_else(too_long)?
        .write(|data| stream.read_exact(data))
        .map_err(broken)?;
    Ok(length)
}

impl Link {
    pub fn is_connected(&self) -> Result<bool> {
        ensure!(
            !self.0.closed.load(Acquire),
            InvalidHandle,
            "this communicator has been closed"
        );
        Ok(reported(self.0.connection.get())?.is_some())
    }

    pub fn submit(&self, span: Span, sends: bool) -> Result<Request> {
        ensure!(
            self.is_connected()?,
            Failure,
            "this communicator is not connected yet"
        );
        ensure!(
            sends == self.0.sends,
            Failure,
            "this communicator goes the other way"
        );
        let requests = lock(&self.0.requests);
        let request = Request::default();
        ensure!(
            self.0.pending.load(Acquire) < MAX_PENDING,
            Resource,
            "{MAX_PENDING} requests are pending"
        );
        self.0.pending.fetch_add(1, Release);
        let sent = requests
            .as_ref()
            .and_then(|requests| requests.send((span, request.clone())).ok());
        sent.map(|()| request)
            .ok_or_else(|| Status::InvalidHandle.because("this communicator has been closed"))
    }
}

impl Request {
    pub fn size(&self) -> Result<Option<usize>> {
        Ok(reported(self.0.get())?.copied())
    }
}
