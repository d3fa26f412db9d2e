//! Device profiles. Each holds modelled time, and says so.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use opentrn_runtime::Options;
use opentrn_runtime::profile::{Data, Needs, Report};
use opentrn_runtime::settings::values;
use opentrn_runtime::settings::values::setting;

use crate::lock;
use crate::log::log;
use crate::model::Model;
use crate::status::{Result, Status, ensure};
use crate::storage::{self, Span};
use crate::trace::{self, Filter};

pub const DEFAULT_FOLDER: &str = "output";
/// The last two are accepted, and record nothing.
pub const ACTIVITIES: [&str; 4] = [
    "system_profile",
    "device_profile",
    "host_memory",
    "cpu_util",
];
const SYSTEM: usize = 0;
pub const DEVICE: usize = 1;
const DEVICE_PROFILE: &str = "NEURON_RT_INSPECT_DEVICE_PROFILE";

#[derive(Clone)]
pub struct Inspection {
    pub session_id: i32,
    pub folder: PathBuf,
    pub enabled: bool,
    pub on_failure: bool,
    /// By position in [`ACTIVITIES`].
    pub activities: [bool; 4],
    pub filter: Filter,
    /// How many of each model's first executions are not profiled.
    pub warmup: u32,
    from_environment: bool,
}

impl Default for Inspection {
    fn default() -> Inspection {
        let folder = DEFAULT_FOLDER.into();
        let filter = Filter::default();
        Inspection {
            session_id: 1,
            folder,
            enabled: false,
            on_failure: false,
            activities: [true; 4],
            filter,
            warmup: 0,
            from_environment: false,
        }
    }
}

impl Inspection {
    pub fn from_environment() -> Result<Inspection> {
        let switch = |name| values::switch(name).map_err(crate::status::of_setting);
        let mut inspection = Inspection {
            from_environment: true,
            ..Inspection::default()
        };
        inspection.enabled = switch("NEURON_RT_INSPECT_ENABLE")?.unwrap_or(false);
        inspection.on_failure = switch("NEURON_RT_INSPECT_ON_FAIL")?.unwrap_or(false);
        inspection.activities[SYSTEM] = switch("NEURON_RT_INSPECT_SYSTEM_PROFILE")?.unwrap_or(true);
        let mode = setting(&[DEVICE_PROFILE], |text| {
            Ok(["model", "session"].contains(&&*text.to_lowercase()))
        })?;
        inspection.activities[DEVICE] =
            mode == Some(true) || switch(DEVICE_PROFILE)?.unwrap_or(true);
        inspection.warmup = setting(
            &["NEURON_RT_INSPECT_DEVICE_PROFILE_NUM_WARMUP"],
            values::whole_number,
        )?
        .unwrap_or(0);
        inspection.folder =
            values::path("NEURON_RT_INSPECT_OUTPUT_DIR").unwrap_or(inspection.folder);
        Ok(inspection)
    }

    fn is_on(&self) -> bool {
        self.enabled || self.on_failure
    }

    fn traces_the_system(&self) -> bool {
        self.enabled && self.activities[SYSTEM]
    }
}

/// What an inspection keeps of a model, which may be unloaded before the inspection stops.
struct Inspected {
    core: usize,
    neff: Vec<u8>,
    latest: Arc<Report>,
}

/// An inspection that is under way.
struct Capture {
    inspection: Inspection,
    /// By the model's id, as are the counts.
    models: BTreeMap<u32, Inspected>,
    executions: BTreeMap<u32, u32>,
    /// How many times the system trace has been exported.
    exports: u32,
}

impl Capture {
    fn folder(&self) -> PathBuf {
        process_folder(&self.inspection.folder).join(self.inspection.session_id.to_string())
    }

    /// Takes the events that it saves out of the trace.
    fn save_trace(&self, name: &str) -> Result {
        match self
            .inspection
            .traces_the_system()
            .then(|| trace::fetch(None, usize::MAX))
        {
            Some(Ok(events)) => write(&self.folder().join(name), events.as_bytes()),
            _ => Ok(()),
        }
    }

