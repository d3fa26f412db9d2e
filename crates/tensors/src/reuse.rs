//! Buffers whose memory the next one of about the same size takes over.
//!
//! The system clears each new page as it is first touched, which takes several times as long as
//! writing it. So a caller that makes the same results again and again gets the same pages.

use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Buffer;

/// The most that is kept. The chip's memories and their scratch areas take the rest of the 300 MB
/// that a process may need beyond its tensors.
const MAX_KEPT_BYTES: usize = 96 << 20;
/// The C library's heap already reuses what is smaller.
pub const REUSED_SIZES: RangeInclusive<usize> = 64 << 10..=MAX_KEPT_BYTES;
/// Sizes are rounded up by at most one part in so many, so that a tensor which grows a little with
/// each call, as a KV cache does, finds the memory of the last.
const SIZE_STEPS: usize = 16;

/// The oldest is first.
static KEPT: Mutex<Kept> = Mutex::new(Kept {
    buffers: VecDeque::new(),
    bytes: 0,
});

struct Kept {
    buffers: VecDeque<Box<Buffer>>,
    bytes: usize,
}

fn kept() -> MutexGuard<'static, Kept> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Kept {
    fn remove(&mut self, position: usize) -> Option<Box<Buffer>> {
        let buffer = self.buffers.remove(position)?;
        self.bytes -= buffer.len();
        Some(buffer)
    }
}

pub(crate) struct Reused {
    /// `None` only while it is dropped.
    room: Option<Box<Buffer>>,
    length: usize,
}

impl Reused {
    pub fn new(length: usize) -> io::Result<Reused> {
        let size = length.next_multiple_of((1 << length.ilog2()) / SIZE_STEPS);
        let mut kept = kept();
        let position = kept.buffers.iter().rposition(|room| room.len() == size);
        let found = position.and_then(|position| kept.remove(position));
        drop(kept);
        let room = match found {
            Some(room) => room,
            None => Box::new(Buffer::zeroed(size)?),
        };
        Ok(Reused {
            room: Some(room),
            length,
        })
    }
}

impl Drop for Reused {
    fn drop(&mut self) {
        let Some(room) = self.room.take() else { return };
        let mut kept = kept();
        kept.bytes += room.len();
        kept.buffers.push_back(room);
        while kept.bytes > MAX_KEPT_BYTES {
            kept.remove(0);
        }
    }
}

impl Deref for Reused {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.room.as_ref().map_or(&[], |room| &room[..self.length])
    }
}

impl DerefMut for Reused {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.room {
            Some(room) => &mut room[..self.length],
            None => &mut [],
        }
    }
}
