//! The modules in the `.hlo` files beside this one, on seeded inputs.
//!
//! In a file, comments under each `HloModule` line say how to run it:
//! - `// T: a b` runs it with `$T` as each of the words, and likewise for other capital letters;
//! - `// leaves: add 2, while 0` counts operations in the result;
//! - `// refused: text` expects "not supported" with that text.
//!
//! Arrays whose names start with `i` hold indices: small numbers, some out of range.

use opentrn_backend::ir::Chip;
use opentrn_hlo::*;
use opentrn_lower::legalize::legalize;
use opentrn_lower::{AutoCast, Options};

use super::{Random, assert_same, assert_same_on_the_emulator, legal, run};

const REDUCERS: &str = include_str!("reducers.hlo");

fn inputs(source: &Module, random: &mut Random) -> Vec<Literal> {
    let entry = source.entry();
    let leaves = entry.parameters.iter().flat_map(|&id| {
        entry[id]
            .shape
            .leaves()
            .into_iter()
            .map(move |leaf| (&entry[id].name, leaf))
    });
    let array = |(name, shape): (&std::sync::Arc<str>, &ArrayShape)| {
        let element = |_| match shape.element {
            ElementType::Pred => random.below(2),
            // Few enough values for ties, with sums that are exact.
            float if float.is_float() => float.encode((random.below(33) as f64 - 16.0) / 8.0),
            _ if name.starts_with('i') && random.below(16) > 0 => random.below(9).wrapping_sub(1),
            _ => random.integer(),
        };
        Literal::from_bits(shape.clone(), (0..shape.count()).map(element))
    };
    leaves.map(array).collect()
}

fn check(text: &str) {
    let directive = |key: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(&format!("// {key}: ")))
    };
    for letter in ('A'..='Z').filter(|letter| text.contains(&format!("${letter}"))) {
        if let Some(words) = directive(&letter.to_string()) {
            return words
                .split(' ')
                .for_each(|word| check(&text.replace(&format!("${letter}"), word)));
        }
    }
    let source = parse(text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    if let Some(wanted) = directive("refused") {
        let error = legalize(&source, &Chip::ALL[0], &Options::default())
            .err()
            .expect(text);
        return assert!(
            error.fault == Fault::Unsupported && error.to_string().contains(wanted),
            "{error}"
        );
    }
    let module = legal(&source, &Options::default());
    for (name, count) in directive("leaves")
        .into_iter()
        .flat_map(|list| list.split(", "))
        .filter_map(|item| item.split_once(' '))
    {
        let found = module
            .computations
            .iter()
            .flat_map(|c| &c.instructions)
            .filter(|i| i.op.name() == name)
            .count();
        assert_eq!(found.to_string(), count, "{name} in\n{module}");
    }
    for seed in 0..4 {
        assert_same(
            &source,
            &module,
            &inputs(&source, &mut Random(seed)),
            2e-5,
            1.0,
        );
    }
    assert_same_on_the_emulator(&source, &inputs(&source, &mut Random(4)), 2e-5, 1.0);
}

/// Each module may use the shared reducers, if it gives `$T`.
fn check_file(file: &str) {
    for module in file.split("HloModule ").skip(1) {
        let (name, rest) = module.split_once('\n').unwrap();
        check(&format!(
            "HloModule {name}\n{}{rest}",
            if rest.contains("// T: ") {
                REDUCERS
            } else {
                ""
            }
        ));
    }
}

macro_rules! files {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            check_file(include_str!(concat!(stringify!($name), ".hlo")));
        }
    )*};
}
files!(
    control, indexing, library, movement, products, reduce, simplify, sort
);

#[test]
fn auto_cast_chooses_what_is_rounded() {
    let source = parse(
        "e { x = f32[8,8] parameter(0)  y = f32[8,8] exponential(x)
             d = f32[8,8] dot(y, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}  r = (f32[8,8], f32[8,8]) tuple(y, d) }",
    )
    .unwrap();
    let inputs = inputs(&source, &mut Random(0));
    let [none, matmult, all] =
        [AutoCast::None, AutoCast::Matmult, AutoCast::All].map(|auto_cast| {
            run(
                &source,
                &legal(
                    &source,
                    &Options {
                        auto_cast,
                        ..Options::default()
                    },
                ),
                &inputs,
            )
        });
    let mut rounding = eval::Evaluator::new(&source.computations);
    rounding.bf16_products = true;
    assert_eq!(none, eval::evaluate(&source, &inputs).unwrap());
    assert_eq!(
        matmult,
        rounding
            .run(source.entry, &inputs, &mut |_, _, _| {})
            .unwrap()
    );
    assert_ne!(none[1], matmult[1]);
    assert_eq!(
        all,
        [
            eval::convert(
                &eval::convert(&none[0], ElementType::Bf16),
                ElementType::F32
            ),
            matmult[1].clone()
        ]
    );
}

#[test]
fn f64_is_narrowed_with_a_warning_and_sources_are_kept() {
    let source =
        parse(r#"e { x = f64[3] parameter(0)  y = f64[3] floor(x), metadata={source_file="m.py" source_line=7} }"#)
            .unwrap();
    let result = legalize(&source, &Chip::ALL[0], &Options::default()).unwrap();
    assert_eq!(
        result.warnings,
        ["f64 is narrowed to f32, first in `x`: the chip has no f64"]
    );
    assert_eq!(result.module.outputs()[0].shape.to_string(), "f32[3]");
    let derived = &result.module.entry().instructions[1..];
    assert!(
        derived.len() > 5
            && derived
                .iter()
                .all(|i| &*i.name == "y" && i.metadata == source.entry().instructions[1].metadata)
    );
}
