//! Ranks that `mpiexec` started. MPI only moves bytes: its own reductions have no fixed order.

#![allow(unsafe_code, reason = "calls into the MPI library")]

mod library;
mod linux;

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use self::library::{Api, Flavor, Library, Status, THREAD_SERIALIZED};
use super::{Event, Incoming, MAX_PAYLOAD_BYTES, Outgoing, Transport};
use crate::error::{Result, ensure, error};

const MESSAGE_TAG: c_int = 1;
const DATA_TAG: c_int = 2;
/// How long a failed job waits for the others to leave with it. The number is a guess.
const GRACE: Duration = Duration::from_secs(1);

struct Mpi<H> {
    api: Api<H>,
    rank: u32,
    ranks: u32,
    /// Messages that MPI may still read.
    posted: VecDeque<(H, Vec<u8>)>,
    /// Tells the thread that started MPI to end it, and hears when it has.
    leave: Sender<()>,
    left: Receiver<Result<[c_int; 2]>>,
    linger: Duration,
}

/// What the launcher and the user have said of the job.
pub struct Launcher {
    pub library: Option<String>,
    pub is_open_mpi: bool,
    pub is_mpich: bool,
    /// How many it started.
    pub ranks: Option<u32>,
}

/// A process can join once. Returns when all ranks have started.
pub fn join(launcher: &Launcher, timeout: Duration) -> Result<Box<dyn Transport>> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let flavor = Library::load(launcher)?;
    ensure!(
        !JOINED.swap(true, Ordering::Relaxed),
        Input,
        "a process can start MPI only once"
    );
    match flavor {
        Flavor::Mpich(api) => start(api, launcher.ranks, timeout),
        Flavor::OpenMpi(api) => start(api, launcher.ranks, timeout),
    }
}

fn checked(function: &str, code: c_int) -> Result {
    ensure!(
        code == 0,
        Peer,
        "{function} failed with code {code}; another rank may have gone away"
    );
    Ok(())
}

/// Starting and ending MPI wait for every rank without a limit, so they get a thread that can be
/// left behind.
fn start<H: Copy + Default + Send + 'static>(
    api: Api<H>,
    launched: Option<u32>,
    timeout: Duration,
) -> Result<Box<dyn Transport>> {
    let (report, left) = channel();
    let (leave, told) = channel();
    let own = move || {
        let _ = report.send(initialise(&api));
        if told.recv().is_ok() {
            // SAFETY: this thread started MPI, and the transport makes no call after it has said to
            // leave.
            unsafe { (api.finalize)() };
        }
    };
    thread::Builder::new()
        .spawn(own)
        .map_err(|cause| error!(Input, "cannot start a thread for MPI: {cause}"))?;
    let late = |_| {
        error!(
            Timeout,
            "another rank did not arrive within {timeout:?}: MPI could not start"
        )
    };
    let [rank, ranks] = left
        .recv_timeout(timeout)
        .map_err(late)??
        .map(|number| number as u32);
    let launched = launched.unwrap_or(ranks);
    ensure!(
        launched == ranks,
        Input,
        "{launched} ranks were started but MPI sees {ranks}; use this library's mpiexec"
    );
    Ok(Box::new(Mpi {
        api,
        rank,
        ranks,
        posted: VecDeque::new(),
        leave,
        left,
        linger: timeout,
    }))
}

fn initialise<H: Copy>(api: &Api<H>) -> Result<[c_int; 2]> {
    let mut provided = 0;
    let mut rank = 0;
    let mut ranks = 0;
    // SAFETY: this is the only start of MPI in the process, null arguments are allowed, and the
    // rest are live integers.
    unsafe {
        checked(
            "MPI_Init",
            (api.init_thread)(
                ptr::null_mut(),
                ptr::null_mut(),
                THREAD_SERIALIZED,
                &mut provided,
            ),
        )?;
        checked(
            "MPI_Comm_set_errhandler",
            (api.set_errhandler)(api.world, api.errors_return),
        )?;
        checked("MPI_Comm_rank", (api.rank)(api.world, &mut rank))?;
        checked("MPI_Comm_size", (api.size)(api.world, &mut ranks))?;
    }
    ensure!(
        provided >= THREAD_SERIALIZED,
        Unsupported,
        "an MPI library without support for threads"
    );
    Ok([rank, ranks])
}

/// Polls until `done`. Ranks often outnumber the CPUs, so a long wait sleeps. Returns false once
/// time is up.
fn until(limit: Duration, spin: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !done()? {
        match start.elapsed() {
            waited if waited >= limit => return Ok(false),
            waited if waited < spin => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(50)),
        }
    }
    Ok(true)
}

