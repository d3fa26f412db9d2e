//! A program's steps while they are being rearranged, with who reads and writes each buffer.

use index_vec::index_vec;
use smallvec::SmallVec;

use crate::nest::{Nest, NestBufferId, PerBuffer, ProgramStep};

/// Places in the list of steps, in order.
type Places = SmallVec<[usize; 2]>;

pub struct Steps {
    /// A step that is taken out leaves its place empty, so that the others keep theirs.
    steps: Vec<Option<ProgramStep>>,
    /// The places of the control steps, which never move.
    controls: Vec<usize>,
    /// For each buffer its readers, and then its writers.
    users: PerBuffer<[Places; 2]>,
}

impl Steps {
    pub fn new(all: Vec<ProgramStep>, buffers: usize) -> Steps {
        let mut steps = Steps {
            steps: vec![None; all.len()],
            controls: (0..all.len()).filter(|&at| all[at].is_control()).collect(),
            users: index_vec![Default::default(); buffers],
        };
        for (at, step) in all.into_iter().enumerate() {
            steps.put(at, step);
        }
        steps
    }

    pub fn finish(self) -> Vec<ProgramStep> {
        self.steps.into_iter().flatten().collect()
    }

    pub fn count(&self) -> usize {
        self.steps.len()
    }

    pub fn get(&self, at: usize) -> Option<&ProgramStep> {
        self.steps[at].as_ref()
    }

    pub fn nest(&self, at: usize) -> Option<&Nest> {
        match self.get(at)? {
            ProgramStep::Nest(nest) => Some(nest),
            _ => None,
        }
    }

    pub fn readers(&self, buffer: NestBufferId) -> &[usize] {
        &self.users[buffer][0]
    }

    pub fn writers(&self, buffer: NestBufferId) -> &[usize] {
        &self.users[buffer][1]
    }

    /// The end of the straight run of steps that holds this one.
    pub fn end_of_run(&self, at: usize) -> usize {
        let next = self.controls.partition_point(|&control| control < at);
        self.controls.get(next).map_or(self.count(), |&end| end)
    }

    /// The place must be empty.
    pub fn put(&mut self, at: usize, step: ProgramStep) {
        step.for_each_access(|access, writes| {
            if access.buffer >= self.users.next_idx() {
                (self.users).resize(access.buffer.index() + 1, Default::default());
            }
            let places = &mut self.users[access.buffer][usize::from(writes)];
            if let Err(position) = places.binary_search(&at) {
                places.insert(position, at);
            }
        });
        self.steps[at] = Some(step);
    }

    pub fn take(&mut self, at: usize) -> Option<ProgramStep> {
        let step = self.steps[at].take()?;
        step.for_each_access(|access, writes| {
            let places = &mut self.users[access.buffer][usize::from(writes)];
            if let Ok(position) = places.binary_search(&at) {
                places.remove(position);
            }
        });
        Some(step)
    }
}
