//! The fast path gives the reference's bits and errors, whatever the SIMD level and the threads,
//! and whether it plans a run or replays an earlier one.

mod agree;
mod programs;
mod replays;

use std::io::Write;
use std::path::PathBuf;

use fastrand::Rng;
use opentrn_neff::Neff;
use opentrn_num::simd::Level;
use opentrn_sim::{Options, Program};

fn is_thorough() -> bool {
    std::env::var_os("OPENTRN_EVERY").is_some_and(|every| every == "1")
}

fn compare(name: &str, neff: &Neff, levels: &[Level], random: &mut Rng) -> agree::Ends {
    let program = Program::load(neff).unwrap_or_else(|error| panic!("{name}: {error}"));
    agree::routes(
        name,
        neff,
        &program,
        levels,
        Options::default().max_steps,
        random,
    )
}

#[test]
fn random_programs_with_races() {
    let levels = agree::available_levels();
    let count = if is_thorough() { 3000 } else { 150 };
    let mut finished = 0;
    let mut replayed = 0;
    let mut diverged = 0;
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let text = programs::any(&mut random);
        let name = format!("{text}\nseed {seed}");
        let neff = opentrn_asm::assemble(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        let ends = compare(&name, &neff, &levels, &mut random);
        finished += u64::from(ends.is_finished);
        replayed += u64::from(ends.is_replayed[1]);
        diverged += u64::from(ends.is_replayed == [true, false]);
    }
    let usual = count / 2..count;
    assert!(
        usual.contains(&finished),
        "{finished} of {count} ran to their end"
    );
    assert!(
        replayed > count / 8 && diverged > count / 20,
        "on other inputs, {replayed} of {count} were replayed and {diverged} had to catch up"
    );
}

/// Each loaded row reaches into the next stored one, which another thread may have.
#[test]
fn a_store_waits_for_a_load_of_overlapping_rows() {
    let text = "opentrn-asm 1
        target trn2
        input w bfloat16[16384]
        output y bfloat16[32512]
        output z bfloat16[16384] alias=w
        core 0
        queue q
        block q 0 semaphore=s8
        copy from=z(0)[512,127:256] to=SB(0,0)[512,127:262144]
        copy from=SB(0,4096)[256,128:262144] to=z(0)[256,128:256]
        copy from=SB(0,0)[512,127:262144] to=y(0)[512,127:512]
        engine dve
        memset dst=sbuf(0,4096)[64] dtype=f32 value=0x3f803f80 partitions=128 update=s3++
        engine sp
        trigger queue=q block=0 wait=s3>=1";
    let neff = opentrn_asm::assemble(text).unwrap();
    for seed in 0..16 {
        let random = &mut Rng::with_seed(seed);
        assert!(compare(text, &neff, &[Level::detect()], random).is_finished);
    }
}

/// The stores fill two of every three KiB of an output, and the load finds both kinds of byte.
#[test]
fn the_gaps_between_long_rows_are_poison() {
    let text = "opentrn-asm 1
        target trn2
        input x bfloat16[65536]
        output y bfloat16[196608]
        output z bfloat16[131072]
        core 0
        queue q
        block q 0 semaphore=s8
        copy from=x(0)[1024,128:1024] to=SB(0,0)[1024,128:262144]
        copy from=SB(0,0)[1024,128:262144] to=y(0)[1024,128:3072]
        copy from=SB(0,0)[1024,100:262144] to=y(2048)[1024,100:3072]
        copy from=y(1536)[2048,127:3072] to=SB(0,4096)[2048,127:262144]
        copy from=SB(0,4096)[2048,128:262144] to=z(0)[2048,128:2048]
        engine sp
        trigger queue=q block=0";
    let neff = opentrn_asm::assemble(text).unwrap();
    assert!(compare(text, &neff, &[Level::detect()], &mut Rng::with_seed(0)).is_finished);
}

#[test]
fn the_vendors_programs() {
    /// Larger files take seconds each.
    const QUICK_BYTES: u64 = 40_000;
    let default = || Some(std::env::home_dir()?.join(".cache/opentrn/corpus"));
    let folder = std::env::var_os("OPENTRN_CORPUS").map(PathBuf::from);
    let Some(Ok(entries)) = folder.or_else(default).map(std::fs::read_dir) else {
        // Not `eprintln!`, which the test runner would hide.
        return writeln!(std::io::stderr(), "skipped: there is no corpus").unwrap();
    };
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension() == Some("neff".as_ref()));
    paths.retain(|path| is_thorough() || path.metadata().unwrap().len() < QUICK_BYTES);
    paths.sort();
    for path in paths.iter().step_by(if is_thorough() { 1 } else { 8 }) {
        let neff = Neff::parse(&std::fs::read(path).unwrap()).unwrap();
        if Program::load(&neff).is_ok() {
            let name = path.display().to_string();
            compare(&name, &neff, &[Level::detect()], &mut Rng::with_seed(0));
        }
    }
}
