//! Ranks that are threads of one process.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use super::{Event, Transport};
use crate::error::Result;

struct Threads {
    rank: u32,
    inbox: Receiver<Event>,
    inboxes: Arc<[Sender<Event>]>,
}

/// One end for each rank.
pub fn connect(ranks: u32) -> impl Iterator<Item = Box<dyn Transport>> {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..ranks).map(|_| channel()).unzip();
    let inboxes: Arc<[_]> = senders.into();
    receivers.into_iter().zip(0..).map(move |(inbox, rank)| {
        Box::new(Threads {
            rank,
            inbox,
            inboxes: inboxes.clone(),
        }) as _
    })
}

impl Transport for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn rank(&self) -> u32 {
        self.rank
    }

    fn ranks(&self) -> u32 {
        self.inboxes.len() as u32
    }

    fn post(&mut self, peer: u32, message: Vec<u8>) -> Result {
        let _ = self.inboxes[peer as usize].send(Event::Message(self.rank, message));
        Ok(())
    }

    fn poll(&mut self, patience: Duration) -> Result<Option<Event>> {
        Ok(self.inbox.recv_timeout(patience).ok())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.inboxes
            .iter()
            .for_each(|inbox| drop(inbox.send(Event::Lost(self.rank))));
    }
}
