//! What a rank reads from a connection, with memory in the socket's place: either side of the
//! handshake, then frames and the notes in them.
#![no_main]

use std::io::{self, Cursor, Read, Write};
use std::time::Duration;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_collectives::transport::{Event, Transport, handshake, tcp};
use opentrn_collectives::{Communicator, Error, ErrorKind, Settings};
use opentrn_fuzz::mutate;

const RANKS: u32 = 4;

/// Gives the input, and drops what it is given.
struct Connection(Cursor<Vec<u8>>);

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Connection {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        Ok(buffer.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Transport for Connection {
    fn name(&self) -> &'static str {
        "memory"
    }

    fn rank(&self) -> u32 {
        1
    }

    fn ranks(&self) -> u32 {
        RANKS
    }

    fn post(&mut self, peer: u32, _: Vec<u8>) -> Result<(), Error> {
        assert!(peer < RANKS, "a transport indexes its links by rank");
        Ok(())
    }

    fn poll(&mut self, _: Duration) -> Result<Option<Event>, Error> {
        let (rank, message) = tcp::read_frame(self, RANKS).ok_or(Error {
            kind: ErrorKind::Peer,
            message: "closed".into(),
        })?;
        Ok(Some(message.map_or(Event::Lost(rank), |message| {
            Event::Message(rank, message)
        })))
    }
}

fuzz_target!(|input: &[u8]| {
    let connection = || Connection(Cursor::new(input.to_vec()));
    let _ = handshake::examine(&mut connection(), [0; 16], b"token");
    let mut connection = connection();
    if handshake::introduce(
        &mut connection,
        "rank 0",
        [0; 16],
        b"token",
        [1, RANKS],
        Duration::ZERO,
    )
    .is_ok()
    {
        let communicator = Communicator::new(Box::new(connection), Settings::default());
        let _ = communicator
            .barrier("a barrier")
            .and_then(|()| communicator.finish());
    }
});

/// Changes the note of one frame, and the two lengths around it.
fn note(input: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    const HANDSHAKE_BYTES: usize = 66;
    let mut rest = input.get(HANDSHAKE_BYTES..).unwrap_or_default();
    let mut frames = Vec::new();
    while let Some((rank, Some(message))) = tcp::read_frame(&mut rest, RANKS) {
        frames.push((rank, message[..message.len().saturating_sub(4)].to_vec()));
    }
    if frames.is_empty() || rng.u8(..4) == 0 {
        return mutate::bytes(input, rng);
    }
    let chosen = rng.usize(..frames.len());
    mutate::text(&mut frames[chosen].1, rng);
    input.truncate(HANDSHAKE_BYTES);
    for (rank, note) in frames {
        let [rank, outer, inner] =
            [rank, note.len() as u32 + 4, note.len() as u32].map(u32::to_le_bytes);
        input.extend([&rank[..], &outer, &note, &inner].concat());
    }
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(note, data, size, max_size, seed)
});
