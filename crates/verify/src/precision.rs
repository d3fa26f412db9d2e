//! How close to the graph's results a sound NEFF comes.

use opentrn_hlo::eval::evaluate_on_ranks;
use opentrn_hlo::{Computation, ElementType, Literal, Module, Op as HloOp};
use opentrn_isa::{Dtype, Engine, Op, decode_stream};
use opentrn_neff::Neff;
use opentrn_runtime::{AutoCast, Error};

use crate::coarse::Coarseness;
use crate::compare::Errors;

/// Ten times the error of the least accurate activation table.
const FP32_TOLERANCE: f64 = 1e-3;
/// In units of the last place of the graph's narrowest float, fp8 apart. The number is a guess.
const ROUNDINGS: f64 = 2.0;
/// A compiler rounds at other places than the evaluator does, so its error is only of the same
/// order. The number is a guess.
const MARGIN: f64 = 3.0;
/// One element's error, in units of the tolerance that comes from the types, which is itself a
/// bound on a rounding. The number is a guess.
const WORST_OF_TYPES: f64 = 2.0;
/// The same for `--tolerance`, which may be just above the L2 error: the largest of 10^9 normal
/// errors is 6 of their deviations, and `typical` may be a third of the root mean square.
const WORST_OF_GIVEN: f64 = 20.0;

pub struct Precision {
    /// `None` for a NEFF that opentrn did not compile from HLO.
    pub auto_cast: Option<AutoCast>,
    given: Option<f64>,
    /// For floats, from the types in use.
    least: f64,
    narrow_products: bool,
}

impl Precision {
    pub fn of(neff: &Neff, module: &Module, given: Option<f64>) -> Precision {
        let mark = opentrn_runtime::auto_cast_of(&neff.origin.compiler);
        let auto_cast = mark.and_then(AutoCast::from_name);
        let instructions = || {
            module
                .computations
                .iter()
                .flat_map(|computation| &computation.instructions)
        };
        let has_products = module.computations.iter().any(has_wide_products);
        let narrow =
            auto_cast.map_or_else(|| has_narrow_matmul(neff), |mode| mode != AutoCast::None);
        let elements = instructions()
            .flat_map(|each| each.shape.leaves())
            .map(|array| array.element);
        let cast = (auto_cast == Some(AutoCast::All)).then_some(ElementType::Bf16);
        // The chips' modes for fp8 and MX round sums of products to an f16's 11 bits.
        let has_narrow_dots = elements.clone().any(|element| element.is_small_float())
            && instructions().any(|each| matches!(each.op, HloOp::Dot(_) | HloOp::Convolution(_)));
        let last_places = elements
            .chain(cast)
            .chain(has_narrow_dots.then_some(ElementType::F16))
            .filter(|element| element.is_float() && element.bytes() > 1)
            .map(last_place);
        // The vendor's compiler also rounds what it only transposes.
        let least = if narrow {
            last_place(ElementType::Bf16)
        } else {
            FP32_TOLERANCE
        };
        let least = last_places.fold(least, |least, place| least.max(ROUNDINGS * place));
        Precision {
            auto_cast,
            given,
            least,
            narrow_products: narrow && has_products,
        }
    }

    /// For ranks that run different programs.
    pub fn loosest(self, other: Precision) -> Precision {
        let narrow_products = self.narrow_products || other.narrow_products;
        Precision {
            least: self.least.max(other.least),
            narrow_products,
            ..self
        }
    }

    pub fn is_given(&self) -> bool {
        self.given.is_some()
    }

    /// For an output of this type, where the graph may magnify rounding to `drift`.
    pub fn limits(&self, element: ElementType, drift: Errors) -> Errors {
        let (overall, worst) = match self.given {
            _ if !element.is_float() => (0.0, 0.0),
            Some(given) => (given, WORST_OF_GIVEN * given),
            None => {
                let least = self.least.max(last_place(element));
                (least, WORST_OF_TYPES * least)
            }
        };
        Errors {
            overall: overall + MARGIN * drift.overall,
            element: worst + MARGIN * drift.element,
        }
    }

    /// Each rank's outputs where the graph rounds worse than the NEFF should, and by `extra` bits
    /// more.
    pub fn evaluate_coarsely(
        &self,
        graphs: &[(&Module, &[Literal])],
        extra: u32,
    ) -> Result<Vec<Vec<Literal>>, Error> {
        let coarseness = Coarseness {
            narrow_all: self.auto_cast == Some(AutoCast::All),
            extra,
        };
        let modules = Vec::from_iter(
            graphs
                .iter()
                .map(|(module, _)| coarseness.applied_to(module)),
        );
        let coarse = Vec::from_iter(
            modules
                .iter()
                .zip(graphs)
                .map(|(module, &(_, arguments))| (module, arguments)),
        );
        Ok(evaluate_on_ranks(&coarse, self.narrow_products)?)
    }
}

/// Whether rounding the operands of products to bf16 would change any.
fn has_wide_products(computation: &Computation) -> bool {
    let products = computation
        .instructions
        .iter()
        .filter(|each| matches!(each.op, HloOp::Dot(_) | HloOp::Convolution(_)));
    let mut operands = products.flat_map(|product| &product.operands);
    operands.any(|&id| {
        matches!(
            computation[id].array().element,
            ElementType::F32 | ElementType::F64
        )
    })
}

fn last_place(element: ElementType) -> f64 {
    0.5f64.powi(element.mantissa_bits() as i32)
}

fn has_narrow_matmul(neff: &Neff) -> bool {
    let mut instructions = neff
        .cores
        .iter()
        .flat_map(|core| decode_stream(&core.streams[Engine::Pe as usize]).flatten());
    instructions.any(|each| match each.op {
        Op::Matmul(matmul) => !matches!(matmul.dtype, Dtype::F32 | Dtype::U8),
        _ => false,
    })
}
