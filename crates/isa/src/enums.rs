//! The enumerated fields.

use crate::Generation;

wire_enums! {
    Dtype {
        Invalid = 0 "invalid", U64 = 1 "u64", I8 = 2 "i8", U8 = 3 "u8", I16 = 4 "i16", U16 = 5 "u16",
        Bf16 = 6 "bf16", F16 = 7 "f16", I32 = 8 "i32", U32 = 9 "u32", F32 = 10 "f32", F32R = 11 "f32r",
        I64 = 12 "i64", Fp8E3 = 13 "fp8_e3", Fp8E4 = 14 "fp8_e4", Fp8E5 = 15 "fp8_e5", Fp4E2 = 16 "fp4_e2",
        Cptc1 = 25 "cptc1", Cptc2 = 26 "cptc2", Cptc3 = 27 "cptc3", Cptc4 = 28 "cptc4", Cptc5 = 29 "cptc5",
        Cptc6 = 30 "cptc6", Cptc7 = 31 "cptc7",
    }
    /// Codes from 196 work on integers; the other arithmetic works in fp32.
    AluOp {
        Bypass = 0 "bypass", Not = 1 "not", ArithShiftLeft = 2 "arith_shift_left",
        ArithShiftRight = 3 "arith_shift_right", Add = 4 "add", Subtract = 5 "subtract", Multiply = 6 "multiply",
        Divide = 7 "divide", Max = 8 "max", Min = 9 "min", And = 10 "and", Or = 11 "or", Xor = 12 "xor",
        LogicalAnd = 13 "logical_and", LogicalOr = 14 "logical_or", LogicalXor = 15 "logical_xor",
        ShiftLeft = 16 "shift_left", ShiftRight = 17 "shift_right", Eq = 18 "eq", Gt = 19 "gt", Ge = 20 "ge",
        Le = 21 "le", Lt = 22 "lt", AbsDiff = 23 "abs_diff", Ne = 24 "ne", Abs = 25 "abs", Pow = 26 "pow",
        Mod = 27 "mod", Crc32 = 28 "crc32", Rsqrt = 29 "rsqrt", AbsMax = 32 "abs_max", AbsMin = 33 "abs_min",
        Relu = 34 "relu", Square = 35 "square",
        AddInt = 196 "add_int", MultiplyInt = 197 "multiply_int", SubtractInt = 198 "subtract_int",
        DivideInt = 199 "divide_int", ModInt = 200 "mod_int", EqInt = 201 "eq_int", NeInt = 202 "ne_int",
        AbsMaxInt = 203 "abs_max_int", AbsMinInt = 204 "abs_min_int", AbsDiffInt = 205 "abs_diff_int",
        AbsInt = 206 "abs_int", MaxInt = 207 "max_int", MinInt = 208 "min_int", GtInt = 209 "gt_int",
        GeInt = 210 "ge_int", LeInt = 211 "le_int", LtInt = 212 "lt_int", MaxUint = 213 "max_uint",
        MinUint = 214 "min_uint", GtUint = 215 "gt_uint", GeUint = 216 "ge_uint", LeUint = 217 "le_uint",
        LtUint = 218 "lt_uint", MultiplyUint = 219 "multiply_uint", DivideUint = 220 "divide_uint",
        ModUint = 221 "mod_uint", ArgMaxInt = 222 "arg_max_int", ArgMinInt = 223 "arg_min_int",
        ArgMaxUint = 224 "arg_max_uint", ArgMinUint = 225 "arg_min_uint",
    }
    Accumulate {
        Idle = 0 "idle", Zero = 1 "zero", Add = 2 "add", ZeroAdd = 3 "zero_add", LoadAdd = 4 "load_add",
    }
    /// Which of two operations take their scalar as the left operand.
    Reverse { None = 0 "none", First = 1 "first", Second = 2 "second", Both = 3 "both" }
    /// How many of the innermost loops a reduction covers.
    ReduceDims { Unused = 0 "unused", X = 2 "x", Xy = 3 "xy", Xyz = 4 "xyz", Xyzw = 5 "xyzw" }
    LaneReduceOp {
        Add = 0 "add", Average = 1 "average", Max = 2 "max", Or = 3 "or", And = 4 "and", Xor = 5 "xor",
    }
    LaneReduceAxis { All = 0 "all", Partitions = 1 "partitions" }
    PoolFunction { None = 0 "none", Max = 1 "max", Average = 2 "average" }
    /// How an affine value is compared with zero.
    AffineTest { Gt = 0 "gt", Ge = 1 "ge", Eq = 2 "eq", Ne = 3 "ne" }
    IndexMiss { WriteImmediate = 0 "write_immediate", Skip = 1 "skip" }
    Fp32Part { None = 0 "none", Low = 1 "low", High = 2 "high", Whole = 3 "whole" }
    PerfMode {
        None = 0 "none", DoubleRow = 1 "double_row", DoubleColumn = 2 "double_column", DoublePixel = 3 "double_pixel",
    }
    /// How many PSUM banks a matmul that begins a group marks as unwritten.
    ZeroRegion { OneBank = 0 "1", TwoBanks = 1 "2", FourBanks = 2 "4", EightBanks = 3 "8" }
    DataSource { Register = 0 "register", Immediate = 1 "immediate" }
    BranchTest {
        Always = 0 "always", Lt = 1 "lt", Le = 2 "le", Eq = 3 "eq", Ne = 4 "ne", Ge = 5 "ge", Gt = 6 "gt",
        LtRegister = 9 "lt_register", LeRegister = 10 "le_register", EqRegister = 11 "eq_register",
        NeRegister = 12 "ne_register", GeRegister = 13 "ge_register", GtRegister = 14 "gt_register",
    }
    BranchMode {
        Immediate = 0 "immediate", Register = 1 "register", RegisterImmediate = 2 "register_immediate",
        RelativeImmediate = 3 "relative_immediate", RelativeRegister = 4 "relative_register",
    }
    ClearMode { Events = 0 "events", Range = 1 "range", Mask = 2 "mask" }
    DgeKind { Direct = 0 "direct", Indirect = 1 "indirect", Transpose = 2 "transpose", GatherTranspose = 3 "gather_transpose" }
    DgeCompute { None = 0 "none", Add = 1 "add", Multiply = 2 "multiply", Max = 3 "max", Min = 4 "min" }
    Indirection { Gather = 0 "gather", Scatter = 1 "scatter", Both = 2 "both" }
    EmbeddingOp { Add = 0 "add", Max = 2 "max", Min = 3 "min" }
    CollectiveKind {
        Invalid = 0 "invalid", AllReduce = 1 "all_reduce", ReduceScatter = 2 "reduce_scatter",
        AllGather = 3 "all_gather", AllToAll = 4 "all_to_all", Permute = 5 "permute",
        PermuteReduce = 6 "permute_reduce", PermuteImplicit = 7 "permute_implicit",
        PermuteReduceImplicit = 8 "permute_reduce_implicit", AllToAllV = 9 "all_to_all_v",
        AllGatherV = 10 "all_gather_v", ReduceScatterV = 11 "reduce_scatter_v",
    }
    Chaining { None = 0 "none", Initial = 1 "initial", Body = 2 "body", Final = 3 "final" }
    RandomAlgorithm { Lfsr = 0 "lfsr", Pcg32 = 1 "pcg32", Philox = 2 "philox", Xorwow = 3 "xorwow" }
    RandomGenerator { Lfsr = 0 "lfsr", Xorwow = 1 "xorwow", Philox = 2 "philox", Rounding = 3 "rounding" }
    RandomOutput { Raw = 0 "raw", Uniform = 1 "uniform", Normal = 2 "normal" }
    SeedSource { Tile = 0 "tile", Immediate = 1 "immediate", ImmediatePerLane = 2 "immediate_per_lane" }
    Dequantize {
        Invalid = 0 "invalid", E2m1ToE5m2 = 1 "e2m1_to_e5m2", Int4ToE5m2 = 2 "int4_to_e5m2",
        Nf4ToE4m3 = 3 "nf4_to_e4m3", E2m3ToE4m3 = 4 "e2m3_to_e4m3",
    }
    LibraryAction { Invalid = 0 "invalid", Load = 1 "load", Unload = 2 "unload" }
    RuntimeAction {
        Invalid = 0 "invalid", Exit = 1 "exit", ReloadLibrary = 2 "reload_library", RankInGroup = 3 "rank_in_group",
    }
    ArgumentKind { Invalid = 0 "invalid", Tensor = 1 "tensor", Array = 2 "array" }
    SeedAction { None = 0 "none", Load = 1 "load", Save = 2 "save" }
    /// Which elements of a group survive compression. The codes are those of the opposite
    /// [`AluOp`].
    CompressOrder { None = 0 "none", Min = 8 "min", Max = 9 "max", AbsMin = 32 "abs_min", AbsMax = 33 "abs_max" }
    CoreGroup { One = 0 "1", Two = 1 "2", Four = 2 "4", Eight = 3 "8" }
    ShapeMove { Immediate = 0 "immediate", FromRegisters = 1 "from_registers", ToRegisters = 2 "to_registers" }
    SemaphoreAction {
        Read = 0 "read", ReadEvents = 1 "read_events", Update = 2 "update", UpdateEvents = 3 "update_events",
        UpdateIfReached = 4 "update_if_reached",
    }
}

impl AluOp {
    pub const fn is_integer(self) -> bool {
        self as u8 >= AluOp::AddInt as u8
    }

    /// The first generation that has it.
    pub const fn since(self) -> Generation {
        match self as u8 {
            32..=35 => Generation::Trn3,
            199.. => Generation::Trn2,
            _ => Generation::Trn1,
        }
    }
}

impl Reverse {
    pub const fn of(first: bool, second: bool) -> Reverse {
        match (first, second) {
            (false, false) => Reverse::None,
            (true, false) => Reverse::First,
            (false, true) => Reverse::Second,
            (true, true) => Reverse::Both,
        }
    }
}
