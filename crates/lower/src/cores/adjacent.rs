//! Brings a nest next to the one that makes its large operand.
//!
//! A small step between the two may run on one core and need a barrier, across which the large
//! passes could not share their loops.

use opentrn_backend::ir::Chip;

use super::price::fits_on_chip;
use crate::nest::{Home, NestBufferId, Program, ProgramStep};

/// A nest moves past at most so many steps. The labels of a cross-entropy take three.
const FURTHEST: usize = 8;

/// The buffers that a step reads, and those that it writes.
type Buffers = [Vec<NestBufferId>; 2];

pub fn run(program: &mut Program, chip: &Chip) {
    for at in 0..program.steps.len() {
        if let Some(maker) = maker_behind_small_steps(program, at, chip) {
            program.steps[maker + 1..=at].rotate_right(1);
        }
    }
}

fn maker_behind_small_steps(program: &Program, at: usize, chip: &Chip) -> Option<usize> {
    let is_large = |buffer: &NestBufferId| !fits_on_chip(chip, program.buffers[*buffer].bytes);
    let [reads, writes] = plain_buffers(program, at)?;
    reads.iter().any(is_large).then_some(())?;
    for earlier in (at.saturating_sub(FURTHEST)..at).rev() {
        let [earlier_reads, earlier_writes] = plain_buffers(program, earlier)?;
        if (earlier_writes.iter()).any(|buffer| is_large(buffer) && reads.contains(buffer)) {
            return Some(earlier);
        }
        let is_in_the_way = |buffer| is_large(buffer) || reads.contains(buffer);
        let mut touched = earlier_reads.iter().chain(&earlier_writes);
        if earlier_writes.iter().any(is_in_the_way) || touched.any(|it| writes.contains(it)) {
            return None;
        }
    }
    None
}

/// `None` unless the step only computes temporaries from buffers that no other name reaches.
fn plain_buffers(program: &Program, at: usize) -> Option<Buffers> {
    let step = &program.steps[at];
    let mut is_plain = matches!(
        step,
        ProgramStep::Nest(_) | ProgramStep::Gather(_) | ProgramStep::Rows(_)
    );
    let mut buffers = Buffers::default();
    step.for_each_access(|access, is_write| {
        is_plain &= match program.buffers[access.buffer].home {
            Home::Temporary => true,
            Home::Input(_) | Home::Constant(_) => !is_write,
            _ => false,
        };
        buffers[usize::from(is_write)].push(access.buffer);
    });
    is_plain.then_some(buffers)
}
