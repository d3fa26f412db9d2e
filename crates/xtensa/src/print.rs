//! Instructions as text, in the spelling of the GNU tools.

use std::fmt;

use crate::bundle::FORMATS;
use crate::instruction::{CONSTANTS, Form, Instruction, Op, UNSIGNED_CONSTANTS};

#[rustfmt::skip]
const SPECIAL_REGISTERS: &[(u32, &str)] = &[
    (0x00, "lbeg"), (0x01, "lend"), (0x02, "lcount"), (0x03, "sar"), (0x04, "br"), (0x28, "prefctl"), (0x48, "wb"),
    (0x59, "mmid"), (0x5a, "mpuenb"), (0x5c, "mpucfg"), (0x5f, "eraccess"), (0x61, "memctl"), (0x62, "cacheadrdis"),
    (0x63, "atomctl"), (0x68, "ddr"), (0x69, "iram0cfg"), (0x6a, "dram0cfg"), (0x72, "ieextern"), (0x74, "ievec"),
    (0x80, "ibreaka0"), (0x81, "ibreaka1"), (0x90, "dbreaka0"), (0x91, "dbreaka1"), (0xa0, "dbreakc0"),
    (0xa1, "dbreakc1"), (0xb0, "configid0"), (0xb1, "epc1"), (0xc0, "ibreakc0"), (0xc1, "ibreakc1"),
    (0xd0, "configid1"), (0xe0, "cpenable"), (0xe5, "ms"), (0xe6, "ps"), (0xe7, "vecbase"), (0xe8, "exccause"),
    (0xea, "ccount"), (0xeb, "prid"), (0xec, "isb"), (0xee, "excvaddr"), (0xf0, "ccompare0"), (0xf1, "ccompare1"),
    (0xf2, "ccompare2"), (0xf4, "misc0"), (0xf5, "misc1"), (0xf8, "isl"), (0xf9, "ksl"),
];

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Form::*;
        let Instruction { op, r, s, t, imm } = *self;
        let Some(row) = self.row() else {
            let Some(bundle) = FORMATS.get(imm as usize).filter(|_| op == Op::Bundle) else {
                return f.write_str("(unknown)");
            };
            return write!(
                f,
                "{{ bundle {}, {} bytes: {} }}",
                bundle.name, bundle.bytes, bundle.slots
            );
        };
        let signed = imm as i32;
        f.write_str(row.name)?;
        match row.form {
            Bare => Ok(()),
            Rst => write!(f, " a{r}, a{s}, a{t}"),
            Rs => write!(f, " a{r}, a{s}"),
            Rt => write!(f, " a{r}, a{t}"),
            Ts => write!(f, " a{t}, a{s}"),
            S => write!(f, " a{s}"),
            T => write!(f, " a{t}"),
            R => write!(f, " a{r}"),
            Code => write!(f, " {t}"),
            Level => write!(f, " {s}"),
            Codes => write!(f, " {s}, {t}"),
            Rotate | ShiftAmount => write!(f, " {signed}"),
            Offset(_) | Spill | AddImmediate(_) | NarrowOffset => {
                write!(f, " a{t}, a{s}, {signed}")
            }
            Cache | Entry | NarrowMove => write!(f, " a{s}, {signed}"),
            AddAddress(_) | ShiftLeft | Extend | NarrowAdd => write!(f, " a{r}, a{s}, {signed}"),
            ShiftArithmetic | ShiftRight => write!(f, " a{r}, a{t}, {imm}"),
            MoveImmediate => write!(f, " a{t}, {signed}"),
            Const16 | Literal => write!(f, " a{t}, {imm:#x}"),
            Extract => write!(f, " a{r}, a{t}, {s}, {}", imm.count_ones()),
            Deposit => write!(f, " a{t}, a{s}, {r}, {}", imm.count_ones()),
            Special => match SPECIAL_REGISTERS.iter().find(|(number, _)| *number == imm) {
                Some((_, name)) => write!(f, ".{name} a{t}"),
                None => write!(f, " a{t}, {imm}"),
            },
            Call | Jump => write!(f, " {imm:#x}"),
            BranchZero | Loop | NarrowBranch => write!(f, " a{s}, {imm:#x}"),
            BranchPair => write!(f, " a{s}, a{t}, {imm:#x}"),
            BranchConstant => write!(f, " a{s}, {}, {imm:#x}", CONSTANTS[usize::from(r)]),
            BranchUnsigned => write!(f, " a{s}, {}, {imm:#x}", UNSIGNED_CONSTANTS[usize::from(r)]),
            BranchBit => write!(f, " a{s}, {t}, {imm:#x}"),
            BranchFlag => write!(f, " b{s}, {imm:#x}"),
            Flags => write!(f, " b{r}, b{s}, b{t}"),
            FlagGroup(_) => write!(f, " b{t}, b{}", imm.trailing_zeros()),
            MoveOnFlag => write!(f, " a{r}, a{s}, b{t}"),
        }
    }
}
