//! The checks of operands, for the instructions that are written in Python. Each takes its operands
//! by keyword, under the names that its message gives them.

use opentrn_nki::check::{self, Operands};
use opentrn_nki::types::DType;
use opentrn_nki::{Result, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use smallvec::SmallVec;

use super::convert::{self, Any, as_tensor, engine_named, tensor, tile};
use super::tensor::NkiTensor;
use super::trace::consulting;
use super::{Outcome, add_functions};

type Keywords<'a, 'py> = &'a Bound<'py, PyDict>;

/// What becomes of an operand that is no tensor.
#[derive(Clone, Copy)]
enum Others {
    NoTensor,
    NoTile,
    Skipped,
}

fn checked(
    keywords: Option<Keywords>,
    others: Others,
    check: impl FnOnce(Operands) -> Result<()>,
) -> Outcome<()> {
    let given: SmallVec<[_; 4]> = keywords.into_iter().flatten().collect();
    let mut operands = SmallVec::<[(&str, &Tensor); 4]>::new();
    for (name, value) in &given {
        let name = name.cast::<PyString>().map_err(PyErr::from)?.to_str()?;
        let operand = match others {
            Others::NoTensor => Some(tensor(name, value)?),
            Others::NoTile => Some(tile(name, value)?),
            Others::Skipped => as_tensor(value),
        };
        operands.extend(operand.map(|operand| (name, operand)));
    }
    Ok(check(&operands)?)
}

fn dtypes(given: &Bound<PyTuple>) -> Outcome<SmallVec<[DType; 8]>> {
    given.iter().map(|dtype| convert::dtype(&dtype)).collect()
}

/// The checks that take nothing but operands: `Python's name: the check, what others are`.
macro_rules! plain_checks {
    ($($name:ident: $check:ident, $others:ident;)*) => {
        $(
            #[pyfunction]
            #[pyo3(signature = (**operands))]
            fn $name(operands: Option<Keywords>) -> Outcome<()> {
                checked(operands, Others::$others, check::$check)
            }
        )*

        fn register_plain(module: &Bound<PyModule>) -> PyResult<()> {
            add_functions!(module: $($name),*);
            Ok(())
        }
    };
}

plain_checks! {
    tensors: not_empty, NoTensor;
    in_hbm: in_hbm, NoTensor;
    within_reach_of_dma: within_reach_of_dma, NoTensor;
    on_chip: on_chip, NoTile;
    on_gpsimd: on_gpsimd, NoTile;
    elementwise: elementwise, NoTile;
    not_both_in_psum: not_both_in_psum, NoTile;
    same_partitions: same_partitions, NoTile;
    same_dtype: same_dtype, NoTensor;
    not_listed: not_listed, NoTile;
    integers: integers, Skipped;
    floats: floats, Skipped;
    bitwise: bitwise, NoTile;
}

#[pyfunction]
#[pyo3(signature = (why, /, **operands))]
fn in_sbuf(why: &str, operands: Option<Keywords>) -> Outcome<()> {
    checked(operands, Others::NoTile, |operands| {
        check::in_sbuf(why, operands)
    })
}

#[pyfunction]
#[pyo3(signature = (allowed, /, **operands))]
fn typed(allowed: &Bound<PyTuple>, operands: Option<Keywords>) -> Outcome<()> {
    let allowed = dtypes(allowed)?;
    checked(operands, Others::NoTensor, |operands| {
        check::typed(&allowed, operands)
    })
}

#[pyfunction]
#[pyo3(signature = (refused, /, **operands))]
fn not_typed(refused: &Bound<PyTuple>, operands: Option<Keywords>) -> Outcome<()> {
    let refused = dtypes(refused)?;
    checked(operands, Others::Skipped, |operands| {
        check::not_typed(&refused, operands)
    })
}

#[pyfunction]
#[pyo3(signature = (most, /, **operands))]
fn within_rank(most: usize, operands: Option<Keywords>) -> Outcome<()> {
    checked(operands, Others::NoTensor, |operands| {
        check::within_rank(most, operands)
    })
}

#[pyfunction]
#[pyo3(signature = (dst, engine, /, **sources))]
fn check_indirect(dst: &NkiTensor, engine: &str, sources: Option<Keywords>) -> Outcome<()> {
    let engine = engine_named(engine);
    checked(sources, Others::NoTile, |sources| {
        check::lists(&dst.tensor, engine, sources)
    })
}

#[pyfunction]
fn column(name: &str, value: Any, like: &NkiTensor) -> Outcome<()> {
    Ok(check::column(name, tile(name, value)?, &like.tensor)?)
}

#[pyfunction]
fn same_size(dst: &NkiTensor, src: &NkiTensor) -> Outcome<()> {
    Ok(check::same_size(&dst.tensor, &src.tensor)?)
}

#[pyfunction]
#[pyo3(signature = (*operands))]
fn numeric(py: Python, operands: Vec<Bound<NkiTensor>>) -> Outcome<()> {
    let operands = Vec::from_iter(operands.iter().map(|each| &each.get().tensor));
    consulting(py, |trace| trace.numeric(&operands))
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    add_functions!(module: in_sbuf, typed, not_typed, within_rank, check_indirect, column, same_size, numeric);
    register_plain(module)
}
