//! The codec and the text form, for every row of the instruction table.

use std::collections::{BTreeMap, BTreeSet};

use opentrn_isa::{
    DecodeError, Instruction, OPCODES, Opcode, SLOT_BYTES, Slot, assemble_line, disassemble,
};
use opentrn_num::SplitMix;

/// Leans towards enum codes, flags and address markers, which uniform bytes seldom hit.
fn draw_byte(random: &mut SplitMix) -> u8 {
    match random.below(4) {
        0 => 1 << random.below(8),
        1 => random.pick(&[0, 1, 2, 3, 0x10, 0x11, 0x18, 0x20, 0x28, 0x7f, 0x80, 0xff]),
        _ => random.below(256) as u8 & random.pick(&[0xff, 0xff, 0x1f, 0x33, 7]),
    }
}

fn decode(opcode: &Opcode, slot: &Slot) -> Result<Instruction, DecodeError> {
    Instruction::decode(
        slot,
        if opcode.name == "collective_extension" {
            0xd9
        } else {
            0
        },
    )
}

/// Slots that decode, from nearly empty to full. They are built from bytes, not by the encoder
/// under test.
fn samples(opcode: &'static Opcode, count: usize) -> impl Iterator<Item = Slot> {
    let mut random = SplitMix(opcode.code.into());
    let empty = assemble_line(opcode.name).unwrap();
    (0..count).map(move |n| {
        let mut slot = empty;
        for _ in 0..[8, 32, 128, 512][n % 4] {
            let mut changed = slot;
            changed[1 + random.below(SLOT_BYTES - 1)] = draw_byte(&mut random);
            if decode(opcode, &changed).is_ok() {
                slot = changed;
            }
        }
        slot
    })
}

/// The printed fields, which are those that are not zero.
fn fields(line: &str) -> BTreeMap<&str, &str> {
    line.split(' ')
        .skip(1)
        .map(|word| word.split_once('=').unwrap())
        .collect()
}

