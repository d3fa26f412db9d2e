//! What the readers keep, and what they say of bad input.

use opentrn_hlo::*;

const LONG_FORM: &str = r#"HloModule m, input_output_alias={ {1}: (1, {}, must-alias) }, buffer_donor={ (0, {}) }, entry_computation_layout={(f32[2,3]{0,1:T(8,128)}, s32[])->(f32[2]{0}, s32[])}, allow_spmd_sharding_propagation_to_output={true,true}

FileNames
1 "/src/modèle.py"

FunctionNames
1 "<module>"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=2 end_column=40}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)  // a comment
  %b = f32[] parameter(1), sharding={devices=[2,1]<=[2]}
  ROOT %c = f32[] add(f32[] %a, /*index=1*/ f32[] %b)
}

ENTRY %main (x: f32[2,3], n: s32[]) -> (f32[2], s32[]) {
  %n = s32[] parameter(1)
  %x = f32[2,3]{0,1} parameter(0), frontend_attributes={neff_input_names="weights \"w\""}
  %pair = (f32[], bf16[3]) constant((-1e1, {nan(0x41), -inf, 0.5}))
  %zero = f32[] get-tuple-element(%pair), index=0
  %r = f32[2]{0} reduce(%x, %zero), dimensions={1}, to_apply=%sum, metadata={op_name="jit(f)/sum" stack_frame_id=1}
  ROOT %t = (f32[2]{0}, s32[]) tuple(%r, %n), frontend_attributes={neff_output_names="y,count",json={"a":[1, 2]}}
}
"#;

#[test]
fn the_long_form_keeps_its_boundary_and_sources() {
    let module = parse(LONG_FORM).unwrap();
    let inputs = module.inputs();
    let outputs = module.outputs();
    assert_eq!(
        [
            &inputs[0].name,
            &inputs[1].name,
            &outputs[0].name,
            &outputs[1].name
        ],
        ["weights \"w\"", "input1", "y", "count"]
    );
    assert_eq!(inputs[0].layout.minor_to_major, [0, 1]);
    assert_eq!(
        [outputs[0].aliased_input, outputs[1].aliased_input],
        [None, Some(1)]
    );
    assert_eq!(
        module.buffer_donors,
        [ParameterPart {
            number: 0,
            path: vec![]
        }]
    );
    let reduce = module
        .entry()
        .instructions
        .iter()
        .find(|instruction| &*instruction.name == "r")
        .unwrap();
    assert_eq!(
        (
            reduce.metadata.as_ref().unwrap().to_string().as_str(),
            reduce.text_line
        ),
        ("/src/modèle.py:7 (jit(f)/sum)", 26)
    );

    let x = Literal::from_slice(inputs[0].shape.clone(), &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let results = eval::evaluate(&module, &[x, Literal::scalar(ElementType::S32, 4.0)]).unwrap();
    assert_eq!(results[0].as_slice::<f32>(), [-4.0, 5.0]);
}

#[test]
fn printing_loses_nothing() {
    let module = parse(LONG_FORM).unwrap();
    let again = parse(&module.to_string()).unwrap();
    assert_eq!(
        (again.to_string(), again.inputs(), again.outputs()),
        (module.to_string(), module.inputs(), module.outputs())
    );
    assert!(again.to_string().contains("{nan(0x41), -inf, 0.5}"));
}

#[test]
fn text_is_read_however_it_was_saved() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{LONG_FORM}")
            .encode_utf16()
            .flat_map(unit)
            .collect::<Vec<_>>()
    };
    let windows = format!("\u{feff}{}", LONG_FORM.replace('\n', "\r\n")).into_bytes();
    for file in [
        windows,
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        LONG_FORM.replace("  ", "\t").into_bytes(),
    ] {
        assert_eq!(read(&file), parse(LONG_FORM));
    }
    // This starts as a proto does.
    assert!(read(format!("\n{LONG_FORM}").as_bytes()).is_ok());
}

/// A length-delimited protobuf field.
fn field(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [
        &[tag << 3 | 2, u8::try_from(body.len()).unwrap()],
        &body[..],
    ]
    .concat()
}

/// `f32[2,3]{0,1} constant(...)` with 0 to 5 in memory order, written from the field numbers in
/// XLA's `hlo.proto`.
fn proto() -> Vec<u8> {
    let shape = [
        &[0x10, 11][..],
        &field(3, &[&[2, 3]]),
        &field(5, &[&field(1, &[&[0, 1]])]),
    ]
    .concat();
    let literal = field(
        8,
        &[
            &field(1, &[&shape]),
            &field(8, &[bytemuck::cast_slice(&[0f32, 1.0, 2.0, 3.0, 4.0, 5.0])]),
        ],
    );
    let instruction = field(
        2,
        &[
            &field(1, &[b"c"]),
            &field(2, &[b"constant"]),
            &field(3, &[&shape]),
            &literal,
        ],
    );
    [
        field(1, &[b"m"]),
        field(3, &[&field(1, &[b"main"]), &instruction]),
    ]
    .concat()
}

