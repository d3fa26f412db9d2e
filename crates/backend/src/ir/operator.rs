//! A custom operator, with the types and shapes that it is called on.

use std::fmt::{self, Formatter};

use opentrn_xtensa::{Call, Kernels, Library};

use super::text::Field;
use super::{Bytes, Dtype};

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Operator {
    pub(crate) name: String,
    pub(crate) library: Bytes,
    pub(crate) cores: u32,
    /// If the library is for trn3, the bytes of its code and of its data.
    pub(crate) kernel_sizes: Option<[u32; 2]>,
    /// Outputs, then inputs. A shape has at least one dimension.
    pub(crate) tensors: Vec<(Dtype, Vec<u32>)>,
}

impl Operator {
    /// Admits the library, and checks that a call can describe these tensors.
    pub fn new(
        name: &str,
        library: Bytes,
        tensors: Vec<(Dtype, Vec<u32>)>,
    ) -> Result<Operator, String> {
        let refused = |why| format!("the library is refused: {why}");
        let loaded = Library::load(&library).map_err(refused)?;
        loaded.find(name).map_err(refused)?;
        let cores = loaded.cores() as u32;
        let kernel_sizes = loaded.is_for_trn3().then(|| {
            let kernels = Kernels::parse(&library)?;
            kernels.find(name).map(|_| kernels.sizes())
        });
        let kernel_sizes = kernel_sizes.transpose().map_err(refused)?;
        let most = Call::MAX_TENSORS.min(u8::MAX.into());
        if tensors.len() > most {
            return Err(format!(
                "an operator takes at most {most} tensors, not {}",
                tensors.len()
            ));
        }
        let scalar_as_vector = |(dtype, shape): (Dtype, Vec<u32>)| {
            (dtype, if shape.is_empty() { vec![1] } else { shape })
        };
        let tensors: Vec<_> = tensors.into_iter().map(scalar_as_vector).collect();
        for (_, shape) in &tensors {
            let count = shape
                .iter()
                .try_fold(1u32, |count, &size| count.checked_mul(size));
            if count.is_none() || shape.len() > if is_short(shape) { 8 } else { 4 } {
                let rule =
                    "8 dimensions of up to 65,535, or 4 of any size, and under 2^32 elements";
                return Err(format!(
                    "an operator's tensor has at most {rule}; {shape:?} does not fit"
                ));
            }
        }
        Ok(Operator {
            name: name.into(),
            library,
            cores,
            kernel_sizes,
            tensors,
        })
    }

    pub fn tensors(&self) -> &[(Dtype, Vec<u32>)] {
        &self.tensors
    }
}

/// Whether each dimension fits 16 bits.
pub(crate) fn is_short(shape: &[u32]) -> bool {
    shape.iter().all(|&size| size <= u16::MAX.into())
}

/// `name:f32.3x4:i32.5:LIBRARY`, with the library's bytes in hexadecimal.
impl fmt::Display for Operator {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.name)?;
        for (dtype, shape) in &self.tensors {
            write!(
                f,
                ":{dtype}.{}",
                shape
                    .iter()
                    .map(u32::to_string)
                    .collect::<Vec<_>>()
                    .join("x")
            )?;
        }
        write!(f, ":{:x}", self.library)
    }
}

impl std::str::FromStr for Operator {
    type Err = String;

    fn from_str(text: &str) -> Result<Operator, String> {
        let [name, ref tensors @ .., hex] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err("expected an operator such as name:f32.3x4:i32.5:LIBRARY".into());
        };
        let tensor = |text: &&str| {
            let (dtype, shape) = text
                .split_once('.')
                .ok_or_else(|| format!("`{text}` is no tensor such as f32.3x4"))?;
            Ok((
                Field::parse(dtype)?,
                shape
                    .split_terminator('x')
                    .map(Field::parse)
                    .collect::<Result<_, String>>()?,
            ))
        };
        let library = from_hex(hex).ok_or("a library is pairs of hexadecimal digits")?;
        Operator::new(
            name,
            library.into(),
            tensors.iter().map(tensor).collect::<Result<_, String>>()?,
        )
    }
}

impl Field for Box<Operator> {
    fn print(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{self}")
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map(Box::new)
    }
}

pub fn from_hex(hex: &str) -> Option<Vec<u8>> {
    let byte = |at| {
        hex.get(at..at + 2)
            .and_then(|digits| u8::from_str_radix(digits, 16).ok())
    };
    (0..hex.len()).step_by(2).map(byte).collect()
}
