//! Streams and copies against a list of every byte's position.

use fastrand::Rng;

use super::{ByteStream, Cursor, Loop, Region};

const BYTES: usize = 4096;

/// A stream in the middle of the memory, and its bytes in order.
fn any_stream(random: &mut Rng) -> (ByteStream, Vec<usize>) {
    let run = [1, 2, 3, 4, 8, 12][random.usize(..6)];
    let mut positions = Vec::from_iter(BYTES / 2..BYTES / 2 + run);
    let mut loops = Vec::new();
    for _ in 0..random.usize(..4) {
        let count = random.usize(1..5);
        // Loops that continue the inner ones are merged, and those of twice the step vectorised.
        let dense = positions.len() as isize;
        let step = [dense, 2 * dense, 0, random.isize(-40..40)][random.usize(..4)];
        let moved = |n| {
            positions
                .iter()
                .map(move |at| at.wrapping_add_signed(n * step))
        };
        positions = (0..count as isize).flat_map(moved).collect();
        loops.push(Loop { count, step });
    }
    (ByteStream::new(BYTES / 2, run, loops).unwrap(), positions)
}

#[test]
fn a_stream_knows_its_bytes() {
    let mut random = Rng::with_seed(1);
    let mut disjoint = 0;
    for _ in 0..5000 {
        let (stream, mut positions) = any_stream(&mut random);
        let mut visited = Vec::new();
        stream.for_each_run(|at| visited.extend(at..at + stream.run));
        assert_eq!(visited, positions);
        positions.sort_unstable();
        positions.dedup();
        assert_eq!(
            stream.hull(),
            positions[0]..positions[positions.len() - 1] + 1
        );
        if stream.is_disjoint() {
            assert_eq!(positions.len(), stream.bytes(), "{stream:?} repeats a byte");
            disjoint += 1;
        }
    }
    assert!(disjoint > 1000);
}

#[test]
fn a_copy_moves_the_nth_byte_to_the_nth_place() {
    let mut random = Rng::with_seed(2);
    let source = Vec::from_iter((0..BYTES).map(|_| random.u8(1..)));
    for _ in 0..5000 {
        let (from, read) = any_stream(&mut random);
        let (to, written) = any_stream(&mut random);
        let end = read.len().min(written.len());
        let start = random.usize(..end);
        let mut expected = vec![0; BYTES];
        (start..end).for_each(|n| expected[written[n]] = source[read[n]]);

        let mut target = vec![0; BYTES];
        let mut sink = Cursor::after(Region::exclusive(&mut target), to, start);
        Cursor::after(Region::shared(&source), from, start).copy_to(&mut sink, end - start);
        assert!(target == expected, "{from:?} to {to:?}, from byte {start}");
    }
}

#[test]
#[should_panic(expected = "a source overlaps its target")]
fn two_slices_that_share_a_byte_are_not_lent() {
    let mut bytes = [0; 8];
    let region = Region::exclusive(&mut bytes);
    region
        .part(0, 5)
        .read_and_write(region.part(4, 4), |_, _| ());
}

#[test]
#[should_panic(expected = "an access was not checked")]
fn a_run_below_the_start_is_refused() {
    let mut bytes = [0; 8];
    let region = Region::exclusive(&mut bytes);
    region.copy_runs((2, -2), region, (4, 1), 3, 1);
}
