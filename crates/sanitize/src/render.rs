//! Findings as text, laid out as rustc does.

use std::fmt::{self, Display, Formatter};

use crate::{Bytes, Finding, Findings, Severity, Site};

/// The JSON has the rest.
const MAX_SHOWN: usize = 20;

pub(crate) fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

impl Site {
    pub(crate) fn name(&self) -> String {
        format!("{} instruction {}", self.engine, self.index)
    }

    /// Such as `model.py:12, HLO add.3`, or nothing.
    pub fn origin(&self) -> Option<String> {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let source = self.file.iter().map(|file| format!("{file}{line}"));
        let parts: Vec<_> = source
            .chain(self.operation.iter().map(|name| format!("HLO {name}")))
            .collect();
        (!parts.is_empty()).then(|| parts.join(", ").replace(char::is_control, "\u{fffd}"))
    }
}

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let [start, end] = self.range;
        let core = self.core.unwrap_or(0);
        match (self.memory, self.partitions, &self.tensor) {
            ("registers", ..) if end - start <= 4 => write!(f, "register r{}", start / 4),
            ("registers", ..) => write!(f, "registers r{} to r{}", start / 4, (end - 1) / 4),
            ("state", ..) => write!(f, "what the engine keeps between instructions"),
            (memory, Some([first, last]), tensor) => {
                write!(
                    f,
                    "{start:#x}..{end:#x} of partitions {first}..{last} in core {core}'s {}",
                    memory.to_uppercase()
                )?;
                tensor
                    .iter()
                    .try_for_each(|name| write!(f, ", for tensor {name:?}"))
            }
            (_, None, Some(name)) => write!(f, "{start}..{end} of {name:?} in HBM"),
            (_, None, None) => write!(f, "{start}..{end} of scratch memory in HBM"),
        }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let severity = if self.severity == Severity::Error {
            "error"
        } else {
            "warning"
        };
        writeln!(
            f,
            "{severity}[{}]: {}",
            <&str>::from(self.kind),
            self.message
        )?;
        let width = self
            .sites
            .iter()
            .map(|site| site.index.to_string().len())
            .max()
            .unwrap_or(1);
        let gutter = " ".repeat(width);
        for (n, site) in self.sites.iter().enumerate() {
            let origin = site
                .origin()
                .map(|origin| format!(" ({origin})"))
                .unwrap_or_default();
            writeln!(
                f,
                "{gutter}{} core {}, {}{origin}",
                if n == 0 { "-->" } else { ":::" },
                site.core,
                site.name()
            )?;
            if let Some(source) = &site.source {
                writeln!(f, "{gutter} |\n{gutter} |     {source}")?;
            }
            let marks = "^".repeat(site.instruction.find(' ').unwrap_or(site.instruction.len()));
            writeln!(
                f,
                "{gutter} |\n{:width$} | {}",
                site.index, site.instruction
            )?;
            writeln!(f, "{gutter} | {marks} {}\n{gutter} |", site.label)?;
        }
        self.bytes
            .iter()
            .try_for_each(|bytes| writeln!(f, "{gutter} = bytes: {bytes}"))?;
        for tensor in &self.tensors {
            writeln!(f, "{gutter} = tensor: {tensor}")?;
            if let (None, Some(source)) = (&tensor.name, &tensor.source) {
                writeln!(f, "{gutter}       {source}")?;
            }
        }
        self.notes
            .iter()
            .try_for_each(|note| writeln!(f, "{gutter} = note: {note}"))?;
        if let [first, others @ ..] = &self.ranks[..] {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(" and {}", count(others.len(), "other"))
            };
            writeln!(f, "{gutter} = note: on rank {first}{more}")?;
        }
        if self.repeats > 0 {
            writeln!(f, "{gutter} = note: {} more like this", self.repeats)?;
        }
        self.help
            .iter()
            .try_for_each(|help| writeln!(f, "{gutter} = help: {help}"))
    }
}

impl Findings {
    /// Such as `2 errors and 1 warning`.
    pub fn tally(&self) -> String {
        match (self.errors(), self.warnings()) {
            (0, 0) => "no errors and no warnings".into(),
            (errors, 0) => count(errors, "error"),
            (0, warnings) => count(warnings, "warning"),
            (errors, warnings) => format!(
                "{} and {}",
                count(errors, "error"),
                count(warnings, "warning")
            ),
        }
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.list
            .iter()
            .take(MAX_SHOWN)
            .try_for_each(|finding| writeln!(f, "{finding}"))?;
        write!(f, "check found {}", self.tally())?;
        if self.list.len() > MAX_SHOWN {
            write!(
                f,
                "; the first {MAX_SHOWN} are shown, and the JSON has them all"
            )?;
        }
        if !self.finished {
            write!(
                f,
                "; the program did not run to its end, so there may be more"
            )?;
        }
        Ok(())
    }
}
