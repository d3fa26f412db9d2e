//! The instructions. Each is one row here and one arm in `core` or `vector`. The decoder and the
//! printer of those that stand outside bundles derive from the rows.

use std::sync::LazyLock;

use crate::bundle::{self, FORMATS};

/// Which fields are operands. `r`, `s` and `t` are the standard four-bit fields at bits 12, 8 and
/// 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Bare,
    Rst,
    Rs,
    Rt,
    Ts,
    S,
    T,
    R,
    /// `t` as a number.
    Code,
    /// `s` as a number.
    Level,
    /// `s` and `t` as numbers.
    Codes,
    Rotate,
    /// `t`, `s` and an unsigned offset, scaled by this shift.
    Offset(u8),
    Cache,
    Spill,
    AddImmediate(u8),
    AddAddress(u8),
    MoveImmediate,
    Const16,
    Literal,
    ShiftLeft,
    ShiftArithmetic,
    ShiftRight,
    ShiftAmount,
    Extract,
    Deposit,
    Extend,
    Special,
    Entry,
    Call,
    Jump,
    BranchZero,
    BranchPair,
    BranchConstant,
    BranchUnsigned,
    BranchBit,
    BranchFlag,
    Loop,
    Flags,
    FlagGroup(u8),
    MoveOnFlag,
    NarrowOffset,
    NarrowAdd,
    NarrowMove,
    NarrowBranch,
}

macro_rules! instructions {
    (
        $($op:ident $name:literal $bits:literal $form:expr;)*
        =>
        $($slot_op:ident $slot_name:literal $places:literal;)*
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Op {
            $($op,)*
            $($slot_op,)*
            /// `imm` is the position of its format in [`FORMATS`].
            Bundle,
            /// A bundle of `r` bytes that runs as `s` instructions. `imm` is where `Code` has them.
            Sequence,
            /// A bundle that is decoded, with an operation that is not executed.
            Listed,
            /// Not yet decoded.
            Pending,
            /// `imm` holds its bytes.
            Unknown,
        }

        static ROWS: &[Row] = {
            use Form::*;
            &[$(Row { op: Op::$op, name: $name, bits: $bits, form: $form }),*]
        };

        static ONLY_IN_SLOTS: &[(Op, &str, &str)] = &[$((Op::$slot_op, $slot_name, $places)),*];
    };
}

pub(crate) struct Row {
    op: Op,
    pub name: &'static str,
    bits: u32,
    pub form: Form,
}