    fn save_profiles(&self) -> Result {
        self.models
            .iter()
            .try_for_each(|(id, Inspected { core, neff, latest })| {
                write(&self.folder().join(format!("neff_{id}.neff")), neff)?;
                write(
                    &self.folder().join(format!("{id}_vnc_{core}.ntff")),
                    &latest.to_ntff(),
                )
            })
    }
}

/// Where this process's inspections go, each in a folder of its own.
pub fn process_folder(output: &Path) -> PathBuf {
    output.join(format!("pid_{}", std::process::id()))
}

/// Who wants profiles, each with the latest that it has.
#[derive(Default)]
struct Wishes {
    /// With the id of the model.
    files: BTreeMap<PathBuf, (u32, Option<Arc<Report>>)>,
    /// By core, with the id of the model.
    continuous: Option<BTreeMap<usize, (u32, Arc<Report>)>>,
    saved: u64,
    inspection: Option<Capture>,
}

static WISHES: Mutex<Wishes> = Mutex::new(Wishes {
    files: BTreeMap::new(),
    continuous: None,
    saved: 0,
    inspection: None,
});

/// The modelled run of an execution that is about to start, if anyone wants it.
pub fn of_execution(model: &Model, inputs: &[Span], options: &Options) -> Option<Arc<Report>> {
    let wishes = lock(&WISHES);
    let wanted = wishes.continuous.is_some()
        || wishes.inspection.is_some()
        || wishes.files.values().any(|(id, _)| *id == model.id);
    drop(wishes);
    if !wanted && !trace::is_active() {
        return None;
    } else if let Some(known) = model.modelled.get() {
        return Some(known.clone());
    }
    let report = storage::read_all(inputs, |inputs| {
        model.program.time(Data::Given(inputs), options)
    });
    let report = Arc::new(
        report
            .inspect_err(|error| log!(Warning, "model {} has no modelled time: {error}", model.id))
            .ok()?,
    );
    if report.needs() != Needs::Arithmetic {
        let _ = model.modelled.set(report.clone());
    }
    Some(report)
}

pub fn record(model: &Model, report: &Arc<Report>, failed: bool) {
    let Wishes {
        files,
        continuous,
        inspection,
        ..
    } = &mut *lock(&WISHES);
    if !failed {
        files
            .values_mut()
            .filter(|(id, _)| *id == model.id)
            .for_each(|(_, latest)| *latest = Some(report.clone()));
        continuous
            .iter_mut()
            .for_each(|cores| drop(cores.insert(model.core, (model.id, report.clone()))));
    }
    let Some(Capture {
        inspection,
        models,
        executions,
        ..
    }) = inspection
    else {
        return;
    };
    let count = executions.entry(model.id).or_default();
    *count = count.saturating_add(1);
    let is_warm = *count > inspection.warmup;
    if if failed {
        inspection.on_failure
    } else {
        inspection.enabled && inspection.activities[DEVICE] && is_warm
    } {
        let neff = models
            .remove(&model.id)
            .map_or_else(|| model.program.to_neff(), |known| Ok(known.neff));
        models.extend(neff.map(|neff| {
            (
                model.id,
                Inspected {
                    core: model.core,
                    neff,
                    latest: report.clone(),
                },
            )
        }));
    }
}

fn write(path: &Path, content: &[u8]) -> Result {
    let folder = std::fs::create_dir_all(path.parent().unwrap_or(Path::new("")));
    folder.map_err(|error| {
        Status::Failure.because(format_args!("cannot make the folder of {path:?}: {error}"))
    })?;
    let written = opentrn_tensors::atomic::write_file(path, |file| file.write_all(content));
    written.map_err(|error| Status::Failure.because(error))?;
    log!(
        Info,
        "wrote {path:?}; its device times are modelled, not measured"
    );
    Ok(())
}

