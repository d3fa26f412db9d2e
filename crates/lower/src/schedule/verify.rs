//! Checks that a fusion's loops leave the meaning of its stages as it is:
//!
//! - each stage is a sound nest on the fusion's axes;
//! - a local has one writer, which comes first, and is reached at the same place by every stage, so
//!   a round reads only what it has written;
//! - a sum is not read inside a loop along which it still grows, except to make a stage's `shift`;
//! - no other buffer is both read and written.

use super::{Fusion, Item, Role, Stage};
use crate::nest::{Access, Checked, Home, NestBufferId, Program, check_nest, require};

struct Checker<'a> {
    program: &'a Program,
    fusion: &'a Fusion,
    /// The axes of the loops around the present stage, outermost first.
    loops: Vec<usize>,
    written: Vec<Written<'a>>,
    shifts: Vec<NestBufferId>,
}

struct Written<'a> {
    place: &'a Access,
    /// How many loops are around the outermost one along which it is a growing sum.
    grows_within: Option<usize>,
}

pub(crate) fn check(program: &Program, fusion: &Fusion) -> Checked {
    let axes = fusion.sizes.len();
    require(
        fusion.rows < axes && fusion.long < axes && fusion.rows != fusion.long,
        "`rows` and `long` must be two of the axes",
    )?;
    let is_temporary = |&local: &NestBufferId| {
        (program.buffers.get(local)).is_some_and(|buffer| buffer.home == Home::Temporary)
    };
    require(
        fusion.locals.iter().all(is_temporary),
        "a local must be a temporary",
    )?;
    let mut reached = [Vec::new(), Vec::new()];
    fusion.for_each_access(&mut |access, writes| reached[usize::from(writes)].push(access.buffer));
    require(
        reached[0].iter().all(|read| !reached[1].contains(read)),
        "a buffer that is not local is both read and written",
    )?;
    let mut checker = Checker {
        program,
        fusion,
        loops: Vec::new(),
        written: Vec::new(),
        shifts: (fusion.stages().iter())
            .filter_map(|stage| stage.shift)
            .collect(),
    };
    checker.body(&fusion.body, false)
}

impl<'a> Checker<'a> {
    fn body(&mut self, body: &'a [Item], in_chunks: bool) -> Checked {
        for item in body {
            match item {
                Item::Stage(stage) => {
                    let is_in_chunks = matches!(stage.role, Role::Spread | Role::Wide);
                    require(
                        is_in_chunks == in_chunks
                            && stage.nest.product().is_some() == stage.role.multiplies(),
                        "a stage does not fit its role",
                    )?;
                    self.stage(stage)?;
                }
                Item::Loop(inner) => {
                    require(
                        inner.axis < self.fusion.sizes.len() && inner.tile > 0,
                        "a loop needs an axis, and a tile that is not empty",
                    )?;
                    self.loops.push(inner.axis);
                    self.body(&inner.body, inner.is_of_chunks(self.fusion))?;
                    self.loops.pop();
                    for written in &mut self.written {
                        written.grows_within.take_if(|at| *at == self.loops.len());
                    }
                }
            }
        }
        Ok(())
    }

    fn stage(&mut self, Stage { nest, shift, .. }: &'a Stage) -> Checked {
        let sizes = &self.fusion.sizes;
        let mut axes = nest.axes.iter().zip(sizes);
        require(
            nest.axes.len() == sizes.len()
                && axes.all(|(axis, &size)| [1, size].contains(&axis.size)),
            "a stage is not on its fusion's axes",
        )?;
        check_nest(self.program, nest)?;
        let makes_shift = (nest.stores.iter()).all(|store| self.shifts.contains(&store.to.buffer));
        for load in nest.loads().filter(|it| self.fusion.is_local(it.buffer)) {
            let written = self.find(load.buffer)?;
            require(
                written.place == load,
                "a local is read at another place than it is written",
            )?;
            require(
                written.grows_within.is_none() || makes_shift,
                "a sum is read before it is complete",
            )?;
        }
        shift.map(|shift| self.find(shift)).transpose()?;
        let phases = nest.phases();
        let is_summed = |&axis: &usize| nest.axes[axis].is_reduced() && nest.axes[axis].size > 1;
        for store in &nest.stores {
            let grows_within =
                (self.loops.iter().position(is_summed)).filter(|_| phases[store.value].late);
            if !self.fusion.is_local(store.to.buffer) {
                require(grows_within.is_none(), "only a local can carry a sum")?;
                continue;
            }
            require(
                self.find(store.to.buffer).is_err(),
                "a local has two writers",
            )?;
            self.written.push(Written {
                place: &store.to,
                grows_within,
            });
        }
        Ok(())
    }

    fn find(&self, local: NestBufferId) -> Result<&Written<'a>, String> {
        let mut written = self.written.iter();
        (written.find(|written| written.place.buffer == local))
            .ok_or_else(|| format!("b{local} is read before it is written"))
    }
}
