//! The rules, beyond each instruction's own meaning, on which a result can depend.

use std::cell::Cell;

use opentrn_isa::{Evidence, OPCODES};

macro_rules! rules {
    ($($name:ident $evidence:ident $text:literal;)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Rule {
            $($name),*
        }

        const RULES: &[(Evidence, &str)] = &[$((Evidence::$evidence, $text)),*];
    };
}

rules! {
    SummationOrder Documented "matmul sums in the order measured on Trainium3";
    Fp32Pair Documented "an fp32 low and high matmul pair runs as one pass, whose last bits can differ from a \
         chip's";
    Fp32Split Confirmed "fp32 operands of the tensor engine split after 11 mantissa bits";
    FloatToInteger Documented "floats round to the nearest integer, ties to even, and saturate";
    Fp8 Documented "fp8 rounds to nearest even";
    Fp8Range Inferred "on trn3 `fp8_e4` is E4M3FN unless the NEFF turns that off, and finite values \
         saturate in casts to fp8 only if it sets `ocp_sat`, or under \
         `NEURON_RT_ENABLE_OCP_SATURATION`";
    ReducedFp32 Inferred "`f32r` keeps 11 mantissa bits";
    RareAluOp Documented "ALU operations that no checked vendor program uses";
    IntegerScalar Inferred "the scalars of integer ALU operations are integers";
    RegisterOperand Documented "addresses and scalars taken from registers";
    RareSynchronisation Documented "waits other than `>=` and updates other than `++`";
    RegisterSynchronisation Inferred "the value of a register wait or update names the register";
    ArrayTiling Documented "matmuls in column groups other than the first";
    DoublePixel Confirmed "in double-pixel mode, each step of a matmul's patterns takes two neighbouring elements";
    DoubleRow Inferred "in double-row mode, the third loop of a pattern leads from the first plane to the second";
    ZeroPoint Documented "quantisation offsets are subtracted from the elements of u8 matmuls, whose sums are \
         signed";
    RareAccumulation Documented "matmul groups that span banks, start from PSUM's contents, or sum in bf16";
    AddFlag Inferred "trn3's accumulate flag adds only to PSUM cells that are marked as written";
    ParametricRelu Inferred "the parameter of an activation is the slope for negative values";
    RandomStreams Inferred "each partition draws from its own XORWOW generator; a chip's streams may differ";
    VendorOperator Inferred "the Q7's bundles and firmware, as read off a public listing and the vendor's sort library";
    KernelCall Inferred "trn3's kernel call as measured on a chip, with the windows on SBUF and HBM opened by the host";
    OperatorArguments Inferred "custom operators' arrays, scratch, and tensors in HBM or in several partitions";
    OpenOperator Inferred "operators from `custom-op build` are called in opentrn's own way, not the firmware's";
    CallArguments Inferred "within a function, `table(...)` addresses index the table that its call names";
    DmaMinMax Documented "DMA that takes minima or maxima";
    DgeCompute Documented "DGE transfers that combine with their destination";
    DgeIndirect Inferred "DGE gather and scatter read one 32-bit index from each partition in turn";
    DgeSkip Inferred "a DGE transfer that may skip is left out whole when it passes its variable's end";
    CollectiveOrder Inferred "collectives sum in the order that the manual gives, rounding at each hop";
    CollectiveShape Inferred "a collective's `count` is that of its source, and its `dimension` names a loop";
    CollectivePairs Inferred "a permute's `group` indexes `src_target_pairs`, and a rank that is no target gets zeros";
    CollectiveRing Inferred "the ring of an implicit permute follows the order of its group";
    ListedOperand Inferred "the indices of an indirect operand are u16, and count elements";
    VectorExponential Inferred "`exponential` is exact to 2 ulp; the chip's table is not public";
    SortOrder Inferred "a sort keeps equal values in order, and puts NaN above all";
    TopKOrder Inferred "`top_k` lists its results from the smallest, and of equal values keeps the first";
    MicroscaledOperand Inferred "microscaled weights and their scales are walked from the last column to the first";
    MicroscaledSums Documented "microscaled matmuls round and sum as measured on Trainium3, within fp32's range";
    PackingOrder Inferred "packed values lie from the low bits of a word on";
    CopyToCore Inferred "`copy_to_core` ends when both cores have sent";
    DgeTranspose Inferred "the loops of a transposing DGE transfer step from tile to tile";
    DgeGatherTranspose Inferred "a transposing gather keeps the fields of `device_gather_transpose_dma` in those of `dma`";
    WideOffset Inferred "the upper half of a wide offset is in the next register";
    IndirectColumns Inferred "indirect DMA with several addresses in a partition";
}

/// What one program relies on.
#[derive(Default)]
pub(crate) struct Reliance {
    rules: Cell<u64>,
    opcodes: [Cell<u64>; 4],
}

impl Reliance {
    pub fn on(&self, rule: Rule) {
        self.rules.update(|rules| rules | 1 << rule as u32);
    }

    pub fn on_if(&self, holds: bool, rule: Rule) {
        if holds {
            self.on(rule);
        }
    }

    pub fn is_on(&self, rule: Rule) -> bool {
        self.rules.get() >> rule as u32 & 1 == 1
    }

    pub fn on_opcode(&self, row: usize) {
        self.opcodes[row / 64].update(|rows| rows | 1 << (row % 64));
    }

    /// From the weakest.
    pub fn list(&self) -> Vec<(Evidence, String)> {
        let rules = RULES
            .iter()
            .enumerate()
            .filter(|(n, _)| self.rules.get() >> n & 1 == 1);
        let opcodes = OPCODES
            .iter()
            .enumerate()
            .filter(|(n, _)| self.opcodes[n / 64].get() >> (n % 64) & 1 == 1);
        let mut list: Vec<_> = rules
            .map(|(_, &(evidence, text))| (evidence, text.to_owned()))
            .chain(
                opcodes
                    .map(|(_, opcode)| (opcode.evidence, format!("instruction `{}`", opcode.name))),
            )
            .collect();
        list.sort_by_key(|&(evidence, _)| evidence);
        list
    }
}