pub fn start(model: &Model, path: &Path) -> Result {
    let files = &mut lock(&WISHES).files;
    ensure!(
        path.file_name().is_some(),
        Invalid,
        "{path:?} is no name for a file"
    );
    ensure!(
        !files.contains_key(path),
        Invalid,
        "a profile for {path:?} has already been started"
    );
    files.insert(path.into(), (model.id, None));
    Ok(())
}

pub fn stop(path: &Path) -> Result {
    let started = lock(&WISHES).files.remove(path);
    let (id, latest) = started.ok_or_else(|| {
        Status::Invalid.because(format_args!("no profile was started for {path:?}"))
    })?;
    let nothing = || {
        Status::Invalid.because(format_args!(
            "model {id} has had no modelled run since nrt_profile_start"
        ))
    };
    write(path, &latest.ok_or_else(nothing)?.to_ntff())
}

pub fn start_continuous() -> Result {
    let mut wishes = lock(&WISHES);
    ensure!(
        wishes.continuous.is_none(),
        Invalid,
        "continuous profiling has already been started"
    );
    let inspects = wishes
        .inspection
        .as_ref()
        .is_some_and(|it| it.inspection.activities[DEVICE]);
    ensure!(
        !inspects,
        Invalid,
        "an inspection is taking device profiles; call nrt_inspect_stop first"
    );
    wishes.continuous = Some(BTreeMap::new());
    Ok(())
}

pub fn save_continuous(core: usize, folder: &Path) -> Result {
    let mut wishes = lock(&WISHES);
    let cores = wishes
        .continuous
        .as_ref()
        .ok_or_else(|| Status::Invalid.because("call nrt_profile_continuous_start first"))?;
    let latest = cores.get(&core).cloned();
    let (id, report) = latest.ok_or_else(|| {
        Status::Invalid.because(format_args!("core {core} has had no modelled run"))
    })?;
    wishes.saved += 1;
    let name = format!(
        "pid_{}_{}_model_{id}_vnc_{core}.ntff",
        std::process::id(),
        wishes.saved
    );
    drop(wishes);
    write(&folder.join(name), &report.to_ntff())
}

pub fn stop_continuous() {
    lock(&WISHES).continuous = None;
}

pub fn begin_inspection(inspection: Inspection) -> Result {
    let mut wishes = lock(&WISHES);
    // The environment's has begun with `nrt_init`, and a program may well ask for it again.
    if wishes
        .inspection
        .as_ref()
        .is_some_and(|begun| begun.inspection.from_environment && inspection.from_environment)
    {
        return Ok(());
    }
    ensure!(
        wishes.inspection.is_none(),
        Invalid,
        "an inspection has already begun"
    );
    if inspection.traces_the_system() {
        trace::start(inspection.filter.clone())?;
    }
    wishes.inspection = inspection.is_on().then(|| Capture {
        inspection,
        models: BTreeMap::new(),
        executions: BTreeMap::new(),
        exports: 0,
    });
    Ok(())
}

/// Saves what an inspection has so far, and lets it go on.
pub fn export_inspection(trace: bool, profiles: bool) -> Result {
    let Some(capture) = &mut lock(&WISHES).inspection else {
        return Ok(());
    };
    if trace {
        capture.exports += 1;
        capture.save_trace(&format!("ntrace_{}.json", capture.exports))?;
    }
    if profiles {
        capture.save_profiles()
    } else {
        Ok(())
    }
}

pub fn stop_inspection() -> Result {
    let Some(capture) = lock(&WISHES).inspection.take() else {
        return Ok(());
    };
    let saved = capture.save_trace("ntrace.json");
    if capture.inspection.traces_the_system() {
        trace::stop();
    }
    saved.and_then(|()| capture.save_profiles())
}

/// Saves an inspection that is still under way, and forgets all else.
pub fn end_session() {
    stop_inspection().unwrap_or_else(|failure| crate::export::report("nrt_close", &failure));
    let mut wishes = lock(&WISHES);
    *wishes = Wishes {
        saved: wishes.saved,
        ..Wishes::default()
    };
}
