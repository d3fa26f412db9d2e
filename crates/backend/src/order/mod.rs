//! From one sequential program to five streams of instructions that give the same result.
//!
//! `graph` finds what must wait for what, `schedule` orders each engine's statements and chooses
//! the banks of PSUM, and `semaphores` turns the edges between engines into waits.

mod graph;
mod history;
mod schedule;
mod semaphores;

pub(crate) use graph::{Graph, NodeId, dependences};
pub(crate) use schedule::{Schedule, schedule};
pub(crate) use semaphores::{
    FIRST_DMA_SEMAPHORE, FIRST_SEMAPHORE, SEMAPHORES, Signal, Synchroniser,
};
