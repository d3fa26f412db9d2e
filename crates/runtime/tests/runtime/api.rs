//! The API as a library's user calls it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use opentrn_runtime::{DType, Fault, JobOptions, Model, Options, TensorSpec, Tensors};

const ADD: &str = include_str!("../../../../examples/vector_add.tasm");

fn filled(value: f32) -> Vec<u8> {
    value.to_le_bytes().repeat(128 * 512)
}

#[test]
fn threads_share_a_model() {
    let model = &Model::from_bytes(ADD.as_bytes()).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for round in 0..20 {
                    let a = thread as f32;
                    let b = round as f32 / 32.0;
                    let mut sum = filled(f32::NAN);
                    model
                        .execute(
                            &[&filled(a), &filled(b)],
                            &mut [&mut sum],
                            &Options::default(),
                        )
                        .unwrap();
                    assert!(sum == filled(a + b));
                }
            });
        }
    });
}

/// It runs again as a child, since a process with threads cannot set its own variables.
#[test]
fn default_options_obey_the_variable_for_threads() {
    if std::env::var("OPENTRN_THREADS").as_deref() != Ok("37") {
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .args([
                "--exact",
                "api::default_options_obey_the_variable_for_threads",
            ])
            .env("OPENTRN_THREADS", "37")
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&child.stdout);
        return assert!(printed.contains("1 passed"), "{printed}");
    }
    let model = Model::from_bytes(ADD.as_bytes()).unwrap();
    let one = filled(1.0);
    let execution = model.execute(&[&one, &one], &mut [&mut filled(0.0)], &Options::default());
    let report = model.report(&execution.unwrap()).to_json();
    assert!(
        report.replace(' ', "").contains("\"selected\":37"),
        "{report}"
    );
}

#[test]
fn an_aliased_output_updates_in_place() {
    let model = Model::from_bytes(
        ADD.replace("sum float32[128,512]", "sum float32[128,512] alias=a")
            .as_bytes(),
    )
    .unwrap();
    let mut total = filled(1.0);
    for _ in 0..3 {
        model
            .execute(&[&[], &filled(2.0)], &mut [&mut total], &Options::default())
            .unwrap();
    }
    assert!(total == filled(7.0));
}

#[test]
fn wrong_buffers_are_the_callers_fault() {
    let model = Model::from_bytes(ADD.as_bytes()).unwrap();
    let whole = filled(0.0);
    let cases: [(&[&[u8]], usize, &str); 3] = [
        (&[&whole], whole.len(), "has 2 inputs, not 1"),
        (
            &[&[], &whole],
            whole.len(),
            "input \"a\" is float32[128, 512] and takes 262144 bytes, not 0",
        ),
        (&[&whole, &whole], 4, "output \"sum\""),
    ];
    for (inputs, length, message) in cases {
        let error = model
            .execute(inputs, &mut [&mut vec![0; length]], &Options::default())
            .err()
            .unwrap();
        assert!(
            error.fault() == Fault::Input && error.to_string().contains(message),
            "{error}"
        );
    }
    let others = Tensors::random(model.outputs(), 0).unwrap();
    assert_eq!(
        model
            .run(&others, &Options::default())
            .err()
            .unwrap()
            .fault(),
        Fault::Input
    );
}

#[test]
fn tensors_take_the_callers_data_if_it_fits() {
    let model = Model::from_bytes(ADD.as_bytes()).unwrap();
    let inputs = Tensors::new(model.inputs(), vec![filled(1.0), filled(2.0)]).unwrap();
    assert!(
        model
            .run(&inputs, &Options::default())
            .unwrap()
            .0
            .get("sum")
            .unwrap()
            == filled(3.0)
    );
    for data in [vec![filled(1.0)], vec![filled(1.0), vec![0; 4]]] {
        assert_eq!(
            Tensors::new(model.inputs(), data).unwrap_err().fault(),
            Fault::Input
        );
    }
}

#[test]
fn made_up_data_does_not_depend_on_how_many_threads_made_it() {
    let make = |length| Tensors::random(&[TensorSpec::new("x", DType::F32, [length])], 5).unwrap();
    let alone = make(900_001);
    let shared = make(4_000_000);
    assert!(
        shared
            .get("x")
            .unwrap()
            .starts_with(alone.get("x").unwrap())
    );
    assert!(
        shared
            .get("x")
            .unwrap()
            .as_chunks()
            .0
            .iter()
            .all(|bytes| f32::from_le_bytes(*bytes) > 0.0)
    );
}

#[test]
fn one_model_runs_on_several_ranks() {
    let model = Model::from_bytes(include_bytes!("../../../../examples/all_reduce.tasm")).unwrap();
    let floats = |data: &[u8]| {
        Vec::from_iter(
            data.as_chunks()
                .0
                .iter()
                .map(|&bytes| f32::from_le_bytes(bytes)),
        )
    };
    let inputs = [0, 1, 2].map(|seed| Tensors::random(model.inputs(), seed).unwrap());
    let [a, b, c] = inputs
        .each_ref()
        .map(|tensors| floats(tensors.get("x").unwrap()));
    let results = model
        .run_on_ranks(&inputs, &Options::default(), &JobOptions::default())
        .unwrap();
    assert_eq!(results.len(), 3);
    for ((outputs, _), rank) in results.iter().zip(0u32..) {
        assert_eq!(outputs.get("rank").unwrap(), rank.to_le_bytes());
        assert_eq!(
            floats(outputs.get("sum").unwrap()),
            Vec::from_iter((0..1024).map(|n| a[n] + b[n] + c[n]))
        );
    }
    assert_eq!(
        model
            .run_on_ranks(&[], &Options::default(), &JobOptions::default())
            .err()
            .unwrap()
            .fault(),
        Fault::Input
    );
}

#[test]
fn a_panic_or_a_verifiers_refusal_is_our_own_fault() {
    let panicked = opentrn_runtime::catching_panics::<()>(|| panic!("index {} is out of range", 7))
        .unwrap_err();
    let refused =
        opentrn_runtime::Error::from(opentrn_lower::our_fault("fuse", "index 7 is out of range"));
    for error in [panicked, refused] {
        assert_eq!(error.fault(), Fault::Internal);
        assert!(
            error.to_string().starts_with("a bug in opentrn")
                && error.to_string().contains("index 7"),
            "{error}"
        );
    }
}

/// A check may take two runs, and a caller need not say yes twice.
#[test]
fn a_checked_run_stops_at_the_first_yes() {
    let counting = b"opentrn-asm 1
        target trn2
        engine pool
        move dst=[r1] values=[0] count=1 dtype=i32 source=immediate
        label id=1
        alu op=add dtype=i32 dst=r1 src0=r1 source=immediate value=1
        branch test=lt dtype=i32 src0=r1 value=0x1000 target=1";
    let model = Model::from_bytes(counting).unwrap();
    let mut options = Options::default();
    options.check = true;
    model.execute(&[], &mut [], &options).unwrap();
    let is_asked_first = AtomicBool::new(true);
    let give_up = || is_asked_first.swap(false, Relaxed);
    options.give_up = Some(&give_up);
    let error = model.execute(&[], &mut [], &options).unwrap_err();
    assert!(error.to_string().contains("was stopped"), "{error}");
}
