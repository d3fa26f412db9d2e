//! Converting a tensor's elements from one type to another, with no model.

use opentrn_isa::Dtype;
use opentrn_num::simd::{Level, Simd};
use opentrn_num::{Element, Lane};
use opentrn_runtime::Rounding;

use crate::handles::Handle;
use crate::session::Session;
use crate::status::{Result, Status, ensure, unsupported};
use crate::storage::Span;
use crate::tensor::{Tensor, Transfer};

/// Elements at a time, so that their wide form stays in the first cache. The number is a guess.
const BLOCK: usize = 1024;

/// `nrt_compute_tensor_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operand {
    tensor: Handle<Tensor>,
    first_element: usize,
    dtype: u32,
}

/// A conversion whose bounds have been checked.
pub struct Cast {
    pub bytes: Transfer,
    from: Element,
    to: Element,
}

impl Session {
    /// What an `nrt_dtype_t` is on this chip.
    pub fn element(&self, dtype: u32) -> Result<Element> {
        let known = Dtype::ALL.iter().find(|known| **known as u32 == dtype);
        let element = known.and_then(|known| known.element(self.chip()));
        element.ok_or_else(|| Status::Invalid.because(format_args!("{dtype} is no nrt_dtype_t")))
    }
}

impl Operand {
    fn span(self, element: Element, count: usize) -> Result<Span> {
        let [offset, length] =
            [self.first_element, count].map(|elements| elements.saturating_mul(element.bytes()));
        self.tensor.get()?.part(offset, length)
    }
}

impl Cast {
    pub fn new(session: &Session, source: Operand, target: Operand, count: usize) -> Result<Cast> {
        let from = session.element(source.dtype)?;
        let to = session.element(target.dtype)?;
        if !from.is_float() || !to.is_float() {
            return unsupported("a cast from or to integers");
        } else if !matches!(session.settings.rounding, Rounding::NearestEven) {
            return unsupported("a cast under stochastic rounding");
        }
        let bytes = Transfer::between(source.span(from, count)?, target.span(to, count)?)?;
        let [read, written] = [&bytes.from, &bytes.to]
            .map(|span| span.address().addr()..span.address().addr() + span.len());
        ensure!(
            read.end <= written.start || written.end <= read.start,
            Invalid,
            "the source and the target overlap"
        );
        Ok(Cast { bytes, from, to })
    }

    /// Rounds to nearest even.
    pub fn run(&self) {
        let simd = Simd::new(Level::detect()).unwrap_or(Simd::PORTABLE);
        let mut wide = [0.0; BLOCK];
        self.bytes.from.read(|source| {
            self.bytes.to.write(|target| {
                let sources = source.chunks(BLOCK * self.from.bytes());
                for (source, target) in sources.zip(target.chunks_mut(BLOCK * self.to.bytes())) {
                    let wide = &mut wide[..source.len() / self.from.bytes()];
                    f32::widen(simd, self.from, source, wide);
                    f32::narrow(simd, self.to, wide, target);
                }
            });
        });
    }
}
