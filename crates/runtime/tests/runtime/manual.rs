//! Holds the manual's table of instructions to their declarations, and to what the emulator
//! accepts.

use opentrn_isa::{Chip, Engine, OPCODES, Opcode};
use opentrn_runtime::Model;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/instructions.md");
const HEADING: &str = "| Code | Mnemonic | Engines | From | Evidence | Runs | Fields |\n|---|---|---|---|---|---|---|\n";

fn runs(opcode: &Opcode) -> bool {
    let text = format!(
        "opentrn-asm 1\ntarget trn3\nengine {}\n{}\n",
        opcode.engines[0], opcode.name
    );
    let refusal = format!("executing `{}`", opcode.name);
    !Model::from_bytes(text.as_bytes()).is_err_and(|error| error.to_string().contains(&refusal))
}

fn row(opcode: &Opcode) -> String {
    let Opcode {
        code,
        name,
        engines,
        since,
        evidence,
        fields,
    } = opcode;
    let names: Vec<_> = engines.iter().map(|engine| engine.name()).collect();
    let engines = if names.len() == Engine::ALL.len() {
        "any".into()
    } else {
        names.join(", ")
    };
    let chip = Chip::ALL
        .iter()
        .find(|chip| chip.generation == *since)
        .unwrap()
        .name;
    let runs = if runs(opcode) { "yes" } else { "no" };
    format!(
        "| {code:02X} | `{name}` | {engines} | {chip} | {evidence} | {runs} | {} |\n",
        fields.join(" ")
    )
}

#[test]
fn the_table_of_instructions_is_current() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let rows: String = OPCODES.iter().map(row).collect();
    let current = format!("{}{HEADING}{rows}", page.split("| Code |").next().unwrap());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(PAGE, current).unwrap();
    }
    assert!(
        page == current,
        "docs/instructions.md is out of date: run this test with UPDATE_DOCS=1"
    );
}
