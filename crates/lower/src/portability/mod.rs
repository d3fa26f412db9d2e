//! What opentrn runs, and the vendor's stack is known to reject, compute otherwise or abort on.
//!
//! [`RULES`] is the one table, for graphs and kernels. Graphs are checked here, and kernels by the
//! NKI front end.

mod graph;
mod loops;
mod rules;

use std::fmt;

use opentrn_hlo::{Instruction, Metadata};

pub(crate) use self::graph::check;
pub use self::graph::downcast;
pub use self::rules::RULES;

/// What a rule is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Graph,
    Kernel,
}

/// What the vendor's stack does with a program that breaks a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The compiler rejects it.
    Rejected,
    /// It runs, and may give other results.
    Differs,
    /// It stops the device.
    Aborts,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    pub id: &'static str,
    pub subject: Subject,
    pub outcome: Outcome,
    /// The vendor's error code, where it has one.
    pub code: Option<&'static str>,
    /// What is wrong, and what to do instead.
    pub message: &'static str,
    /// Where this is known from: a page of the SDK's documentation, unless it says otherwise.
    pub source: &'static str,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "not portable ({}): ", self.id)?;
        self.code
            .iter()
            .try_for_each(|code| write!(f, "[{code}] "))?;
        f.write_str(self.message)
    }
}

fn rule(id: &str) -> &'static Rule {
    RULES
        .iter()
        .find(|rule| rule.id == id)
        .expect("the table has each rule that is checked")
}

/// A rule that a graph breaks.
#[derive(Clone, Debug)]
pub struct Notice {
    pub rule: &'static Rule,
    /// Where the first operation that breaks it is in the user's source.
    pub source: Metadata,
    /// The operation's name and kind.
    operation: String,
    /// Its line in the HLO text, or 0.
    text_line: u32,
    /// How many more operations break the rule.
    others: usize,
}

impl Notice {
    fn new(rule: &'static Rule, instruction: &Instruction, located: &Instruction) -> Notice {
        Notice {
            rule,
            source: located.metadata.as_deref().cloned().unwrap_or_default(),
            operation: format!("{} ({})", instruction.name, instruction.op.name()),
            text_line: instruction.text_line,
            others: 0,
        }
    }

    /// The lines below the rule's text, as an error about HLO has them.
    pub fn place(&self) -> Vec<String> {
        let others = if self.others > 0 {
            format!(", and {} more", self.others)
        } else {
            String::new()
        };
        let mut lines = vec![format!("in   {}{others}", self.operation)];
        lines.extend(
            (self.text_line > 0).then(|| format!("at   line {} of the HLO text", self.text_line)),
        );
        lines.extend((self.source != Metadata::default()).then(|| format!("from {}", self.source)));
        lines
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  {}", self.rule, self.place().join("\n  "))
    }
}
