//! The commands.

use std::path::Path;

use opentrn_isa::Engine;
use opentrn_sim::observer::State;
use opentrn_tensors::View;

use crate::breakpoint::{self, Breakpoint, Trigger};
use crate::residents::is_called;
use crate::session::{Debugger, Goal};
use crate::tile::{self, Tile};
use crate::{Outcome, number, show};

const HELP: &str = "\
continue, c             run to the next breakpoint
step, s [ENGINE] [N]    run N instructions of one engine, or of each that can move
break, b WHERE          stop before dve:3, model.py:12, :12 or an HLO instruction such as add.3
watch, w s3[>=N]        stop after a semaphore changes, or reaches N
watch, w TILE           stop after a write to it
breaks; delete [N]      list the breakpoints; remove one or all
print, p TILE           show sbuf(0,0x4000)[512] bf16 partitions=8, a tensor, or a semaphore
print, p NAME           show a kernel's tile, by its name, its variable or the line that made it
tiles, t                list the kernel's tiles that are on the chip
save FILE.npy TILE      write it as a NumPy file
engines, e              show what each engine is at and waits for
list, l ENGINE[:N]      show the instructions around its next one, or around N
registers ENGINE        show those that are not 0
semaphores              show those that are not 0
core N                  choose the core that tiles, semaphores and engines refer to
quit, q";

/// Instructions that `list` shows on each side.
const CONTEXT: usize = 4;

