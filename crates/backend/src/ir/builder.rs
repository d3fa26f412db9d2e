//! Builds a kernel, statement by statement. Nothing is checked until it is compiled.

use std::collections::HashMap;

use super::displaced::Displacement;
use super::*;

#[derive(Clone)]
pub struct Builder {
    pub(super) kernel: Kernel,
    origin: OriginId,
    in_order: bool,
    /// How many loops have been opened.
    loops: u32,
    labels: HashMap<Label, LabelId>,
    pub(super) displaced: HashMap<BufferId, Displacement>,
}

impl Builder {
    pub fn new(name: &str, chip: &'static Chip) -> Builder {
        Builder {
            kernel: Kernel {
                chip,
                name: name.into(),
                inputs: Vec::new(),
                outputs: Vec::new(),
                buffers: Vec::new(),
                labels: vec![Label::default()],
                origins: vec![Origin::default()],
                statements: Vec::new(),
                waits: Vec::new(),
            },
            origin: OriginId::default(),
            in_order: false,
            loops: 0,
            labels: HashMap::new(),
            displaced: HashMap::new(),
        }
    }

    pub fn chip(&self) -> &'static Chip {
        self.kernel.chip
    }

    /// What has been built so far.
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    pub fn finish(mut self) -> Kernel {
        self.kernel.waits.sort_unstable();
        self.kernel
    }

    /// Gives the statements that follow this origin. Returns its number, for [`Builder::resume`].
    pub fn origin(&mut self, origin: Origin) -> OriginId {
        self.origin = OriginId::new(self.kernel.origins.len());
        self.kernel.origins.push(origin);
        self.origin
    }

    /// Goes back to an earlier origin, and returns the one that it replaces.
    pub fn resume(&mut self, origin: OriginId) -> OriginId {
        std::mem::replace(&mut self.origin, origin)
    }

    /// Sets [`Statement::in_order`] for the statements that follow, and returns what it was.
    pub fn in_order(&mut self, in_order: bool) -> bool {
        std::mem::replace(&mut self.in_order, in_order)
    }

    /// Equal labels get the same number.
    pub fn label(&mut self, label: Label) -> LabelId {
        *self.labels.entry(label).or_insert_with_key(|label| {
            self.kernel.labels.push(label.clone());
            LabelId::new(self.kernel.labels.len() - 1)
        })
    }

    /// Declares a buffer, and returns a view of all of it.
    pub fn buffer(&mut self, space: Space, dtype: Dtype, partitions: u32, bytes: u64) -> View {
        let buffer = Buffer {
            loops_before: self.loops,
            ..Buffer::new(space, partitions, bytes)
        };
        self.kernel.add_buffer(buffer, dtype)
    }

    pub fn buffer_mut(&mut self, id: BufferId) -> &mut Buffer {
        &mut self.kernel.buffers[id.index()]
    }

    pub fn pin(&mut self, tile: BufferId, address: u32) {
        self.buffer_mut(tile).address = Some(address);
    }

    pub fn describe(&mut self, buffer: BufferId, label: LabelId) {
        self.buffer_mut(buffer).label = label;
    }

    pub fn input(&mut self, tensor: Tensor, dtype: Dtype) -> View {
        let view = self.buffer(
            Space::Input(InputId::new(self.kernel.inputs.len())),
            dtype,
            1,
            tensor.bytes() as u64,
        );
        self.kernel.inputs.push(tensor);
        view
    }

    /// An output with an `alias` is the same memory as that input: a write to it changes what later
    /// reads get.
    pub fn output(&mut self, tensor: Tensor, dtype: Dtype) -> View {
        let view = self.buffer(
            Space::Output(OutputId::new(self.kernel.outputs.len())),
            dtype,
            1,
            tensor.bytes() as u64,
        );
        self.kernel.outputs.push(tensor);
        view
    }

    pub fn constant(&mut self, dtype: Dtype, data: impl Into<Bytes>) -> View {
        let data: Box<Bytes> = Box::new(data.into());
        let bytes = data.len() as u64;
        self.buffer(Space::Constant(data), dtype, 1, bytes)
    }

    pub fn scratch(&mut self, dtype: Dtype, elements: u64) -> View {
        self.buffer(Space::Scratch, dtype, 1, elements * bytes_of(dtype))
    }

    /// A fresh tile for each value lets transfers overlap computation.
    pub fn sbuf(&mut self, dtype: Dtype, partitions: u32, elements: u32) -> View {
        self.buffer(
            Space::Sbuf,
            dtype,
            partitions,
            u64::from(elements) * bytes_of(dtype),
        )
    }

    pub fn psum(&mut self, dtype: Dtype, partitions: u32, elements: u32) -> View {
        self.buffer(
            Space::Psum,
            dtype,
            partitions,
            u64::from(elements) * bytes_of(dtype),
        )
    }

    pub(super) fn add(&mut self, engine: Option<Engine>, op: Op) {
        if !self.displaced.is_empty() && self.add_if_displaced(engine, &op) {
            return;
        }
        self.loops += u32::from(matches!(op, Op::Loop {}));
        self.kernel.statements.push(Statement {
            op,
            engine,
            origin: self.origin,
            in_order: self.in_order,
        });
    }

    pub fn push(&mut self, op: Op) {
        self.add(None, op);
    }

    pub fn push_on(&mut self, engine: Engine, op: Op) {
        self.add(Some(engine), op);
    }

    /// The statement that was pushed last.
    pub fn last(&self) -> Option<StatementId> {
        let count = self.kernel.statements.len();
        count.checked_sub(1).map(StatementId::new)
    }

    /// Makes a statement wait until an earlier one is complete. A later one cannot be waited for.
    pub fn wait_for(&mut self, later: StatementId, earlier: StatementId) {
        if earlier < later {
            self.kernel.waits.push([later, earlier]);
        }
    }

    /// For a peephole.
    pub fn statement_mut(&mut self, id: StatementId) -> &mut Statement {
        &mut self.kernel.statements[id.index()]
    }

    pub fn dma(&mut self, dst: impl Into<Region>, src: impl Into<Region>) {
        self.push(Op::Dma {
            dst: dst.into(),
            src: src.into(),
        });
    }

    pub fn copy(&mut self, dst: View, src: View) {
        self.push(Op::Copy { dst, src });
    }

    pub fn memset(&mut self, dst: View, bits: u32) {
        self.push(Op::Memset {
            dst,
            bits: Word(bits),
        });
    }

    pub fn tensor_tensor(&mut self, op: AluOp, dst: View, a: View, b: View) {
        self.push(Op::TensorTensor { op, dst, a, b });
    }

    /// `dst = src op scalar`
    pub fn tensor_scalar(&mut self, op: AluOp, dst: View, src: View, scalar: impl Into<Scalar>) {
        let scalar0 = scalar.into();
        let scalar1 = Scalar::default();
        self.push(Op::TensorScalar {
            dst,
            src,
            op0: op,
            scalar0,
            op1: AluOp::Bypass,
            scalar1,
            reverse: Reverse::None,
        });
    }

    /// `dst = function(src)`
    pub fn activate(&mut self, function: Function, dst: View, src: View) {
        self.push(Op::Activate {
            function,
            dst,
            src,
            scale: 1.0.into(),
            bias: 0.0.into(),
        });
    }
}
