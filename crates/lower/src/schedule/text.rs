//! The text form of a fusion. Indentation means nothing, and `done` closes a `fusion` or a `for`.
//!
//! ```text
//! fusion [256, 4096] rows 0 long 1 local b3
//!   for 0 by 128
//!     stage wide lag 1
//!     nest [256, reduced 4096]
//!       ...
//!   done
//! done
//! ```

use std::fmt::{self, Formatter};
use std::iter::Peekable;

use super::{Fusion, Item, Role, Stage, TileLoop};
use crate::nest::{Parsed, Program, ProgramStep, Words};

/// In the order of their declaration.
const ROLES: [(Role, &str); 6] = [
    (Role::Spread, "spread"),
    (Role::Wide, "wide"),
    (Role::Along, "along"),
    (Role::Down, "down"),
    (Role::Rows, "rows"),
    (Role::Columns, "columns"),
];

impl Program {
    pub(crate) fn write_fusion(&self, f: &mut Formatter, fusion: &Fusion) -> fmt::Result {
        let Fusion {
            sizes, rows, long, ..
        } = fusion;
        write!(f, "fusion {sizes:?} rows {rows} long {long} local")?;
        for local in &fusion.locals {
            write!(f, " b{local}")?;
        }
        writeln!(f)?;
        self.write_body(f, &fusion.body, "")
    }

    fn write_body(&self, f: &mut Formatter, body: &[Item], outer: &str) -> fmt::Result {
        let indent = format!("{outer}  ");
        for item in body {
            match item {
                Item::Loop(TileLoop { axis, tile, body }) => {
                    writeln!(f, "{indent}for {axis} by {tile}")?;
                    self.write_body(f, body, &indent)?;
                }
                Item::Stage(Stage {
                    role,
                    nest,
                    lag,
                    by_dma,
                    halvings,
                    shift,
                }) => {
                    write!(f, "{indent}stage {} lag {lag}", ROLES[*role as usize].1)?;
                    if *by_dma > 0 {
                        write!(f, " dma {by_dma}")?;
                    }
                    if *halvings > 0 {
                        write!(f, " halved {halvings}")?;
                    }
                    shift.map_or(Ok(()), |shift| write!(f, " shift b{shift}"))?;
                    writeln!(f)?;
                    self.write_nest(f, nest, &indent)?;
                }
            }
        }
        writeln!(f, "{outer}done")
    }
}

/// `head` is the line that starts with `fusion`, and `lines` are those after it.
pub(crate) fn parse<'a>(
    head: &mut Words,
    lines: &mut Peekable<impl Iterator<Item = Words<'a>>>,
) -> Parsed<Fusion> {
    let sizes = head.expect("fusion")?.list(Words::number)?.into();
    let rows = head.expect("rows")?.number()?;
    let long = head.expect("long")?.number()?;
    head.expect("local")?;
    let mut locals = Vec::new();
    while head.peek().is_some() {
        locals.push(head.id("b")?);
    }
    Ok(Fusion {
        sizes,
        rows,
        long,
        locals,
        body: parse_body(lines)?,
    })
}

fn parse_body<'a>(lines: &mut Peekable<impl Iterator<Item = Words<'a>>>) -> Parsed<Vec<Item>> {
    let mut body = Vec::new();
    loop {
        let mut words = lines.next().ok_or("expected `done`")?;
        if words.take("done") {
            return Ok(body);
        }
        if words.take("for") {
            body.push(Item::Loop(TileLoop {
                axis: words.number()?,
                tile: words.expect("by")?.number()?,
                body: parse_body(lines)?,
            }));
            continue;
        }
        words.expect("stage")?;
        let role = ROLES.into_iter().find(|(_, name)| words.take(name));
        let (role, _) = role.ok_or("expected a stage's role")?;
        let lag = words.expect("lag")?.number()?;
        let by_dma = words.take("dma").then(|| words.number()).transpose()?;
        let halvings = words.take("halved").then(|| words.number()).transpose()?;
        let shift = words.take("shift").then(|| words.id("b")).transpose()?;
        let mut program = Program::default();
        let is_of_nest = |line: &Words| !matches!(line.peek(), Some("for" | "stage" | "done"));
        while let Some(mut line) = lines.next_if(is_of_nest) {
            line.line(&mut program)?;
        }
        let Ok([ProgramStep::Nest(nest)]) = <[_; 1]>::try_from(program.steps) else {
            return Err("a stage is one nest".to_owned());
        };
        body.push(Item::Stage(Stage {
            role,
            nest,
            lag,
            by_dma: by_dma.unwrap_or(0),
            halvings: halvings.unwrap_or(0),
            shift,
        }));
    }
}
