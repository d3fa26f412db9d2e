use super::*;

fn uncalibrated(chip: &str, body: &str) -> f64 {
    figures(chip, body)["uncalibrated_share"].as_f64().unwrap()
}

#[test]
fn a_form_that_no_trace_holds_is_uncalibrated() {
    let transfer = |kind: &str, run: u32| {
        format!(
            "engine sp\ndma kind={kind} src=var(x,0) src_run=256 src_loops=[8:4096] src_type=u16 \
             dst=var(SB,0) dst_run={run} dst_loops=[8:256] dst_type=u16 semaphore=8 increment=16"
        )
    };
    assert_eq!(uncalibrated("trn2", &transfer("direct", 256)), 0.0);
    assert_eq!(uncalibrated("trn2", &transfer("transpose", 32)), 1.0);
    assert_eq!(uncalibrated("trn3", &transfer("direct", 256)), 1.0);
}

#[test]
fn two_working_cores_are_uncalibrated() {
    let on_cores = |second: &str| {
        let first = copy(512);
        format!("core 0\nengine dve\n{first}\ncore 1\nengine dve\n{second}")
    };
    assert_eq!(uncalibrated("trn2", &on_cores("nop")), 0.0);
    let both = figures("trn2", &on_cores(&copy(512)));
    assert_eq!(both["uncalibrated_share"], 1.0);
    assert!(both["caution"].as_str().unwrap().contains("several cores"));
}

#[test]
fn an_engine_that_is_a_third_idle_bounds_nothing() {
    // The two engines take turns. The Scalar Engine's clock is 1.25 times the other's.
    let taking_turns = |scalar: u32| {
        let vector = copy(3000);
        let body = format!(
            "engine dve\n{vector} update=s4++\nengine act\n{} wait=s4>=1",
            copy(scalar)
        );
        figures("trn2", &body)
    };
    assert_eq!(taking_turns(1000)["bound_by"], "dve");
    let even = taking_turns(2500);
    assert_eq!(even["critical_path"][0]["cause"], "dve");
    assert_eq!(even["bound_by"], "dependences");
}
