//! The meaning of each declaration, the round trip through text, and the messages.

use opentrn_asm::{assemble, assemble_path, disassemble, listing};
use opentrn_neff::{Access, DType, DmaOp, Engine, Neff, VariableKind};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const EVERYTHING: &str = r##"# A comment may come first.
opentrn-asm 1
target trn2
name "a # b"
input x float32[2, 3]   # 24 bytes
input "odd \"name\", #1" int32[]
output y float32[6] alias=x

core 0
variable c file values=float32[1.5,-2]
variable scratch virtual size=64 offset=128
variable t tmp-buf size=16 id=20
variable p pointer to=scratch
variable SB{1} remote
variable table dge-table list=[x, 3]
queue q semaphores=[s8,s9] instances=[q_1] num_queues=4 owner=pool indirect=1 dge_scratch=[0,16384]
fp8 {"ocp_sat": true}
replica_groups [[[0, 1]]]
setting "#note" {"a": "#"}
block q_1 7 semaphore=s9 label=first
  fma from=x(4)[4,2:-4]:float32*0.5 from=SB{1}(0)[8]:float32 to=SB(2,0x10)[4,2:0x40000]:bfloat16
  transpose from=x(0)[24] to=y(0)[24] shape=[1,1,2,3] element_size=4
engine sp
  dma src=var("odd \"name\", #1",0) dst=var(scratch, 8)
core 1
engine pe
  nop wait=s3>=1
"##;

fn through_a_folder(neff: &Neff) -> Neff {
    let folder = tempfile::tempdir().unwrap();
    for file in disassemble(neff) {
        std::fs::write(folder.path().join(file.name), file.data).unwrap();
    }
    assemble_path(folder.path()).unwrap().neff
}

#[test]
fn declarations_mean_what_the_manual_says() {
    let neff = assemble(EVERYTHING).unwrap();
    assert_eq!(
        (
            neff.target,
            neff.origin.name.as_str(),
            neff.outputs[0].alias
        ),
        (opentrn_isa::Generation::Trn2, "a # b", Some(0))
    );
    let core = &neff.cores[0];
    let variables: Vec<_> = core
        .variables
        .iter()
        .map(|each| (each.id, each.size, each.kind.clone()))
        .collect();
    assert_eq!(
        variables,
        [
            (0, 0, VariableKind::StateBuffer),
            (1, 24, VariableKind::Input(0)),
            (2, 4, VariableKind::Input(1)),
            (3, 24, VariableKind::Output(0)),
            (
                4,
                8,
                VariableKind::File(vec![0, 0, 0xC0, 0x3F, 0, 0, 0, 0xC0].into())
            ),
            (5, 64, VariableKind::Virtual { offset: 128 }),
            (20, 16, VariableKind::TmpBuf),
            (21, 8, VariableKind::Pointer(5)),
            (
                22,
                0,
                VariableKind::Remote {
                    core: 1,
                    offset: None
                }
            ),
            (23, 0, VariableKind::DgeTable(vec![1, 3])),
        ]
    );
    let fma = &core.dma[0].descriptors[0];
    assert_eq!(
        (fma.op, fma.sources[0].scale, fma.sources[1].scale),
        (DmaOp::Fma, 0.5, 1.0)
    );
    assert_eq!(fma.sources[0].access.steps[..], [1, -4]);
    let to = Access {
        variable: 0,
        dtype: DType::Bf16,
        offset: 0x80010,
        sizes: vec![4, 2].into(),
        steps: vec![1, 0x40000].into(),
    };
    assert_eq!(fma.destination, to);
    assert_eq!(
        core.stream(Engine::Sp),
        opentrn_isa::assemble_line("dma src=var(2,0) dst=var(5,8)").unwrap()
    );
    assert_eq!(neff.cores[1].variables.len(), 4);
}

#[test]
fn text_and_neff_both_keep_everything() {
    let neff = assemble(EVERYTHING).unwrap();
    assert_eq!(assemble(listing(&neff)).unwrap(), neff);
    assert_eq!(through_a_folder(&neff), neff);
    let read = Neff::parse(&neff.to_bytes(&[]).unwrap()).unwrap();
    assert_eq!(
        Neff {
            origin: neff.origin.clone(),
            ..read
        },
        neff
    );
}

