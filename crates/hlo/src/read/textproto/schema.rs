//! XLA's names for the fields that `messages.rs` reads. A field that is added there needs its name
//! here.

use self::Kind::*;
use crate::read::messages::TYPE_NAMES;

pub enum Kind {
    Integer,
    Boolean,
    Float,
    Double,
    /// A string or bytes.
    Text,
    /// The names of its values by number, in any case.
    Enumeration(&'static [&'static str]),
    Message(&'static [Field]),
    /// A message that holds the module, whose fields are taken for the module's own.
    Wrapper,
}

pub type Field = (&'static str, u32, Kind);

pub static MODULE: [Field; 12] = [
    ("name", 1, Text),
    ("entry_computation_name", 2, Text),
    ("computations", 3, Message(&COMPUTATION)),
    (
        "host_program_shape",
        4,
        Message(&[
            ("parameters", 1, Message(&SHAPE)),
            ("result", 2, Message(&SHAPE)),
        ]),
    ),
    ("entry_computation_id", 6, Integer),
    (
        "input_output_alias",
        8,
        Message(&[("entries", 1, Message(&ALIAS))]),
    ),
    ("stack_frame_index", 17, Message(&STACK_FRAMES)),
    (
        "buffer_donor",
        18,
        Message(&[("entries", 1, Message(&DONOR))]),
    ),
    ("frontend_attributes", 19, Message(&ATTRIBUTES)),
    ("payloads", 22, Text),
    // In an HloProto, and in an HloSnapshot.
    ("hlo_module", 0, Wrapper),
    ("hlo", 0, Wrapper),
];

static COMPUTATION: [Field; 4] = [
    ("name", 1, Text),
    ("instructions", 2, Message(&INSTRUCTION)),
    ("id", 5, Integer),
    ("root_id", 6, Integer),
];

static INSTRUCTION: [Field; 51] = [
    ("name", 1, Text),
    ("opcode", 2, Text),
    ("shape", 3, Message(&SHAPE)),
    ("id", 35, Integer),
    ("operand_ids", 36, Integer),
    ("metadata", 7, Message(&METADATA)),
    ("literal", 8, Message(&LITERAL)),
    ("parameter_number", 9, Integer),
    ("tuple_index", 13, Integer),
    ("dimensions", 14, Integer),
    (
        "window",
        15,
        Message(&[("dimensions", 1, Message(&WINDOW))]),
    ),
    ("convolution_dimension_numbers", 16, Message(&CONVOLUTION)),
    (
        "slice_dimensions",
        17,
        Message(&[
            ("start", 1, Integer),
            ("limit", 2, Integer),
            ("stride", 3, Integer),
        ]),
    ),
    ("exponent_bits", 18, Integer),
    ("mantissa_bits", 19, Integer),
    ("dynamic_slice_sizes", 20, Integer),
    (
        "padding_config",
        21,
        Message(&[("dimensions", 1, Message(&PADDING))]),
    ),
    (
        "distribution",
        23,
        Enumeration(&["rng_invalid", "rng_uniform", "rng_normal"]),
    ),
    ("epsilon", 24, Float),
    ("feature_index", 25, Integer),
    ("channel_id", 26, Integer),
    ("custom_call_target", 28, Text),
    ("dot_dimension_numbers", 30, Message(&DOT)),
    (
        "fft_type",
        31,
        Enumeration(&["fft", "ifft", "rfft", "irfft"]),
    ),
    ("fft_length", 32, Integer),
    ("gather_dimension_numbers", 33, Message(&GATHER)),
    ("gather_slice_sizes", 34, Integer),
    ("called_computation_ids", 38, Integer),
    ("backend_config", 43, Text),
    ("is_host_transfer", 47, Boolean),
    ("scatter_dimension_numbers", 48, Message(&SCATTER)),
    ("replica_groups", 49, Message(&GROUP)),
    ("feature_group_count", 50, Integer),
    (
        "source_target_pairs",
        52,
        Message(&[("source", 1, Integer), ("target", 2, Integer)]),
    ),
    ("batch_group_count", 58, Integer),
    ("triangular_solve_options", 59, Message(&SOLVE)),
    ("is_stable", 60, Boolean),
    ("cholesky_options", 62, Message(&[("lower", 1, Boolean)])),
    ("comparison_direction", 63, Text),
    ("custom_call_has_side_effect", 65, Boolean),
    ("frontend_attributes", 68, Message(&ATTRIBUTES)),
    ("unique_indices", 69, Boolean),
    (
        "rng_algorithm",
        70,
        Enumeration(&["rng_default", "rng_three_fry", "rng_philox"]),
    ),
    ("use_global_device_ids", 71, Boolean),
    ("comparison_type", 72, Text),
    ("k", 81, Integer),
    ("largest", 85, Boolean),
    ("collective_device_list", 87, Message(&DEVICE_LIST)),
    ("iota_collective_device_list", 92, Message(&IOTA_GROUPS)),
    (
        "mesh_axes_replica_group_list",
        93,
        Message(&[("mesh", 1, Message(&MESH)), ("axes", 2, Message(&AXIS))]),
    ),
    (
        "backend_config_payload",
        99,
        Message(&[("value", 1, Text), ("id", 2, Integer)]),
    ),
];

static SHAPE: [Field; 5] = [
    ("element_type", 2, Enumeration(&TYPE_NAMES)),
    ("dimensions", 3, Integer),
    ("tuple_shapes", 4, Message(&SHAPE)),
    ("layout", 5, Message(&[("minor_to_major", 1, Integer)])),
    ("is_dynamic_dimension", 6, Boolean),
];

static LITERAL: [Field; 28] = [
    ("shape", 1, Message(&SHAPE)),
    ("preds", 2, Boolean),
    ("u8s", 3, Text),
    ("s32s", 4, Integer),
    ("s64s", 5, Integer),
    ("u32s", 6, Integer),
    ("u64s", 7, Integer),
    ("f32s", 8, Float),
    ("f64s", 9, Double),
    ("tuple_literals", 10, Message(&LITERAL)),
    ("f16s", 11, Text),
    ("bf16s", 13, Text),
    ("s8s", 15, Text),
    ("u16s", 16, Text),
    ("s16s", 17, Text),
    ("f8e5m2s", 19, Text),
    ("f8e4m3fns", 20, Text),
    ("f8e4m3s", 28, Text),
    ("f8e3m4s", 29, Text),
    ("c64s", 12, Float),
    ("c128s", 18, Double),
    ("s4s", 21, Text),
    ("u4s", 22, Text),
    ("f8e4m3b11fnuzs", 23, Text),
    ("f8e5m2fnuzs", 24, Text),
    ("f8e4m3fnuzs", 25, Text),
    ("f4e2m1fns", 32, Text),
    ("f8e8m0fnus", 33, Text),
];

static METADATA: [Field; 5] = [
    ("op_type", 1, Text),
    ("op_name", 2, Text),
    ("source_file", 3, Text),
    ("source_line", 4, Integer),
    ("stack_frame_id", 15, Integer),
];

static STACK_FRAMES: [Field; 3] = [
    ("file_names", 1, Text),
    (
        "file_locations",
        3,
        Message(&[("file_name_id", 1, Integer), ("line", 3, Integer)]),
    ),
    (
        "stack_frames",
        4,
        Message(&[
            ("file_location_id", 1, Integer),
            ("parent_frame_id", 2, Integer),
        ]),
    ),
];

static ATTRIBUTES: [Field; 1] = [("map", 1, Message(&[("key", 1, Text), ("value", 2, Text)]))];

static ALIAS: [Field; 4] = [
    ("output_shape_index", 1, Integer),
    ("parameter_number", 2, Integer),
    ("parameter_shape_index", 3, Integer),
    (
        "kind",
        4,
        Enumeration(&["undefined_alias", "may_alias", "must_alias"]),
    ),
];

static DONOR: [Field; 2] = [
    ("parameter_number", 1, Integer),
    ("parameter_shape_index", 2, Integer),
];

static WINDOW: [Field; 7] = [
    ("size", 1, Integer),
    ("stride", 2, Integer),
    ("padding_low", 3, Integer),
    ("padding_high", 4, Integer),
    ("window_dilation", 5, Integer),
    ("base_dilation", 6, Integer),
    ("window_reversal", 7, Boolean),
];

static CONVOLUTION: [Field; 9] = [
    ("kernel_input_feature_dimension", 3, Integer),
    ("kernel_output_feature_dimension", 4, Integer),
    ("kernel_spatial_dimensions", 6, Integer),
    ("input_batch_dimension", 7, Integer),
    ("input_feature_dimension", 8, Integer),
    ("output_batch_dimension", 9, Integer),
    ("output_feature_dimension", 10, Integer),
    ("input_spatial_dimensions", 11, Integer),
    ("output_spatial_dimensions", 12, Integer),
];

static PADDING: [Field; 3] = [
    ("edge_padding_low", 1, Integer),
    ("edge_padding_high", 2, Integer),
    ("interior_padding", 3, Integer),
];

static DOT: [Field; 4] = [
    ("lhs_contracting_dimensions", 1, Integer),
    ("rhs_contracting_dimensions", 2, Integer),
    ("lhs_batch_dimensions", 3, Integer),
    ("rhs_batch_dimensions", 4, Integer),
];

static GATHER: [Field; 6] = [
    ("offset_dims", 1, Integer),
    ("collapsed_slice_dims", 2, Integer),
    ("start_index_map", 3, Integer),
    ("index_vector_dim", 4, Integer),
    ("operand_batching_dims", 5, Integer),
    ("start_indices_batching_dims", 6, Integer),
];

static SCATTER: [Field; 6] = [
    ("update_window_dims", 1, Integer),
    ("inserted_window_dims", 2, Integer),
    ("scatter_dims_to_operand_dims", 3, Integer),
    ("index_vector_dim", 4, Integer),
    ("input_batching_dims", 5, Integer),
    ("scatter_indices_batching_dims", 6, Integer),
];

static SOLVE: [Field; 4] = [
    ("left_side", 1, Boolean),
    ("lower", 2, Boolean),
    ("unit_diagonal", 3, Boolean),
    (
        "transpose_a",
        4,
        Enumeration(&["transpose_invalid", "no_transpose", "transpose", "adjoint"]),
    ),
];

static GROUP: [Field; 1] = [("replica_ids", 1, Integer)];

static DEVICE_LIST: [Field; 2] = [
    ("replica_groups", 1, Message(&GROUP)),
    ("iota_replica_group_list", 2, Message(&IOTA_GROUPS)),
];

static IOTA_GROUPS: [Field; 4] = [
    ("num_replica_groups", 1, Integer),
    ("num_devices_per_group", 2, Integer),
    ("iota_reshape_dims", 3, Integer),
    ("iota_transpose_perm", 4, Integer),
];

static MESH: [Field; 3] = [
    (
        "axes",
        1,
        Message(&[("name", 1, Text), ("size", 2, Integer)]),
    ),
    ("device_ids", 2, Integer),
    (
        "iota_transform",
        3,
        Message(&[("reshape_dims", 1, Integer), ("transpose_perm", 2, Integer)]),
    ),
];

static AXIS: [Field; 2] = [
    ("mesh_axis_index", 1, Integer),
    (
        "sub_axis_info",
        2,
        Message(&[("pre_size", 1, Integer), ("size", 2, Integer)]),
    ),
];
