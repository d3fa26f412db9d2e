//! Compiling a framework's graph through the cache.

use std::io::Write;
use std::num::NonZeroU16;
use std::{fmt, fs};

use opentrn_tensors::atomic;
use serde::{Deserialize, Serialize};

use super::cache::{Cache, digest};
use crate::portability::RULES;
use crate::settings::{CompilerSettings, Settings};
use crate::{CompileOptions, Compiled, Error, Fault, Model, compile};

/// All that decides a NEFF, and a name for its files.
pub struct Graph<'a> {
    pub name: &'a str,
    pub hlo: &'a [u8],
    pub compiler: CompilerSettings,
    /// How many replicas and partitions there are.
    pub grid: [NonZeroU16; 2],
}

pub struct Built {
    pub neff: Vec<u8>,
    pub model: Model,
    pub notes: Vec<Note>,
    /// The start of its files' names under `OPENTRN_SAVE_NEFFS`.
    pub stem: String,
    pub was_cached: bool,
}

/// One of the compiler's warnings.
#[derive(Serialize, Deserialize)]
pub struct Note {
    /// Its portability rule, if it has one.
    pub rule: Option<String>,
    /// Its text, or what goes below the rule's.
    pub text: String,
    /// The user's file and line; empty and 0 where unknown.
    pub file: String,
    pub line: u32,
}

impl Note {
    pub fn all_of(compiled: &Compiled) -> Vec<Note> {
        let warnings = compiled.warnings.iter().map(|text| Note {
            rule: None,
            text: text.clone(),
            file: String::new(),
            line: 0,
        });
        let notices = compiled.notices.iter().map(|notice| Note {
            rule: Some(notice.rule.id.into()),
            text: notice.place().join("\n"),
            file: notice.source.source_file.clone(),
            line: notice.source.source_line,
        });
        warnings.chain(notices).collect()
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is_broken = |id| self.rule.as_deref() == Some(id);
        match RULES.iter().find(|rule| is_broken(rule.id)) {
            Some(rule) => write!(f, "{rule}\n  {}", self.text.replace('\n', "\n  ")),
            None => f.write_str(&self.text),
        }
    }
}

impl Graph<'_> {
    /// Arguments and results are in C order, and each donor becomes a result if one fits.
    pub fn build(&self, settings: &Settings) -> Result<Built, Error> {
        let how = format!("{:?} {:?}", self.compiler, self.grid);
        let source = digest(&[self.hlo, how.as_bytes()]);
        let stem = file_stem(self.name, &source);
        // A graph that does not compile is the one most worth having.
        save(settings, &format!("{stem}.hlo"), self.hlo)?;

        // A NEFF that has notes is found only by way of them, so that no process misses a warning.
        let key = |notes: &[u8]| Cache::key(&[b"graph", source.as_bytes(), notes]);
        let cache = Cache::of(settings);
        let found = || {
            let json = cache.find_bytes(&key(b"")).unwrap_or_default();
            let (neff, model) = cache.find_neff(&key(&json))?;
            let notes = serde_json::from_slice(&json).unwrap_or_default();
            Some((neff, model, notes))
        };
        let found = found();
        let was_cached = found.is_some();
        let (neff, model, notes) = match found {
            Some(found) => found,
            None => {
                let compiled = compile(self.hlo, &self.options())?;
                let model = Model::from_bytes(&compiled.neff)?;
                let notes = Note::all_of(&compiled);
                // The key would not change with an operator's library.
                if !compiled.has_read_files {
                    let mut json = Vec::new();
                    if !notes.is_empty() {
                        json = serde_json::to_vec(&notes).map_err(Error::internal)?;
                        cache.store_bytes(&key(b""), &json);
                    }
                    cache.store_neff(&key(&json), &compiled.neff);
                }
                (compiled.neff, model, notes)
            }
        };
        save(settings, &format!("{stem}.neff"), &neff)?;
        Ok(Built {
            neff,
            model,
            notes,
            stem,
            was_cached,
        })
    }

    fn options<'a>(&self) -> CompileOptions<'a> {
        CompileOptions {
            grid: Some(self.grid),
            on_arrays: true,
            ..self.compiler.options()
        }
    }
}

/// A user's name for a graph or a kernel, made safe for a file, and the start of a digest.
pub fn file_stem(name: &str, digest: &str) -> String {
    let mut stem = String::new();
    let mut was_replaced = false;
    for letter in name.chars() {
        let is_kept = letter.is_ascii_alphanumeric() || letter == '_';
        if is_kept || !was_replaced {
            stem.push(if is_kept { letter } else { '_' });
        }
        was_replaced = !is_kept;
    }
    format!("{stem:.80}-{digest:.12}")
}

/// Writes a file under `OPENTRN_SAVE_NEFFS`, if that is set.
pub fn save(settings: &Settings, name: &str, content: &[u8]) -> Result<(), Error> {
    let Some(folder) = &settings.save_neffs else {
        return Ok(());
    };
    fs::create_dir_all(folder).map_err(|cause| {
        let message = format!("OPENTRN_SAVE_NEFFS: {folder:?} cannot be written: {cause}");
        Error::new(Fault::Input, message)
    })?;
    let path = folder.join(name);
    atomic::check_file(&path, &[])?;
    Ok(atomic::write_file(&path, |file| file.write_all(content))?)
}