/// Splits at spaces outside quotes and brackets. A `#` that starts a word starts a comment.
fn words(line: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut quoted = false;
    let mut depth = 0;
    for letter in line.chars() {
        let Some(word) = words.last_mut() else { break };
        match letter {
            '"' => quoted = !quoted,
            _ if quoted => word.push(letter),
            '#' if word.is_empty() => break,
            _ if letter.is_whitespace() => words.extend((depth <= 0).then(String::new)),
            _ => {
                depth +=
                    i32::from(matches!(letter, '(' | '[')) - i32::from(matches!(letter, ')' | ']'));
                word.push(letter);
            }
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

impl Debugger<'_> {
    /// Returns a goal if the command resumes or ends the run.
    pub(crate) fn command(&mut self, line: &str, state: &State) -> Outcome<Option<Goal>> {
        let words = words(line);
        let subject = self.subject;
        let core = self.core;
        let Some((name, arguments)) = words.split_first() else {
            return Ok(None);
        };
        let lines = match (name.to_ascii_lowercase().as_str(), arguments) {
            ("continue" | "c" | "run", []) => return Ok(Some(Goal::Continue)),
            ("quit" | "q" | "exit", []) => return Ok(Some(Goal::Quit)),
            ("step" | "s", [] | [_] | [_, _]) => return self.step(arguments).map(Some),
            ("break" | "b" | "watch" | "w", [_, ..]) => {
                vec![self.add_breakpoint(name, arguments, state)?]
            }
            ("breaks", []) => self
                .breakpoints
                .iter()
                .map(|each| format!("{}: {}", each.number, each.text))
                .collect(),
            ("delete", []) => self
                .breakpoints
                .drain(..)
                .map(|each| format!("deleted {}", each.number))
                .collect(),
            ("delete", [which]) => {
                let which: usize = number(which)?;
                let position = self
                    .breakpoints
                    .iter()
                    .position(|each| each.number == which);
                self.breakpoints.remove(position.ok_or(format!(
                    "there is no breakpoint {which}; `breaks` lists them"
                ))?);
                vec![format!("deleted {which}")]
            }
            ("print" | "p", [what, ..]) => match self.semaphore(what) {
                Some(number) => vec![format!("s{number}={}", state.semaphore(core, number))],
                None => self.tile(arguments)?.lines(&state.memories),
            },
            ("tiles" | "t", []) => self.residents.list(subject, core),
            ("save", [file, tile @ ..]) => {
                vec![self.save(Path::new(file), &self.tile(tile)?, state)?]
            }
            ("engines" | "e", []) => show::engines(subject, state),
            ("list" | "l", [which]) => self.list(which, state)?,
            ("registers", [which]) => {
                let (core, engine) = self.engine(which)?;
                vec![show::nonzero(
                    'r',
                    state.registers(core, engine).iter().copied(),
                )]
            }
            ("semaphores", []) => vec![show::nonzero(
                's',
                (0..=u8::MAX).map(|number| state.semaphore(core, number)),
            )],
            ("core", [which]) => {
                let which = number(which)?;
                let count = subject.program.core_count();
                self.core = Some(which)
                    .filter(|&which| which < count)
                    .ok_or(format!("the cores are 0..{count}"))?;
                vec![]
            }
            ("help" | "h" | "?", _) => vec![HELP.into()],
            _ => {
                return Err(format!(
                    "{:?} is not a command, or has the wrong arguments; `help` lists them",
                    line.trim()
                ));
            }
        };
        lines.iter().for_each(|line| self.console.write(line));
        Ok(None)
    }

    fn engine(&self, text: &str) -> Outcome<(usize, Engine)> {
        breakpoint::engine(self.subject, self.core, text).ok_or(format!(
            "{text:?} is not an engine: pe, act, pool, dve or sp, or such as 1.dve with two cores"
        ))
    }

    fn tile(&self, words: &[String]) -> Outcome<Tile> {
        Tile::parse(self.subject, &self.residents, self.core, words)
    }

    /// A tensor or a tile of the same name comes first. A capital `S` avoids that.
    fn semaphore(&self, text: &str) -> Option<u8> {
        breakpoint::semaphore(text).filter(|_| {
            let mut tiles = self.subject.sources.names(self.core).tiles();
            tile::variable(self.subject, self.core, text).is_none()
                && !tiles.any(|tensor| is_called(tensor, text))
        })
    }

    fn step(&self, arguments: &[String]) -> Outcome<Goal> {
        let (engine, count) = match arguments {
            [count] if count.starts_with(|c: char| c.is_ascii_digit()) && !count.contains('.') => {
                (None, Some(count))
            }
            _ => (
                arguments.first().filter(|name| *name != "all"),
                arguments.get(1),
            ),
        };
        let left = count.map_or(Ok(1), |count| number(count))?;
        Ok(match engine {
            Some(name) => Goal::Engine {
                engine: self.engine(name)?,
                left,
            },
            None => Goal::Rounds {
                left,
                moved: Vec::new(),
            },
        })
    }

    fn add_breakpoint(
        &mut self,
        command: &str,
        arguments: &[String],
        state: &State,
    ) -> Outcome<String> {
        let subject = self.subject;
        let core = self.core;
        let first = arguments[0].as_str();
        let (name, least) = first
            .split_once(">=")
            .map_or((first, None), |(name, least)| (name, Some(least)));
        let tile = || self.tile(arguments).map(|tile| Trigger::of_tile(&tile));
        let trigger = match self.semaphore(name) {
            Some(semaphore) => {
                let least = least.map(number).transpose()?;
                Trigger::Semaphore {
                    core,
                    number: semaphore,
                    least,
                    seen: state.semaphore(core, semaphore),
                }
            }
            None if command.starts_with(['w', 'W']) || arguments.len() > 1 => tile()?,
            None => {
                Trigger::of_code(subject, core, first).or_else(|cause| tile().map_err(|_| cause))?
            }
        };
        self.last_number += 1;
        self.breakpoints.push(Breakpoint {
            number: self.last_number,
            text: arguments.join(" "),
            trigger,
        });
        Ok(format!(
            "breakpoint {}: {}",
            self.last_number,
            arguments.join(" ")
        ))
    }

    fn save(&self, path: &Path, tile: &Tile, state: &State) -> Outcome<String> {
        if !path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("npy"))
        {
            return Err(format!("{}: end the name in .npy", path.display()));
        }
        let view = View {
            name: "tile",
            dtype: tile.dtype,
            shape: &tile.shape,
            data: &tile.bytes(&state.memories),
        };
        opentrn_tensors::atomic::check_file(path, &self.console.inputs())
            .and_then(|()| opentrn_tensors::write(path, &[view]))
            .map_err(|error| error.to_string())?;
        Ok(format!(
            "saved {}{:?} to {}",
            tile.dtype,
            tile.shape,
            path.display()
        ))
    }

    fn list(&self, which: &str, state: &State) -> Outcome<Vec<String>> {
        let (name, index) = which
            .split_once(':')
            .map_or((which, None), |(name, index)| (name, Some(index)));
        let (core, engine) = self.engine(name)?;
        let places = self.subject.program.places(core, engine);
        let next = state.next(core, engine);
        let middle = index
            .map(number)
            .transpose()?
            .or(next.map(|next| next.index))
            .unwrap_or(places.len());
        let shown = places
            .take(middle + CONTEXT + 1)
            .skip(middle.saturating_sub(CONTEXT));
        let mark = |place| if Some(place) == next { "=>" } else { "  " };
        Ok(shown
            .map(|place| format!("{} {}", mark(place), show::instruction(self.subject, place)))
            .collect())
    }
}
