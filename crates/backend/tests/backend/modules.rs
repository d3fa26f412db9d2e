//! Modules of two cores, the orders that a kernel asks for, and the names in the debug info.

use opentrn_backend::ir::{Engine, Module};
use opentrn_backend::{Compiled, Error, compile};
use opentrn_isa::Memory;
use opentrn_neff::{DebugInfo, Package};
use opentrn_runtime::{Model, Options};

use crate::run;

/// Each core puts its half of `x` in a shared buffer, and the other's half in an output of its own.
fn core(number: usize) -> String {
    let [own, other] = [4 * number, 4 - 4 * number];
    format!(
        r#"kernel "swap" trn2
        origin "" "core_barrier" "swap.py" {line}
        label "mailbox" "float32" [2,1] 1 0 0
        %0 = input "x" float32 [2]
        %1 = output "y{number}" float32 [1]
        %2 = shared 7 8 label=1
        dma dst=%2.f32@{own}[] src=%0.f32@{own}[]
        core_barrier origin=1
        dma dst=%1.f32[] src=%2.f32@{other}[]
        "#,
        line = 10 + number
    )
}

/// With some text of the second core replaced.
fn pair(from: &str, to: &str) -> Result<Compiled, Error> {
    compile(&(core(0) + &core(1).replace(from, to)).parse()?)
}

#[test]
fn a_barrier_orders_the_buffers_that_the_cores_share() {
    let module: Module = (core(0) + &core(1)).parse().unwrap();
    assert_eq!(module.to_string().parse().as_ref(), Ok(&module));
    let model = Model::from_bytes(&compile(&module).unwrap().to_bytes().unwrap()).unwrap();
    let [first, second] = [1f32, 2.0].map(|value| value.to_le_bytes().to_vec());
    let x = [first.clone(), second.clone()].concat();
    let findings = model.check_buffers(&[&x], &Options::default()).unwrap();
    assert!(!findings.to_string().contains("error["), "{findings}");
    for seed in 0..8 {
        let outputs = run(&model, std::slice::from_ref(&x), Some(seed));
        assert_eq!(outputs, [second.clone(), first.clone()]);
    }
}

#[test]
fn cores_that_disagree_are_refused_at_the_line() {
    let cases = [
        (
            "core_barrier origin=1",
            "",
            "core 0 would wait for ever",
            10,
        ),
        (
            "core_barrier origin",
            "core_barrier data=%2.f32[2]; origin",
            "a core_barrier when core 1 is at a mailbox with 1 elements of float32 (swap.py:11)",
            10,
        ),
        ("shared 7 8", "shared 7 12", "core 0 has 8 bytes", 11),
        ("\"x\" float32", "\"x\" int32", "about input \"x\"", 0),
        (
            "\"y1\" float32 [1]",
            "\"y0\" float32 [2]",
            "about output",
            0,
        ),
        (
            "\"y1\" float32 [1]",
            "\"y1\" float32 [2] 0",
            "core 1 float32[2] updated in place",
            0,
        ),
        ("trn2", "trn3", "the same chip", 0),
    ];
    for (from, to, message, line) in cases {
        let error = pair(from, to).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
        assert_eq!(error.origin().line, line, "{error}");
    }
}

/// The Vector Engine's instructions, where the first statement is ready long after the second.
fn vector_stream(suffix: &str, last_line: &str) -> Vec<String> {
    let text = format!(
        r#"kernel "order" trn2
        %0 = input "x" float32 [1]
        %1 = sbuf 1 4
        %2 = sbuf 1 4
        dma dst=%1.f32[] src=%0.f32[]
        reciprocal dst=%1.f32[] src=%1.f32[] {suffix}
        memset dst=%2.f32[] {suffix}
        {last_line}"#
    );
    let compiled = compile(&text.parse().unwrap()).unwrap();
    let stream = &compiled.neff.cores[0].streams[Engine::Dve as usize];
    opentrn_isa::disassemble(stream).skip(1).collect()
}

#[test]
fn a_statement_overtakes_unless_it_is_in_order_or_waits() {
    assert!(vector_stream("", "")[0].starts_with("memset"));
    let in_order = &vector_stream("in_order=true", "")[1];
    assert!(in_order.starts_with("memset") && !in_order.contains("wait="));
    let waiting = &vector_stream("", "wait 2 for 1")[1];
    assert!(waiting.starts_with("memset") && waiting.contains("wait=s6>=1"));
}

#[test]
fn the_file_names_each_instructions_tiles_and_each_variable() {
    let text = r#"kernel "names" trn2
        origin "" "ndarray" "model.py" 7
        label "scores" "float32" [1,2] 1 0 4
        label "result" "float32" [2] 1 0 0
        %0 = output "y" float32 [2] label=2
        %1 = psum 1 12 at 2048 label=1
        %2 = sbuf 1 8
        memset dst=%1.f32@4[2]
        memset dst=%2.f32[2]
        copy dst=%2.f32[2] src=%1.f32@4[2] on=dve
        dma dst=%0.f32[2] src=%2.f32[2]"#;
    let file = compile(&text.parse().unwrap()).unwrap().to_bytes().unwrap();
    let info = DebugInfo::read(&Package::parse(&file).unwrap(), 0).unwrap();
    let tiles_at = |slot| {
        let tiles = info.tensors.at(Engine::Dve, slot);
        Vec::from_iter(tiles.map(|(tile, it)| (tile.memory, tile.address, &*it.name, it.line)))
    };
    let scores = vec![(Memory::Psum, 2052, "scores", 7)];
    assert_eq!([1, 2, 3].map(tiles_at), [scores.clone(), vec![], scores]);
    assert_eq!(info.tensors.of_variable(1).unwrap().name, "result");
}