#[test]
fn a_proto_may_be_wrapped_and_its_constants_follow_their_layout() {
    let wrapped = field(1, &[&proto()]);
    for file in [proto(), field(1, &[&wrapped]), wrapped] {
        let results = eval::evaluate(&read(&file).unwrap(), &[]).unwrap();
        assert_eq!(results[0].as_slice::<f32>(), [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
    }
}

#[test]
fn an_error_names_the_operation_its_shapes_and_its_source() {
    let text = "e {\n x = f32[2,3] parameter(0)\n d = f32[2,3] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}, \
                metadata={source_file=\"m.py\" source_line=12}\n}";
    let wanted =
        "malformed HLO: the contracting dimensions have sizes [3] on the left and [2] on the right
  in   d = f32[2,3] dot(f32[2,3] x, f32[2,3] x)
  at   line 3 of the HLO text
  from m.py:12";
    assert_eq!(parse(text).unwrap_err().to_string(), wanted);
}

#[test]
fn faults_are_told_apart() {
    use Fault::*;
    let deep = format!("{}f32[]{} parameter(2)", "(".repeat(5000), ")".repeat(5000));
    let cases = [
        ("f6e2m3fn[2] parameter(2)", Unsupported, "f6e2m3fn"),
        (
            "f32[<=2] parameter(2)",
            Unsupported,
            "r = f32[<=2] parameter()",
        ),
        ("f32[?] parameter(2)", Unsupported, "dynamic"),
        ("s2[2] parameter(2)", Unsupported, "s2"),
        (
            "f32[2,3] fft(x), fft_type=FFT, fft_length={3}",
            Malformed,
            "must be c64[2,3]",
        ),
        ("f32[2000000,2000000] parameter(2)", Unsupported, "2^40"),
        (&deep, Unsupported, "nested"),
        ("f32[2] parameter(3)", Malformed, "numbered"),
        ("f32[2,3] add(x, i)", Malformed, "same shape"),
        ("f32[2,3] add(x)", Malformed, "2 operand"),
        ("f32[2,3] add(x, r)", Malformed, "named `r`"),
        ("f32[2,3] add(x, f32[3] x)", Malformed, "`x` is f32[2,3]"),
        ("s32[] exponential(i)", Malformed, "does not take s32"),
        ("f32[3,2] negate(x)", Malformed, "should be f32[2,3]"),
        ("f32[5] reshape(x)", Malformed, "6 elements"),
        (
            "f32[2,3] transpose(x), dimensions={1,1}",
            Malformed,
            "twice",
        ),
        (
            "f32[2,3] reverse(x), dimension={1}",
            Malformed,
            "`dimensions`",
        ),
        ("f32[2,3] negate(x), colour=red", Malformed, "`colour`"),
        (
            "f32[2,1] slice(x), slice={[0:2], [3:4]}",
            Malformed,
            "[3:4]",
        ),
        (
            "f32[2,3] slice(x), slice={[0:2], [0:3:0]}",
            Malformed,
            "stride",
        ),
        (
            "f32[1,1] dynamic-slice(x, i), dynamic_slice_sizes={1,1}",
            Malformed,
            "one start",
        ),
        (
            "f32[] reduce(x, i), dimensions={0,1}, to_apply=e",
            Malformed,
            "no computation above",
        ),
        ("f32[2]{1} parameter(2)", Malformed, "layout"),
        ("f32[2] constant({1})", Malformed, "1 values"),
        (
            "f32[20] constant({...})",
            Malformed,
            "print_large_constants",
        ),
        ("u8[] constant(256)", Malformed, "type u8"),
        (
            "s32[2] custom-call(x), custom_call_target=\"AwsNeuronArgMax\", backend_config=\"2\"",
            Malformed,
            "dimension",
        ),
    ];
    for (operation, fault, words) in cases {
        let error = parse(&format!(
            "e {{\nx = f32[2,3] parameter(0)\ni = s32[] parameter(1)\nr = {operation}\n}}"
        ))
        .unwrap_err();
        assert!(
            error.fault == fault && error.to_string().contains(words),
            "{operation}: {error}"
        );
    }
    for (file, fault) in [
        (&b""[..], Malformed),
        (b"\x1f\x8b\x08\0", Malformed),
        (b"module @jit_f {", Unsupported),
    ] {
        assert_eq!(read(file).unwrap_err().fault, fault);
    }
}

#[test]
fn calls_that_nest_or_multiply_too_far_are_refused() {
    for (levels, second, words) in [
        (5000, "f32[] negate(a)", "deep"),
        (40, "f32[] call(a), to_apply=PREVIOUS", "written out"),
    ] {
        let level = |n: usize| {
            let second = second.replace("PREVIOUS", &format!("c{n}"));
            format!(
                "c{} {{ x = f32[] parameter(0)  a = f32[] call(x), to_apply=c{n}  b = {second} }}\n",
                n + 1
            )
        };
        let error = parse(&format!(
            "c0 {{ x = f32[] parameter(0) }}\n{}",
            (0..levels).map(level).collect::<String>()
        ))
        .unwrap_err();
        assert!(
            error.fault == Fault::Unsupported && error.message.contains(words),
            "{error}"
        );
    }
}

#[test]
fn damaged_files_never_panic() {
    for whole in [LONG_FORM.as_bytes().to_vec(), proto()] {
        let mut refused = 0;
        for at in 0..whole.len() {
            let changed = b"\x00\x7f\xff09-,{}(\""
                .iter()
                .map(|&byte| [&whole[..at], &[byte], &whole[at + 1..]].concat());
            for file in changed.chain([whole[..at].to_vec()]) {
                match read(&file) {
                    Ok(module) => {
                        let zeros: Vec<_> = module
                            .inputs()
                            .into_iter()
                            .map(|port| Literal::zeros(port.shape))
                            .collect();
                        eval::evaluate(&module, &zeros).unwrap();
                    }
                    Err(_) => refused += 1,
                }
            }
        }
        assert!(refused > whole.len());
    }
}
