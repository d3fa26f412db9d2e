//! The parts of XLA's `hlo.proto` and `xla_data.proto` that we read. The text parser fills in the
//! same messages.
//!
//! Counts and positions are declared unsigned, so a negative one is simply out of range.

use prost::Message;

/// Declares messages, one `tag name: type = encoding` a field.
macro_rules! messages {
    ($($name:ident { $($tag:literal $field:ident: $type:ty = ($($encoding:tt)*)),* $(,)? })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        pub struct $name { $(#[prost($($encoding)*, tag = $tag)] pub $field: $type),* }
    )*};
}

messages! {
    ModuleProto {
        "1" name: String = (string),
        "2" entry_name: String = (string),
        "3" computations: Vec<ComputationProto> = (message, repeated),
        "4" program_shape: Option<ProgramShape> = (message, optional),
        "6" entry_id: u64 = (uint64),
        "8" aliases: Option<Aliases> = (message, optional),
        "17" stack_frames: Option<StackFrameIndex> = (message, optional),
        "18" donors: Option<Donors> = (message, optional),
        "19" frontend_attributes: Option<Attributes> = (message, optional),
        "22" payloads: Vec<Vec<u8>> = (bytes = "vec", repeated),
        // XLA keeps these two outside the module, so only text has them. The tags are unused.
        "9001" replicas: Option<u64> = (uint64, optional),
        "9002" partitions: Option<u64> = (uint64, optional),
    }
    ComputationProto {
        "1" name: String = (string),
        "2" instructions: Vec<InstructionProto> = (message, repeated),
        "5" id: u64 = (uint64),
        "6" root_id: u64 = (uint64),
    }
    InstructionProto {
        "1" name: String = (string),
        "2" opcode: String = (string),
        "3" shape: ShapeProto = (message, required),
        "7" metadata: Option<MetadataProto> = (message, optional),
        "8" literal: Option<Box<LiteralProto>> = (message, optional, boxed),
        "9" parameter_number: u64 = (uint64),
        "13" tuple_index: u64 = (uint64),
        "14" dimensions: Vec<u64> = (uint64, repeated),
        "15" window: Window = (message, required),
        "16" convolution: Option<Box<ConvolutionDims>> = (message, optional, boxed),
        "17" slice: Vec<SliceProto> = (message, repeated),
        "18" exponent_bits: u32 = (uint32),
        "19" mantissa_bits: u32 = (uint32),
        "20" dynamic_slice_sizes: Vec<u64> = (uint64, repeated),
        "21" padding: Padding = (message, required),
        "23" distribution: u32 = (uint32),
        "24" epsilon: f32 = (float),
        "25" feature_index: u64 = (uint64),
        "26" channel: u64 = (uint64),
        "28" custom_call_target: String = (string),
        "30" dot: Option<Box<DotProto>> = (message, optional, boxed),
        "31" fft_type: u32 = (uint32),
        "32" fft_length: Vec<u64> = (uint64, repeated),
        "33" gather: Option<Box<IndexProto>> = (message, optional, boxed),
        "34" slice_sizes: Vec<u64> = (uint64, repeated),
        "35" id: u64 = (uint64),
        "36" operand_ids: Vec<u64> = (uint64, repeated),
        "38" called_ids: Vec<u64> = (uint64, repeated),
        "43" backend_config: Vec<u8> = (bytes = "vec"),
        "47" is_host_transfer: bool = (bool),
        "48" scatter: Option<Box<IndexProto>> = (message, optional, boxed),
        "49" replica_groups: Vec<ReplicaGroup> = (message, repeated),
        "50" feature_groups: Option<u64> = (uint64, optional),
        "52" source_target_pairs: Vec<SourceTarget> = (message, repeated),
        "58" batch_groups: Option<u64> = (uint64, optional),
        "59" triangular_solve: SolveOptions = (message, required),
        "60" is_stable: bool = (bool),
        "62" cholesky: CholeskyOptions = (message, required),
        "63" direction: String = (string),
        "65" has_side_effect: bool = (bool),
        "68" frontend_attributes: Option<Attributes> = (message, optional),
        "69" unique_indices: bool = (bool),
        "70" rng_algorithm: u32 = (uint32),
        "71" global_ids: bool = (bool),
        "72" comparison_type: String = (string),
        "81" k: u64 = (uint64),
        "85" largest: bool = (bool),
        "87" device_list: Option<Box<DeviceList>> = (message, optional, boxed),
        "92" iota_groups: Option<Box<IotaGroups>> = (message, optional, boxed),
        "93" mesh_groups: Option<Box<MeshGroups>> = (message, optional, boxed),
        "99" config_payload: Option<Box<Payload>> = (message, optional, boxed),
    }
    ShapeProto {
        "2" element_type: u32 = (uint32),
        "3" dimensions: Vec<i64> = (int64, repeated),
        "4" tuple_shapes: Vec<ShapeProto> = (message, repeated),
        "5" layout: LayoutProto = (message, required),
        "6" is_dynamic: Vec<bool> = (bool, repeated),
    }
    LayoutProto { "1" minor_to_major: Vec<u64> = (uint64, repeated) }
    ProgramShape {
        "1" parameters: Vec<ShapeProto> = (message, repeated),
        "2" result: ShapeProto = (message, required),
    }
    LiteralProto {
        "1" shape: ShapeProto = (message, required),
        "2" preds: Vec<bool> = (bool, repeated),
        "3" u8s: Vec<u8> = (bytes = "vec"),
        "4" s32s: Vec<i32> = (int32, repeated),
        "5" s64s: Vec<i64> = (int64, repeated),
        "6" u32s: Vec<u32> = (uint32, repeated),
        "7" u64s: Vec<u64> = (uint64, repeated),
        "8" f32s: Vec<f32> = (float, repeated),
        "9" f64s: Vec<f64> = (double, repeated),
        "10" tuple_literals: Vec<LiteralProto> = (message, repeated),
        "11" f16s: Vec<u8> = (bytes = "vec"),
        "12" c64s: Vec<f32> = (float, repeated),
        "13" bf16s: Vec<u8> = (bytes = "vec"),
        "15" s8s: Vec<u8> = (bytes = "vec"),
        "16" u16s: Vec<u8> = (bytes = "vec"),
        "17" s16s: Vec<u8> = (bytes = "vec"),
        "18" c128s: Vec<f64> = (double, repeated),
        "19" f8e5m2s: Vec<u8> = (bytes = "vec"),
        "20" f8e4m3fns: Vec<u8> = (bytes = "vec"),
        "21" s4s: Vec<u8> = (bytes = "vec"),
        "22" u4s: Vec<u8> = (bytes = "vec"),
        "23" f8e4m3b11fnuzs: Vec<u8> = (bytes = "vec"),
        "24" f8e5m2fnuzs: Vec<u8> = (bytes = "vec"),
        "25" f8e4m3fnuzs: Vec<u8> = (bytes = "vec"),
        "28" f8e4m3s: Vec<u8> = (bytes = "vec"),
        "29" f8e3m4s: Vec<u8> = (bytes = "vec"),
        "32" f4e2m1fns: Vec<u8> = (bytes = "vec"),
        "33" f8e8m0fnus: Vec<u8> = (bytes = "vec"),
    }
    MetadataProto {
        "1" op_type: String = (string),
        "2" op_name: String = (string),
        "3" source_file: String = (string),
        "4" source_line: u32 = (uint32),
        "15" stack_frame_id: u32 = (uint32),
    }
    StackFrameIndex {
        "1" file_names: Vec<String> = (string, repeated),
        "3" locations: Vec<FileLocation> = (message, repeated),
        "4" frames: Vec<StackFrame> = (message, repeated),
    }
    FileLocation { "1" file_name_id: u32 = (uint32), "3" line: u32 = (uint32) }
    StackFrame { "1" location_id: u32 = (uint32), "2" parent_id: u32 = (uint32) }
    Attributes { "1" entries: Vec<Attribute> = (message, repeated) }
    Attribute { "1" key: String = (string), "2" value: String = (string) }
    Aliases { "1" entries: Vec<AliasProto> = (message, repeated) }
    AliasProto {
        "1" output: Vec<u64> = (uint64, repeated),
        "2" parameter: u64 = (uint64),
        "3" path: Vec<u64> = (uint64, repeated),
        "4" kind: u32 = (uint32),
    }
    Donors { "1" entries: Vec<Donor> = (message, repeated) }
    Donor { "1" parameter: u64 = (uint64), "2" path: Vec<u64> = (uint64, repeated) }
    Window { "1" dimensions: Vec<WindowProto> = (message, repeated) }
    WindowProto {
        "1" size: u64 = (uint64),
        "2" stride: u64 = (uint64),
        "3" pad_low: i64 = (int64),
        "4" pad_high: i64 = (int64),
        "5" window_dilation: u64 = (uint64),
        "6" base_dilation: u64 = (uint64),
        "7" reversed: bool = (bool),
    }
    ConvolutionDims {
        "3" kernel_input_feature: u64 = (uint64),
        "4" kernel_output_feature: u64 = (uint64),
        "6" kernel_spatial: Vec<u64> = (uint64, repeated),
        "7" input_batch: u64 = (uint64),
        "8" input_feature: u64 = (uint64),
        "9" output_batch: u64 = (uint64),
        "10" output_feature: u64 = (uint64),
        "11" input_spatial: Vec<u64> = (uint64, repeated),
        "12" output_spatial: Vec<u64> = (uint64, repeated),
    }
    SliceProto { "1" start: u64 = (uint64), "2" limit: u64 = (uint64), "3" stride: u64 = (uint64) }
    Padding { "1" dimensions: Vec<PadProto> = (message, repeated) }
    PadProto { "1" low: i64 = (int64), "2" high: i64 = (int64), "3" interior: u64 = (uint64) }
    DotProto {
        "1" lhs_contracting: Vec<u64> = (uint64, repeated),
        "2" rhs_contracting: Vec<u64> = (uint64, repeated),
        "3" lhs_batch: Vec<u64> = (uint64, repeated),
        "4" rhs_batch: Vec<u64> = (uint64, repeated),
    }
    // Gather's and scatter's dimension numbers have the same tags.
    IndexProto {
        "1" window_dims: Vec<u64> = (uint64, repeated),
        "2" collapsed_dims: Vec<u64> = (uint64, repeated),
        "3" index_map: Vec<u64> = (uint64, repeated),
        "4" index_vector_dim: u64 = (uint64),
        "5" operand_batching_dims: Vec<u64> = (uint64, repeated),
        "6" indices_batching_dims: Vec<u64> = (uint64, repeated),
    }
    SolveOptions {
        "1" left_side: bool = (bool),
        "2" lower: bool = (bool),
        "3" unit_diagonal: bool = (bool),
        "4" transpose_a: u32 = (uint32),
    }
    CholeskyOptions { "1" lower: bool = (bool) }
    ReplicaGroup { "1" ids: Vec<u64> = (uint64, repeated) }
    DeviceList {
        "1" groups: Vec<ReplicaGroup> = (message, repeated),
        "2" iota: Option<IotaGroups> = (message, optional),
    }
    IotaGroups {
        "1" count: u64 = (uint64),
        "2" size: u64 = (uint64),
        "3" reshape: Vec<u64> = (uint64, repeated),
        "4" transpose: Vec<u64> = (uint64, repeated),
    }
    MeshGroups { "1" mesh: Mesh = (message, required), "2" axes: Vec<AxisRef> = (message, repeated) }
    Mesh {
        "1" axes: Vec<MeshAxis> = (message, repeated),
        "2" device_ids: Vec<u64> = (uint64, repeated),
        "3" iota: Option<MeshIota> = (message, optional),
    }
    MeshAxis { "1" name: String = (string), "2" size: u64 = (uint64) }
    MeshIota { "1" reshape: Vec<u64> = (uint64, repeated), "2" transpose: Vec<u64> = (uint64, repeated) }
    AxisRef { "1" index: u64 = (uint64), "2" part: Option<SubAxis> = (message, optional) }
    SubAxis { "1" before: u64 = (uint64), "2" size: u64 = (uint64) }
    SourceTarget { "1" source: u64 = (uint64), "2" target: u64 = (uint64) }
    Payload { "1" value: Vec<u8> = (bytes = "vec"), "2" id: Option<u64> = (uint64, optional) }
}

pub const TUPLE: u32 = 13;
pub const TOKEN: u32 = 17;
pub const MUST_ALIAS: u32 = 2;

/// `PrimitiveType`'s names, by number.
#[rustfmt::skip]
pub const TYPE_NAMES: [&str; 37] = [
    "", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64", "tuple", "opaque", "c64",
    "bf16", "token", "c128", "f8e5m2", "f8e4m3fn", "s4", "u4", "f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz", "s2", "u2",
    "f8e4m3", "f8e3m4", "s1", "u1", "f4e2m1fn", "f8e8m0fnu", "buffer", "f6e3m2fn", "f6e2m3fn",
];
