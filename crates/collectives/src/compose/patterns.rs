//! The steps of each pattern, which fix the order of every sum.

use super::stages::{Pattern, Stage, Team};
use super::{Buffer, RankStep, Schedule, Slice, Sum};
use crate::{Call, Kind};

pub(super) struct Builder {
    /// Where this rank's latest value of each chunk is, and where a new value goes.
    held: Vec<Slice>,
    homes: Vec<Slice>,
    mine: usize,
    schedule: Schedule,
    step: RankStep,
    /// Scratch from `kept` on holds what has just been received, up to `top`.
    kept: usize,
    top: usize,
}

impl Builder {
    pub fn new(call: &Call, mine: usize) -> Builder {
        let size = call.group.len();
        let bytes = call.element.bytes();
        let total = if call.kind == Kind::AllGather {
            call.elements * size
        } else {
            call.elements
        };
        // Where the elements do not divide, the first chunks have one more.
        let start = |n: usize| (n * (total / size) + n.min(total % size)) * bytes;
        let chunks = |buffer| {
            (0..size).map(move |n| Slice {
                buffer,
                start: start(n),
                len: start(n + 1) - start(n),
            })
        };
        let (mut held, mut homes): (Vec<_>, Vec<_>) =
            chunks(Buffer::Input).zip(chunks(Buffer::Output)).unzip();
        let mut kept = 0;
        match call.kind {
            Kind::AllGather => held[mine].start = 0,
            Kind::ReduceScatter(_) => {
                homes = chunks(Buffer::Scratch).collect();
                kept = start(size);
                homes[mine] = Slice {
                    buffer: Buffer::Output,
                    start: 0,
                    ..homes[mine]
                };
            }
            _ => {}
        }
        Builder {
            held,
            homes,
            mine,
            schedule: Schedule::default(),
            step: RankStep::default(),
            kept,
            top: kept,
        }
    }

    pub fn finish(self) -> Schedule {
        self.schedule
    }

    /// Puts this rank's own chunk in the output, if no sum has.
    pub fn settle(&mut self) {
        if self.held[self.mine] != self.homes[self.mine] {
            self.sum(self.mine, vec![self.held[self.mine]]);
            self.end_step();
        }
    }

    fn end_step(&mut self) {
        self.schedule.steps.push(std::mem::take(&mut self.step));
        self.schedule.scratch_bytes = self.schedule.scratch_bytes.max(self.top);
        self.top = self.kept;
    }

    fn send(&mut self, peer: u32, chunks: &[usize]) {
        self.step
            .sends
            .extend(chunks.iter().map(|&chunk| (peer, self.held[chunk])));
    }

    /// Receives finished chunks.
    fn take(&mut self, peer: u32, chunks: &[usize]) {
        for &chunk in chunks {
            self.held[chunk] = self.homes[chunk];
            self.step.receives.push((peer, self.homes[chunk]));
        }
    }

    /// Receives a term of a sum.
    fn term(&mut self, peer: u32, chunk: usize) -> Slice {
        let slice = Slice {
            buffer: Buffer::Scratch,
            start: self.top,
            len: self.homes[chunk].len,
        };
        self.top += slice.len;
        self.step.receives.push((peer, slice));
        slice
    }

    fn sum(&mut self, chunk: usize, terms: Vec<Slice>) {
        self.held[chunk] = self.homes[chunk];
        self.step.sums.push(Sum {
            dst: self.homes[chunk],
            terms,
        });
    }

    /// Each chunk becomes the sum of these ranks' values, in this order. `me` is among them.
    fn add(&mut self, chunks: &[usize], ranks: &[u32], me: u32) {
        for &chunk in chunks {
            let terms = ranks.iter().map(|&rank| {
                if rank == me {
                    self.held[chunk]
                } else {
                    self.term(rank, chunk)
                }
            });
            let terms = terms.collect();
            self.sum(chunk, terms);
        }
    }