instructions! {
    Add "add" 0x800000 Rst;             Addx2 "addx2" 0x900000 Rst;         Addx4 "addx4" 0xa00000 Rst;
    Addx8 "addx8" 0xb00000 Rst;         Sub "sub" 0xc00000 Rst;             Subx2 "subx2" 0xd00000 Rst;
    Subx4 "subx4" 0xe00000 Rst;         Subx8 "subx8" 0xf00000 Rst;         And "and" 0x100000 Rst;
    Or "or" 0x200000 Rst;               Xor "xor" 0x300000 Rst;             Neg "neg" 0x600000 Rt;
    Abs "abs" 0x600100 Rt;              Salt "salt" 0x720000 Rst;           Saltu "saltu" 0x620000 Rst;
    Min "min" 0x430000 Rst;             Max "max" 0x530000 Rst;             Minu "minu" 0x630000 Rst;
    Maxu "maxu" 0x730000 Rst;           Sext "sext" 0x230000 Extend;        Clamps "clamps" 0x330000 Extend;
    Nsa "nsa" 0x40e000 Ts;              Nsau "nsau" 0x40f000 Ts;            Extui "extui" 0x040000 Extract;
    Addi "addi" 0x00c002 AddImmediate(0);                                   Addmi "addmi" 0x00d002 AddImmediate(8);
    Movi "movi" 0x00a002 MoveImmediate; Const16 "const16" 0x000004 Const16;
    Moveqz "moveqz" 0x830000 Rst;       Movnez "movnez" 0x930000 Rst;       Movltz "movltz" 0xa30000 Rst;
    Movgez "movgez" 0xb30000 Rst;       Movf "movf" 0xc30000 MoveOnFlag;    Movt "movt" 0xd30000 MoveOnFlag;
    // No document gives these encodings. They are read off published listings.
    AddiA "addi.a" 0x000035 AddAddress(0);                                  AddmiA "addmi.a" 0x000075 AddAddress(8);
    MovA "mov.a" 0xff0050 Rs;           AddA "add.a" 0x700000 Rst;          SubA "sub.a" 0x510000 Rst;
    Addx2A "addx2.a" 0x520000 Rst;      Addx4A "addx4.a" 0x920000 Rst;      Addx8A "addx8.a" 0xf90000 Rst;
    Depbits "depbits" 0x0a0000 Deposit;
    // These take the engine's instructions from its queue. No listing has them, so the names are
    // ours, and the meanings are those that the vendor's library needs.
    QueueDone "queue.done" 0x864000 T;  QueuePop "queue.pop" 0x060c00 Bare; QueueWait "queue.wait" 0x060800 Bare;

    Mull "mull" 0x820000 Rst;           Muluh "muluh" 0xa20000 Rst;         Mulsh "mulsh" 0xb20000 Rst;
    Mul16u "mul16u" 0xc10000 Rst;       Mul16s "mul16s" 0xd10000 Rst;       Quou "quou" 0xc20000 Rst;
    Quos "quos" 0xd20000 Rst;           Remu "remu" 0xe20000 Rst;           Rems "rems" 0xf20000 Rst;

    Slli "slli" 0x010000 ShiftLeft;     Srai "srai" 0x210000 ShiftArithmetic;   Srli "srli" 0x410000 ShiftRight;
    Src "src" 0x810000 Rst;             Srl "srl" 0x910000 Rt;              Sll "sll" 0xa10000 Rs;
    Sra "sra" 0xb10000 Rt;              Ssr "ssr" 0x400000 S;               Ssl "ssl" 0x401000 S;
    Ssa8l "ssa8l" 0x402000 S;           Ssa8b "ssa8b" 0x403000 S;           Ssai "ssai" 0x404000 ShiftAmount;

    L8ui "l8ui" 0x000002 Offset(0);     L16ui "l16ui" 0x001002 Offset(1);   L16si "l16si" 0x009002 Offset(1);
    L32i "l32i" 0x002002 Offset(2);     L32ai "l32ai" 0x00b002 Offset(2);   L32r "l32r" 0x000001 Literal;
    S8i "s8i" 0x004002 Offset(0);       S16i "s16i" 0x005002 Offset(1);     S32i "s32i" 0x006002 Offset(2);
    S32ri "s32ri" 0x00f002 Offset(2);   L32ex "l32ex" 0xf14000 Ts;          S32ex "s32ex" 0xf15000 Ts;
    Getex "getex" 0x40a000 T;           Clrex "clrex" 0x003120 Bare;

    Bnone "bnone" 0x000007 BranchPair;  Beq "beq" 0x001007 BranchPair;      Blt "blt" 0x002007 BranchPair;
    Bltu "bltu" 0x003007 BranchPair;    Ball "ball" 0x004007 BranchPair;    Bbc "bbc" 0x005007 BranchPair;
    Bany "bany" 0x008007 BranchPair;    Bne "bne" 0x009007 BranchPair;      Bge "bge" 0x00a007 BranchPair;
    Bgeu "bgeu" 0x00b007 BranchPair;    Bnall "bnall" 0x00c007 BranchPair;  Bbs "bbs" 0x00d007 BranchPair;
    Bbci "bbci" 0x006007 BranchBit;     Bbsi "bbsi" 0x00e007 BranchBit;
    Beqz "beqz" 0x000016 BranchZero;    Bnez "bnez" 0x000056 BranchZero;    Bltz "bltz" 0x000096 BranchZero;
    Bgez "bgez" 0x0000d6 BranchZero;    Beqi "beqi" 0x000026 BranchConstant;    Bnei "bnei" 0x000066 BranchConstant;
    Blti "blti" 0x0000a6 BranchConstant;                                    Bgei "bgei" 0x0000e6 BranchConstant;
    Bltui "bltui" 0x0000b6 BranchUnsigned;                                  Bgeui "bgeui" 0x0000f6 BranchUnsigned;
    Bf "bf" 0x000076 BranchFlag;        Bt "bt" 0x001076 BranchFlag;
    Loop "loop" 0x008076 Loop;          Loopnez "loopnez" 0x009076 Loop;    Loopgtz "loopgtz" 0x00a076 Loop;

    // The Q7 turns its register window by eight only: it has no `call4` or `call12`.
    J "j" 0x000006 Jump;                Jx "jx" 0x0000a0 S;                 Ret "ret" 0x000080 Bare;
    Call0 "call0" 0x000005 Call;        Callx0 "callx0" 0x0000c0 S;         Retw "retw" 0x000090 Bare;
    Call8 "call8" 0x000025 Call;        Callx8 "callx8" 0x0000e0 S;         Entry "entry" 0x000036 Entry;
    Movsp "movsp" 0x001000 Ts;

    Andb "andb" 0x020000 Flags;         Andbc "andbc" 0x120000 Flags;       Orb "orb" 0x220000 Flags;
    Orbc "orbc" 0x320000 Flags;         Xorb "xorb" 0x420000 Flags;         Any4 "any4" 0x008000 FlagGroup(4);
    All4 "all4" 0x009000 FlagGroup(4);  Any8 "any8" 0x00a000 FlagGroup(8);  All8 "all8" 0x00b000 FlagGroup(8);

    L32iN "l32i.n" 0x0008 NarrowOffset; S32iN "s32i.n" 0x0009 NarrowOffset; AddN "add.n" 0x000a Rst;
    AddiN "addi.n" 0x000b NarrowAdd;    MoviN "movi.n" 0x000c NarrowMove;   BeqzN "beqz.n" 0x008c NarrowBranch;
    BnezN "bnez.n" 0x00cc NarrowBranch; MovN "mov.n" 0x000d Ts;             RetN "ret.n" 0xf00d Bare;
    RetwN "retw.n" 0xf01d Bare;         BreakN "break.n" 0xf02d Level;      NopN "nop.n" 0xf03d Bare;
    IllN "ill.n" 0xf06d Bare;           HaltN "halt.n" 0xf16d Bare;

    Rsr "rsr" 0x030000 Special;         Wsr "wsr" 0x130000 Special;         Xsr "xsr" 0x610000 Special;
    Rur "rur.threadptr" 0xe30e70 R;     Wur "wur.threadptr" 0xf3e700 T;
    Isync "isync" 0x002000 Bare;        Rsync "rsync" 0x002010 Bare;        Esync "esync" 0x002020 Bare;
    Dsync "dsync" 0x002030 Bare;        Excw "excw" 0x002080 Bare;          Memw "memw" 0x0020c0 Bare;
    Extw "extw" 0x0020d0 Bare;          Nop "nop" 0x0020f0 Bare;            Ipf "ipf" 0x0070c2 Cache;
    Ihi "ihi" 0x0070e2 Cache;           Ill "ill" 0x000000 Bare;            Break "break" 0x004000 Codes;
    Halt "halt" 0x005200 Code;          Syscall "syscall" 0x005000 Code;    Simcall "simcall" 0x005100 Code;

    // For the firmware's handlers and debugger. They are listed, and stop a core that reaches them.
    Waiti "waiti" 0x007000 Level;       Rotw "rotw" 0x408000 Rotate;        Setw "setw" 0x408100 Rotate;
    Spillw "spillw" 0x003600 Bare;      Tossw "tossw" 0x003700 Bare;        Exit "exit" 0x0001b0 Bare;
    L32e "l32e" 0x090000 Spill;         S32e "s32e" 0x490000 Spill;         Rer "rer" 0x406000 Ts;
    Wer "wer" 0x407000 Ts;              Iii "iii" 0x0070f2 Cache;           Lict "lict" 0xf10000 Ts;
    Sict "sict" 0xf11000 Ts;            Licw "licw" 0xf12000 Ts;            Sicw "sicw" 0xf13000 Ts;
    Rfdo "rfdo" 0xf1e000 Level;         Lddr "lddr32.p" 0x0070e0 S;         Sddr "sddr32.p" 0x0070f0 S;
    Rptlb0 "rptlb0" 0x50b000 Ts;        Pptlb "pptlb" 0x50d000 Ts;          Wptlb "wptlb" 0x50e000 Ts;
    Rptlb1 "rptlb1" 0x50f000 Ts;

    =>
    // Only in bundles, each with the places of its operands. Alignment registers have none.
    Brdec "brdec.p" "si";
    QueuePayloads "queue.payloads" "r";     QueueRead "queue.read" "r";
    MoveVector "ivp_movvv" "rs";            Rfr "rfr" "rs";                         Wfr "wfr" "rs";
    ConstS "const.s" "ri";                  AddS "add.s" "rst";                     CeilS "ficeil.s" "rs";
    FloatS "float.s" "rsi";                 UfloatS "ufloat.s" "rsi";
    LoadLane "ivp_lsn_2x32_i" "rsi";        LoadLaneAndStep "ivp_lsn_2x32_ip" "rsi";
    StoreLane "ivp_ssn_2x32_i" "rsi";       StoreLaneAndStep "ivp_ssn_2x32_ip" "rsi";
    LoadVector "ivp_lv2nx8_i" "rsi";        StoreVector "ivp_sv2nx8_i" "rsi";
    LoadUnaligned "ivp_la2nx8_ip" "r-s";    LoadPart "ivp_lav2nx8_xp" "r-st";
    StoreUnaligned "ivp_sa2nx8_ip" "r-s";   StorePart "ivp_sav2nx8_xp" "r-st";
    Prime "ivp_la_pp" "--";                 Flush "ivp_sapos_fp" "--";              Zalign "ivp_zalign" "-";
}

