//! The compiler against the reference evaluator, stage by stage and as a whole.

mod emulate;
mod legalize;
mod passes;
mod random;
mod schedule;

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        opentrn_num::split_mix(&mut self.0)
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.next() % limit
    }

    /// Of any magnitude and either sign.
    fn integer(&mut self) -> u64 {
        (self.next() as i64 >> self.below(64)) as u64
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len() as u64) as usize].clone()
    }

    /// From `low` to `high`, both included.
    fn between(&mut self, low: usize, high: usize) -> usize {
        low + self.below((high - low + 1) as u64) as usize
    }

    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        (1..count).for_each(|last| order.swap(last, self.between(0, last)));
        order
    }
}
