use opentrn_isa::Engine;
use opentrn_timing::{Error, Needs};

use super::*;

/// Programs of copies in which each waits for an earlier one, with the waits as pairs of places.
fn random_program(seed: u64) -> (String, Vec<[(Engine, u32); 2]>) {
    const ENGINES: [Engine; 3] = [Engine::Dve, Engine::Act, Engine::Pool];
    let mut random = opentrn_num::SplitMix(seed);
    let mut streams: [Vec<String>; 3] = Default::default();
    let mut waits = Vec::new();
    for _ in 0..40 {
        let [own, other] = [random.below(3), random.below(3)];
        let count = random.below(streams[other].len() + 1) as u32;
        if count > 0 {
            let waiting = (ENGINES[own], streams[own].len() as u32);
            waits.push([(ENGINES[other], count - 1), waiting]);
        }
        let copy = copy([1, 5, 127, 4096][random.below(4)]).replace("psum", "sbuf");
        streams[own].push(format!("{copy} update=s{own}++ wait=s{other}>={count}"));
    }
    let section =
        |(engine, lines): (Engine, Vec<String>)| format!("engine {engine}\n{}\n", lines.join("\n"));
    let text = ENGINES.into_iter().zip(streams).map(section).collect();
    (text, waits)
}

#[test]
fn nothing_starts_before_what_it_waits_for_and_the_critical_path_is_whole() {
    for seed in 0..50 {
        let (text, waits) = random_program(seed);
        let workload = workload("trn2", &text);
        let timeline = workload.time(workload.chip.costs()).unwrap();
        assert_eq!(timeline.events.len(), 40);
        let at = |place| {
            let mut events = timeline.events.iter();
            events.find(|it| (it.engine, it.slot) == place).unwrap()
        };
        for [earlier, later] in waits {
            assert!(at(earlier).end < at(later).start, "seed {seed}");
        }
        let figures = figures("trn2", &text);
        let parts = figures["critical_path"].as_array().unwrap().iter();
        let sum = parts.map(|part| part["ns"].as_f64().unwrap()).sum();
        assert_near(sum, timeline.total_ns(), 1e-4);
    }
}

/// Eight loads of 1 MiB from each of these engines, on queues of their own.
fn loads(engines: &[&str]) -> String {
    let mut queues = String::new();
    let mut streams = String::new();
    for (number, engine) in engines.iter().enumerate() {
        queues += &format!(
            "queue q{number}\nblock q{number} 0 semaphore=s{number}\n\
             copy from=x(0)[8192,128:8192] to=SB(0,0)[8192,128:0x40000]\n"
        );
        let triggers = format!("trigger queue=q{number}\n").repeat(8);
        streams += &format!("engine {engine}\n{triggers}");
    }
    queues + &streams
}

#[test]
fn queues_share_the_dma_engines() {
    let alone = total_ns("trn2", &loads(&["sp"]));
    let more = total_ns("trn2", &loads(&["sp", "pool"])) - alone;
    // The SDK's rate for one core.
    assert_near(f64::from(8 << 20) / more, 368.0, 0.1);
}

#[test]
fn a_gather_pays_for_each_index() {
    let gather = |rows: u32| {
        let line = format!(
            "dma kind=indirect src=var(x,0) src_run=256 src_loops=[{rows}:256] dst=var(SB,0) \
             dst_run=256 dst_loops=[128:0x40000,{}:256] semaphore=8 increment=16\n\
             dma_extension mode=gather index_partitions=128\n",
            rows / 128
        );
        total_ns("trn3", &format!("engine pool\n{}", line.repeat(64)))
    };
    // OswaldHe/neuron-gpsimd-tool measured 224 us.
    assert_near(gather(640), 224e3, 0.05);
    assert!(gather(128) < gather(640) / 2.0);
}

#[test]
fn half_of_the_rows_keep_the_full_clock_but_do_not_earn_it() {
    let matmuls = |row_groups: u8, count| {
        let line = format!(
            "matmul dst=psum(0,0)[512] src=sbuf(0,0)[512] dtype=bf16 row_groups={row_groups} \
             column_groups=15\n"
        );
        line.repeat(count)
    };
    let each_after = |before: String| {
        let [few, many] = [100, 200]
            .map(|count| total_ns("trn2", &format!("engine pe\n{before}{}", matmuls(3, count))));
        (many - few) / 100.0
    };
    assert_near(each_after(String::new()), 512.0 / 1.2, 0.03);
    assert_near(each_after(matmuls(15, 40)), 512.0 / 2.4, 0.03);
}

#[test]
fn a_wait_that_nothing_meets_is_a_deadlock() {
    let workload = workload("trn2", &format!("engine dve\n{} wait=s9>=1", copy(8)));
    let Err(Error::Program(text)) = workload.time(workload.chip.costs()) else {
        panic!("it ran");
    };
    assert!(text.contains("dve instruction 0") && text.contains("s9 is 0"));
}

#[test]
fn only_what_decides_the_path_is_executed() {
    let needs = |lines: &str| workload("trn2", &format!("engine sp\n{lines}")).needs();
    let load = "load data=[1] dtype=i32 var=1 counts=[1,1]";
    let branch = "label id=1\nbranch test=gt dtype=i32 src0=r1 target=1";
    assert_eq!(needs(load), Needs::Nothing);
    assert_eq!(needs(branch), Needs::Registers);
    assert_eq!(needs(&format!("{load}\n{branch}")), Needs::Arithmetic);
}
