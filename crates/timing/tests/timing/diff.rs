use opentrn_timing::{Diff, Error, Summary};
use serde_json::json;

use super::*;

/// Each line is its place, its operation and its time.
fn summary(lines: &[(&str, &str, f64)]) -> Summary {
    let line = |&(source, operation, ns): &(&str, &str, f64)| {
        json!({
            "source": source, "operations": [operation], "instructions": 1, "critical_ns": ns,
            "busy_ns": ns,
        })
    };
    let mut profile = figures("trn2", "");
    profile["source_lines"] = lines.iter().map(line).collect();
    profile["total_ns"] = lines.iter().map(|line| line.2).sum::<f64>().into();
    Summary::from_json(&profile.to_string()).unwrap()
}

/// Each row, as `before after change`.
fn rows(before: &[(&str, &str, f64)], after: &[(&str, &str, f64)]) -> Vec<String> {
    let diff = Diff::new(&summary(before), &summary(after));
    let diff: Value = serde_json::from_str(&diff.to_json()).unwrap();
    let row = |line: &Value| {
        let [before, after] = ["before", "after"].map(|side| line["source"][side].as_str());
        let change = &line["critical_ns"]["change"];
        format!(
            "{} {} {change}",
            before.unwrap_or("-"),
            after.unwrap_or("-")
        )
    };
    let lines = diff["source_lines"].as_array().unwrap();
    lines.iter().map(row).collect()
}

#[test]
fn lines_that_an_edit_moved_are_still_paired() {
    let before = [
        ("k.py:10", "load", 5.0),
        ("k.py:11", "load", 7.0),
        ("k.py:12", "copy", 90.0),
        ("k.py:13", "store", 3.0),
    ];
    let after = [
        ("k.py:10", "memset", 20.0),
        ("k.py:11", "load", 5.0),
        ("k.py:12", "load", 8.0),
        ("k.py:14", "store", 3.0),
    ];
    let expected = [
        "k.py:12 - -90.0",
        "- k.py:10 20.0",
        "k.py:11 k.py:12 1.0",
        "k.py:10 k.py:11 0.0",
        "k.py:13 k.py:14 0.0",
    ];
    assert_eq!(rows(&before, &after), expected);
}

#[test]
fn files_are_paired_by_path_then_name_and_hlo_only_by_name() {
    let before = [
        ("a/k.py:1", "x", 4.0),
        ("v1.py:1", "x", 2.0),
        ("add.1", "add", 1.0),
    ];
    let after = [
        ("b/k.py:1", "x", 8.0),
        ("v2.py:1", "x", 5.0),
        ("add.2", "add", 2.0),
    ];
    let expected = [
        "a/k.py:1 b/k.py:1 4.0",
        "v1.py:1 v2.py:1 3.0",
        "- add.2 2.0",
        "add.1 - -1.0",
    ];
    assert_eq!(rows(&before, &after), expected);
}

#[test]
fn long_files_are_paired_by_number() {
    let places = Vec::from_iter((1..3000).map(|line| format!("p.tasm:{line}")));
    let lines = Vec::from_iter(places.iter().map(|place| (place.as_str(), "copy", 1.0)));
    let rows = rows(&lines, &lines[1..]);
    assert_eq!(rows[..2], ["p.tasm:1 - -1.0", "p.tasm:2 p.tasm:2 0.0"]);
    assert_eq!(rows.len(), lines.len());
}

#[test]
fn other_json_is_refused() {
    let refusal = Summary::from_json(r#"{"report_version": 1}"#);
    assert!(matches!(refusal, Err(Error::BadInput(_))));
}