impl Op {
    /// The operation that has this name in a slot. A letter gives the place of each operand in an
    /// [`Instruction`]: `r`, `s` or `t`, `i` for `imm`, or `m` for a width that `imm` holds as a
    /// mask.
    pub fn in_slot(name: &str) -> Option<(Op, &'static [u8])> {
        use Form::*;
        if let Some(&(op, _, places)) = ONLY_IN_SLOTS.iter().find(|row| row.1 == name) {
            return Some((op, places.as_bytes()));
        }
        // A branch in a slot has a wider field, and is otherwise the same.
        let name = name.trim_end_matches(".w15");
        let row = ROWS.iter().find(|row| row.name == name)?;
        let places = match row.form {
            Rst => "rst",
            Rs => "rs",
            Rt => "rt",
            Ts => "ts",
            S => "s",
            Offset(_) | AddImmediate(_) => "tsi",
            AddAddress(_) | ShiftLeft | Extend => "rsi",
            ShiftArithmetic | ShiftRight => "rti",
            MoveImmediate | Const16 => "ti",
            Extract => "rtsm",
            Deposit => "tsrm",
            Jump | ShiftAmount => "i",
            BranchZero | Loop => "si",
            BranchPair | BranchBit => "sti",
            BranchConstant | BranchUnsigned => "sri",
            _ => return None,
        };
        Some((row.op, places.as_bytes()))
    }
}

