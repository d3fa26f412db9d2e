//! What a replay takes from each run's own data and options.

use opentrn_neff::Neff;
use opentrn_sim::{Options, Program, Route};

use crate::agree::{assert_same, interrupt, is_replayed, run};

/// Enough for a run to be asked several times whether to stop.
const ROUNDS: usize = 300;

/// It adds a row to a cache in place, at a position from its input, as a token's keys are stored.
/// Adding it once too often, or at an old position, would show.
fn cache_update() -> Neff {
    let text = format!(
        "opentrn-asm 1
        target trn2
        input position uint32[1]
        input old float32[1024]
        output cache float32[1024] alias=old
        core 0
        engine pool
        memset dst=sbuf(0,0)[64] dtype=f32 value=0x3f800000 partitions=1
        load data=[2] var=1 dtype=u32 counts=[1,1] steps=[1,1]
        alu op=multiply dtype=u32 dst=r3 src0=r2 source=immediate value=256
        label id=1
        dma dst=var(cache,r3) dst_run=256 dst_loops=[1] dst_type=f32 src=var(SB,0) src_run=256 \
            src_loops=[1] src_type=f32 semaphore=10 increment=16
        dma_extension compute=add
        alu op=add dtype=i32 dst=r1 src0=r1 source=immediate value=1
        branch test=lt dtype=i32 src0=r1 value={ROUNDS:#x} target=1"
    );
    opentrn_asm::assemble(&text).unwrap()
}

fn at(position: u32) -> [Vec<u8>; 2] {
    [position.to_le_bytes().to_vec(), vec![0; 4096]]
}

/// The program after the run that records it.
fn recorded(neff: &Neff, inputs: &[Vec<u8>]) -> Program {
    let program = Program::load(neff).unwrap();
    for _ in 0..2 {
        let outcome = run(neff, &program, inputs, Options::default());
        assert!(
            outcome.1.is_ok() && !is_replayed(&outcome),
            "{:?}",
            outcome.1
        );
    }
    program
}

/// Returns whether the run was replayed.
fn agrees(neff: &Neff, program: &Program, inputs: &[Vec<u8>], options: Options) -> bool {
    let reference = Options {
        route: Route::Reference,
        ..options
    };
    let expected = run(neff, program, inputs, reference);
    let outcome = run(neff, program, inputs, options);
    assert_same(&outcome, &expected, "after a recording");
    is_replayed(&outcome)
}

#[test]
fn each_position_is_replayed_and_one_past_the_end_fails() {
    let neff = cache_update();
    let program = recorded(&neff, &at(1));
    for position in 2..=16 {
        let is_replayed = agrees(&neff, &program, &at(position), Options::default());
        assert_eq!(is_replayed, position < 16);
    }
    agrees(&neff, &program, &at(3), Options::default());
}

#[test]
fn a_limit_on_instructions_holds_for_a_recorded_program() {
    let neff = cache_update();
    let program = recorded(&neff, &at(1));
    let (_, end) = run(&neff, &program, &at(1), Options::default());
    let all = end.unwrap().instructions;
    for max_steps in [all, all - 1, 100] {
        let options = Options {
            max_steps,
            ..Options::default()
        };
        assert_eq!(agrees(&neff, &program, &at(2), options), max_steps == all);
    }
}

#[test]
fn a_replay_that_is_stopped_leaves_what_the_loop_would_have() {
    let neff = cache_update();
    for patience in 0..8 {
        let subject = ("the update", &neff, &recorded(&neff, &at(1)));
        assert!(interrupt(subject, &at(2), Options::default(), patience));
    }
}

/// One of the threads keeps failing, which discards the recording that the others follow.
#[test]
fn threads_share_a_recording() {
    let neff = cache_update();
    let program = recorded(&neff, &at(1));
    assert!(agrees(&neff, &program, &at(1), Options::default()));
    std::thread::scope(|scope| {
        for first in [0, 3, 6, 12] {
            let update = |position| agrees(&neff, &program, &at(position), Options::default());
            scope.spawn(move || (0..24).for_each(|n| _ = update(first + n % 6)));
        }
    });
}

/// `body` follows a load of `x` to the start of SBUF, and 8 x 8 words at 0x100 go to half of `y`.
fn on_a_tile(body: &str) -> Neff {
    let text = format!(
        "opentrn-asm 1
        target trn2
        input x float32[8,8]
        output y float32[16,8]
        core 0
        queue q
        block q 0 semaphore=s8
        copy from=x(0)[32,8:32] to=SB(0,0)[32,8:0x40000]
        block q 1 semaphore=s9
        copy from=SB(0,0x100)[32,8:0x40000] to=y(0)[32,8:32]
        engine sp
        trigger queue=q block=0
        trigger queue=q block=1 wait=s3>=1
        {body}"
    );
    opentrn_asm::assemble(&text).unwrap()
}

/// Column n of the matrix has a one in row `rows[n]`.
fn picking(rows: [usize; 8]) -> [Vec<u8>; 1] {
    let element = |n: usize| f32::from(rows[n % 8] == n / 8).to_le_bytes();
    [(0..64).flat_map(element).collect()]
}

#[test]
fn a_transpose_follows_the_matrix_that_each_run_gives_it() {
    let array = "dtype=f32 rows=8 columns=8 row_groups=15 column_groups=15 transpose=1";
    let neff = on_a_tile(&format!(
        "engine pool
        iota dst=sbuf(0,0x80)[8] dtype=i32 ramp=[8] partition_step=8 partitions=8 update=s4++
        engine pe
        load_weights src=sbuf(0,0x9c)[8:-1] {array} wait=s4>=1
        matmul dst=psum(0,0)[8] src=sbuf(0,0)[8] {array} begin=1 wait=s8>=16 update=s5++
        engine dve
        copy dst=sbuf(0,0x100)[8] dst_type=u32 src=psum(0,0)[8] src_type=u32 partitions=8 \
            wait=s5>=1 update=s3++"
    ));
    let identity = picking([0, 1, 2, 3, 4, 5, 6, 7]);
    let swapped = picking([1, 0, 2, 3, 4, 5, 6, 7]);
    let reversed = picking([7, 6, 5, 4, 3, 2, 1, 0]);
    let with_a_gap = picking([0, 1, 2, 3, 4, 5, 6, 8]);
    for (first, then, is_replayed) in [
        (&identity, &identity, true),
        (&identity, &swapped, false),
        (&identity, &with_a_gap, false),
        (&swapped, &reversed, true),
        (&swapped, &identity, false),
        (&swapped, &with_a_gap, false),
    ] {
        let program = recorded(&neff, first);
        assert_eq!(
            agrees(&neff, &program, then, Options::default()),
            is_replayed
        );
    }
}

/// The other half of the tile is unwritten, and another program has just used it.
#[test]
fn a_replay_draws_its_own_numbers_and_finds_poison() {
    let fill = "memset dst=sbuf(0,0x100)[8] dtype=f32 value=0 partitions=8 update=s3++";
    let other = on_a_tile(&format!("engine dve\n{fill}"));
    let neff = on_a_tile(
        "engine dve
        rng dst=sbuf(0,0x100)[4] dtype=u32 partitions=8 update=s3++",
    );
    let inputs = picking([0; 8]);
    let program = recorded(&neff, &inputs);
    let outputs = [1, 2].map(|generator_seed| {
        let options = Options {
            generator_seed,
            ..Options::default()
        };
        assert!(agrees(&neff, &program, &inputs, options));
        recorded(&other, &inputs);
        let (outputs, _) = run(&neff, &program, &inputs, options);
        assert_eq!(outputs[0][16..32], [0xff; 16]);
        outputs
    });
    assert_ne!(outputs[0], outputs[1]);
}

/// The recording is of runs whose output was all poison already.
#[test]
fn an_output_of_old_bytes_is_poisoned() {
    let neff = on_a_tile("engine dve\nnop update=s3++");
    let inputs = picking([0; 8]);
    let program = Program::load(&neff).unwrap();
    let replays = [(); 3].map(|()| {
        let outputs = &mut [&mut [0xff; 512][..]];
        let summary = program.run(&[&inputs[0]], outputs, &Options::default());
        summary.unwrap().is_replayed
    });
    assert_eq!(replays, [false, false, true]);
    assert!(!agrees(&neff, &program, &inputs, Options::default()));
}
