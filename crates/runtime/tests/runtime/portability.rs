//! Holds the manual's tables of portability rules to their declarations.

use std::collections::HashSet;

use opentrn_runtime::portability::{Outcome, RULES, Rule, Subject};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/portability.md");
const FIRST_TABLE: &str = "## Rules for graphs";
const HEADING: &str = "| Rule | There | Code | Warning | Source |\n|---|---|---|---|---|\n";

fn row(rule: &Rule) -> String {
    let Rule {
        id,
        message,
        source,
        ..
    } = rule;
    let outcome = match rule.outcome {
        Outcome::Rejected => "rejected",
        Outcome::Differs => "differs",
        Outcome::Aborts => "aborts",
    };
    format!(
        "| `{id}` | {outcome} | {} | {message} | {source} |\n",
        rule.code.unwrap_or("none")
    )
}

fn table(subject: Subject) -> String {
    HEADING.to_owned()
        + &RULES
            .iter()
            .filter(|rule| rule.subject == subject)
            .map(row)
            .collect::<String>()
}

#[test]
fn the_tables_of_portability_rules_are_current() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let prose = page.split(FIRST_TABLE).next().unwrap();
    let current = format!(
        "{prose}{FIRST_TABLE}\n\n{}\n## Rules for kernels\n\n{}",
        table(Subject::Graph),
        table(Subject::Kernel)
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(PAGE, current).unwrap();
    }
    assert!(
        page == current,
        "docs/portability.md is out of date: run this test with UPDATE_DOCS=1"
    );
}

#[test]
fn no_two_portability_rules_share_a_name() {
    assert_eq!(
        RULES
            .iter()
            .map(|rule| rule.id)
            .collect::<HashSet<_>>()
            .len(),
        RULES.len()
    );
}