impl Form {
    fn operand_bits(self) -> u32 {
        use Form::*;
        match self {
            Bare => 0,
            T | Code | Rotate => 0xf0,
            S | Level => 0xf00,
            R => 0xf000,
            Ts | Codes | FlagGroup(_) => 0xff0,
            Rs => 0xff00,
            Rt => 0xf0f0,
            ShiftAmount => 0xf10,
            Rst | ShiftRight | Extend | Special | Spill | Flags | MoveOnFlag | NarrowOffset
            | NarrowAdd => 0xfff0,
            NarrowMove => 0xff70,
            NarrowBranch => 0xff30,
            ShiftLeft | ShiftArithmetic => 0x10_fff0,
            Extract | Deposit => 0xf1_fff0,
            Cache | BranchFlag | Loop => 0xff_0f00,
            Offset(_) | AddImmediate(_) | MoveImmediate | BranchPair => 0xff_0ff0,
            BranchBit => 0xff_1ff0,
            AddAddress(_) | Entry | BranchZero | BranchConstant | BranchUnsigned => 0xff_ff00,
            Call | Jump => 0xff_ffc0,
            Const16 | Literal => 0xff_fff0,
        }
    }
}

/// What `r` selects in a branch on a constant.
pub(crate) const CONSTANTS: [i32; 16] = [-1, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32, 64, 128, 256];
pub(crate) const UNSIGNED_CONSTANTS: [u32; 16] = [
    32768, 65536, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32, 64, 128, 256,
];

/// Targets are absolute. A branch on a bit has its number in `t`. `extui` has its shift in `s`,
/// `depbits` in `r`, and both their mask in `imm`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction {
    pub op: Op,
    pub r: u8,
    pub s: u8,
    pub t: u8,
    pub imm: u32,
}

fn scalar_bytes(word: u32) -> usize {
    if (8..14).contains(&(word & 15)) { 2 } else { 3 }
}

impl Instruction {
    pub const fn bare(op: Op) -> Instruction {
        Instruction {
            op,
            r: 0,
            s: 0,
            t: 0,
            imm: 0,
        }
    }

