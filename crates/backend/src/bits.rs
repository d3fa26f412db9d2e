//! A set of small numbers, worked on by ranges.

use std::ops::Range;

const WORD: usize = u64::BITS as usize;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Bits(Vec<u64>);

/// Each word that the range reaches, with the range's mask in it.
fn masks(range: Range<usize>) -> impl DoubleEndedIterator<Item = (usize, u64)> {
    let Range { start, end } = range;
    let words = if start < end {
        start / WORD..end.div_ceil(WORD)
    } else {
        0..0
    };
    words.map(move |word| {
        let from = start.saturating_sub(word * WORD);
        let to = (end - word * WORD).min(WORD);
        (word, u64::MAX >> (WORD - (to - from)) << from)
    })
}

fn lowest(range: Range<usize>, word_at: impl Fn(usize) -> u64) -> Option<usize> {
    masks(range).find_map(|(word, mask)| {
        let bits = word_at(word) & mask;
        (bits != 0).then(|| word * WORD + bits.trailing_zeros() as usize)
    })
}

impl Bits {
    /// Empty, with room for the numbers below `length`.
    pub fn new(length: usize) -> Bits {
        Bits(vec![0; length.div_ceil(WORD)])
    }

    /// Returns how many are new.
    pub fn insert(&mut self, range: Range<usize>) -> usize {
        let mut added = 0;
        for (word, mask) in masks(range) {
            added += match mask & !self.0[word] {
                u64::MAX => WORD,
                new => new.count_ones() as usize,
            };
            self.0[word] |= mask;
        }
        added
    }

    pub fn remove(&mut self, range: Range<usize>) {
        masks(range).for_each(|(word, mask)| self.0[word] &= !mask);
    }

    pub fn insert_all(&mut self, other: &Bits) {
        let pairs = self.0.iter_mut().zip(&other.0);
        pairs.for_each(|(own, other)| *own |= other);
    }

    /// Inserts those of `other` that lie in the range.
    pub fn insert_from(&mut self, other: &Bits, range: Range<usize>) {
        masks(range).for_each(|(word, mask)| self.0[word] |= other.0[word] & mask);
    }

    pub fn first(&self, range: Range<usize>) -> Option<usize> {
        lowest(range, |word| self.0[word])
    }

    pub fn last(&self, range: Range<usize>) -> Option<usize> {
        masks(range).rev().find_map(|(word, mask)| {
            let highest = (self.0[word] & mask).checked_ilog2()?;
            Some(word * WORD + highest as usize)
        })
    }

    pub fn first_missing(&self, range: Range<usize>) -> Option<usize> {
        lowest(range, |word| !self.0[word])
    }

    pub fn has_any(&self, range: Range<usize>) -> bool {
        self.first(range).is_some()
    }

    pub fn has_all(&self, range: Range<usize>) -> bool {
        self.first_missing(range).is_none()
    }
}
