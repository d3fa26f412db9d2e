//! Ending on a signal with nothing half-written left behind.
#![allow(unsafe_code, reason = "a call into the C library")]

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

/// As `nohup` leaves SIGHUP, and a shell leaves SIGINT for a job in the background.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The process still dies of the signal, so that a shell stops its loop or script.
pub fn watch() {
    let Ok(mut signals) = Signals::new([0; 0]) else {
        return;
    };
    let handle = signals.handle();
    let wait = move || {
        // Catching SIGXFSZ is enough: a write past `ulimit -f` then fails like one to a full disk.
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            opentrn_tensors::draft::abandon_all(|| {
                _ = signal_hook::low_level::emulate_default_handler(signal)
            });
        }
    };
    if std::thread::Builder::new().spawn(wait).is_ok() {
        for signal in [SIGHUP, SIGINT, SIGTERM, SIGXFSZ]
            .into_iter()
            .filter(|&signal| !is_ignored(signal))
        {
            let _ = handle.add_signal(signal);
        }
    }
}
