//! A type for each kind of index.

index_vec::define_index_type! {
    /// A position in a kernel's `buffers`.
    pub struct BufferId = u32;
    DEFAULT = BufferId::new(0);
}

index_vec::define_index_type! {
    /// A position in a kernel's `statements`.
    pub struct StatementId = u32;
    DEFAULT = StatementId::new(0);
}

index_vec::define_index_type! {
    /// A position in a kernel's `origins`. The default is the unknown origin.
    pub struct OriginId = u32;
    DEFAULT = OriginId::new(0);
}

index_vec::define_index_type! {
    /// A position in a kernel's `labels`. The default is the empty label.
    pub struct LabelId = u32;
    DEFAULT = LabelId::new(0);
}

index_vec::define_index_type! {
    /// A position in a kernel's `inputs`.
    pub struct InputId = u32;
}

index_vec::define_index_type! {
    /// A position in a kernel's `outputs`.
    pub struct OutputId = u32;
}

index_vec::define_index_type! {
    /// Names memory that is the same in each core of a module.
    pub struct SharedId = u32;
}
