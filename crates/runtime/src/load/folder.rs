//! Finding the program in a folder: one that `disasm` wrote, a compile cache, or a compiler's
//! working folder.
//!
//! | Written by | Program | Graph |
//! |---|---|---|
//! | the compile cache, in `neuronxcc-VERSION/MODULE_HASH` | `model.neff` | `model.hlo_module.pb` or `model.hlo.pb` |
//! | `torch_neuronx.trace` | `graph.neff` | `model/graph.hlo` |
//! | NxD, in `MODEL/_tp0_bk0` | `model.MODULE_HASH.neff` and `wrapped_neff.hlo` | `model.MODULE_HASH.hlo_module.pb` |

use std::path::{Path, PathBuf};

use opentrn_tensors::{entries, has_ending};

use super::compiled::MetaNeff;
use super::kind::GRAPH_ENDINGS;
use super::{Content, Source, refusal};
use crate::Error;

const WRAPPED: &str = "wrapped_neff.hlo";
const DESCRIPTION: &str = "metaneff.pb";
/// What follows the NEFF's stem in the name of its graph, the likeliest first.
const GRAPH_SUFFIXES: [&str; 5] = [
    ".hlo_module.pb",
    ".hlo.pb",
    ".hlo",
    ".pb",
    ".hlo_module.textproto",
];
/// A cache's programs lie two folders down, and one more where it is kept with a model.
const MAX_DEPTH: usize = 3;
/// Bounds the search in a folder that is no cache, such as a home directory. The number is a guess.
const MAX_FOLDERS: usize = 10_000;
const MAX_LISTED: usize = 10;

fn is_named(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|own| own == name)
}

/// Gzipped or not.
fn is_of_type(path: &Path, ending: &str) -> bool {
    has_ending(path, ending) || has_ending(path, &format!("{ending}.gz"))
}

fn is_graph(path: &Path) -> bool {
    GRAPH_ENDINGS.iter().any(|ending| is_of_type(path, ending))
        && !is_named(path, WRAPPED)
        && !is_named(path, DESCRIPTION)
}

/// The files that could be meant, among those of one folder: only the most finished kind counts.
fn candidates(files: &[PathBuf]) -> Vec<PathBuf> {
    let kinds: [fn(&Path) -> bool; 6] = [
        |path| is_named(path, opentrn_asm::MAIN_FILE),
        |path| has_ending(path, ".neff"),
        |path| has_ending(path, ".neff.gz"),
        |path| is_named(path, WRAPPED),
        |path| is_of_type(path, ".neuron") || is_named(path, "model.pt"),
        is_graph,
    ];
    let mut of_each = kinds.iter().map(|is| {
        files
            .iter()
            .filter(|path| is(path))
            .cloned()
            .collect::<Vec<_>>()
    });
    of_each.find(|found| !found.is_empty()).unwrap_or_default()
}

/// The one program in a folder, or else in the folders below it.
fn only_program(top: &Path) -> Result<PathBuf, Error> {
    let mut found = Vec::new();
    let mut folders = vec![(top.to_owned(), 0)];
    let mut visited = 0;
    while let Some((folder, depth)) = folders
        .get(visited)
        .filter(|_| visited < MAX_FOLDERS)
        .cloned()
    {
        visited += 1;
        let listed = if depth == 0 {
            entries(&folder)?
        } else {
            entries(&folder).unwrap_or_default()
        };
        let (below, files): (Vec<_>, Vec<_>) = listed.into_iter().partition(|path| path.is_dir());
        let own = candidates(&files);
        if own.is_empty() && depth < MAX_DEPTH {
            folders.extend(below.into_iter().map(|path| (path, depth + 1)));
        }
        found.extend(own);
    }
    let cause = match &found[..] {
        _ if visited < folders.len() => {
            format!("it has more than {MAX_FOLDERS} folders; name the program's own")
        }
        [only] => return Ok(only.clone()),
        [] => "there is no NEFF, graph or disassembly in this folder; name the program's file"
            .to_owned(),
        several => {
            let names = several
                .iter()
                .take(MAX_LISTED)
                .map(|path| format!("\n  {}", path.display()));
            format!(
                "it holds {} programs, so name one of them:{}",
                several.len(),
                String::from_iter(names)
            )
        }
    };
    Err(refusal(cause).in_file(top))
}

pub fn program(folder: &Path) -> Result<Source, Error> {
    let mut source = Source::open(&only_program(folder)?)?;
    let Content::Neff(neff) = &mut source.content else {
        return Ok(source);
    };
    let wrapper = source.path.with_file_name(WRAPPED);
    if wrapper != source.path && wrapper.is_file() {
        if let Content::Neff(wrapped) = Source::open(&wrapper)?.content
            && wrapped.file == neff.file
        {
            neff.saved = wrapped.saved;
        }
        source.companions.push(wrapper);
    }
    // Beside NxD's `layout_opt`, a NEFF takes weights in an order of its own, which only a wrapper
    // tells.
    let order_is_unknown =
        neff.saved.is_empty() && source.path.with_file_name("../../layout_opt").exists();
    let description = source.path.with_file_name(DESCRIPTION);
    if description.is_file() && !order_is_unknown {
        let parsed = MetaNeff::parse(&opentrn_tensors::map(&description)?);
        neff.note_keys(&parsed.map_err(|error| error.in_file(&description))?);
        source.companions.push(description);
    }
    Ok(source)
}

/// The graph of a folder's one program, which may be that program itself.
pub fn graph(folder: &Path) -> Result<Option<PathBuf>, Error> {
    let program = only_program(folder)?;
    Ok(if is_graph(&program) {
        Some(program)
    } else {
        graph_beside(&program)
    })
}

/// The graph that is named after `program`, or else the only one beside an only program.
pub fn graph_beside(program: &Path) -> Option<PathBuf> {
    let program = program.is_file().then_some(program)?;
    let folder = program
        .parent()
        .filter(|folder| folder != &Path::new(""))
        .unwrap_or(Path::new("."));
    let stem = program.file_stem()?.to_string_lossy();
    let names = GRAPH_SUFFIXES.iter().flat_map(|suffix| {
        [
            format!("{stem}{suffix}"),
            format!("{stem}{suffix}.gz"),
            format!("model/{stem}{suffix}"),
        ]
    });
    names
        .map(|name| program.with_file_name(name))
        .find(|path| path.is_file() && path != program)
        .or_else(|| {
            let files = entries(folder).ok()?;
            let mut graphs = files.iter().filter(|path| path.is_file() && is_graph(path));
            let graph = graphs
                .next()
                .filter(|graph| graph.file_name() != program.file_name())?;
            (graphs.next().is_none() && candidates(&files).len() == 1).then(|| graph.clone())
        })
}
