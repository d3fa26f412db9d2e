//! Ways to move bytes between ranks. None of them looks at what it moves.

pub mod carried;
pub mod handshake;
pub mod mpi;
pub mod tcp;
pub mod threads;

use std::time::Duration;

use crate::error::Result;

/// The most data in one message. MPI counts bytes in an `int`.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 1 << 30;

/// A peer, and the bytes that go to it.
pub type Outgoing<'a> = (u32, &'a [u8]);
pub type Incoming<'a> = (u32, &'a mut [u8]);

pub enum Event {
    Message(u32, Vec<u8>),
    /// The rank will send nothing more.
    Lost(u32),
}

pub trait Transport: Send {
    fn name(&self) -> &'static str;

    fn rank(&self) -> u32;

    fn ranks(&self) -> u32;

    /// Does not wait for the peer. Messages to one peer keep their order, and those to a lost one
    /// are dropped.
    fn post(&mut self, peer: u32, message: Vec<u8>) -> Result;

    /// The next event from any rank, if one comes in time.
    fn poll(&mut self, patience: Duration) -> Result<Option<Event>>;

    /// Moves data straight between the ranks' buffers. Returns false if this transport has only
    /// messages. `context` says what the data is for.
    fn exchange(
        &mut self,
        _sends: &[Outgoing],
        _receives: &mut [Incoming],
        _timeout: Duration,
        _context: &dyn Fn() -> String,
    ) -> bool {
        false
    }

    /// A rank through which all messages pass, if it has stopped passing them. No other is then to
    /// blame for a wait.
    fn stalled_relay(&self) -> Option<u32> {
        None
    }

    /// The job has failed, so leaving it must not wait long for the others.
    fn give_up(&mut self) {}
}
