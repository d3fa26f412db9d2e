//! Which DMA block a trigger starts.
//!
//! A queue holds its blocks in the order in which they are used. In a program with functions,
//! `function_start` cuts that list into sections, and ids restart in each. A function that moves
//! other tensors in each call, as the layers of a model do, has one section for each call.

use std::collections::HashMap;

use opentrn_isa::{Op, SLOT_BYTES};

use crate::{Core, DmaBlock};

/// The function that a block belongs to, and which of its queue's sections holds it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Section<'a> {
    pub function: Option<&'a str>,
    pub number: usize,
}

impl Core {
    pub(crate) fn has_functions(&self) -> bool {
        let begin = Op::FunctionBegin(Default::default()).opcode().code;
        self.streams.iter().any(|stream| {
            stream
                .iter()
                .step_by(SLOT_BYTES)
                .any(|&opcode| opcode == begin)
        })
    }

    pub(crate) fn blocks_in_sections(&self) -> impl Iterator<Item = (&DmaBlock, Section<'_>)> {
        let mut current: HashMap<&str, Section> = HashMap::new();
        self.dma.iter().map(move |block| {
            let section = current.entry(&block.queue).or_default();
            if let Some(function) = &block.function_start {
                *section = Section {
                    function: Some(function),
                    number: section.number + 1,
                };
            }
            (block, *section)
        })
    }
}

/// A position in [`Core::dma`], and the function that this block belongs to.
type Candidate<'a> = (usize, Option<&'a str>);

/// One core's blocks, by the queue and id that a trigger gives.
pub struct Triggers<'a>(HashMap<(&'a [u8], u32), Vec<Candidate<'a>>>);

impl<'a> Triggers<'a> {
    pub fn new(core: &'a Core) -> Triggers<'a> {
        let mut blocks: HashMap<_, Vec<_>> = HashMap::with_capacity(core.dma.len());
        for (position, (block, section)) in core.blocks_in_sections().enumerate() {
            blocks
                .entry((block.queue.as_bytes(), block.id))
                .or_default()
                .push((position, section.function));
        }
        Triggers(blocks)
    }

    /// The positions in [`Core::dma`] of what a trigger within `function` starts: one block for
    /// each call of the function, or one for all of them. There is none if the trigger names no
    /// block.
    pub fn blocks(&self, queue: &[u8], id: u32, function: Option<&[u8]>) -> Vec<usize> {
        let blocks: &HashMap<(&[u8], u32), _> = &self.0;
        match blocks.get(&(queue, id)).map_or(&[][..], Vec::as_slice) {
            [(only, _)] => vec![*only],
            several => {
                let own = several
                    .iter()
                    .filter(|(_, owner)| owner.map(str::as_bytes) == function);
                own.map(|(position, _)| *position).collect()
            }
        }
    }
}
