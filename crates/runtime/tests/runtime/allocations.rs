//! Executing a small instruction allocates nothing. Only large ones are joined in chains, which do,
//! and so does the one run that is recorded.

use opentrn_runtime::{Model, Options, Tensors};

/// A load, a matmul, arithmetic, a reduction and a store, `rounds` times over.
fn program(rounds: usize) -> String {
    let array = "dtype=bf16 rows=128 columns=64 row_groups=15 column_groups=15";
    let mut text =
        "opentrn-asm 1\ntarget trn2\ninput x bfloat16[128,64]\noutput y float32[128]\nqueue io
        block io 0 semaphore=s8\ncopy from=x(0)[128,128:128] to=SB(0,0)[128,128:0x40000]\n"
            .to_owned();
    for round in 1..=rounds {
        let before = 16 * (round - 1);
        let after = round;
        let moved = 16 * round;
        text += &format!(
            "engine sp
            trigger queue=io wait=s9>={before}
            dma src=var(SB,0x400) src_run=4 src_loops=[128:0x40000] dst=var(y,0) dst_run=4 dst_loops=[128:4] \
                semaphore=9 increment=16 wait=s4>={after}
            engine pe
            load_weights src=sbuf(0,126)[64:-1] {array} wait=s8>={moved}
            matmul dst=psum(0,0)[64] src=sbuf(0,0)[64] {array} begin=1 update=s3++
            engine dve
            tensor_scalar op0=add scalar0={round}.0 dst=sbuf(0,0x200)[64] dst_type=f16 src=psum(0,0)[64] src_type=f32 \
                partitions=128 wait=s3>={after}
            reduce op=add dst=sbuf(0,0x400)[1] dst_type=f32 src=sbuf(0,0x200)[64] src_type=f16 dims=x partitions=128 \
                update=s4++\n"
        );
    }
    text
}

#[test]
fn a_longer_program_allocates_no_more() {
    let allocations = |rounds| {
        let model = Model::from_bytes(program(rounds).as_bytes()).unwrap();
        let inputs = Tensors::random(model.inputs(), 0).unwrap();
        let mut options = Options::default();
        options.threads = 1.try_into().ok();
        let run = || {
            assert_eq!(
                model.run(&inputs, &options).unwrap().1.instructions(),
                6 * rounds as u64
            )
        };
        let [planned, _recorded, replayed] =
            std::array::from_fn(|_| allocation_counter::measure(run).count_total);
        (planned, replayed)
    };
    // The first run of the process also sets up what all share.
    allocations(200);
    // Both are long enough to have their pages readied, which takes one list.
    assert_eq!(allocations(200), allocations(1000));
}