/// Bytes, each run with its offset.
type Runs<'a> = &'a [(usize, &'a [u8])];

fn slot(runs: Runs) -> Slot {
    let mut slot = [0; SLOT_BYTES];
    for (at, bytes) in runs {
        slot[*at..at + bytes.len()].copy_from_slice(bytes);
    }
    slot
}

#[test]
fn codes_and_names_are_unique() {
    let names: BTreeSet<_> = OPCODES.iter().map(|opcode| opcode.name).collect();
    assert_eq!(names.len(), OPCODES.len());
    let shared: Vec<_> = OPCODES
        .windows(2)
        .filter(|pair| pair[0].code >= pair[1].code)
        .map(|p| p[1].name)
        .collect();
    assert_eq!(shared, ["collective_extension"]);
    for opcode in OPCODES {
        assert!(
            !opcode
                .fields
                .iter()
                .any(|field| ["wait", "update", "debug"].contains(field)),
            "{}",
            opcode.name
        );
    }
}

#[test]
fn every_field_of_every_opcode_survives_bytes_and_text() {
    for opcode in OPCODES {
        let mut never_set: BTreeSet<_> = opcode.fields.iter().copied().collect();
        if opcode.code != 0xda {
            never_set.extend(["wait", "update", "debug"]);
        }
        for slot in samples(opcode, 96) {
            let instruction = decode(opcode, &slot).unwrap();
            let line = instruction.to_string();
            assert_eq!(instruction.op.opcode().name, opcode.name);
            assert_eq!(instruction.encode(), slot, "{line}");
            assert_eq!(assemble_line(&line), Ok(slot), "{line}");
            let set = fields(&line);
            never_set.retain(|field| !set.contains_key(field));
        }
        assert!(
            never_set.is_empty(),
            "{} never had {never_set:?}",
            opcode.name
        );
    }
}

#[test]
fn each_bit_changes_exactly_one_field_or_is_refused() {
    for opcode in OPCODES {
        let mut never_changed: BTreeSet<_> = opcode.fields.iter().copied().collect();
        for slot in samples(opcode, 4) {
            let line = decode(opcode, &slot).unwrap().to_string();
            let before = fields(&line);
            for bit in 8..8 * SLOT_BYTES {
                let mut flipped = slot;
                flipped[bit / 8] ^= 1 << (bit % 8);
                let Ok(line) = decode(opcode, &flipped).map(|instruction| instruction.to_string())
                else {
                    continue;
                };
                let after = fields(&line);
                let changed = before
                    .keys()
                    .chain(after.keys())
                    .filter(|&name| before.get(name) != after.get(name));
                // The header's wait and update share their value by design.
                let changed: BTreeSet<_> = changed
                    .map(|&name| if name == "update" { "wait" } else { name })
                    .collect();
                assert_eq!(
                    changed.len(),
                    1,
                    "{}: byte {} bit {} sets {changed:?}",
                    opcode.name,
                    bit / 8,
                    bit % 8
                );
                never_changed.retain(|field| !changed.contains(field));
            }
        }
        assert!(
            never_changed.is_empty(),
            "no bit of {} reached {never_changed:?}",
            opcode.name
        );
    }
}

#[test]
fn a_bit_that_no_field_owns_is_refused_and_kept_as_raw() {
    let unowned = [
        ("nop", 1, 0x20),
        ("nop", 20, 1),
        ("matmul", 43, 0x80),
        ("reduce", 39, 4),
        ("engine_barrier", 63, 0x80),
        ("extended", 13, 2),
        ("quantize_mx", 1, 2),
        ("dma_extension", 40, 1),
        ("collective_extension", 63, 1),
    ];
    for (name, byte, bits) in unowned {
        let opcode = OPCODES.iter().find(|opcode| opcode.name == name).unwrap();
        let mut slot = assemble_line(name).unwrap();
        slot[byte] ^= bits;
        assert_eq!(
            decode(opcode, &slot),
            Err(DecodeError::UnknownBits { name, byte, bits })
        );
        let line = disassemble(&slot).next().unwrap();
        assert_eq!(assemble_line(&line), Ok(slot), "{line}");
    }
    let refusal = |runs| Instruction::decode(&slot(runs), 0).unwrap_err();
    assert_eq!(
        refusal(&[(0, &[0xff, 16])]),
        DecodeError::UnknownOpcode(0xff)
    );
    assert_eq!(
        refusal(&[(0, &[0x42, 16]), (37, &[1])]),
        DecodeError::UnknownValue {
            name: "reduce",
            field: "dims"
        }
    );
}

#[test]
fn arbitrary_bytes_disassemble_without_loss() {
    let mut random = SplitMix(1);
    let mut stream = Vec::new();
    for n in 0..256 * 32 {
        let mut slot = slot(&[(0, &[n as u8, 16])]);
        for _ in 0..1 << random.below(8) {
            slot[random.below(SLOT_BYTES)] = draw_byte(&mut random);
        }
        stream.extend(slot);
    }
    let again: Vec<_> = disassemble(&stream)
        .flat_map(|line| assemble_line(&line).expect(&line))
        .collect();
    assert!(again == stream);
    assert_eq!(disassemble(&stream[..2 * SLOT_BYTES - 1]).count(), 1);
}

#[test]
fn damaged_text_is_refused_or_gives_a_slot_that_decodes() {
    let pieces: Vec<_> =
        "| |\t|\0|=|,|:|#|%|%é|(|)|[|]|-|+|0x|r|s|é|𝟗|nan|1e99|256|-32769|4294967296|\
        18446744073709551615|99999999999999999999|sbuf(|psum(127,|var(|>=|++|raw "
            .split('|')
            .collect();
    let mut random = SplitMix(2);
    let mut accepted = 0;
    let mut refused = 0;
    for opcode in OPCODES {
        for slot in samples(opcode, 4) {
            let line: Vec<_> = decode(opcode, &slot).unwrap().to_string().chars().collect();
            for _ in 0..48 {
                let mut damaged = line.clone();
                for _ in 0..1 << random.below(3) {
                    let start = random.below(damaged.len() + 1);
                    let end = damaged.len().min(start + random.pick(&[0, 1, 3, 20]));
                    damaged.splice(start..end, random.pick(&pieces).chars());
                }
                let text = String::from_iter(damaged);
                if let Ok(slot) = assemble_line(&text) {
                    assert!(
                        [0, 0xd9]
                            .iter()
                            .any(|&previous| Instruction::decode(&slot, previous).is_ok()),
                        "{text}"
                    );
                    accepted += 1;
                } else {
                    refused += 1;
                }
            }
        }
    }
    assert!(
        accepted > 100 && refused > 100,
        "{accepted} accepted, {refused} refused"
    );
}

#[test]
fn values_that_do_not_fit_are_refused() {
    for (line, cause) in [
        ("dma priority=8", "does not fit"),
        ("tensor_tensor src0_type=fp4_e2", "does not fit"),
        ("dma src=var(0x1000000,0)", "does not fit"),
        ("matmul_mx step=128", "from -128 to 127"),
        ("nop wait=s1>=2 update=s2+=3", "share one value"),
        ("dma_extension wait=s1>=2", "has no `wait`"),
    ] {
        let error = assemble_line(line).expect_err(line).to_string();
        assert!(error.contains(cause), "{line}: {error}");
    }
}

/// A field at the wrong offset still makes the round trip, so these slots state their offsets
/// themselves.
#[test]
fn slots_written_byte_by_byte() {
    let cases: &[(Runs, &str)] = &[
        (
            &[
                (0, &[0xa0, 16]),
                (4, &[5, 7, 19, 9, 0x34, 0x12]),
                (32, &[5, 200]),
                (36, &[0, 0, 1]),
            ],
            "semaphores wait2=s200>=65536 wait=s7>=4660 update=s9++",
        ),
        (
            &[
                (0, &[0x01, 16]),
                (
                    16,
                    &[
                        0xfc, 0x41, 0x80, 0, 0xff, 0xff, 0, 0, 0xe0, 0xff, 32, 0, 1, 0, 4, 0,
                    ],
                ),
                (32, &[10, 2, 1]),
                (38, &[96, 128]),
                (44, &[7, 15]),
            ],
            "load_weights src=sbuf(32,0x41fc)[32:-1,1:0,4:-32] dtype=f32 part=high \
             transpose=1 rows=96 columns=128 row_groups=7 column_groups=15",
        ),
        (
            &[
                (0, &[0x02, 16]),
                (33, &[3]),
                (43, &[3]),
                (48, &[0, 0x88, 0, 2, 1, 0, 1, 0, 1, 0, 0, 2, 1, 0, 1, 0]),
            ],
            "matmul dst=psum(1,0x800)[512] part=whole begin=1 end=1",
        ),
        // The scale's source 0 is an immediate, but the bias's is a pointer.
        (
            &[(0, &[0x21, 16]), (35, &[128, 0, 0, 0, 0x3f, 0x40, 0, 4, 0])],
            "activate function=128 scale=0.5 bias=sbuf(1,0x40)",
        ),
        (
            &[
                (0, &[0x21, 16]),
                (13, &[1, 0, 1]),
                (36, &[0x40, 0, 4, 0, 0, 0, 0, 0x3f]),
            ],
            "activate scale=sbuf(1,0x40) bias=0.5",
        ),
        (&[(0, &[0x23, 16]), (35, &[2])], "load_tables set=2"),
        (&[(0, &[0x42, 16]), (36, &[4, 3])], "reduce op=add dims=xy"),
        (
            &[(0, &[0x49, 16]), (40, &[0x80, 0x3f])],
            "memset value=0x3f80",
        ),
        (&[(0, &[0x92, 16]), (15, &[9])], "affine_select fill=r9"),
        (
            &[(0, &[0xc1, 16]), (12, b"qSPIO0"), (48, &[1, 1])],
            "trigger queue=qSPIO0 block=257",
        ),
        (&[(0, &[0xc4, 16]), (60, &[1])], "indirect_dma mode=scatter"),
        (
            &[
                (0, &[0xd4, 16]),
                (13, &[8, 16]),
                (16, &[0, 1, 0, 0, 3, 0, 0, 0x10]),
                (40, &[5, 0, 0, 0, 2, 0, 0, 0x28]),
                (62, &[10, 6]),
            ],
            "dma dst=table(2,r5) dst_type=bf16 src=var(3,0x100) src_type=f32 semaphore=8 \
             increment=16",
        ),
    ];
    for (runs, line) in cases {
        assert_eq!(
            Instruction::decode(&slot(runs), 0).unwrap().to_string(),
            *line
        );
        assert_eq!(assemble_line(line), Ok(slot(runs)), "{line}");
    }
}
