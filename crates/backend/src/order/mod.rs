//! From one sequential program to five streams that give the same result.

mod footprint;
mod graph;
mod schedule;
mod semaphores;

pub(crate) use footprint::gcd;
pub(crate) use graph::{Graph, NodeId, dependences};
pub(crate) use schedule::{Schedule, schedule};
pub(crate) use semaphores::{
    FIRST_DMA_SEMAPHORE, FIRST_SEMAPHORE, SEMAPHORES, Signal, Synchroniser,
};
