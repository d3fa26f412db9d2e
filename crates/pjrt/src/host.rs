//! What the library needs from Python: jaxlib, warnings, reports and signals.
//!
//! A Python process attaches itself as the host. In any other, jaxlib runs in a child process,
//! warnings go to standard error, and signals do what the process has set.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{OnceLock, PoisonError, RwLock};
use std::time::Duration;

use opentrn_runtime::framework::{
    Bridge, Built, Question, Signals, Stop, append_line, is_main_thread, stablehlo, this_library,
};
use opentrn_runtime::settings::Settings;
use opentrn_runtime::{Error, Fault};
use serde_json::{Value, json};

static HOST: OnceLock<Bridge> = OnceLock::new();
/// Each compile holds it for reading.
static COMPILES: RwLock<()> = RwLock::new(());
static IS_LEAVING: AtomicBool = AtomicBool::new(false);

pub fn attach(host: Bridge) {
    HOST.get_or_init(|| host);
}

/// Does a compile that [`end_compiles`] can end.
pub fn compiling<T>(work: impl FnOnce() -> T) -> T {
    let _in_progress = COMPILES.read().unwrap_or_else(PoisonError::into_inner);
    work()
}

/// After Ctrl-C, jaxlib leaves a compile to a thread of its own, and waits for it at exit. That
/// thread must not come back to an interpreter that is gone, so Python ends it beforehand.
pub fn end_compiles() {
    IS_LEAVING.store(true, Relaxed);
    drop(COMPILES.write());
    IS_LEAVING.store(false, Relaxed);
}

/// `partitioning` is from [`Options::partitioning`](crate::options::Options::partitioning).
pub fn convert(module: &[u8], partitioning: &str) -> Result<Vec<u8>, Stop> {
    if let Some(host) = HOST.get() {
        return host.ask(Question::Convert, partitioning.as_bytes(), module);
    }
    // The library lies in the Python package.
    let script = this_library()
        .unwrap_or_default()
        .with_file_name("_stablehlo.py");
    let arguments = [script.as_ref(), partitioning.as_ref()];
    Ok(stablehlo::convert(&arguments, module)?)
}

/// Gives a graph's warnings.
pub fn announce(name: &str, built: &Built, time: Duration, strict: bool) -> Result<(), Stop> {
    if let Some(host) = HOST.get() {
        let account = json!({
            "name": name,
            "stem": built.stem,
            "notes": built.notes,
            "was_cached": built.was_cached,
            "seconds": time.as_secs_f64(),
        });
        let account = account.to_string();
        return host.ask(Question::Built, account.as_bytes(), &[]).map(drop);
    }
    for note in &built.notes {
        if strict && note.rule.is_some() {
            let message = format!("strict mode refuses what is {note}");
            return Err(Error::new(Fault::Unsupported, message).into());
        }
        let _ = writeln!(std::io::stderr(), "warning: {name}: {note}");
    }
    Ok(())
}

fn collector() -> Option<&'static Bridge> {
    HOST.get().filter(|host| {
        let answer = host.ask(Question::WantsReports, &[], &[]);
        answer.is_ok_and(|answer| !answer.is_empty())
    })
}

pub fn wants_reports(settings: &Settings) -> bool {
    settings.report.is_some() || collector().is_some()
}

pub fn record(report: &Value, settings: &Settings) -> Result<(), Stop> {
    let line = report.to_string();
    if let Some(host) = collector() {
        host.ask(Question::Record, line.as_bytes(), &[])?;
    }
    if let Some(path) = &settings.report {
        append_line("OPENTRN_REPORT", path, &line)?;
    }
    Ok(())
}

/// Python runs them only on the main thread.
fn run_handlers() -> Result<(), Stop> {
    match HOST.get() {
        Some(host) if is_main_thread() => host.ask(Question::Poll, &[], &[]).map(drop),
        _ => Ok(()),
    }
}

/// Lets a signal whose handler raises end one call.
pub fn watch_signals() -> Signals<Stop> {
    Signals::new(run_handlers)
}

/// Fails if a compile is to end: a handler has raised, or Python is leaving.
pub fn poll_in_compile() -> Result<(), Stop> {
    match IS_LEAVING.load(Relaxed) || run_handlers().is_err() {
        true => Err(Stop::Interrupted),
        false => Ok(()),
    }
}
