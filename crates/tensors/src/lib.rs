//! Tensor files: safetensors, whole or sharded, npz and folders of npy. Internal: no stability
//! promise.

pub mod atomic;
pub mod draft;
mod dtype;
mod folder;
pub mod heap;
pub mod linux;
mod memory;
pub mod npy;
mod npz;
pub mod poison;
mod reuse;
mod safetensors;
pub mod shards;
mod stored;
pub mod strided;
pub mod text;

use std::path::{Path, PathBuf};

pub use folder::{entries, file_name, has_ending};
pub use memory::{Buffer, LFS_POINTER, is_lfs_pointer, map, map_or_drain};
pub use opentrn_num::DType;
pub use reuse::REUSED_SIZES;
pub use stored::Stored;

const PICKLED: &str = "`torch.save` wrote this, and only Python can read a pickle. For a dict of \
    tensors, convert it with `safetensors.torch.save_file(torch.load(PATH), \"in.safetensors\")`";

/// A file that cannot be read or written, and why.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub cause: String,
}

impl Error {
    pub fn new(path: &Path, cause: impl ToString) -> Error {
        Error {
            path: path.to_owned(),
            cause: cause.to_string(),
        }
    }
}

/// A tensor to write: little-endian, in C order.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
    pub data: &'a [u8],
}

/// Lists the tensors of a file or folder. The format is told from the content, and no data is read
/// yet. Names may repeat.
pub fn open(path: &Path) -> Result<Vec<Stored>, Error> {
    if path.is_dir() {
        return folder::open(path);
    }
    let file = map(path)?;
    if text::is_json(path, &file) {
        shards::open(shards::parse_index(path, &file)?)
    } else {
        parse(path, file)
    }
}

/// The other files that [`open`] reads for a sharded checkpoint.
fn checkpoint_files(path: &Path) -> Vec<PathBuf> {
    let indices = shards::indices(path).unwrap_or_default();
    let shards = if path.is_dir() {
        shards::in_folder(path).ok()
    } else {
        map(path)
            .ok()
            .filter(|file| text::is_json(path, file))
            .and_then(|file| shards::parse_index(path, &file).ok())
    };
    shards
        .into_iter()
        .flatten()
        .map(|shard| shard.path)
        .chain(indices)
        .collect()
}

/// Lists the tensors in `file`, the content of `path`.
pub fn parse(path: &Path, file: bytes::Bytes) -> Result<Vec<Stored>, Error> {
    let tensors = match file[..] {
        [] => Err("the file is empty".to_owned()),
        [0x93, b'N', b'U', b'M', ..] => {
            let tensor = Stored::npy(folder::tensor_name(path), file);
            tensor
                .refusal()
                .map(str::to_owned)
                .map_or(Ok(vec![tensor]), Err)
        }
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => npz::open(&file),
        // How `torch.save` started a file before PyTorch 1.6: a pickle of its magic number.
        [0x80, 2, 0x8a, 10, 0x6c, 0xfc, ..] => Err(PICKLED.to_owned()),
        [_, _, _, _, _, 0, 0, 0, ..] => safetensors::open(&file),
        _ => Err("this is not a .safetensors, .npz or .npy file".to_owned()),
    };
    let shared = path.into();
    Ok(tensors
        .map_err(|cause| Error::new(path, cause))?
        .into_iter()
        .map(|tensor| tensor.in_file(&shared))
        .collect())
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Safetensors,
    Npz,
    Npy,
    Folder,
}

impl Format {
    fn of(path: &Path) -> Result<Format, Error> {
        if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Format::Folder);
        }
        match path
            .extension()
            .map(|ending| ending.to_string_lossy().to_lowercase())
            .as_deref()
        {
            Some("safetensors") => Ok(Format::Safetensors),
            Some("npz") => Ok(Format::Npz),
            Some("npy") => Ok(Format::Npy),
            None => Ok(Format::Folder),
            Some(_) => Err(Error::new(
                path,
                "end the name in .safetensors or .npz, or in / for a folder of .npy files",
            )),
        }
    }
}

/// Says, before the work of making them, whether such tensors could be written there without
/// harming `inputs`.
pub fn check_destination(
    path: &Path,
    tensors: &[(&str, DType)],
    inputs: &[&Path],
) -> Result<(), Error> {
    let format = Format::of(path)?;
    if format == Format::Folder {
        atomic::check_folder(path, inputs)?;
    } else {
        atomic::check_file(path, inputs)?;
    }
    if format == Format::Npy && tensors.len() != 1 {
        let cause = format!(
            "an .npy file holds one tensor, not {}; use .safetensors, .npz or a folder",
            tensors.len()
        );
        return Err(Error::new(path, cause));
    }
    tensors.iter().try_for_each(|&(name, dtype)| match format {
        Format::Safetensors => safetensors::code(name, dtype)
            .map(drop)
            .map_err(|cause| Error::new(path, cause)),
        Format::Npz => npz::check_name(name).map_err(|cause| Error::new(path, cause)),
        Format::Folder if path.is_dir() => {
            atomic::check_file(&path.join(folder::member_name(name)), inputs)
        }
        Format::Folder | Format::Npy => Ok(()),
    })
}

/// Writes in the format that the name asks for. A failure leaves nothing behind.
pub fn write(path: &Path, tensors: &[View]) -> Result<(), Error> {
    check_destination(
        path,
        &tensors
            .iter()
            .map(|tensor| (tensor.name, tensor.dtype))
            .collect::<Vec<_>>(),
        &[],
    )?;
    match Format::of(path)? {
        Format::Safetensors => atomic::write_file(path, |file| safetensors::write(file, tensors)),
        Format::Npz => atomic::write_file(path, |file| npz::write(file, tensors)),
        Format::Npy => atomic::write_file(path, |file| npy::write(file, &tensors[0])),
        Format::Folder => folder::write(path, tensors),
    }
}
