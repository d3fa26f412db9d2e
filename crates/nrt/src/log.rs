//! The log, as `NEURON_RT_LOG_LEVEL` and `NEURON_RT_LOG_LOCATION` direct it. It takes no lock, for
//! a forked child.
#![allow(unsafe_code, reason = "calls into the C library")]

use std::ffi::CString;
use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use opentrn_runtime::framework::append_line;
use opentrn_runtime::settings::values::setting;

#[derive(Clone, Copy)]
pub enum Level {
    Error = 1,
    Warning,
    Info,
    Debug,
}

const UNREAD: u8 = u8::MAX;
static THRESHOLD: AtomicU8 = AtomicU8::new(UNREAD);

pub fn read_level() -> u8 {
    let level = setting(
        &["NEURON_RT_LOG_LEVEL_NRT", "NEURON_RT_LOG_LEVEL"],
        |text| match &*text.to_uppercase() {
            "QUIET" | "OFF" => Ok(0),
            "ERROR" => Ok(Level::Error as u8),
            "WARN" | "WARNING" => Ok(Level::Warning as u8),
            "INFO" => Ok(Level::Info as u8),
            "DEBUG" | "TRACE" => Ok(Level::Debug as u8),
            _ => Err(format!(
                "{text:?} is not QUIET, ERROR, WARNING, INFO, DEBUG or TRACE"
            )),
        },
    );
    let threshold = level.clone().ok().flatten().unwrap_or(Level::Warning as u8);
    THRESHOLD.store(threshold, Relaxed);
    if let Err(error) = level {
        log!(Warning, "{error}");
    }
    threshold
}

pub fn write(level: Level, message: Arguments) {
    let threshold = Some(THRESHOLD.load(Relaxed))
        .filter(|&known| known != UNREAD)
        .unwrap_or_else(read_level);
    if level as u8 > threshold {
        return;
    }
    let (label, priority) = match level {
        Level::Error => ("ERROR", libc::LOG_ERR),
        Level::Warning => ("WARNING", libc::LOG_WARNING),
        Level::Info => ("INFO", libc::LOG_INFO),
        Level::Debug => ("DEBUG", libc::LOG_DEBUG),
    };
    // Names come from files, and must not steer the terminal.
    let message = message.to_string().replace(
        |letter: char| letter.is_control() && letter != '\n',
        "\u{fffd}",
    );
    let line = format!("opentrn[{}] {label} {message}", std::process::id());
    let location = setting(
        &["NEURON_RT_LOG_LOCATION_NRT", "NEURON_RT_LOG_LOCATION"],
        |text| Ok(text.to_owned()),
    );
    match location
        .ok()
        .flatten()
        .filter(|place| !place.eq_ignore_ascii_case("console"))
    {
        Some(place) if place.eq_ignore_ascii_case("syslog") => {
            let line = CString::new(line).unwrap_or_default();
            // SAFETY: the format takes one C string.
            unsafe { libc::syslog(priority, c"%s".as_ptr(), line.as_ptr()) };
        }
        Some(path) if append_line("NEURON_RT_LOG_LOCATION", path.as_ref(), &line).is_ok() => {}
        _ => {
            // SAFETY: the descriptor is only borrowed, and never closed.
            let _ = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) })
                .write_all((line + "\n").as_bytes());
        }
    }
}

macro_rules! log_at {
    ($level:ident, $($message:tt)*) => {
        $crate::log::write($crate::log::Level::$level, format_args!($($message)*))
    };
}
pub(crate) use log_at as log;
