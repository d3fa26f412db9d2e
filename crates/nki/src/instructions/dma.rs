//! The transfers that a kernel asks for by name.

use opentrn_isa::{Engine, Generation};

use crate::transfer::Manner;
use crate::types::{self, DType};
use crate::{Result, Shape, Tensor, Trace, check};

/// The rows that the hardware's DGE transposes at a time, from the documentation of `dma_transpose`.
const TRANSPOSED_ROWS: i64 = 16;

/// Who makes a transfer's descriptors: `nisa.dge_mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Descriptors {
    #[default]
    Unknown,
    Software,
    Hardware,
    Static,
}

impl Descriptors {
    const fn name(self) -> &'static str {
        match self {
            Descriptors::Unknown => "unknown",
            Descriptors::Software => "swdge",
            Descriptors::Hardware => "hwdge",
            Descriptors::Static => "none",
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DmaOptions {
    pub descriptors: Descriptors,
    /// `oob_mode.skip`
    pub skip: bool,
    pub engine: Option<Engine>,
}

impl Trace {
    fn check_descriptors(&self, chosen: Descriptors, allowed: &[Descriptors]) -> Result<()> {
        ensure!(
            chosen == Descriptors::Unknown || allowed.contains(&chosen),
            "`dge_mode` is dge_mode.{}, but must be one of nisa.dge_mode: unknown, {}",
            chosen.name(),
            Vec::from_iter(allowed.iter().map(|each| each.name())).join(", ")
        );
        match chosen {
            Descriptors::Hardware => self.needs(Generation::Trn2, "dge_mode.hwdge"),
            _ => Ok(()),
        }
    }

    pub fn dma_copy(&mut self, dst: &Tensor, src: &Tensor, options: DmaOptions) -> Result<()> {
        use Descriptors::*;
        check::within_reach_of_dma(named![dst, src])?;
        check::same_size(dst, src)?;
        let allowed: &[_] = if dst.has_vector() || src.has_vector() {
            &[Software]
        } else if dst.is_direct() && src.is_direct() {
            &[Software, Hardware, Static]
        } else {
            &[Software, Hardware]
        };
        self.check_descriptors(options.descriptors, allowed)?;
        let is_hardware = options.descriptors == Hardware;
        ensure!(
            options.engine.is_none() || is_hardware,
            "`engine` can be chosen only with dge_mode.hwdge"
        );
        for index in [dst, src].into_iter().filter_map(vector_of) {
            ensure!(
                index.elements() == 1,
                "`vector_offset` has shape {}, but must have one index in each partition",
                index.shape()
            );
        }
        if dst.dtype != src.dtype {
            ensure!(
                !is_hardware,
                "dge_mode.hwdge cannot convert {} to {}; use another mode, or .view() for the bits",
                src.type_name(),
                dst.type_name()
            );
            if types::code(dst.dtype) != types::code(src.dtype) {
                self.numeric(&[dst, src])?;
            }
        }
        let manner = Manner {
            skip: options.skip,
            add: false,
            engine: options.engine,
        };
        self.transfer_in(manner, dst, src)
    }

    pub fn dma_transpose(
        &mut self,
        dst: &Tensor,
        src: &Tensor,
        axes: Option<&Shape>,
        options: DmaOptions,
    ) -> Result<()> {
        use Descriptors::*;
        check::within_reach_of_dma(named![dst, src])?;
        check::in_sbuf("a transposing DMA writes only there", named![dst])?;
        check::same_dtype(named![dst, src])?;
        let swapped = |mut sizes: Shape| {
            sizes.0.swap(0, src.rank() - 1);
            sizes
        };
        ensure!(
            (2..=4).contains(&src.rank())
                && axes.is_none_or(|axes| *axes == swapped((0..src.rank() as i64).collect())),
            "it takes 2, 3 or 4 dimensions, with `axes` (1, 0), (2, 1, 0) or (3, 1, 2, 0)"
        );
        let shape = src.shape();
        let wanted = swapped(shape.clone());
        ensure!(
            dst.shape() == wanted,
            "`dst` is {}, but the transpose of {shape} is {wanted}",
            dst.shape()
        );
        if let Some(indices) = vector_of(src) {
            self.check_descriptors(options.descriptors, &[Software])?;
            self.check_gathering_transpose(src, indices)?;
        } else {
            self.check_descriptors(options.descriptors, &[Hardware, Static])?;
        }
        match options.descriptors {
            Static => self.advise("`dge_mode` must be unknown or hwdge here, not none"),
            Hardware => {
                let planes = if shape.len() > 2 {
                    shape[shape.len() - 2]
                } else {
                    1
                };
                ensure!(
                    src.type_size() == 2
                        && TRANSPOSED_ROWS % shape[0] == 0
                        && shape[0] * planes % TRANSPOSED_ROWS == 0,
                    "dge_mode.hwdge transposes 2-byte types, {TRANSPOSED_ROWS} rows at a time, not \
                     {}{shape:?}",
                    src.type_name()
                );
            }
            Unknown | Software => {}
        }
        ensure!(
            !options.skip || !src.is_direct(),
            "oob_mode.skip is only for a source with a run-time index"
        );
        self.transfer_transposed(&dst.reshape(wanted)?, src, options.skip)
    }

    fn check_gathering_transpose(&self, src: &Tensor, indices: &Tensor) -> Result<()> {
        self.needs(Generation::Trn2, "a transpose with `vector_offset`")?;
        ensure!(
            src.type_size() == 2
                && src.rows() % TRANSPOSED_ROWS == 0
                && (src.rank() < 4 || src.shape()[1..3].contains(&1)),
            "with `vector_offset`, `src` needs a 2-byte type, a multiple of 16 rows and, in 4-D, a \
             middle size of 1"
        );
        ensure!(
            indices.rank() == 2
                && indices.dtype == DType::U32
                && indices.rows() % TRANSPOSED_ROWS == 0
                && (indices.elements() == 1 || indices.rows() == 128),
            "`vector_offset` must be uint32 and 2-D, with a multiple of 16 rows, or 128 if it has \
             several columns"
        );
        Ok(())
    }
}

fn vector_of(tensor: &Tensor) -> Option<&Tensor> {
    tensor.index().filter(|_| tensor.has_vector())
}
