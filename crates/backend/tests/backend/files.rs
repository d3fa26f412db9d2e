//! The kernels in `tests/kernels`, each after a line of `---`. Comments say what must become of
//! one:
//!
//! - `# error: TEXT`: it is refused with a message that contains the text.
//! - `# ENGINE: TEXT`: that engine's stream has an instruction with each word of the text, after
//!   the last such match.
//! - `# count ENGINE: N TEXT`: it has exactly that many.
//!
//! A kernel with no `error` must also match the interpreter. The chip `any` stands for each in
//! turn.

use opentrn_backend::Compiled;
use opentrn_backend::ir::{Chip, Engine, Kernel};
use opentrn_neff::{DebugInfo, Package};

use crate::{assert_matches_interpreter, compile};

fn directives<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    text.lines()
        .filter_map(|line| {
            line.strip_prefix("# ")?
                .strip_prefix(name)?
                .strip_prefix(": ")
        })
        .collect()
}

fn check_stream(text: &str, engine: Engine, compiled: &Compiled) {
    let lines: Vec<_> =
        opentrn_isa::disassemble(&compiled.neff.cores[0].streams[engine as usize]).collect();
    let has = |line: &str, words: &str| {
        words
            .split(' ')
            .all(|word| line.split(' ').any(|own| own == word))
    };
    let mut rest = lines.iter();
    for words in directives(text, engine.name()) {
        assert!(
            rest.any(|line| has(line, words)),
            "no `{words}` at its place in {lines:#?}"
        );
    }
    for (count, words) in directives(text, &format!("count {engine}"))
        .iter()
        .map(|line| line.split_once(' ').unwrap())
    {
        assert_eq!(
            lines
                .iter()
                .filter(|line| has(line, words))
                .count()
                .to_string(),
            count,
            "`{words}` in {lines:#?}"
        );
    }
}

fn check(text: &str) {
    if let Some(wanted) = directives(text, "error").first() {
        let error = text
            .parse()
            .and_then(|module| opentrn_backend::compile(&module))
            .err()
            .unwrap_or_else(|| panic!("accepted: {text}"));
        return assert!(
            error.to_string().contains(wanted),
            "{error}\nlacks: {wanted}"
        );
    }
    let kernel: Kernel = text
        .parse()
        .unwrap_or_else(|error| panic!("{error} in {text}"));
    assert_eq!(kernel.to_string().parse().as_ref(), Ok(&kernel));
    let compiled = assert_matches_interpreter(&kernel, 8);
    Engine::ALL
        .into_iter()
        .for_each(|engine| check_stream(text, engine, &compiled));
}

fn check_file(file: &str) {
    // What comes before the first `---` starts every kernel.
    let (common, kernels) = file.split_once("\n---\n").unwrap();
    for text in kernels
        .split("\n---\n")
        .map(|own| format!("{common}\n{own}"))
    {
        let chips = if text.contains("\" any\n") {
            Chip::ALL
        } else {
            &Chip::ALL[..1]
        };
        chips
            .iter()
            .for_each(|chip| check(&text.replace("\" any\n", &format!("\" {}\n", chip.name))));
    }
}

macro_rules! files {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            check_file(include_str!(concat!("../kernels/", stringify!($name), ".kir")));
        }
    )*};
}

files!(control, dma, invalid, matmul, ordering, vector);

#[test]
fn each_instruction_keeps_its_origin_in_the_file() {
    let text = r#"kernel "origins" trn2
        origin "fill.1" "broadcast" "a \"b\".py" 12
        origin "exp = 2" "exponential" "" 0
        %0 = sbuf 1 4
        memset dst=%0.f32[] origin=1
        activate function=exp dst=%0.f32[] src=%0.f32[] origin=2"#;
    let kernel: Kernel = text.parse().unwrap();
    let info = DebugInfo::read(
        &Package::parse(&compile(&kernel).to_bytes().unwrap()).unwrap(),
        0,
    )
    .unwrap();
    assert_eq!(info.location(Engine::Dve, 0), None);
    assert_eq!(info.location(Engine::Dve, 1), Some(&kernel.origins[1]));
    assert_eq!(info.location(Engine::Act, 2), Some(&kernel.origins[2]));
}