impl<H: Copy + Default> Mpi<H> {
    fn is_done(api: &Api<H>, request: &mut H) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the request is one that MPI gave out and has not yet completed.
        checked("MPI_Test", unsafe {
            (api.test)(request, &mut done, &mut Status::new())
        })?;
        Ok(done != 0)
    }

    /// # Safety
    /// `data` stays as it is until the request is done.
    unsafe fn send(&self, peer: u32, tag: c_int, data: &[u8]) -> Result<H> {
        let Api {
            isend, byte, world, ..
        } = self.api;
        let mut request = H::default();
        // SAFETY: the caller's promise.
        let code = unsafe {
            isend(
                data.as_ptr(),
                data.len() as c_int,
                byte,
                peer as c_int,
                tag,
                world,
                &mut request,
            )
        };
        checked("MPI_Isend", code).map(|()| request)
    }

    /// # Safety
    /// `data` is neither used nor freed until the request is done.
    unsafe fn receive(&self, peer: u32, tag: c_int, data: &mut [u8]) -> Result<H> {
        let Api {
            irecv, byte, world, ..
        } = self.api;
        let mut request = H::default();
        let count = data.len() as c_int;
        // SAFETY: the caller's promise.
        let code = unsafe {
            irecv(
                data.as_mut_ptr(),
                count,
                byte,
                peer as c_int,
                tag,
                world,
                &mut request,
            )
        };
        checked("MPI_Irecv", code).map(|()| request)
    }

    /// Frees the messages that have gone. Returns whether all have.
    fn reap(&mut self) -> Result<bool> {
        while let Some((request, _)) = self.posted.front_mut() {
            if !Self::is_done(&self.api, request)? {
                return Ok(false);
            }
            self.posted.pop_front();
        }
        Ok(true)
    }

    fn complete(&self, requests: Vec<(u32, H)>, timeout: Duration) -> Result {
        for (peer, mut request) in requests {
            let done = until(timeout, Duration::from_millis(100), || {
                Self::is_done(&self.api, &mut request)
            })?;
            ensure!(
                done,
                Timeout,
                "rank {peer} did not answer within {timeout:?}"
            );
        }
        Ok(())
    }

    /// # Safety
    /// After an error MPI may still use the buffers, so they must never be given back.
    unsafe fn transfer(
        &self,
        sends: &[Outgoing],
        receives: &mut [Incoming],
        timeout: Duration,
    ) -> Result {
        let mut requests = Vec::new();
        for (peer, data) in receives {
            for piece in data.chunks_mut(MAX_PAYLOAD_BYTES) {
                // SAFETY: the request is completed below, or else the caller's promise holds.
                requests.push((*peer, unsafe { self.receive(*peer, DATA_TAG, piece)? }));
            }
        }
        for &(peer, data) in sends {
            for piece in data.chunks(MAX_PAYLOAD_BYTES) {
                // SAFETY: as above.
                requests.push((peer, unsafe { self.send(peer, DATA_TAG, piece)? }));
            }
        }
        self.complete(requests, timeout)
    }
}

impl<H: Copy + Default + Send> Transport for Mpi<H> {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn rank(&self) -> u32 {
        self.rank
    }

    fn ranks(&self) -> u32 {
        self.ranks
    }

    fn post(&mut self, peer: u32, message: Vec<u8>) -> Result {
        // SAFETY: `posted` keeps the message until its request is done, or for ever.
        let request = unsafe { self.send(peer, MESSAGE_TAG, &message)? };
        self.posted.push_back((request, message));
        self.reap().map(drop)
    }

    fn poll(&mut self, patience: Duration) -> Result<Option<Event>> {
        let api = self.api;
        let mut status = Status::new();
        let mut count = 0;
        let arrived = until(patience, Duration::from_millis(2), || {
            let mut found = 0;
            // SAFETY: the flag and the status are live, and the status is large enough.
            let code = unsafe {
                (api.iprobe)(
                    api.any_source,
                    MESSAGE_TAG,
                    api.world,
                    &mut found,
                    &mut status,
                )
            };
            checked("MPI_Iprobe", code).map(|()| found != 0)
        })?;
        if !arrived {
            return Ok(None);
        }
        // SAFETY: the probe has just filled the status.
        checked("MPI_Get_count", unsafe {
            (api.get_count)(&status, api.byte, &mut count)
        })?;
        let from = api.source(&status) as u32;
        let mut message = std::mem::ManuallyDrop::new(vec![0; count as usize]);
        // SAFETY: the message is freed only once its request is done.
        let request = unsafe { self.receive(from, MESSAGE_TAG, &mut message)? };
        self.complete(vec![(from, request)], self.linger)?;
        Ok(Some(Event::Message(
            from,
            std::mem::ManuallyDrop::into_inner(message),
        )))
    }

    fn exchange(
        &mut self,
        sends: &[Outgoing],
        receives: &mut [Incoming],
        timeout: Duration,
        context: &dyn Fn() -> String,
    ) -> bool {
        // SAFETY: an error ends the process, since MPI has no way to take back a transfer that has
        // begun.
        if let Err(error) = unsafe { self.transfer(sends, receives, timeout) } {
            let _ = writeln!(std::io::stderr(), "error: {error}{}", context());
            std::process::exit(1);
        }
        true
    }

    fn give_up(&mut self) {
        self.linger = GRACE;
    }
}

impl<H> Drop for Mpi<H> {
    fn drop(&mut self) {
        let _ = self.leave.send(());
        if matches!(
            self.left.recv_timeout(self.linger),
            Err(std::sync::mpsc::RecvTimeoutError::Timeout)
        ) {
            // MPI is still at work, and may read them.
            std::mem::forget(std::mem::take(&mut self.posted));
        }
    }
}
