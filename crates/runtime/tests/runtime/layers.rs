//! Holds the crates to the order in which ARCHITECTURE.md lists them.

use std::process::Command;

use serde_json::Value;

/// The crates that the table of crates names, each with the number of its row.
fn listed() -> Vec<(&'static str, usize)> {
    let table = include_str!("../../../../ARCHITECTURE.md")
        .split("| Crate | Its job |")
        .nth(1)
        .unwrap();
    let cells = table
        .lines()
        .skip(2)
        .map_while(|line| line.strip_prefix('|')?.split('|').next());
    cells
        .zip(0..)
        .flat_map(|(cell, row)| {
            cell.split('`')
                .skip(1)
                .step_by(2)
                .map(move |name| (name, row))
        })
        .collect()
}

#[test]
fn each_crate_is_listed_and_uses_only_those_above_it() {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .output()
        .unwrap();
    let (metadata, listed): (Value, _) =
        (serde_json::from_slice(&output.stdout).unwrap(), listed());
    let own = |entry: &Value| {
        entry["name"]
            .as_str()
            .unwrap()
            .strip_prefix("opentrn-")
            .map(str::to_owned)
    };
    let row = |name: &str| {
        listed
            .iter()
            .find(|each| each.0 == name)
            .unwrap_or_else(|| panic!("`{name}` is not listed"))
            .1
    };
    let packages = metadata["packages"].as_array().unwrap();
    for package in packages {
        let name = own(package).unwrap();
        let level = row(&name);
        let needed = package["dependencies"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|each| each["kind"] != "dev");
        for used in needed.filter_map(own) {
            assert!(
                row(&used) < level,
                "`{name}` uses `{used}`, which is not listed above it"
            );
        }
        let is_internal = package["description"]
            .as_str()
            .unwrap()
            .starts_with("Internal to opentrn");
        assert_eq!(
            is_internal,
            !["runtime", "nrt", "pjrt", "cli"].contains(&name.as_str()),
            "the description of `{name}`"
        );
    }
    assert_eq!(
        listed.len(),
        packages.len(),
        "a crate that is listed does not exist"
    );
}
