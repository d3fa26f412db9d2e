//! The table. `docs/portability.md` is generated from it.

use super::Outcome::{Aborts, Differs, Rejected};
use super::Rule;
use super::Subject::{Graph, Kernel};

/// Those for graphs, then those for kernels.
pub const RULES: &[Rule] = &[
    Rule {
        id: "e4m3fn",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF051"),
        message: "the vendor's compiler rejects float8_e4m3fn on trn1 and trn2. Use float8_e4m3, \
             or trn3",
        source: "compiler/error-codes/EVRF051",
    },
    Rule {
        id: "e3m4",
        subject: Graph,
        outcome: Rejected,
        code: None,
        message: "of the 8-bit floats, the vendor's graphs take only e4m3 and e5m2. Use one of \
            those",
        source: "frameworks/jax/setup/jax-neuronx-known-issues",
    },
    Rule {
        id: "e8m0",
        subject: Graph,
        outcome: Rejected,
        code: None,
        message: "before trn3, the vendor's graphs have no float8_e8m0fnu. Keep the scales in \
             bfloat16",
        source: "frameworks/jax/setup/jax-neuronx-known-issues",
    },
    Rule {
        id: "fnuz",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF005"),
        message: "the vendor's compiler rejects the fnuz forms of float8. Use float8_e4m3 or \
             float8_e5m2",
        source: "compiler/error-codes/EVRF005",
    },
    Rule {
        id: "float4",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_ESPP004"),
        message: "the vendor's compiler rejects float4_e2m1fn in a graph. Use an 8-bit float, or \
             an NKI kernel on trn3",
        source: "compiler/error-codes/ESPP004",
    },
    Rule {
        id: "int4",
        subject: Graph,
        outcome: Rejected,
        code: None,
        message: "4-bit integers are not among the vendor's types. Pack them in uint8, and unpack \
             them with shifts",
        source: "frameworks/jax/setup/jax-neuronx-known-issues",
    },
    Rule {
        id: "complex",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF004"),
        message: "the vendor's compiler rejects complex numbers, and so every FFT. Keep real and \
             imaginary parts in separate arrays",
        source: "compiler/error-codes/EVRF004",
    },
    Rule {
        id: "f64",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_ESPP004"),
        message: "the vendor's compiler rejects arithmetic in float64. Use float32",
        source: "compiler/error-codes/ESPP004, and compiler logs that users have published",
    },
    Rule {
        id: "wide-constant",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_ESFH002"),
        message: "the vendor's compiler narrows 64-bit integers to 32 bits, and this constant does \
             not fit. Use 32-bit integers",
        source: "compiler/error-codes/ESFH002",
    },
    Rule {
        id: "wide-shift",
        subject: Graph,
        outcome: Differs,
        code: None,
        message: "the vendor's compiler narrows 64-bit integers to 32 bits, so a shift by 32 or \
             more loses them. Pass it --native-int64=enabled, on trn2 or later",
        source: "compiler/neuronx-cc/api-reference-guide",
    },
    Rule {
        id: "integer-dot",
        subject: Graph,
        outcome: Differs,
        code: Some("NCC_EVRF035"),
        message: "the vendor's compiler rejects a matmul of 32- or 64-bit integers, or takes it \
             through fp32, which is wrong past 2^24. Cast the operands to a float type",
        source: "compiler/error-codes/EVRF035",
    },
    Rule {
        id: "integer-scatter",
        subject: Graph,
        outcome: Differs,
        code: Some("NCC_EVRF060"),
        message: "the vendor's compiler rejects a scatter that combines 32- or 64-bit integers, or \
             takes it through fp32, which is wrong past 2^24. Cast them to a float type",
        source: "compiler/error-codes/EVRF060",
    },
    Rule {
        id: "integer-all-reduce",
        subject: Graph,
        outcome: Differs,
        code: Some("NCC_EVRF061"),
        message: "the vendor's compiler rejects an all-reduce of 32- or 64-bit integers, or takes \
             it through fp32, which is wrong past 2^24. Cast them to a float type",
        source: "compiler/error-codes/EVRF061",
    },
    Rule {
        id: "integer-reduce-scatter",
        subject: Graph,
        outcome: Differs,
        code: Some("NCC_EVRF063"),
        message: "the vendor's compiler rejects a reduce-scatter of 32- or 64-bit integers, or \
             takes it through fp32, which is wrong past 2^24. Cast them to a float type",
        source: "compiler/error-codes/EVRF063",
    },
    Rule {
        id: "wide-power",
        subject: Graph,
        outcome: Differs,
        code: Some("NCC_EVRF062"),
        message: "the vendor's compiler rejects a power of 64-bit integers, or takes it in 32 \
             bits. Use int32",
        source: "compiler/error-codes/EVRF062",
    },
    Rule {
        id: "integer-top-k",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF013"),
        message: "the vendor's compiler rejects top-k of 32- or 64-bit integers. Cast them to a \
             float type",
        source: "compiler/error-codes/EVRF013",
    },
    Rule {
        id: "narrow-shift",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF022"),
        message: "the vendor's compiler rejects an arithmetic right shift of 8- or 16-bit \
             integers. Cast them to int32",
        source: "compiler/error-codes/EVRF022",
    },
    Rule {
        id: "run-time-while",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EUOC002"),
        message: "the vendor's compiler rejects a `while` whose number of iterations depends on \
             run-time values. Use a fixed number, and mask the iterations that are not needed",
        source: "frameworks/jax/setup/jax-neuronx-known-issues, compiler/error-codes/EUOC002",
    },
    Rule {
        id: "run-time-conditional",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EUOC002"),
        message: "the vendor's compiler rejects a conditional on a run-time value. Compute both \
             branches, and select",
        source: "frameworks/jax/setup/jax-neuronx-known-issues, compiler/error-codes/EUOC002",
    },
    Rule {
        id: "sort",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF029"),
        message: "the vendor's compiler rejects `sort` on trn2. Use top-k, or an NKI kernel",
        source: "compiler logs that users have published",
    },
    Rule {
        id: "variadic-reduce",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_ISPP027"),
        message: "the vendor's compiler rejects a reduction of several arrays at once, which is \
             how JAX writes argmax and argmin. Reduce one array at a time",
        source: "frameworks/jax/setup/jax-neuronx-known-issues, and compiler logs that users have \
             published",
    },
    Rule {
        id: "reduce-precision",
        subject: Graph,
        outcome: Rejected,
        code: None,
        message: "the vendor's stack does not support `reduce-precision`. Convert to the narrower \
             type and back",
        source: "frameworks/jax/setup/jax-neuronx-known-issues",
    },
    Rule {
        id: "triangular-solve",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF001"),
        message: "the vendor's compiler rejects `triangular-solve`. Multiply by the inverse",
        source: "compiler/error-codes/EVRF001",
    },
    Rule {
        id: "factorisation",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EHCA005"),
        message: "QR, LU, eigh and SVD are not among the custom calls that the vendor's compiler \
             takes. Factor the matrix on the CPU",
        source: "compiler/error-codes/EHCA005",
    },
    Rule {
        id: "rng-algorithm",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF006"),
        message: "the vendor's compiler rejects a random-bit generator that names its algorithm. \
             Use the default one",
        source: "compiler/error-codes/EVRF006",
    },
    Rule {
        id: "two-dilations",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF010"),
        message: "the vendor's compiler rejects a convolution that dilates both its input and its \
             kernel. Dilate one of them beforehand",
        source: "compiler/error-codes/EVRF010",
    },
    Rule {
        id: "strided-dilation",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF011"),
        message: "the vendor's compiler rejects a convolution with both a stride and a dilated \
             input. Take the two steps apart",
        source: "compiler/error-codes/EVRF011",
    },
    Rule {
        id: "window-base-dilation",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF017"),
        message: "the vendor's compiler rejects a `reduce-window` over a dilated input. Pad the \
             input beforehand",
        source: "compiler/error-codes/EVRF017",
    },
    Rule {
        id: "window-dilation",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF018"),
        message: "the vendor's compiler rejects a `reduce-window` with a dilated window. Use \
             strided slices",
        source: "compiler/error-codes/EVRF018",
    },
    Rule {
        id: "variadic-window",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF019"),
        message: "the vendor's compiler rejects a `reduce-window` of several arrays at once. \
             Reduce one array at a time",
        source: "compiler/error-codes/EVRF019",
    },
    Rule {
        id: "gather-past-end",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF056"),
        message: "the vendor's compiler rejects a gather whose indices count up past the end of \
             the array. Check the sequence length against the table's size",
        source: "compiler/error-codes/EVRF056",
    },
    Rule {
        id: "scatter-past-end",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF031"),
        message: "the vendor's compiler rejects a scatter whose indices count up past the end of \
             the array. Make the sizes agree",
        source: "compiler/error-codes/EVRF031",
    },
    Rule {
        id: "hbm",
        subject: Graph,
        outcome: Rejected,
        code: Some("NCC_EVRF009"),
        message: "the vendor's compiler rejects a graph whose inputs and outputs exceed a core's \
             HBM. Shard the model, or use a smaller batch",
        source: "compiler/error-codes/EVRF009",
    },
    Rule {
        id: "nl-divide",
        subject: Kernel,
        outcome: Rejected,
        code: None,
        message: "the vendor's compiler rejects nl.divide, and `/` on tiles. Multiply by \
            nl.reciprocal",
        source: "release-notes/components/nki, known issues of 0.4.0",
    },
    Rule {
        id: "nl-mod",
        subject: Kernel,
        outcome: Rejected,
        code: None,
        message: "the vendor's compiler rejects nl.mod and nl.fmod, which only its simulator has. \
             Subtract the product of the divisor and the rounded quotient",
        source: "release-notes/components/nki, known issues of 0.4.0",
    },
    Rule {
        id: "scalar-power",
        subject: Kernel,
        outcome: Rejected,
        code: None,
        message: "the vendor's compiler rejects nl.power with a number as the exponent. Pass a \
             tile of that number",
        source: "release-notes/components/nki, known issues of 0.4.0",
    },
    Rule {
        id: "broadcast",
        subject: Kernel,
        outcome: Rejected,
        code: None,
        message: "the vendor's compiler rejects a binary function of nki.language on tiles of \
             different shapes. Use nisa.tensor_scalar for a column, or nl.broadcast_to",
        source: "release-notes/components/nki, known issues of 0.4.0",
    },
    Rule {
        id: "untransposed-matmul",
        subject: Kernel,
        outcome: Rejected,
        code: None,
        message: "the vendor's compiler rejects nl.matmul without transpose_x=True. Transpose `x` \
            first",
        source: "release-notes/components/nki, known issues of 0.4.0",
    },
    Rule {
        id: "random-seed",
        subject: Kernel,
        outcome: Differs,
        code: None,
        message: "before trn3, the vendor's nl.random_seed may have no effect on nl.rand. Use \
             nisa.set_rng_seed with nisa.rng",
        source: "release-notes/components/nki, known issues of 0.4.0",
    },
    Rule {
        id: "recast-select",
        subject: Kernel,
        outcome: Rejected,
        code: None,
        message: "the vendor's compiler rejects vector_select on a view of another type. Gather in \
             the tensor's own type, and view the tile",
        source: "release-notes/components/nki, known issues of 0.5.0",
    },
    Rule {
        id: "kernel-e4m3fn",
        subject: Kernel,
        outcome: Rejected,
        code: Some("NCC_EVRF051"),
        message: "the vendor's compiler rejects float8_e4m3fn on trn1 and trn2. Use float8_e4m3, \
             or trn3",
        source: "compiler/error-codes/EVRF051",
    },
    Rule {
        id: "unequal-control-flow",
        subject: Kernel,
        outcome: Aborts,
        code: None,
        message: "the vendor's compiler expects the same loops on both cores of a logical core, \
             which may otherwise hang. Give both the same loops",
        source: "release-notes/components/nki, known issues of 0.3.0",
    },
    Rule {
        id: "receive-offsets",
        subject: Kernel,
        outcome: Differs,
        code: None,
        message: "on a Trainium3 UltraServer the vendor's all_to_all_v ignores has_rdispls. Expect \
             the layout that it gives without",
        source: "release-notes/components/nki, known issues of 0.3.0",
    },
    Rule {
        id: "gather-transpose-skip",
        subject: Kernel,
        outcome: Aborts,
        code: None,
        message: "on the vendor's trn2, an indirect dma_transpose with both valid and skipped \
             indices aborts the device. Gather with dma_copy and then transpose",
        source: "issue 1390 of aws-neuron/aws-neuron-sdk",
    },
    Rule {
        id: "tensor-outside-loop",
        subject: Kernel,
        outcome: Rejected,
        code: None,
        message: "in the vendor's neuronxcc.nki, a tensor ends with the iteration of the loop that \
             made it. Declare it before the loop, and assign to it with `x[...] =`",
        source: "nki/api/nki.errors of SDK 2.26, err_local_variable_used_out_of_scope",
    },
    Rule {
        id: "dependent-rounds",
        subject: Kernel,
        outcome: Differs,
        code: None,
        message: "in the vendor's neuronxcc.nki, an iteration of affine_range that uses or \
             overwrites what another wrote is rejected, or may run out of order. Use \
             sequential_range",
        source: "nki/api/nki.errors of SDK 2.26, err_unexpected_output_dependencies",
    },
];
