//! A tensor in a file. Its data is read on request, so a caller can refuse a wrong shape before
//! paying for it.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use flate2::bufread::DeflateDecoder;

use crate::dtype::numpy_kind;
use crate::{Buffer, DType, npy};

/// More than any header that NumPy agrees to read.
const MAX_NPY_HEADER: u64 = 16 << 10;

pub struct Stored {
    pub name: String,
    /// The file that holds it.
    pub file: Arc<Path>,
    layout: npy::Header,
    /// What `layout` describes, once inflated.
    bytes: Bytes,
    deflated: bool,
    checksum: Option<u32>,
    refusal: Option<String>,
}

impl Stored {
    fn new(name: String, layout: npy::Header, bytes: Bytes) -> Stored {
        Stored {
            name,
            file: Path::new("").into(),
            layout,
            bytes,
            deflated: false,
            checksum: None,
            refusal: None,
        }
    }

    /// Little-endian data in C order, of the length that the shape implies.
    pub(crate) fn plain(name: String, dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Stored {
        let layout = npy::Header {
            dtype: Some(dtype),
            element_size: dtype.size(),
            shape,
            big_endian: false,
            fortran_order: false,
            length: 0,
            data_length: bytes.len(),
        };
        Stored::new(name, layout, bytes)
    }

    /// A tensor that cannot be read, which is no fault of the file unless a program wants it.
    pub(crate) fn refused(name: String, cause: String) -> Stored {
        Stored {
            refusal: Some(cause),
            ..Stored::plain(name, DType::U8, vec![0], Bytes::new())
        }
    }

    pub(crate) fn npy(name: String, bytes: Bytes) -> Stored {
        match npy::Header::parse(&bytes) {
            Ok(layout) => Stored::new(name, layout, bytes),
            Err(cause) => Stored::refused(name, cause),
        }
    }

    pub(crate) fn zipped_npy(
        name: String,
        bytes: Bytes,
        deflated: bool,
        checksum: u32,
    ) -> Result<Stored, String> {
        let mut start = bytes.clone();
        if deflated {
            let mut inflated = Vec::new();
            DeflateDecoder::new(&bytes[..])
                .take(MAX_NPY_HEADER)
                .read_to_end(&mut inflated)
                .map_err(corrupted)?;
            start = inflated.into();
        }
        Ok(Stored {
            bytes,
            deflated,
            checksum: Some(checksum),
            ..Stored::npy(name, start)
        })
    }

    pub(crate) fn in_file(self, file: &Arc<Path>) -> Stored {
        Stored {
            file: file.clone(),
            ..self
        }
    }

    /// Why it cannot be read, if its header already tells. Its type and shape then mean nothing.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    /// `None` for raw bytes, which is how NumPy saves bfloat16 and the fp8 types.
    pub fn dtype(&self) -> Option<DType> {
        self.layout.dtype
    }

    pub fn element_size(&self) -> usize {
        self.layout.element_size
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Whether the data can be taken for `dtype` as it is.
    pub fn holds(&self, dtype: DType) -> bool {
        match self.dtype() {
            Some(own) => own == dtype || (own, dtype) == (DType::F32, DType::F32r),
            None => numpy_kind(dtype) == 'V' && dtype.size() == self.element_size(),
        }
    }

    /// The elements, little-endian and in C order. They are copied only if the file stores them
    /// otherwise.
    pub fn data(&self) -> Result<Bytes, String> {
        if let Some(cause) = &self.refusal {
            return Err(cause.clone());
        }
        let mut file = self.bytes.clone();
        if self.deflated {
            let mut inflated =
                Buffer::zeroed(self.layout.length.saturating_add(self.layout.data_length))
                    .map_err(|error| format!("it does not fit in memory: {error}"))?;
            DeflateDecoder::new(&self.bytes[..])
                .read_exact(&mut inflated)
                .map_err(corrupted)?;
            file = inflated.into();
        }
        if let Some(checksum) = self.checksum {
            let mut crc = flate2::Crc::new();
            crc.update(&file);
            if crc.sum() != checksum {
                return Err(corrupted("its checksum is wrong"));
            }
        }
        self.layout.data(&file)
    }
}

fn corrupted(cause: impl std::fmt::Display) -> String {
    format!("it is corrupted ({cause}); save or copy the file again")
}
