//! `nl.NkiTensor`. Its documentation here is the user's. `_tensor.py` adds Python's operators.

use opentrn_nki::{IndexKind, Indexer, Memory, RunTimeOffset, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyEllipsis, PyInt, PySlice, PyString, PyTuple};

use super::convert::{self, Any, as_tensor, integer, optional, run_time_value, shown};
use super::trace::if_tracing;
use super::{Outcome, names, refusal};

/// A view of SBUF, PSUM or HBM. On the chip, dimension 0 runs over partitions.
#[pyclass(frozen, subclass, dict, weakref, module = "opentrn.nki.language")]
pub struct NkiTensor {
    pub tensor: Tensor,
    name: Option<Py<PyAny>>,
}

impl From<Tensor> for NkiTensor {
    fn from(tensor: Tensor) -> NkiTensor {
        NkiTensor { tensor, name: None }
    }
}

impl NkiTensor {
    pub fn named(tensor: Tensor, name: Any) -> NkiTensor {
        NkiTensor {
            tensor,
            name: Some(name.clone().unbind()).filter(|_| !name.is_none()),
        }
    }

    /// The view that the kernel's call of `method` makes.
    fn derived(
        &self,
        py: Python,
        method: &str,
        make: impl FnOnce(&Tensor) -> Outcome<Tensor>,
    ) -> PyResult<NkiTensor> {
        match make(&self.tensor) {
            Ok(tensor) => Ok(NkiTensor {
                tensor,
                name: self.name.as_ref().map(|name| name.clone_ref(py)),
            }),
            Err(failure) => Err(failure.raised_by(method)),
        }
    }
}

fn dimension(value: Any) -> Outcome<i64> {
    integer(value, "a dimension")
}

fn tile_of_indices<'a>(value: Any<'a, '_>) -> Outcome<&'a Tensor> {
    let refused = || {
        refusal(format!(
            "a run-time index must be a tensor, not {}",
            shown(value)
        ))
    };
    as_tensor(value).ok_or_else(refused)
}

/// A position, or with a `count` the start of `nl.ds`.
fn index_from(indexer: &mut Indexer, start: Any, count: Option<i64>) -> Outcome<()> {
    if !start.is_instance_of::<PyInt>()
        && let Some(index) = run_time_value(start)?
    {
        return Ok(indexer.at_run_time(&index, count)?);
    }
    let start = integer(start, "an index")?;
    Ok(match count {
        Some(count) => indexer.span(start, count),
        None => indexer.at(start),
    }?)
}

/// `following` counts the later parts of the key that take a dimension.
fn index_by(indexer: &mut Indexer, part: Any, following: impl FnOnce() -> usize) -> Outcome<()> {
    let py = part.py();
    if let Ok(slice) = part.cast::<PySlice>() {
        let Ok(range) = slice.indices(indexer.size()? as isize) else {
            return Err(refusal(format!(
                "{} needs integers and a step that is not 0; use nl.ds for a run-time start",
                shown(part)
            )));
        };
        Ok(indexer.slice(
            range.start as i64,
            range.slicelength as i64,
            range.step as i64,
        )?)
    } else if part.get_type_ptr().cast() == names::get(py)?.dynamic_slice.as_ptr() {
        let pair = part.cast::<PyTuple>().map_err(PyErr::from)?;
        let count = integer(&*pair.get_borrowed_item(1)?, "the size")?;
        index_from(indexer, &*pair.get_borrowed_item(0)?, Some(count))
    } else if part.is_none() {
        Ok(indexer.new_axis()?)
    } else if part.is(PyEllipsis::get(py)) {
        indexer.ellipsis(following());
        Ok(())
    } else {
        index_from(indexer, part, None)
    }
}

