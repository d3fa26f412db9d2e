//! What a rank asks for.

use std::fmt::{self, Write};

use opentrn_num::Element;

use crate::error::{Result, ensure, error};
use crate::{Fabric, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    AllGather,
    AllToAll,
    /// Each rank sends each other one a number of elements that is known only then.
    AllToAllV,
    /// A rank that is no pair's target gets zeros.
    Permute,
    Send,
    Receive,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Kind::AllReduce(_) => "all-reduce",
            Kind::ReduceScatter(_) => "reduce-scatter",
            Kind::AllGather => "all-gather",
            Kind::AllToAll => "all-to-all",
            Kind::AllToAllV => "variable all-to-all",
            Kind::Permute => "permute",
            Kind::Send => "send",
            Kind::Receive => "receive",
        }
    }

    pub(crate) fn reduction(self) -> Option<Reduction> {
        if let Kind::AllReduce(reduction) | Kind::ReduceScatter(reduction) = self {
            Some(reduction)
        } else {
            None
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub kind: Kind,
    /// The ranks that take part, in the order of their chunks. For a send or a receive, the source
    /// and the target.
    pub group: &'a [u32],
    /// A permute's sources and targets.
    pub pairs: &'a [[u32; 2]],
    pub element: Element,
    /// In each rank's input.
    pub elements: usize,
    pub fabric: Fabric,
    /// The instruction or function that asks, for messages.
    pub origin: &'a str,
}

impl Call<'_> {
    pub fn input_bytes(&self) -> usize {
        self.elements * self.element.bytes()
    }

    pub fn output_bytes(&self) -> usize {
        match self.kind {
            Kind::AllGather => self.input_bytes() * self.group.len(),
            Kind::ReduceScatter(_) => self.input_bytes() / self.group.len(),
            _ => self.input_bytes(),
        }
    }

    /// Returns the place of `rank` in the group.
    pub fn check(&self, rank: u32, ranks: u32) -> Result<usize> {
        let name = self.kind.name();
        let size = self.group.len();
        let mut sorted = self.group.to_vec();
        sorted.sort_unstable();
        if let Some(missing) = sorted.last().filter(|&&last| last >= ranks) {
            return Err(error!(
                Program,
                "this {name} names rank {missing}, but the last rank is {}",
                ranks - 1
            ));
        }
        if let Some(twice) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error!(Program, "this {name} names rank {} twice", twice[0]));
        }
        let position = self.group.iter().position(|&member| member == rank);
        let position = position
            .ok_or_else(|| error!(Program, "rank {rank} is not in the group of this {name}"))?;
        ensure!(
            !matches!(self.kind, Kind::ReduceScatter(_) | Kind::AllToAll)
                || self.elements.is_multiple_of(size),
            Program,
            "this {name} cannot split {} elements evenly among {size} ranks; pad them to a \
             multiple of {size}",
            self.elements
        );
        Ok(position)
    }
}

/// Everything on which the ranks must agree.
impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.kind.name())?;
        if let Some(reduction) = self.kind.reduction() {
            write!(f, " ({})", reduction.name())?;
        }
        let element = format!("{:?}", self.element).to_lowercase();
        match self.kind {
            Kind::Send => write!(
                f,
                " of {} bytes to rank {}",
                self.input_bytes(),
                self.group[1]
            ),
            Kind::Receive => write!(
                f,
                " of {} bytes from rank {}",
                self.input_bytes(),
                self.group[0]
            ),
            Kind::Permute => write!(
                f,
                " of {} {element} along {}",
                self.elements,
                brief(self.pairs, "pairs")
            ),
            Kind::AllToAllV => write!(f, " of {element} among {}", brief(self.group, "ranks")),
            _ => write!(
                f,
                " of {} {element} among {}",
                self.elements,
                brief(self.group, "ranks")
            ),
        }
    }
}

/// A long list is cut, and a checksum stands for the rest.
fn brief<T: fmt::Debug>(items: &[T], noun: &str) -> String {
    const SHOWN: usize = 8;
    let mut text = format!("{noun} {items:?}");
    if items.len() > SHOWN {
        let checksum = text.bytes().fold(0x811c_9dc5_u32, |sum, byte| {
            (sum ^ u32::from(byte)).wrapping_mul(0x100_0193)
        });
        text = format!("{} {noun} {:?}", items.len(), &items[..SHOWN]);
        text.pop();
        let _ = write!(text, ", ...] (checksum {checksum:08x})");
    }
    text
}
