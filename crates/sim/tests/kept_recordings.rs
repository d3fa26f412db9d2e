//! A process keeps only so many recordings. The test has a process to itself, since it crowds out
//! those of any other.

use opentrn_sim::{Options, Program};

fn is_replayed(program: &Program) -> bool {
    let summary = program.run(&[], &mut [], &Options::default());
    summary.unwrap().is_replayed
}

/// Its recording takes some hundred bytes for each round.
fn recorded(rounds: usize) -> Program {
    let text = format!(
        "opentrn-asm 1
        target trn2
        engine dve
        label id=1
        memset dst=sbuf(0,0)[1] dtype=f32 value=0 partitions=1
        alu op=add dtype=i32 dst=r1 src0=r1 source=immediate value=1
        branch test=lt dtype=i32 src0=r1 value={rounds:#x} target=1"
    );
    let program = Program::load(&opentrn_asm::assemble(&text).unwrap()).unwrap();
    assert!(!is_replayed(&program) && !is_replayed(&program));
    program
}

#[test]
fn the_oldest_recordings_give_way() {
    let first = recorded(1000);
    (0..200).for_each(|_| drop(recorded(1000)));
    assert!(!is_replayed(&recorded(200_000)), "it is too large to keep");
    assert!(is_replayed(&first), "unloaded programs take no room");
    let others = Vec::from_iter((0..200).map(|_| recorded(1000)));
    assert!(is_replayed(&others[199]));
    assert!(!is_replayed(&others[0]) && !is_replayed(&first));
    assert!(is_replayed(&first), "it has been recorded again");
}
