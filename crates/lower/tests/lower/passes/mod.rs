//! The passes over the loop IR, and its verifier, on the `.nest` files beside this one.
//!
//! A file holds cases between lines of `---`. Each is a program, a line of `==>`, and either the
//! steps that the pass must leave, `same`, or `invalid:` and what the verifier must say.

use opentrn_lower::nest::{Program, verify};
use opentrn_lower::passes::PASSES;

fn steps(text: &str) -> Vec<&str> {
    let code = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or_default().trim());
    code.filter(|line| !line.is_empty() && !line.starts_with("buffer"))
        .collect()
}

fn check(pass: &str, file: &str) {
    for case in file.split("\n---\n") {
        let (before, after) = case.split_once("\n==>").expect(case);
        let mut program: Program = before.parse().expect(case);
        assert_eq!(
            steps(&program.to_string()),
            steps(before),
            "the text form does not come back"
        );
        if let Some(wanted) = after.trim().strip_prefix("invalid: ") {
            let why = verify(&program).expect_err(case);
            assert!(why.contains(wanted), "{why}\n{case}");
            continue;
        }
        verify(&program).expect(case);
        PASSES.iter().find(|(name, _)| *name == pass).expect(pass).1(
            &mut program,
            &Default::default(),
        );
        verify(&program).expect(case);
        let wanted = if after.trim() == "same" {
            before
        } else {
            after
        };
        assert_eq!(steps(&program.to_string()), steps(wanted), "{case}");
    }
}

#[test]
fn fuse() {
    check("fuse", include_str!("fuse.nest"));
}

#[test]
fn in_place() {
    check("in-place", include_str!("in_place.nest"));
}

#[test]
fn the_verifier_refuses() {
    check("", include_str!("invalid.nest"));
}
