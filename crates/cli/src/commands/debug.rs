use std::collections::VecDeque;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use opentrn_debug::{Console, Debugger, Ending};
use opentrn_runtime::{Error, Fault, Loaded, Model, Rank};

use super::as_paths;
use super::check::Watched;
use super::compile::CompilerFlags;
use crate::terminal;

const PROMPT: &str = "(opentrn) ";
/// Both limits are guesses, far above what anyone types or scripts.
const MAX_LINE_BYTES: u64 = 1 << 16;
const MAX_SCRIPT_BYTES: u64 = 1 << 30;

/// Steps through a program
#[derive(clap::Args)]
#[command(after_help = "`help` at the prompt lists the commands.")]
pub struct Debug {
    /// Take the commands from a file, one a line, and then quit
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// A command, after those of the script. May be repeated
    #[arg(long, short = 'x', value_name = "COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    watched: Watched,
    #[command(flatten, next_help_heading = "For HLO")]
    compiler: CompilerFlags,
}

struct Terminal {
    /// Each with where it stands. `None` for standard input.
    script: Option<VecDeque<(String, String)>>,
    is_interactive: bool,
    last_origin: String,
    lines_read: usize,
    /// Lines of standard input that came with an earlier one.
    unread: VecDeque<String>,
    files: Vec<PathBuf>,
    failure: Option<Error>,
}

impl Terminal {
    fn typed(&mut self) -> Option<(String, String)> {
        if self.unread.is_empty() {
            let mut input = io::stdin().lock();
            let mut bytes = Vec::new();
            input
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut bytes)
                .ok()
                .filter(|&count| count > 0)?;
            // Nobody types UTF-16, and its lines do not end at a byte.
            if opentrn_tensors::text::is_utf16(&bytes) {
                input.take(MAX_SCRIPT_BYTES).read_to_end(&mut bytes).ok()?;
            }
            let text = opentrn_tensors::text::decode(&bytes);
            self.unread
                .extend(text.lines().map(|line| line.trim().to_owned()));
        }
        self.lines_read += 1;
        Some((
            format!("standard input, line {}", self.lines_read),
            self.unread.pop_front()?,
        ))
    }
}

impl Console for Terminal {
    fn read(&mut self) -> Option<String> {
        if self.failure.is_some() {
            return None;
        }
        if self.is_interactive {
            let _ = (terminal::print(PROMPT), io::stdout().flush());
        }
        let (origin, line) = match &mut self.script {
            Some(script) => script.pop_front()?,
            None => self.typed()?,
        };
        if !self.is_interactive && !line.is_empty() {
            self.write(&format!("{PROMPT}{}", line.replace('\t', " ")));
        }
        self.last_origin = origin;
        Some(line)
    }

    fn write(&mut self, line: &str) {
        self.failure = self
            .failure
            .take()
            .or(terminal::print(&format!("{line}\n")).err());
    }

    fn complain(&mut self, cause: &str) -> bool {
        match self.is_interactive {
            true => terminal::say(&format!("error: {cause}")),
            false => {
                self.failure = Some(Error::new(
                    Fault::Input,
                    format!("{}: {cause}", self.last_origin),
                ))
            }
        }
        self.is_interactive
    }

    fn inputs(&self) -> Vec<&Path> {
        as_paths(&self.files)
    }
}

impl Debug {
    pub fn execute(self) -> Result<(), Error> {
        let path = &self.watched.program;
        let Loaded { neff, mut sources } = self.compiler.open(path)?;
        let model = Model::from_neff(neff).map_err(|error| error.in_file(path))?;
        sources.extend(
            self.watched
                .inputs
                .paths(0)
                .into_iter()
                .chain(self.script.clone()),
        );
        let inputs = self.watched.inputs(&model, 0)?;
        let script = self.script()?;
        let is_interactive = script.is_none() && io::stdin().is_terminal();
        let mut console = Terminal {
            script,
            is_interactive,
            last_origin: String::new(),
            lines_read: 0,
            unread: VecDeque::new(),
            files: sources,
            failure: None,
        };
        if is_interactive {
            console.write("`help` lists the commands.");
        }
        let subject = model.subject();
        let mut debugger = Debugger::new(&subject, &mut console);
        let mut options = self.watched.options();
        let ranks = self.watched.job.count(&model);
        let alone = Rank::imagined(ranks as u32, &self.watched.job.options());
        if ranks > 1 {
            terminal::say(&format!(
                "warning: only rank 0 of {ranks} runs, so its collectives give back its own data"
            ));
            options.rank = Some(&alone);
        }
        let outcome = model.run_with(&inputs, &options, |inputs, outputs, settings| {
            subject
                .program
                .run_observed(inputs, outputs, settings, Some(&mut debugger))
                .map_err(Error::of_emulator)
        });
        // Engines that the user left waiting are no deadlock.
        let has_ended = debugger.ending() == Ending::Ended;
        let fault = outcome
            .err()
            .filter(|error| has_ended || error.fault() != Fault::Program);
        console
            .failure
            .or(fault.map(|error| error.in_file(path)))
            .map_or(Ok(()), Err)
    }

    fn script(&self) -> Result<Option<VecDeque<(String, String)>>, Error> {
        let mut script = VecDeque::new();
        if let Some(path) = &self.script {
            let file = opentrn_tensors::map(path)?;
            let numbered = |(number, line): (usize, &str)| {
                (format!("{}:{number}", path.display()), line.to_owned())
            };
            script.extend(opentrn_asm::lines(&opentrn_tensors::text::decode(&file)).map(numbered));
        }
        script.extend(
            self.command
                .iter()
                .map(|command| ("--command".to_owned(), command.clone())),
        );
        Ok((self.script.is_some() || !self.command.is_empty()).then_some(script))
    }
}
