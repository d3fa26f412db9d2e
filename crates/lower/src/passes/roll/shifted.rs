//! An array that all rounds update, each in a part of its own, such as one cache for all layers.
//!
//! A round may reach it in several ways that overlap, so it cannot be an argument. Each access gets
//! a displaced window instead, which is open only around its step. The displacement of each round
//! is read from a constant.

use std::ops::Range;

use num_integer::gcd;
use opentrn_backend::ir::OriginId;
use opentrn_hlo::ElementType::S32;
use opentrn_hlo::{ArrayShape, BinaryOp, Literal};
use rustc_hash::FxHashMap;

use crate::nest::{
    Access, Buffer, Home, Nest, NestBufferId, NodeOp, Opening, Place, Program, ProgramStep, Store,
};

#[derive(Default)]
pub struct Shifts {
    /// For each list of indices, the window that has the round's.
    tables: FxHashMap<Vec<i32>, NestBufferId>,
    /// Of those windows.
    pub openings: Vec<Opening>,
}

fn word(buffer: NestBufferId) -> Access {
    Access {
        element: S32,
        ..Access::byte(buffer, 0)
    }
}

fn declare(program: &mut Program, home: Home, bytes: usize) -> NestBufferId {
    program.buffers.push(Buffer { home, bytes })
}

impl Shifts {
    /// The round's shift, as an index and a step that divides `step`, if that is not 0.
    fn index(
        &mut self,
        program: &mut Program,
        buffer: NestBufferId,
        shifts: &[i64],
        step: u32,
    ) -> Option<(Access, u32)> {
        let step = shifts.iter().copied().fold(step.into(), gcd);
        i32::try_from(program.buffers[buffer].bytes as i64 / step).ok()?;
        let indices = Vec::from_iter(shifts.iter().map(|shift| (shift / step) as i32));
        let window = self.tables.entry(indices).or_insert_with_key(|indices| {
            let literal = Literal::from_slice(ArrayShape::new(S32, [indices.len()]), indices);
            let table = declare(program, Home::Constant(literal), 4 * indices.len());
            let window = declare(program, Home::Window, 4);
            let starts = (0..indices.len() as i64).map(|round| Access::byte(table, 4 * round));
            let place = Place::ByRound(starts.collect());
            self.openings.push(Opening::new(window, place, false));
            window
        });
        Some((word(*window), step.try_into().ok()?))
    }

    /// Puts an access of a nest in a window on these bytes, which each round shifts.
    pub fn window(
        &mut self,
        program: &mut Program,
        access: &mut Access,
        span: Range<i64>,
        shifts: &[i64],
    ) -> Option<Opening> {
        let (index, step) = self.index(program, access.buffer, shifts, 0)?;
        let start = Access::byte(access.buffer, span.start);
        access.buffer = declare(program, Home::Window, (span.end - span.start) as usize);
        access.at.offset -= span.start / access.element.bytes() as i64;
        let place = Place::Displaced { start, index, step };
        Some(Opening::new(access.buffer, place, false))
    }

    /// Adds each round's shift to a window's place. Returns the nest that computes its new index.
    pub fn displace(
        &mut self,
        program: &mut Program,
        opening: &mut Opening,
        shifts: &[i64],
    ) -> Option<ProgramStep> {
        let Place::Displaced { start, index, step } = &mut opening.place else {
            return None;
        };
        let (shift, unit) = self.index(program, start.buffer, shifts, *step)?;
        let mut nest = Nest::default();
        let mut push = |op, operands: &[_]| nest.push(op, S32, operands, OriginId::default());
        let own = push(NodeOp::Load(index.clone()), &[]);
        let times = push(NodeOp::Constant(*step / unit), &[]);
        let scaled = push(NodeOp::Binary(BinaryOp::Multiply), &[own, times]);
        let shift = push(NodeOp::Load(shift), &[]);
        let value = push(NodeOp::Binary(BinaryOp::Add), &[scaled, shift]);
        *index = word(declare(program, Home::Temporary, 4));
        *step = unit;
        let to = index.clone();
        nest.stores.push(Store { value, to });
        Some(ProgramStep::Nest(nest))
    }
}
