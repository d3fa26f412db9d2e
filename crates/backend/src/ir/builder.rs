//! Builds a kernel, statement by statement. Nothing is checked until it is compiled.

use super::*;

pub struct Builder {
    kernel: Kernel,
    origin: u32,
}

impl Builder {
    pub fn new(name: &str, chip: &'static Chip) -> Builder {
        let (inputs, outputs, buffers, pinned, statements) = Default::default();
        let origins = vec![Origin::default()];
        Builder {
            kernel: Kernel {
                chip,
                name: name.into(),
                inputs,
                outputs,
                buffers,
                pinned,
                origins,
                statements,
            },
            origin: 0,
        }
    }

    pub fn chip(&self) -> &'static Chip {
        self.kernel.chip
    }

    /// What has been built so far.
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    pub fn finish(self) -> Kernel {
        self.kernel
    }

    /// Gives the statements that follow this origin. Returns its number, for [`Builder::resume`].
    pub fn origin(&mut self, origin: Origin) -> u32 {
        self.kernel.origins.push(origin);
        self.origin = self.kernel.origins.len() as u32 - 1;
        self.origin
    }

    /// Goes back to an earlier origin, and returns the one that it replaces.
    pub fn resume(&mut self, origin: u32) -> u32 {
        std::mem::replace(&mut self.origin, origin)
    }

    /// Declares a buffer, and returns a view of all of it.
    pub fn buffer(&mut self, space: Space, dtype: Dtype, partitions: u32, bytes: u64) -> View {
        self.kernel.add_buffer(space, dtype, partitions, bytes)
    }

    pub fn pin(&mut self, tile: BufferId, address: u32) {
        self.kernel.pinned.resize(self.kernel.buffers.len(), None);
        self.kernel.pinned[tile.index()] = Some(address);
    }

    pub fn input(&mut self, tensor: Tensor, dtype: Dtype) -> View {
        let view = self.buffer(
            Space::Input(self.kernel.inputs.len()),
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
            Space::Output(self.kernel.outputs.len()),
            dtype,
            1,
            tensor.bytes() as u64,
        );
        self.kernel.outputs.push(tensor);
        view
    }

    pub fn constant(&mut self, dtype: Dtype, data: impl Into<Bytes>) -> View {
        let data = data.into();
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

    pub fn push(&mut self, op: Op) {
        self.kernel.statements.push(Statement {
            op,
            engine: None,
            origin: self.origin,
        });
    }

    /// For a peephole.
    pub fn last_mut(&mut self) -> Option<&mut Op> {
        self.kernel
            .statements
            .last_mut()
            .map(|statement| &mut statement.op)
    }

    pub fn push_on(&mut self, engine: Engine, op: Op) {
        self.kernel.statements.push(Statement {
            op,
            engine: Some(engine),
            origin: self.origin,
        });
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
