//! What the sanitizer reports. `docs/check.md` describes the JSON.

use opentrn_neff::Location;
use opentrn_sim::Place;
use opentrn_sim::observer::Memory;
use serde::Serialize;

use crate::TensorName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&'static str")]
pub enum Kind {
    Race,
    Deadlock,
    OutOfBounds,
    Illegal,
    Uninitialized,
    Nan,
    /// The ranks disagree.
    Collective,
    /// It runs here, and is known to go wrong on a chip.
    Portability,
}

impl From<Kind> for &'static str {
    fn from(kind: Kind) -> &'static str {
        [
            "race",
            "deadlock",
            "out-of-bounds",
            "illegal",
            "uninitialized",
            "nan",
            "collective",
            "portability",
        ][kind as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

/// An instruction that takes part in a finding.
#[derive(Clone, Debug, Serialize)]
pub struct Site {
    pub core: usize,
    pub engine: &'static str,
    pub index: usize,
    pub instruction: String,
    /// Its part in the finding.
    pub label: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The text of that line, if it is Python.
    pub source: Option<String>,
    /// The HLO instruction that it was compiled from.
    pub operation: Option<String>,
    #[serde(skip)]
    pub(crate) place: Place,
}

impl Site {
    pub(crate) fn new(
        place: Place,
        instruction: String,
        location: Option<&Location>,
        label: String,
    ) -> Site {
        let known = |text: &String| (!text.is_empty()).then(|| text.clone());
        Site {
            core: place.core,
            engine: place.engine.name(),
            index: place.index,
            instruction,
            label,
            file: location.and_then(|location| known(&location.file)),
            line: location
                .map(|location| location.line)
                .filter(|&line| line > 0),
            source: None,
            operation: location.and_then(|location| known(&location.name)),
            place,
        }
    }
}

/// The smallest ranges that hold the bytes in question. Ends are exclusive.
#[derive(Clone, Debug, Serialize)]
pub struct Bytes {
    pub memory: &'static str,
    pub core: Option<usize>,
    pub partitions: Option<[usize; 2]>,
    /// Within each partition, or within the tensor.
    pub range: [usize; 2],
    /// On the chip, the tensor that a DMA moves to or from these bytes.
    pub tensor: Option<String>,
    /// The memory, and the first of the bytes in it.
    #[serde(skip)]
    pub(crate) start: (Memory, usize),
}

/// An edit that orders two accesses.
#[derive(Clone, Debug, Serialize)]
pub struct Fix {
    /// Positions among the finding's sites.
    pub first: usize,
    pub second: usize,
    /// What the second must wait for.
    pub wait: String,
    /// What the first must signal, if nothing signals its end yet.
    pub update: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    pub message: String,
    pub sites: Vec<Site>,
    pub bytes: Option<Bytes>,
    /// Those of a kernel's that hold the bytes, or else the tiles of the instructions.
    pub tensors: Vec<TensorName>,
    pub notes: Vec<String>,
    pub help: Vec<String>,
    pub fixes: Vec<Fix>,
    /// How many more like it are folded into it.
    pub repeats: u64,
    /// Those on which it was found, if several ran.
    pub ranks: Vec<usize>,
}

impl Finding {
    pub(crate) fn new(kind: Kind, message: String, sites: Vec<Site>) -> Finding {
        let severity = if matches!(kind, Kind::Nan | Kind::Portability) {
            Severity::Warning
        } else {
            Severity::Error
        };
        Finding {
            kind,
            severity,
            message,
            sites,
            bytes: None,
            tensors: vec![],
            notes: vec![],
            help: vec![],
            fixes: vec![],
            repeats: 0,
            ranks: vec![],
        }
    }
}

/// All that one run showed, errors first. `Display` gives the text for people.
#[derive(Clone, Debug)]
pub struct Findings {
    pub list: Vec<Finding>,
    /// Whether the program ran to its end.
    pub finished: bool,
    /// Whether any other inputs would give the same findings, those about NaNs apart.
    pub for_all_inputs: bool,
}

impl Findings {
    const VERSION: u32 = 1;

    pub(crate) fn new(mut list: Vec<Finding>, finished: bool) -> Findings {
        list.sort_by_key(|finding| finding.severity);
        Findings {
            list,
            finished,
            for_all_inputs: false,
        }
    }

    /// Joins what each rank found. `failure` is why the job stopped, which serves where no rank has
    /// an error of its own.
    pub fn of_ranks(each: Vec<(usize, Findings)>, failure: Option<String>) -> Findings {
        let finished = failure.is_none() && each.iter().all(|(_, findings)| findings.finished);
        let mut list = Vec::<Finding>::new();
        let mut positions = foldhash::HashMap::default();
        for (rank, mut finding) in each
            .into_iter()
            .flat_map(|(rank, own)| own.list.into_iter().map(move |it| (rank, it)))
        {
            let sites: Vec<_> = finding
                .sites
                .iter()
                .map(|site| (site.core, site.engine, site.index))
                .collect();
            let position = *positions
                .entry((finding.message.clone(), sites))
                .or_insert(list.len());
            match list.get_mut(position) {
                Some(known) if known.ranks.last() == Some(&rank) => {
                    known.repeats += 1 + finding.repeats
                }
                Some(known) => known.ranks.push(rank),
                None => {
                    finding.ranks.push(rank);
                    list.push(finding);
                }
            }
        }
        let mut all = Findings::new(list, finished);
        if let Some(failure) = failure.filter(|_| all.errors() == 0) {
            let mut lines = failure.lines().map(|line| line.trim().to_owned());
            let finding = Finding::new(Kind::Collective, lines.next().unwrap_or_default(), vec![]);
            all.list.insert(
                0,
                Finding {
                    notes: lines.collect(),
                    ..finding
                },
            );
        }
        all
    }

    pub fn errors(&self) -> usize {
        self.list
            .iter()
            .filter(|finding| finding.severity == Severity::Error)
            .count()
    }

    pub fn warnings(&self) -> usize {
        self.list.len() - self.errors()
    }

    pub fn to_json(&self) -> String {
        let report = serde_json::json!({
            "check_version": Findings::VERSION,
            "errors": self.errors(),
            "warnings": self.warnings(),
            "finished": self.finished,
            "for_all_inputs": self.for_all_inputs,
            "findings": self.list,
        });
        format!("{report:#}\n")
    }
}

/// Keeps the first of each kind of thing, in order, with the number of the others.
pub(crate) fn fold<T, K: Eq + std::hash::Hash>(
    all: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(T, u64)> {
    let mut folded = Vec::<(T, u64)>::new();
    let mut positions = foldhash::HashMap::default();
    for item in all {
        let position = *positions.entry(key(&item)).or_insert(folded.len());
        match folded.get_mut(position) {
            Some((_, repeats)) => *repeats += 1,
            None => folded.push((item, 0)),
        }
    }
    folded
}