    /// Decodes the start of `code`, which lies at `pc`. An instruction that is cut short is
    /// unknown.
    pub fn decode(code: &[u8], pc: u32) -> Instruction {
        // The masks and rows for each value of the lowest four bits.
        static GROUPS: LazyLock<[Vec<(u32, &Row)>; 16]> = LazyLock::new(|| {
            let group = |low| ROWS.iter().filter(move |row| row.bits & 15 == low as u32);
            std::array::from_fn(|low| {
                group(low)
                    .map(|row| (!row.form.operand_bits(), row))
                    .collect()
            })
        });
        let first = u32::from_le_bytes(std::array::from_fn(|n| code.get(n).copied().unwrap_or(0)));
        let word = first & !(!0 << (8 * scalar_bytes(first)));
        let other = |op, imm| Instruction {
            imm,
            ..Instruction::bare(op)
        };
        let known = match GROUPS[word as usize & 15]
            .iter()
            .find(|(mask, row)| word & mask == row.bits)
        {
            Some((_, row)) => Some(row.operands(word, pc)),
            None => bundle::find(first).map(|format| other(Op::Bundle, format as u32)),
        };
        known
            .filter(|known| known.bytes() <= code.len())
            .unwrap_or(other(Op::Unknown, word))
    }

    pub fn row(&self) -> Option<&'static Row> {
        ROWS.get(self.op as usize)
    }

    pub fn bytes(&self) -> usize {
        match self.row() {
            Some(row) => scalar_bytes(row.bits),
            None if self.op == Op::Bundle => FORMATS[self.imm as usize].bytes,
            None => scalar_bytes(self.imm),
        }
    }

    /// Where it may go, if that is in the instruction.
    pub fn target(&self) -> Option<u32> {
        use Form::*;
        let form = self.row()?.form;
        let branches = matches!(
            form,
            BranchZero | BranchPair | BranchConstant | BranchUnsigned | BranchBit
        );
        (branches || matches!(form, Call | Jump | BranchFlag | Loop | NarrowBranch))
            .then_some(self.imm)
    }
}

impl Row {
    fn operands(&self, word: u32, pc: u32) -> Instruction {
        use Form::*;
        let field = |low: u32, bits: u32| word >> low & !(!0 << bits);
        let signed = |value: u32, bits: u32| ((value << (32 - bits)) as i32 >> (32 - bits)) as u32;
        let ahead = |distance: u32| pc.wrapping_add(4).wrapping_add(distance);
        let mut r = field(12, 4);
        let mut s = field(8, 4);
        let mut t = field(4, 4);
        let imm8 = field(16, 8);
        let imm = match self.form {
            Offset(scale) => imm8 << scale,
            Cache => imm8 << 2,
            Spill => (r << 2).wrapping_sub(64),
            Rotate => signed(t, 4),
            AddImmediate(scale) | AddAddress(scale) => signed(imm8, 8) << scale,
            MoveImmediate => signed(s << 8 | imm8, 12),
            Const16 => field(8, 16),
            Literal => (pc.wrapping_add(3) & !3).wrapping_add((0xffff_0000 | field(8, 16)) << 2),
            ShiftLeft => 32 - (field(20, 1) << 4 | t),
            ShiftArithmetic => field(20, 1) << 4 | s,
            ShiftRight => s,
            ShiftAmount => field(4, 1) << 4 | s,
            Extract => {
                s |= field(16, 1) << 4;
                (2 << field(20, 4)) - 1
            }
            Deposit => {
                r = field(16, 1) << 4 | field(20, 4);
                (2 << field(12, 4)) - 1
            }
            Extend => t + 7,
            Special => field(8, 8),
            Entry => field(12, 12) << 3,
            Call => ahead(signed(field(6, 18), 18) << 2) & !3,
            Jump => ahead(signed(field(6, 18), 18)),
            BranchZero => ahead(signed(field(12, 12), 12)),
            BranchPair | BranchConstant | BranchUnsigned | BranchFlag => ahead(signed(imm8, 8)),
            BranchBit => {
                t |= (r & 1) << 4;
                ahead(signed(imm8, 8))
            }
            Loop => ahead(imm8),
            FlagGroup(size) => !(!0 << size) << (s & !(u32::from(size) - 1)),
            NarrowOffset => r << 2,
            NarrowAdd if t == 0 => !0,
            NarrowAdd => t,
            NarrowMove => (((field(4, 3) << 4 | r) + 32) & 127).wrapping_sub(32),
            NarrowBranch => ahead(field(4, 2) << 4 | r),
            Bare | Rst | Rs | Rt | Ts | S | T | R | Code | Level | Codes | Flags | MoveOnFlag => 0,
        };
        Instruction {
            op: self.op,
            r: r as u8,
            s: s as u8,
            t: t as u8,
            imm,
        }
    }
}