    pub fn reduce(&mut self, Stage { pattern, team }: &Stage) {
        let Team { ranks, shares, me } = team;
        let rank = ranks[*me];
        let me = *me;
        let size = ranks.len();
        match pattern {
            Pattern::Direct => {
                team.others()
                    .for_each(|other| self.send(ranks[other], &shares[other]));
                self.add(&shares[me], ranks, rank);
                self.end_step();
            }
            Pattern::Ring => {
                for hop in 1..size {
                    self.send(ranks[team.back(size - 1)], &shares[team.back(hop)]);
                    self.add(
                        &shares[team.back(hop + 1)],
                        &[ranks[team.back(1)], rank],
                        rank,
                    );
                    self.end_step();
                }
            }
            Pattern::Halving => {
                for width in (0..size.ilog2()).rev().map(|bit| 1 << bit) {
                    let peer = ranks[me ^ width];
                    self.send(peer, &team.block(me ^ width, width));
                    self.add(&team.block(me, width), &[rank, peer], rank);
                    self.end_step();
                }
            }
            Pattern::PairedRing => {
                let partner = ranks[me ^ 1];
                let secondary = me % 2 == 1;
                for hop in (2..=size).step_by(2) {
                    let chunks = team.block(team.back(hop), 2);
                    if secondary {
                        self.send(partner, &chunks);
                    } else if hop == 2 {
                        self.add(&chunks, &[rank, partner], rank);
                    } else {
                        self.send(
                            ranks[team.back(size - 2)],
                            &team.block(team.back(hop - 2), 2),
                        );
                        self.add(&chunks, &[ranks[team.back(2)], rank, partner], rank);
                    }
                    self.end_step();
                }
                if secondary {
                    self.take(partner, &shares[me])
                } else {
                    self.send(partner, &shares[me + 1])
                }
                self.end_step();
            }
        }
    }

    pub fn gather(&mut self, Stage { pattern, team }: &Stage) {
        let Team { ranks, shares, me } = team;
        let size = ranks.len();
        let me = *me;
        match pattern {
            Pattern::Direct => {
                for other in team.others() {
                    self.send(ranks[other], &shares[me]);
                    self.take(ranks[other], &shares[other]);
                }
                self.end_step();
            }
            Pattern::Ring => {
                for hop in 1..size {
                    self.send(ranks[team.back(size - 1)], &shares[team.back(hop - 1)]);
                    self.take(ranks[team.back(1)], &shares[team.back(hop)]);
                    self.end_step();
                }
            }
            Pattern::Halving => {
                for width in (0..size.ilog2()).map(|bit| 1 << bit) {
                    self.send(ranks[me ^ width], &team.block(me, width));
                    self.take(ranks[me ^ width], &team.block(me ^ width, width));
                    self.end_step();
                }
            }
            Pattern::PairedRing => {
                let partner = ranks[me ^ 1];
                let secondary = me % 2 == 1;
                self.send(partner, &shares[me]);
                self.take(partner, &shares[me ^ 1]);
                self.end_step();
                // In each step a primary passes on what it got in the one before, to the ring and
                // to its partner.
                for hop in (2..=size).step_by(2) {
                    let latest = team.block(team.back(hop - 2), 2);
                    if hop > 2 {
                        if secondary {
                            self.take(partner, &latest)
                        } else {
                            self.send(partner, &latest)
                        }
                    }
                    if !secondary && hop < size {
                        self.send(ranks[team.back(size - 2)], &latest);
                        self.take(ranks[team.back(2)], &team.block(team.back(hop), 2));
                    }
                    self.end_step();
                }
            }
        }
    }
}

impl Team {
    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks.len()).filter(|&other| other != self.me)
    }

    /// The place that lies `hops` upstream on the ring, for up to a full turn.
    fn back(&self, hops: usize) -> usize {
        (self.me + self.ranks.len() - hops) % self.ranks.len()
    }

    /// The shares of the aligned `width` places among which `place` lies.
    fn block(&self, place: usize, width: usize) -> Vec<usize> {
        self.shares[place / width * width..][..width].concat()
    }
}
