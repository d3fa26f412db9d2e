//! Files as editors save them, and the files that a program names.

use std::borrow::Cow;
use std::path::{Component, Path, PathBuf};

use opentrn_neff::Bytes;
use opentrn_tensors::text::decode;

use crate::syntax::{Outcome, unquoted};

/// All of a program's text together; the largest vendor program that we know takes under 30 MB.
const MAX_TEXT_BYTES: usize = 1 << 30;

/// The lines that say something, numbered from 1, without comments or surrounding space.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(text.lines().map(without_comment))
        .filter(|(_, line)| !line.is_empty())
}

fn without_comment(line: &str) -> &str {
    let comment = line
        .contains('#')
        .then(|| unquoted(line).find(|&(_, letter)| letter == '#'))
        .flatten();
    line[..comment.map_or(line.len(), |(at, _)| at)].trim()
}

#[derive(Default)]
pub struct Files {
    /// `None` for text that came from no file.
    folder: Option<PathBuf>,
    pub read: Vec<PathBuf>,
    text_bytes: usize,
}

impl Files {
    pub fn beside(main: &Path) -> Files {
        Files {
            folder: main.parent().map(Path::to_owned),
            read: vec![main.to_owned()],
            text_bytes: 0,
        }
    }

    pub fn path(&self, name: &str) -> Outcome<PathBuf> {
        let folder = self
            .folder
            .as_ref()
            .ok_or("only a program that is read from a file can name other files")?;
        if !Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(format!(
                "{name:?} is outside the program's folder; copy the file into it"
            ));
        }
        Ok(folder.join(name))
    }

    pub fn bytes(&mut self, name: &str) -> Outcome<Bytes> {
        let path = self.path(name)?;
        let bytes = opentrn_tensors::map(&path).map_err(|error| error.to_string());
        self.read.push(path);
        bytes
    }

    /// Decodes `file`, and counts it against the limit.
    pub fn text<'a>(&mut self, file: &'a [u8]) -> Outcome<Cow<'a, str>> {
        self.text_bytes += file.len();
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(format!(
                "the program's text is past the limit of {} GiB",
                MAX_TEXT_BYTES >> 30
            ));
        }
        Ok(decode(file))
    }
}
