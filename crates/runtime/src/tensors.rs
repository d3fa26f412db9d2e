//! A model's inputs or outputs, with their data.

use std::fmt;
use std::path::Path;

use bytes::Bytes;
use opentrn_tensors::{Buffer, View};

use crate::{Error, Fault, TensorSpec, random};

/// Data for each of a list of [`TensorSpec`]s: little-endian, in C order. Cloning shares the data.
#[derive(Clone)]
pub struct Tensors {
    specs: Vec<TensorSpec>,
    data: Vec<Bytes>,
}

/// Leaves out the data.
impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tensors")
            .field("specs", &self.specs)
            .finish_non_exhaustive()
    }
}

impl Tensors {
    /// Takes the data of each tensor, in the order of `specs`.
    pub fn new(specs: &[TensorSpec], data: Vec<Vec<u8>>) -> Result<Tensors, Error> {
        crate::model::check_lengths("tensor", specs, data.iter().map(Vec::len), |_| false)?;
        Ok(Tensors::from_parts(
            specs,
            data.into_iter().map(Bytes::from).collect(),
        ))
    }

    /// Reads a `.safetensors`, `.npz` or `.npy` file, a folder of `.npy` files, or a sharded
    /// checkpoint's folder or index. It must hold all these tensors, and may hold more. Large files
    /// are mapped, and must not be changed while the result lives.
    pub fn read(path: impl AsRef<Path>, specs: &[TensorSpec]) -> Result<Tensors, Error> {
        Ok(Tensors::read_all(&[path.as_ref()], specs)?.0)
    }

    /// Random data: floats are in (0, 1), and integers are 0 or 1 so that indices stay in range.
    /// The same seed gives the same data on every machine.
    pub fn random(specs: &[TensorSpec], seed: u64) -> Result<Tensors, Error> {
        let data = specs.iter().zip(0..).map(|(spec, position)| {
            let mut buffer = allocate(spec)?;
            random::fill(&mut buffer, spec.dtype, seed, position);
            Ok(buffer.into())
        });
        Ok(Tensors::from_parts(
            specs,
            data.collect::<Result<_, Error>>()?,
        ))
    }

    /// For opentrn's own crates, which pass data of the right sizes; no stability promise.
    #[doc(hidden)]
    pub fn from_parts(specs: &[TensorSpec], data: Vec<Bytes>) -> Tensors {
        Tensors {
            specs: specs.to_vec(),
            data,
        }
    }

    pub(crate) fn specs(&self) -> &[TensorSpec] {
        &self.specs
    }

    /// In the order of the specs that they were made for.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&TensorSpec, &[u8])> {
        self.specs
            .iter()
            .zip(self.data.iter().map(|data| &data[..]))
    }

    /// The data of the tensor with this name.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter()
            .find(|(spec, _)| spec.name == name)
            .map(|(_, data)| data)
    }

    /// Writes `.safetensors`, `.npz` or `.npy` as the name ends, or else a folder of `.npy` files.
    /// A failure leaves no partial file.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let views = self.iter().map(|(spec, data)| View {
            name: &spec.name,
            dtype: spec.dtype,
            shape: &spec.shape,
            data,
        });
        Ok(opentrn_tensors::write(
            path.as_ref(),
            &views.collect::<Vec<_>>(),
        )?)
    }
}

pub(crate) fn allocate(spec: &TensorSpec) -> Result<Buffer, Error> {
    Buffer::zeroed(spec.bytes()).map_err(|error| no_room(spec, error))
}

pub(crate) fn no_room(spec: &TensorSpec, error: std::io::Error) -> Error {
    let message = format!(
        "this machine has no room for the {} bytes of tensor {:?}: {error}",
        spec.bytes(),
        spec.name
    );
    Error::new(Fault::Input, message)
}
