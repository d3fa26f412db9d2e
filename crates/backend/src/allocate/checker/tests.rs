//! The checker must refuse each way in which an allocation can be spoilt.

use super::check;
use crate::allocate::{Layout, allocate};
use crate::ir::*;
use crate::liveness::Liveness;
use crate::program::KernelProgram;
use crate::select::select;

struct Allocation<'k> {
    before: KernelProgram<'k>,
    after: KernelProgram<'k>,
    layout: Layout,
}

impl<'k> Allocation<'k> {
    fn of(kernel: &'k Kernel) -> Self {
        crate::verify(kernel).unwrap();
        let mut after = KernelProgram::new(kernel);
        select(&mut after);
        let before = after.clone();
        let mut liveness = Liveness::of(&after);
        let layout = allocate(&mut after, &mut liveness).unwrap();
        check(&before, &after, &layout, &after.order).unwrap();
        Allocation {
            before,
            after,
            layout,
        }
    }

    /// The verdict with one buffer put at another's address.
    fn with_overlap(&self, moved: u32, onto: u32) -> Result<(), String> {
        let mut layout = self.layout.clone();
        layout.place(
            BufferId::from_raw(moved),
            layout.address(BufferId::from_raw(onto)),
            &[],
        );
        check(&self.before, &self.after, &layout, &self.after.order).map_err(|why| why.to_string())
    }

    /// Leaves out each of the allocator's moves in turn. Returns how many there are.
    fn assert_needs_each_move(&self) -> usize {
        let order = &self.after.order;
        let moves = order.iter().filter(|&&id| !self.before.has(id));
        for &id in moves.clone() {
            let without = Vec::from_iter(order.iter().copied().filter(|&other| other != id));
            let verdict = check(&self.before, &self.after, &self.layout, &without);
            assert!(verdict.is_err(), "not missed: {}", self.after.statement(id));
        }
        moves.count()
    }
}

fn kernel(rest: &str) -> Kernel {
    let start = "kernel \"spoilt\" trn1\n%0 = output \"y\" float32 [8]\n%1 = sbuf 1 4\n";
    format!("{start}{rest}").parse().unwrap()
}

#[test]
fn tiles_may_share_memory_only_while_one_is_dead() {
    let kernel = kernel(
        "%2 = sbuf 1 4
        %3 = sbuf 1 4
        memset dst=%1.f32[]
        memset dst=%2.f32[]
        dma dst=%0.f32[] src=%1.f32[]
        memset dst=%3.f32[]
        dma dst=%0.f32[] src=%2.f32[]
        dma dst=%0.f32[] src=%3.f32[]",
    );
    let allocation = Allocation::of(&kernel);
    let verdict = allocation.with_overlap(2, 1);
    assert!(verdict.unwrap_err().contains("%1 lacks the data of %1"));
    assert!(allocation.with_overlap(3, 2).is_err());
    assert_eq!(allocation.with_overlap(3, 1), Ok(()));
}

#[test]
fn a_later_round_needs_what_was_declared_before_its_loop() {
    for (space, write) in [("sbuf 1", "copy"), ("scratch", "dma")] {
        for (loops_before, is_carried) in [(0, true), (1, false)] {
            let kernel = kernel(&format!(
                "%2 = {space} 8 loops_before={loops_before}
                %3 = {space} 8 loops_before=1
                memset dst=%1.i32[]
                loop
                while condition=%1.i32[]
                dma dst=%0.f32[] src=%2.f32[]
                {write} dst=%2.f32[] src=%1.f32[]
                {write} dst=%3.f32[] src=%1.f32[]
                end"
            ));
            let verdict = Allocation::of(&kernel).with_overlap(3, 2);
            assert_eq!(verdict.is_err(), is_carried, "{kernel}");
        }
    }
}

#[test]
fn one_arm_of_a_branch_can_spoil_a_tile() {
    let kernel = kernel(
        "%2 = sbuf 1 4
        %3 = sbuf 1 4
        memset dst=%1.i32[]
        memset dst=%2.f32[]
        if condition=%1.i32[]
        else
        memset dst=%3.f32[]
        end
        dma dst=%0.f32[] src=%2.f32[]",
    );
    let allocation = Allocation::of(&kernel);
    assert!(allocation.with_overlap(3, 2).is_err());
    assert_eq!(allocation.with_overlap(3, 1), Ok(()));
}

#[test]
fn a_pinned_tile_needs_what_another_left_for_it() {
    let kernel = kernel(
        "%2 = sbuf 1 4 at 64
        %3 = sbuf 1 4 at 64
        memset dst=%2.f32[]
        memset dst=%1.f32[]
        dma dst=%0.f32[] src=%3.f32[]",
    );
    let allocation = Allocation::of(&kernel);
    let verdict = allocation.with_overlap(1, 2);
    assert!(verdict.unwrap_err().contains("has overwritten %3"));
    assert!(allocation.with_overlap(2, 1).is_err());
}

#[test]
fn each_store_and_load_of_a_spill_is_needed() {
    let kernel = kernel(
        "%2 = sbuf 1 120000
        %3 = sbuf 1 120000
        memset dst=%1.i32[]
        memset dst=%2.f32[]
        memset dst=%3.f32[]
        loop
        while condition=%1.i32[]
        reciprocal dst=%2.f32[] src=%2.f32[]
        reciprocal dst=%3.f32[] src=%3.f32[]
        end
        dma dst=%0.f32[] src=%2.f32[]
        dma dst=%0.f32[] src=%3.f32[]",
    );
    assert_eq!(Allocation::of(&kernel).assert_needs_each_move(), 8);
}

#[test]
fn each_copy_and_merge_of_an_accumulator_is_needed() {
    let each = |line: &dyn Fn(u32) -> String| String::from_iter((2..11).map(line));
    let products = |begin: bool| {
        each(&|n| format!("matmul dst=%{n}.f32[] weights=%1.f32[] moving=%1.f32[] begin={begin}\n"))
    };
    let kernel = kernel(&String::from_iter([
        each(&|n| format!("%{n} = psum 1 4\n")),
        products(true),
        products(false),
        products(false),
        each(&|n| format!("copy dst=%1.f32[] src=%{n}.f32[]\n")),
    ]));
    assert!(Allocation::of(&kernel).assert_needs_each_move() >= 3);
}
