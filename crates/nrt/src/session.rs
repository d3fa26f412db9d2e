//! The time from `nrt_init` to `nrt_close`.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, Once, OnceLock, TryLockError, Weak};
use std::thread::{self, Thread};

use opentrn_driver::{Claim, Machine};
use opentrn_runtime::settings::{self, Settings};

use crate::log::{self, log};
use crate::model::Scratchpad;
use crate::queue::Queues;
use crate::status::{Result, Status, ensure, of_setting};
use crate::{handles, lock, profile, trace};

const START: u8 = 0;
const OPEN: u8 = 1;
const CLOSED: u8 = 2;
/// Forked while open, opening or closing: the parent has the cores, and its other threads may have
/// left locks held.
const CHILD: u8 = 3;

static STATE: AtomicU8 = AtomicU8::new(START);
static CURRENT: Mutex<Option<Arc<Session>>> = Mutex::new(None);
/// Held through a change of state.
static CHANGING: Mutex<()> = Mutex::new(());

pub struct Session {
    pub claim: Arc<Claim>,
    pub settings: Settings,
    /// The logical cores that the process sees.
    pub cores: Vec<Core>,
    pub queues: Queues,
}

#[derive(Default)]
pub struct Core {
    /// A core runs one execution at a time.
    pub turn: Mutex<()>,
    /// When its latest execution ended, by modelled time.
    pub modelled_clock_ns: AtomicU64,
    pub scratchpad: Mutex<Weak<Scratchpad>>,
    /// Its rank in the global communicator.
    pub world: Mutex<Option<Arc<opentrn_runtime::Rank>>>,
    pub station: Mutex<Option<crate::links::Station>>,
}

impl Session {
    /// Checks the number of a logical core.
    pub fn core(&self, number: impl Into<i64>) -> Result<usize> {
        let number = number.into();
        let count = self.cores.len();
        ensure!(
            (0..count as i64).contains(&number),
            Invalid,
            "there is no core {number}: this process has {count}"
        );
        Ok(number as usize)
    }
}

pub fn refuse_forked_child() -> Result {
    ensure!(
        STATE.load(Acquire) != CHILD,
        Failure,
        "this process was forked after nrt_init; fork before it, or exec"
    );
    Ok(())
}

pub fn check() -> Result {
    let state = STATE.load(Acquire);
    ensure!(state != START, Uninitialized, "call nrt_init first");
    ensure!(state == OPEN, Closed, "nrt_close has been called");
    Ok(())
}

pub fn current() -> Result<Arc<Session>> {
    check()?;
    lock(&CURRENT)
        .clone()
        .ok_or_else(|| Status::Closed.because("nrt_close has been called"))
}

/// The machine and the number of visible cores: as they are, or as `nrt_init` would make them now.
pub fn machine() -> Result<(Machine, usize)> {
    if let Ok(session) = current() {
        return Ok((session.claim.machine.clone(), session.cores.len()));
    }
    let machine = settings::machine()?;
    let visible = settings::wanted_cores(&machine)?.count();
    Ok((machine, visible))
}

pub fn open() -> Result {
    watch_for_fork();
    let _changing = lock(&CHANGING);
    if STATE.load(Acquire) == OPEN {
        return Ok(());
    }
    log::read_level();
    let settings = Settings::from_environment().map_err(of_setting)?;
    let machine = settings::machine()?;
    let wanted = settings::wanted_cores(&machine)?;
    let inspection = profile::Inspection::from_environment()?;
    let queues = Queues::from_environment()?;
    let claim = Claim::new(&settings::state_folder(), machine, &wanted)?;
    if let Some(why) = &claim.unlisted {
        log!(
            Warning,
            "`opentrn ls` and `opentrn top` will not show this process: {why}"
        );
    }
    log!(
        Info,
        "emulating {}, with logical cores {:?}",
        claim.machine.instance.name(),
        claim.cores
    );
    // The standard library never frees its record of a main thread, and points only into the middle
    // of it. Without a pointer to its start, valgrind reports a possible leak in every program.
    static FIRST_CALLER: OnceLock<Thread> = OnceLock::new();
    FIRST_CALLER.get_or_init(thread::current);
    let cores = claim.cores.clone().map(|_| Core::default()).collect();
    if settings.implicit_async {
        log!(
            Warning,
            "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS is ignored, as in the SDK; use \
             nrta_execute_schedule"
        );
    }
    *lock(&CURRENT) = Some(Arc::new(Session {
        claim,
        settings,
        cores,
        queues,
    }));
    STATE.store(OPEN, Release);
    profile::begin_inspection(inspection)
}

/// Waits for the work in flight, then frees everything.
pub fn close() {
    let _changing = lock(&CHANGING);
    let Some(session) = lock(&CURRENT).take() else {
        return;
    };
    STATE.store(CLOSED, Release);
    session.queues.close();
    session.cores.iter().for_each(|core| drop(lock(&core.turn)));
    profile::end_session();
    trace::stop();
    session
        .cores
        .iter()
        .for_each(|core| drop(lock(&core.station).take()));
    handles::end_session();
    session.leave_jobs();
    session.claim.release();
}

#[allow(unsafe_code, reason = "a call into the C library")]
fn watch_for_fork() {
    extern "C" fn in_child() {
        if STATE.load(Acquire) == OPEN
            || matches!(CHANGING.try_lock(), Err(TryLockError::WouldBlock))
        {
            STATE.store(CHILD, Release);
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler only uses atomics, and the library is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}
