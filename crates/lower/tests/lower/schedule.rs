//! The tile-level IR: what the pass makes of a long row, its text form, and its verifier.

use opentrn_backend::ir::Chip;
use opentrn_lower::nest::{Program, verify};
use opentrn_lower::schedule;

/// The sum of `exp(x - max)` over rows that are too long for SBUF.
const NESTS: &str = "
buffer b0 204800000 input 0
buffer b1 1024 temporary
buffer b2 1024 output 0
nest [256, reduced 200000]
  v0 = f32 load b0[0; 200000, 1]
  v1 = f32 reduce maximum v0
  store f32 b1[0; 1, 0] v1
nest [256, reduced 200000]
  v0 = f32 load b0[0; 200000, 1]
  v1 = f32 load b1[0; 1, 0]
  v2 = f32 subtract v0 v1
  v3 = f32 exponential v2
  v4 = f32 reduce add v3
  store f32 b2[0; 1, 0] v4
";

fn scheduled() -> String {
    let mut program: Program = NESTS.parse().unwrap();
    schedule::run(&mut program, &Chip::ALL[1], None);
    program.to_string()
}

#[test]
fn a_maximum_and_its_sum_share_one_pass_and_the_text_comes_back() {
    let text = scheduled();
    assert_eq!(text.matches("fusion").count(), 1, "{text}");
    assert_eq!(text.matches(" shift b").count(), 1, "{text}");
    let program: Program = text.parse().unwrap();
    verify(&program).unwrap();
    assert_eq!(program.to_string(), text);
}

#[test]
fn the_verifier_refuses_loops_that_change_the_meaning() {
    for (old, new, wanted) in [
        (" shift b", " # b", "a sum is read before it is complete"),
        ("stage wide", "stage along", "a stage does not fit its role"),
        ("for 0 by 128", "for 0 by 0", "a tile that is not empty"),
        ("fusion [256,", "fusion [255,", "not on its fusion's axes"),
        (" local b", " local b0 b", "a local must be a temporary"),
    ] {
        let program: Program = scheduled().replace(old, new).parse().unwrap();
        let why = verify(&program).expect_err(wanted);
        assert!(why.contains(wanted), "{why}");
    }
}