#[pymethods]
impl NkiTensor {
    /// One that is made in this way has a shape and no memory, so no instruction takes it.
    #[new]
    #[pyo3(signature = (shape, dtype, storage, buffer = None, name = None))]
    fn new(
        shape: Any,
        dtype: Any,
        storage: Any,
        buffer: Option<Any>,
        name: Option<Py<PyAny>>,
    ) -> PyResult<NkiTensor> {
        let _ = storage;
        let describe = || -> Outcome<Tensor> {
            let memory = buffer.map_or(Ok(Memory::Sbuf), convert::memory)?;
            Ok(Tensor::described(
                &convert::shape(shape)?,
                convert::dtype(dtype)?,
                memory,
            )?)
        };
        let tensor = describe().map_err(|failure| failure.raised_by("NkiTensor"))?;
        Ok(NkiTensor { tensor, name })
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.axes().iter().map(|axis| axis.count))
    }

    #[getter]
    fn dtype(&self, py: Python) -> PyResult<Option<&'static Py<PyAny>>> {
        let mut dtypes = names::get(py)?.dtypes.iter();
        Ok(dtypes
            .find(|(_, dtype)| *dtype == self.tensor.dtype())
            .map(|(object, _)| object))
    }

    #[getter]
    fn buffer(&self, py: Python) -> PyResult<&'static Py<PyAny>> {
        Ok(&names::get(py)?.memories[self.tensor.memory() as usize])
    }

    #[getter]
    fn name(&self, py: Python) -> Py<PyAny> {
        match &self.name {
            Some(name) => name.clone_ref(py),
            None => PyString::new(py, "").into_any().unbind(),
        }
    }

    #[getter]
    fn ndim(&self) -> usize {
        self.tensor.rank()
    }

    #[getter]
    fn size(&self) -> i64 {
        self.tensor.size()
    }

    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.strides().iter())
    }

    #[getter]
    fn offset(&self) -> i64 {
        self.tensor.offset()
    }

    fn __repr__(&self) -> String {
        self.tensor.to_string()
    }

    /// The view as `[stride, count]` pairs.
    fn get_pattern(&self) -> Vec<[i64; 2]> {
        self.tensor.pattern()
    }

    /// Whether it covers its storage in row-major order; on the chip, within each partition.
    fn is_contiguous(&self) -> bool {
        self.tensor.is_contiguous()
    }

    /// Whether it has a run-time index.
    fn is_indirect(&self) -> bool {
        !self.tensor.is_direct()
    }

    fn __getitem__(&self, py: Python, key: Any) -> PyResult<NkiTensor> {
        self.derived(py, "indexing", |tensor| {
            let mut indexer = tensor.indexer();
            if let Ok(parts) = key.cast_exact::<PyTuple>() {
                for (position, part) in parts.iter_borrowed().enumerate() {
                    let later = || parts.iter_borrowed().skip(position + 1);
                    index_by(&mut indexer, &part, || {
                        later().filter(|each| !each.is_none()).count()
                    })?;
                }
            } else {
                index_by(&mut indexer, key, || 0)?;
            }
            Ok(indexer.finish()?)
        })
    }

    /// Slices one dimension.
    #[pyo3(signature = (dim, start, end, step = None), text_signature = "($self, dim, start, end, step=1)")]
    fn slice(
        &self,
        py: Python,
        dim: Any,
        start: Any,
        end: Any,
        step: Option<Any>,
    ) -> PyResult<NkiTensor> {
        self.derived(py, "slice", |tensor| {
            let size = |value: Any| integer(value, "a size");
            Ok(tensor.slice(
                dimension(dim)?,
                size(start)?,
                size(end)?,
                step.map_or(Ok(1), size)?,
            )?)
        })
    }

    /// Takes one position of a dimension, by an integer or a run-time value.
    fn select(&self, py: Python, dim: Any, index: Any) -> PyResult<NkiTensor> {
        self.derived(py, "select", |tensor| {
            if index.is_instance_of::<PyInt>() || run_time_value(index)?.is_none() {
                let position = integer(index, "an index")?;
                if position < 0 {
                    return Err(refusal(format!(
                        "the index must not be negative, but is {position}"
                    )));
                }
            }
            let mut indexer = tensor.indexer();
            indexer.skip_to(tensor.dimension(dimension(dim)?, 0)?);
            index_from(&mut indexer, index, None)?;
            Ok(indexer.finish()?)
        })
    }

    /// Takes, for each partition, the row of an HBM tensor that its index names.
    fn vector_select(&self, py: Python, dim: Any, vector_offset: Any) -> PyResult<NkiTensor> {
        self.derived(py, "vector_select", |tensor| {
            let view = tensor.vector_select(dimension(dim)?, tile_of_indices(vector_offset)?)?;
            if tensor.is_recast() {
                if_tracing(py, "vector_select", |trace| {
                    trace.not_portable("recast-select");
                    Ok(())
                })?;
            }
            Ok(view)
        })
    }

    fn _indirect(&self, py: Python, index: Any, num_elem: Any) -> PyResult<NkiTensor> {
        self.derived(py, "indirect", |tensor| {
            let count = optional(num_elem, |count| integer(count, "`num_elem`"))?;
            Ok(tensor.indirect(tile_of_indices(index)?, count)?)
        })
    }

    /// Reorders the dimensions.
    fn permute(&self, py: Python, dims: Any) -> PyResult<NkiTensor> {
        self.derived(py, "permute", |tensor| {
            let dims = dims.try_iter()?.map(|dim| dimension(&dim?));
            Ok(tensor.permute(&dims.collect::<Outcome<_>>()?)?)
        })
    }

    /// Repeats a dimension of size 1.
    fn broadcast(&self, py: Python, dim: Any, size: Any) -> PyResult<NkiTensor> {
        self.derived(py, "broadcast", |tensor| {
            Ok(tensor.broadcast(dimension(dim)?, integer(size, "`size`")?)?)
        })
    }

    /// Inserts a dimension of size 1.
    fn expand_dim(&self, py: Python, dim: Any) -> PyResult<NkiTensor> {
        self.derived(py, "expand_dim", |tensor| {
            Ok(tensor.expand_dim(dimension(dim)?)?)
        })
    }

    /// Removes a dimension of size 1.
    fn squeeze_dim(&self, py: Python, dim: Any) -> PyResult<NkiTensor> {
        self.derived(py, "squeeze_dim", |tensor| {
            Ok(tensor.squeeze_dim(dimension(dim)?)?)
        })
    }

    /// Splits one dimension. One size may be -1.
    fn reshape_dim(&self, py: Python, dim: Any, shape: Any) -> PyResult<NkiTensor> {
        self.derived(py, "reshape_dim", |tensor| {
            Ok(tensor.reshape_dim(dimension(dim)?, convert::shape(shape)?)?)
        })
    }

    /// Merges the dimensions from `start_dim` to `end_dim`, both included.
    fn flatten_dims(&self, py: Python, start_dim: Any, end_dim: Any) -> PyResult<NkiTensor> {
        self.derived(py, "flatten_dims", |tensor| {
            Ok(tensor.flatten_dims(dimension(start_dim)?, dimension(end_dim)?)?)
        })
    }

    /// The same elements in another shape, with no copy.
    fn reshape(&self, py: Python, shape: Any) -> PyResult<NkiTensor> {
        self.derived(py, "reshape", |tensor| {
            Ok(tensor.reshape(convert::shape(shape)?)?)
        })
    }

    /// The same bits as another type. The last dimension changes with the type's size.
    fn view(&self, py: Python, dtype: Any) -> PyResult<NkiTensor> {
        self.derived(
            py,
            "view",
            |tensor| Ok(tensor.view(convert::dtype(dtype)?)?),
        )
    }

    /// A view by `[stride, count]` pairs, which starts `offset` elements after this one.
    #[pyo3(
        signature = (pattern, offset = None, scalar_offset = None, vector_offset = None, indirect_dim = None, dtype = None),
        text_signature = "($self, pattern, offset=None, scalar_offset=None, vector_offset=None, indirect_dim=0, dtype=None)"
    )]
    fn ap<'py>(
        this: &Bound<'py, Self>,
        pattern: Any<'_, 'py>,
        offset: Option<Any<'_, 'py>>,
        scalar_offset: Option<Any>,
        vector_offset: Option<Any>,
        indirect_dim: Option<Any>,
        dtype: Option<Any<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let axes = convert::pattern(pattern);
        if axes.is_err() && convert::has_run_time_values(pattern) {
            let is_indexed = scalar_offset.is_some() || vector_offset.is_some();
            return this.call_method1("_dynamic_ap", (pattern, offset, dtype, is_indexed));
        }
        let view = this.get().derived(py, "ap", |tensor| {
            let axes = axes?;
            let offset = offset.map_or(Ok(0), |offset| integer(offset, "the offset"))?;
            let index = match (scalar_offset, vector_offset) {
                (None, None) => None,
                (None, Some(index)) => Some((IndexKind::Vector, tile_of_indices(index)?.clone())),
                (Some(index), None) => {
                    let message = || {
                        format!(
                            "a run-time index must be a tensor or a register, not {}",
                            shown(index)
                        )
                    };
                    Some((
                        IndexKind::Scalar,
                        run_time_value(index)?.ok_or_else(|| refusal(message()))?,
                    ))
                }
                _ => {
                    return Err(refusal(
                        "`scalar_offset` and `vector_offset` exclude each other",
                    ));
                }
            };
            let dim = indirect_dim.map_or(Ok(0), dimension)?;
            let run_time =
                index
                    .as_ref()
                    .map(|&(kind, ref index)| RunTimeOffset { kind, index, dim });
            let dtype = dtype.map(convert::dtype).transpose()?;
            let (view, advice) = tensor.access_pattern(axes, offset, dtype, run_time)?;
            if let Some(message) = advice {
                if_tracing(py, "ap", |trace| {
                    trace.advise(message);
                    Ok(())
                })?;
            }
            Ok(view)
        })?;
        Ok(Bound::new(py, view)?.into_any())
    }

    #[getter]
    fn _on_chip(&self) -> bool {
        self.tensor.on_chip()
    }

    #[getter]
    fn _elements(&self) -> i64 {
        self.tensor.elements()
    }

    #[getter]
    fn _first_partition(&self) -> i64 {
        self.tensor.first_partition()
    }

    #[getter]
    fn _partitions_left(&self) -> i64 {
        self.tensor.partitions_left()
    }

    #[getter]
    fn _is_listed(&self) -> bool {
        self.tensor.is_listed()
    }

    #[getter]
    fn _has_vector(&self) -> bool {
        self.tensor.has_vector()
    }

    #[getter]
    fn _index(&self) -> Outcome<NkiTensor> {
        let index = self.tensor.index().cloned().map(NkiTensor::from);
        index.ok_or_else(|| pyo3::exceptions::PyAttributeError::new_err("it has no index").into())
    }

    fn _is_same_view(&self, other: &NkiTensor) -> bool {
        self.tensor.is_same_view(&other.tensor)
    }

    fn _as(&self, dtype: Any) -> Outcome<NkiTensor> {
        Ok(self.tensor.recast(convert::dtype(dtype)?)?.into())
    }

    #[pyo3(signature = (loops, moved = 0))]
    fn _with_loops(&self, loops: Vec<(i64, i64)>, moved: i64) -> NkiTensor {
        self.tensor.with_loops(&convert::loops(loops), moved).into()
    }

    fn _backwards(&self) -> NkiTensor {
        self.tensor.backwards().into()
    }

    fn _table(&self) -> NkiTensor {
        self.tensor.table().into()
    }

    fn _reduced_dimensions(&self, axis: Any) -> Outcome<usize> {
        Ok(self
            .tensor
            .reduced_dimensions(&convert::integers(axis, "an axis")?)?)
    }
}
