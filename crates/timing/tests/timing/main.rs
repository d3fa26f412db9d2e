//! The model and its reports, on small programs in assembly.

mod diff;
mod model;
mod report;

use opentrn_timing::{Report, Workload};
use serde_json::Value;

const HEAD: &str = "input x int32[128,16384]\noutput y int32[128,16384]";

fn workload(chip: &str, body: &str) -> Workload {
    let text = format!("opentrn-asm 1\ntarget {chip}\n{HEAD}\n{body}\n");
    let neff = opentrn_asm::assemble(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    Workload::new(&neff).unwrap()
}

fn figures(chip: &str, body: &str) -> Value {
    serde_json::from_str(&Report::new(workload(chip, body)).unwrap().to_json()).unwrap()
}

fn total_ns(chip: &str, body: &str) -> f64 {
    figures(chip, body)["total_ns"].as_f64().unwrap()
}

/// From PSUM, so that it takes a cycle for each element on every engine.
fn copy(elements: u32) -> String {
    format!(
        "copy dst=sbuf(0,0x8000)[{elements}] dst_type=f32 src=psum(0,0)[{elements}] src_type=f32 \
         partitions=128"
    )
}

fn assert_near(modelled: f64, expected: f64, tolerance: f64) {
    let error = modelled / expected - 1.0;
    assert!(error.abs() <= tolerance, "{modelled} against {expected}");
}
