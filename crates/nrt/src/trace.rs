//! The system trace: a ring of events for each core, read as the vendor's JSON.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use opentrn_driver::now_ns;
use serde_json::{Map, Value, json};

use crate::lock;
use crate::status::{Result, Status, ensure};

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind { $($kind),* }

        pub const KINDS: &[(Kind, &str)] = &[$((Kind::$kind, $name)),*];
    };
}

kinds! {
    Load "nrt_load",
    Execute "nrt_execute",
    Running "nc_exec_running",
    Numerical "numerical_err",
    Allocate "nrt_tensor_allocate",
    Free "nrt_tensor_free",
    Read "nrt_tensor_read",
    Write "nrt_tensor_write",
    ReadBatch "nrt_tensor_read_batch",
    WriteBatch "nrt_tensor_write_batch",
    // Never recorded, but programs name them in their filters.
    Collective "cc_running",
    Barrier "cc_exec_barrier",
    ModelSwitch "nrt_model_switch",
    ClockSync "timestamp_sync_point",
    Notification "hw_notify",
}

impl Kind {
    pub fn named(name: &str) -> Result<Kind> {
        let unknown =
            || format!("{name:?} is no event type; nrt_sys_trace_get_event_types lists them");
        KINDS
            .iter()
            .find(|row| row.1 == name)
            .map(|row| row.0)
            .ok_or_else(|| Status::Invalid.because(unknown()))
    }
}

/// What to capture.
#[derive(Clone)]
pub struct Filter {
    /// For each core. The oldest events make way.
    pub capacity: u64,
    pub muted_cores: BTreeSet<usize>,
    pub muted_kinds: BTreeSet<Kind>,
}

impl Default for Filter {
    fn default() -> Filter {
        Filter {
            capacity: 1_000_000,
            muted_cores: BTreeSet::new(),
            muted_kinds: BTreeSet::new(),
        }
    }
}

type Data = [(&'static str, u64)];

#[derive(Clone)]
struct Event {
    kind: Kind,
    phase: &'static str,
    core: usize,
    /// Shared by a start and its stop.
    tracking_id: u64,
    thread: u32,
    time_ns: u64,
    data: Box<Data>,
    model_name: Option<Arc<str>>,
}

#[derive(Default)]
struct Capture {
    filter: Filter,
    recorded: u64,
    /// By core: how many it has recorded, and those that are kept, each with its number overall.
    rings: BTreeMap<usize, (u64, VecDeque<(u64, Event)>)>,
}

static CAPTURE: Mutex<Option<Capture>> = Mutex::new(None);
/// Spares an untraced call the lock.
static ACTIVE: AtomicBool = AtomicBool::new(false);

pub fn start(filter: Filter) -> Result {
    let mut capture = lock(&CAPTURE);
    ensure!(
        capture.is_none(),
        Invalid,
        "a trace is already being captured"
    );
    *capture = Some(Capture {
        filter,
        ..Capture::default()
    });
    ACTIVE.store(true, Relaxed);
    Ok(())
}

pub fn is_active() -> bool {
    ACTIVE.load(Relaxed)
}

/// Discards the events that were not fetched.
pub fn stop() {
    let mut capture = lock(&CAPTURE);
    ACTIVE.store(false, Relaxed);
    *capture = None;
}

/// Records its stop when dropped.
pub struct Span(Option<Event>);

pub fn span(kind: Kind, core: usize, data: &Data, model_name: Option<&Arc<str>>) -> Span {
    Span(event(kind, "start", core, data, model_name).inspect(|event| record(event.clone())))
}

impl Span {
    /// Gives its stop other data than its start.
    pub fn stopping_with(mut self, data: &Data) -> Span {
        self.0.iter_mut().for_each(|event| event.data = data.into());
        self
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some(start) = self.0.take() {
            record(Event {
                phase: "stop",
                time_ns: now_ns().max(start.time_ns),
                ..start
            });
        }
    }
}

pub fn instant(kind: Kind, core: usize, data: &Data) {
    event(kind, "instant", core, data, None)
        .into_iter()
        .for_each(record);
}

fn event(
    kind: Kind,
    phase: &'static str,
    core: usize,
    data: &Data,
    model_name: Option<&Arc<str>>,
) -> Option<Event> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    ACTIVE.load(Relaxed).then(|| {
        let thread = opentrn_driver::thread_id();
        let tracking_id = NEXT.fetch_add(1, Relaxed);
        let data = data.into();
        let model_name = model_name.cloned();
        Event {
            kind,
            phase,
            core,
            tracking_id,
            thread,
            time_ns: now_ns(),
            data,
            model_name,
        }
    })
}

fn record(event: Event) {
    let Some(Capture {
        filter,
        recorded,
        rings,
    }) = &mut *lock(&CAPTURE)
    else {
        return;
    };
    if filter.muted_cores.contains(&event.core) || filter.muted_kinds.contains(&event.kind) {
        return;
    }
    let (count, ring) = rings.entry(event.core).or_default();
    ring.push_back((*recorded, event));
    *recorded += 1;
    *count += 1;
    if ring.len() as u64 > filter.capacity {
        ring.pop_front();
    }
}

/// Takes the oldest events of one core or of all, at most `most` from each.
pub fn fetch(only_core: Option<usize>, most: usize) -> Result<String> {
    let mut taken = Vec::new();
    {
        let mut capture = lock(&CAPTURE);
        let capture = capture
            .as_mut()
            .ok_or_else(|| Status::Invalid.because("no trace is being captured"))?;
        for (_, (count, ring)) in capture
            .rings
            .iter_mut()
            .filter(|(core, _)| only_core.is_none_or(|it| it == **core))
        {
            let first = *count - ring.len() as u64;
            taken.extend(ring.drain(..most.min(ring.len())).zip(first..));
        }
    }
    taken.sort_by_key(|((id, _), _)| *id);
    let events: Vec<_> = taken
        .iter()
        .map(|((id, event), local_id)| describe(event, *id, *local_id))
        .collect();
    Ok(format!(
        r#"{{"events":[{}],"data_version":2}}"#,
        events.join(",")
    ))
}

fn describe(event: &Event, id: u64, local_id: u64) -> String {
    let mut data: Map<_, _> = event
        .data
        .iter()
        .map(|&(key, value)| (key.to_owned(), Value::from(value)))
        .collect();
    data.extend(
        event
            .model_name
            .as_deref()
            .map(|name| ("model_name".to_owned(), name.into())),
    );
    if matches!(event.kind, Kind::Running | Kind::Numerical) {
        // The core's clock, unless the event brings its own.
        data.entry("nc_timestamp_ns")
            .or_insert(event.time_ns.into());
        data.insert("device_core_idx".to_owned(), event.core.into());
    }
    let event = json!({
        "event_type": KINDS[event.kind as usize].1,
        "phase": event.phase,
        "id": id,
        "nc_idx": event.core,
        "nc_local_id": local_id,
        "tracking_id": event.tracking_id,
        "thread_id": event.thread,
        "worker_gid": -1,
        "data": data,
        "timestamp_ns": event.time_ns,
    });
    event.to_string()
}
