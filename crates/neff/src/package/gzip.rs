//! Writes one gzip stream on several threads, as pigz does.
//!
//! Each piece is deflated alone and ends on a whole byte, so the pieces can follow one another.
//! They are cut at fixed places, so the bytes do not depend on the number of threads.

use std::io::{self, Write};
use std::num::NonZero;

use flate2::write::DeflateEncoder;
use flate2::{Compression, Crc};
use opentrn_tensors::heap::side_by_side;

/// About 10 ms of work, beside which starting a thread and a new window cost nothing.
const PIECE_BYTES: usize = 4 << 20;
/// Bounds the memory of the pieces that wait.
const MOST_THREADS: usize = 8;
/// Deflate, with no name and no time, by the fastest method, from no system in particular.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 4, 0xff];

pub struct Gzip {
    file: Vec<u8>,
    /// All but the last are full.
    pieces: Vec<Vec<u8>>,
    checksum: Crc,
}

fn deflated(piece: &[u8], is_last: bool) -> io::Result<(Vec<u8>, Crc)> {
    let mut checksum = Crc::new();
    checksum.update(piece);
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(piece)?;
    match is_last {
        true => encoder.try_finish()?,
        false => encoder.flush()?,
    }
    Ok((std::mem::take(encoder.get_mut()), checksum))
}

impl Gzip {
    /// The stream follows what `file` holds.
    pub fn new(mut file: Vec<u8>) -> Gzip {
        file.extend(HEADER);
        Gzip {
            file,
            pieces: vec![Vec::new()],
            checksum: Crc::new(),
        }
    }

    fn deflate(&mut self, ends_stream: bool) -> io::Result<()> {
        let pieces = Vec::from_iter(self.pieces.drain(..).enumerate());
        let last = pieces.len() - 1;
        for done in side_by_side(pieces, |(n, it)| deflated(&it, ends_stream && n == last)) {
            let (bytes, checksum) = done?;
            self.file.extend(bytes);
            self.checksum.combine(&checksum);
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Vec<u8>> {
        self.deflate(true)?;
        self.file.extend(self.checksum.sum().to_le_bytes());
        self.file.extend(self.checksum.amount().to_le_bytes());
        Ok(self.file)
    }
}

impl Write for Gzip {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !bytes.is_empty() && self.pieces.last().map(Vec::len) == Some(PIECE_BYTES) {
            let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
            if self.pieces.len() >= threads.min(MOST_THREADS) {
                self.deflate(false)?;
            }
            self.pieces.push(Vec::with_capacity(PIECE_BYTES));
        }
        let piece = self.pieces.last_mut().expect("there is always one");
        let taken = bytes.len().min(PIECE_BYTES - piece.len());
        piece.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
