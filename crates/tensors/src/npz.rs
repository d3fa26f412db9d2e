//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::io::{self, Cursor, Seek, SeekFrom, Write};

use bytes::Bytes;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::{Stored, View, npy};

pub fn open(file: &Bytes) -> Result<Vec<Stored>, String> {
    let damaged =
        |error| format!("the file is truncated or corrupted ({error}); save or copy it again");
    let mut archive = ZipArchive::new(Cursor::new(&file[..])).map_err(damaged)?;
    if archive.file_names().any(|name| name.ends_with("/data.pkl")) {
        return Err(crate::PICKLED.to_owned());
    }
    let mut tensors = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(damaged)?;
        let full_name = member.name();
        // macOS adds these when it zips a folder.
        if member.is_dir() || full_name.starts_with("__MACOSX/") || full_name.ends_with(".DS_Store")
        {
            continue;
        }
        let stored = || {
            let name = full_name
                .strip_suffix(".npy")
                .ok_or("it is not an .npy file; save with numpy.savez")?;
            let deflated = member.compression() == CompressionMethod::DEFLATE;
            if member.encrypted() || !(deflated || member.compression() == CompressionMethod::STORE)
            {
                return Err("it is encrypted or packed in a way that NumPy does not use".to_owned());
            }
            let rest = file.get(member.data_start() as usize..);
            let packed = rest
                .and_then(|rest| rest.get(..member.compressed_size() as usize))
                .ok_or("it is truncated")?;
            Stored::zipped_npy(
                name.to_owned(),
                file.slice_ref(packed),
                deflated,
                member.crc32(),
            )
        };
        tensors.push(stored().map_err(|cause| format!("member {full_name:?}: {cause}"))?);
    }
    Ok(tensors)
}

/// NumPy needs the name unchanged, so one that would lead an unzipper astray cannot be stored.
pub fn check_name(name: &str) -> Result<(), String> {
    if name.starts_with('/')
        || name.contains(['\0', '\\'])
        || name.split('/').any(|part| part == "..")
    {
        return Err(format!(
            "an .npz file cannot safely hold a tensor named {name:?}; use .safetensors or a folder"
        ));
    }
    Ok(())
}

/// Keeps the first error to itself, because a `ZipWriter` that meets one prints it to standard
/// error.
struct Quiet<W> {
    sink: io::Result<W>,
    position: u64,
}

impl<W> Quiet<W> {
    fn attempt<T>(&mut self, action: impl FnOnce(&mut W) -> io::Result<T>) -> Option<T> {
        action(self.sink.as_mut().ok()?)
            .map_err(|error| self.sink = Err(error))
            .ok()
    }
}

impl<W: Write> Write for Quiet<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|sink| sink.write_all(bytes));
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for Quiet<W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let intended = if let SeekFrom::Start(position) = to {
            position
        } else {
            self.position
        };
        self.position = self.attempt(|sink| sink.seek(to)).unwrap_or(intended);
        Ok(self.position)
    }
}

pub fn write(sink: &mut (impl Write + Seek), tensors: &[View]) -> io::Result<()> {
    let mut archive = ZipWriter::new(Quiet {
        sink: Ok(sink),
        position: 0,
    });
    for tensor in tensors {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::STORE)
            .large_file(true);
        archive.start_file(format!("{}.npy", tensor.name), options)?;
        npy::write(&mut archive, tensor)?;
    }
    archive.finish()?.sink.map(drop)
}
