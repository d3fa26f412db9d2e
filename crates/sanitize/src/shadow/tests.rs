//! The compressed shadows against one that keeps each byte.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use opentrn_num::Element;
use opentrn_sim::observer::{Access, Memory};

use super::{Block, Cell, Extent, GRANULE, Pages, for_each_block};

/// Its loops may repeat, overlap, run backwards, and go down the partitions straight or slanted.
pub fn any_access(random: &mut Rng, memory: Memory) -> Access {
    let pitch = memory.pitch().unwrap_or(10_000) as isize;
    let mut loops = Vec::new();
    for _ in 0..random.usize(..3) {
        loops.push((random.usize(2..5), random.isize(-40..40)));
    }
    if random.bool() {
        let step = [pitch, pitch, 2 * pitch, -pitch, pitch + 4][random.usize(..5)];
        loops.push((random.usize(2..6), step));
    }
    let start = random.usize(5..9) * pitch as usize + random.usize(300..500);
    Access::new(memory, Element::U8, start, random.usize(1..40), &loops)
}

/// In the order of the access.
pub fn positions(access: &Access) -> Vec<usize> {
    let mut positions = Vec::new();
    access.for_each_run(|at| positions.extend(at..at + access.run()));
    positions
}

fn bits(set: u128) -> impl Iterator<Item = usize> + Clone {
    (0..128).filter(move |bit| set >> bit & 1 == 1)
}

fn points(block: Block) -> impl Iterator<Item = (usize, usize)> {
    bits(block.rows).flat_map(move |row| bits(block.bytes).map(move |byte| (row, byte)))
}

#[test]
fn an_extent_and_its_blocks_are_the_bytes_of_the_access() {
    let mut random = Rng::with_seed(1);
    let pitch = Memory::Sbuf(0).pitch().unwrap();
    for _ in 0..2000 {
        let access = any_access(&mut random, Memory::Sbuf(0));
        let expected = BTreeSet::from_iter(positions(&access));
        let extent = Extent::of(&access);
        let mut in_runs = BTreeSet::new();
        extent.for_each_run(|at| in_runs.extend(at..at + extent.run));
        assert!(in_runs == expected, "{access:?}");
        let mut in_blocks = BTreeSet::new();
        for_each_block(&extent, pitch, |granule, block| {
            in_blocks
                .extend(points(block).map(|(row, byte)| row * pitch + granule * GRANULE + byte));
        });
        assert!(in_blocks == expected, "{access:?}");
    }
}

#[test]
fn a_cell_holds_the_last_value_of_each_point_once() {
    let mut random = Rng::with_seed(2);
    let mut cell = Cell(Vec::new());
    let mut expected = BTreeMap::new();
    for _ in 0..2000 {
        let block = Block {
            rows: random.u128(1..64),
            bytes: random.u128(1..64),
        };
        let value = random.u8(..3);
        cell.cut(block, |_, _| true);
        cell.add(block, value);
        expected.extend(points(block).map(|point| (point, value)));
        let held = cell
            .0
            .iter()
            .flat_map(|&(block, value)| points(block).map(move |at| (at, value)));
        let mut held = Vec::from_iter(held);
        held.sort_unstable();
        assert_eq!(held, Vec::from_iter(expected.clone()));
    }
}

#[test]
fn pages_hold_a_number_for_each_byte() {
    const BYTES: usize = 100_000;
    let mut random = Rng::with_seed(3);
    let mut pages = Pages::default();
    let mut expected = vec![0; BYTES];
    // Coarse runs come first, so that the pages are refined again and again.
    for alignment in (0..14).rev().flat_map(|bits| [1 << bits; 20]) {
        let [start, len] = [(); 2].map(|()| random.usize(..BYTES / 2) / alignment * alignment);
        let factor = random.u32(..3);
        pages.map(start, len, |old, _, _| (old * factor + 1) % 5);
        for number in &mut expected[start..start + len] {
            *number = (*number * factor + 1) % 5;
        }
        let mut seen = Vec::new();
        pages.scan(3, BYTES - 3, |number, at, len| {
            assert_eq!(at, 3 + seen.len());
            seen.resize(seen.len() + len, number);
        });
        assert!(seen == expected[3..], "{len} bytes at {start}");
    }
}