#[test]
fn files_as_editors_save_them_mean_the_same() {
    let utf16: Vec<u8> = format!("\u{feff}{EVERYTHING}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let variants = [
        format!("\u{feff}{}", EVERYTHING.replace('\n', "\r\n")).into_bytes(),
        EVERYTHING.replace('\n', "\r").into_bytes(),
        EVERYTHING
            .replace("engine sp", "ENGINE\tSP")
            .replace("float32", "Float32")
            .into_bytes(),
        [b"# caf\xe9\n", EVERYTHING.as_bytes()].concat(),
        utf16,
    ];
    for variant in variants {
        assert!(opentrn_asm::is_assembly(&variant));
        assert_eq!(assemble(variant), assemble(EVERYTHING));
    }
}

#[test]
fn mistakes_are_named_with_their_line() {
    let cases = [
        (
            "opentrn-asm 1",
            "opentrn-asm 2",
            "version 2 is not supported",
        ),
        ("target trn2", "", "`target trn2` is missing"),
        ("target trn2", "target trn9", ":3: there is no chip `trn9`"),
        (
            "alias=x",
            "alias=z",
            ":7: `alias`: no input `z` is declared above",
        ),
        (
            "float32[6]",
            "float32[7]",
            "must have the size of the input",
        ),
        (
            "size=16",
            "size=16 colour=red",
            ":12: there is no field `colour`; there are id, size",
        ),
        (
            "size=16",
            "size=0xffffffffffff",
            "past the limit of 256 GiB",
        ),
        ("id=20", "id=4", "must have rising ids"),
        ("variable t ", "variable c ", ":12: `c` is declared twice"),
        ("block q_1", "block r", "queue \"r\", which is not declared"),
        (
            "semaphore=s9",
            "semaphore=s256",
            "semaphores are s0 to s255",
        ),
        ("var(scratch", "var(scrach", ":24: no variable `scrach`"),
        ("\"#note\"", "var", "\"var\" cannot be a setting"),
        ("core 1", "core 2", "1 is next"),
        (
            "  nop",
            "  nopp",
            ":27: unknown instruction `nopp`; did you mean `nop`?",
        ),
        (
            "engine pe",
            "engine pe file=other.tasm",
            "only a program that is read from a file",
        ),
    ];
    for (right, wrong, message) in cases {
        let error = assemble(EVERYTHING.replace(right, wrong)).unwrap_err();
        assert!(error.message.contains(message), "{wrong}: {error}");
        assert_eq!(error.unsupported, message.contains("not supported"));
    }
}

#[test]
fn a_program_cannot_name_files_outside_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let secret = folder.path().join("secret");
    let program = folder.path().join("in/p.tasm");
    std::fs::create_dir(folder.path().join("in")).unwrap();
    std::fs::write(&secret, "x").unwrap();
    for name in ["../secret", secret.to_str().unwrap()] {
        std::fs::write(
            &program,
            format!("opentrn-asm 1\ntarget trn1\nvariable c file file={name:?}"),
        )
        .unwrap();
        assert!(
            assemble_path(&program)
                .err()
                .unwrap()
                .message
                .contains("outside the program's folder")
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_tensor_name_survives_as_text(name in "[a-c0-9 #=,:*é\u{fffd}\"\\\\\r\n()\\[\\]{}-]{0,6}") {
        let quoted = serde_json::Value::from(&*name).to_string().replace('\u{fffd}', "\\ufffd");
        let neff = assemble(EVERYTHING.replace(r#""odd \"name\", #1""#, &quoted).replace("from=x(0)", &format!("from={quoted}(0)")));
        prop_assume!(name != "c");
        let neff = neff.unwrap();
        prop_assert_eq!(&neff.inputs[1].name, &name);
        prop_assert_eq!(assemble(listing(&neff)).unwrap(), neff);
    }

    #[test]
    fn damaged_text_is_refused_or_round_trips(at in 0..EVERYTHING.len(), cut in 0..4usize, insert in "[ 0-9x=,:*é\"\n()\\[\\]-]{0,3}") {
        let damaged = [&EVERYTHING[..at], &insert, EVERYTHING.get(at + cut..).unwrap_or_default()].concat();
        if let Ok(neff) = assemble(damaged) {
            prop_assert_eq!(assemble(listing(&neff)).unwrap(), neff);
        }
    }
}
