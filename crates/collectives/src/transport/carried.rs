//! Ranks whose messages are moved by the program that hosts them, as PyTorch's Gloo does.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use super::{Event, Transport};
use crate::error::{Result, error};

/// Starts a message on its way to a peer, by the rules of [`Transport::post`]. Returns false if the
/// host wants the rank to stop.
pub type Post = Box<dyn FnMut(u32, Vec<u8>) -> bool + Send>;

/// Where the host puts what has come for a rank. Any thread may use it.
pub struct Inbox(Sender<Event>);

struct Carried {
    name: &'static str,
    rank: u32,
    ranks: u32,
    post: Post,
    events: Receiver<Event>,
    /// Keeps the channel open, so that a poll always waits.
    _inbox: Inbox,
}

/// `name` is the carrier's, for reports.
pub fn join(name: &'static str, rank: u32, ranks: u32, post: Post) -> (Box<dyn Transport>, Inbox) {
    let (sender, events) = channel();
    let end = Carried {
        name,
        rank,
        ranks,
        post,
        events,
        _inbox: Inbox(sender.clone()),
    };
    (Box::new(end), Inbox(sender))
}

impl Inbox {
    /// No message means that the peer will send nothing more.
    pub fn deliver(&self, peer: u32, message: Option<Vec<u8>>) {
        let event = message.map_or(Event::Lost(peer), |message| Event::Message(peer, message));
        // A rank that has ended needs no more mail.
        let _ = self.0.send(event);
    }
}

impl Transport for Carried {
    fn name(&self) -> &'static str {
        self.name
    }

    fn rank(&self) -> u32 {
        self.rank
    }

    fn ranks(&self) -> u32 {
        self.ranks
    }

    fn post(&mut self, peer: u32, message: Vec<u8>) -> Result {
        if (self.post)(peer, message) {
            Ok(())
        } else {
            Err(error!(Program, "rank {} was interrupted", self.rank))
        }
    }

    fn poll(&mut self, patience: Duration) -> Result<Option<Event>> {
        Ok(self.events.recv_timeout(patience).ok())
    }
}
