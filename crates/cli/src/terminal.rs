//! Everything that the commands show.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use opentrn_runtime::{Error, Fault};

/// A run that ends sooner shows no progress bar. The number is a guess.
const PATIENCE: Duration = Duration::from_secs(1);

/// Names come from files, and must not steer the terminal.
fn harmless(text: &str) -> Cow<'_, str> {
    let steers = |letter: char| letter.is_control() && letter != '\n';
    if !text.contains(steers) {
        return text.into();
    }
    text.chars()
        .map(|letter| {
            if steers(letter) {
                format!("\\u{:04x}", letter as u32)
            } else {
                letter.into()
            }
        })
        .collect()
}

/// Writes a result. A reader that stops early, as `head` does, is no error.
pub fn print(text: &str) -> Result<(), Error> {
    print_exactly(harmless(text).as_bytes())
}

/// For what a shell reads.
pub fn print_exactly(bytes: &[u8]) -> Result<(), Error> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(
            Fault::Input,
            format!("cannot write to standard output: {error}"),
        )),
        _ => Ok(()),
    }
}

/// Writes a line to standard error.
pub fn say(message: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(message));
}

/// A bar on standard error, which appears once the work has taken a while and goes when dropped.
pub struct Progress {
    start: Instant,
    bar: OnceLock<ProgressBar>,
}

impl Progress {
    /// `None` where nobody would see it.
    pub fn on_terminal() -> Option<Progress> {
        io::stderr().is_terminal().then(|| Progress {
            start: Instant::now(),
            bar: OnceLock::new(),
        })
    }

    pub fn update(&self, done: u64, total: u64) {
        if self.start.elapsed() >= PATIENCE {
            let style =
                || ProgressStyle::with_template("{wide_bar} {percent:>3}% {elapsed}, {eta} left");
            let new = || {
                ProgressBar::new(total)
                    .with_style(style().unwrap_or_else(|_| ProgressStyle::default_bar()))
            };
            let bar = self
                .bar
                .get_or_init(|| new().with_elapsed(self.start.elapsed()).with_position(done));
            bar.set_length(total);
            bar.set_position(done);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = self.bar.get() {
            bar.finish_and_clear();
        }
    }
}
