//! Admits a core's `ucode_lib` entries, and finds what each function number stands for.

use std::collections::BTreeMap;
use std::sync::Arc;

use opentrn_neff::UcodeLib;
use opentrn_xtensa::{Image, Library, Listing, Refusal};

use super::builtin::Builtin;
use crate::Error;
use crate::error::{Result, ensure, error};

const CUSTOM_CALL_OPCODE: u8 = 0x85;
/// Eight for each of the functions that a call can name.
const MAX_ENTRIES: usize = 8 * 256;

#[derive(Clone)]
pub(crate) struct Function {
    pub name: Arc<str>,
    pub(super) code: Code,
}

#[derive(Clone)]
pub(super) enum Code {
    Builtin(Builtin),
    /// With the operator's number in the library.
    Open(Arc<Library>, usize),
}

/// By the number that a call gives. One that cannot run is refused only if it is called.
#[derive(Default)]
pub(crate) struct Functions(BTreeMap<u32, Result<Function>>);

fn refused(entry: &UcodeLib, refusal: Refusal) -> Error {
    match refusal.unsupported {
        true => error!(
            Unsupported,
            "the GPSIMD library {:?}: {refusal}", entry.library
        ),
        false => error!(
            BadInput,
            "the GPSIMD library {:?} is refused: {refusal}", entry.library
        ),
    }
}

impl Functions {
    pub fn load(entries: &[UcodeLib]) -> Result<Functions> {
        ensure!(
            entries.len() <= MAX_ENTRIES,
            Unsupported,
            "more than {MAX_ENTRIES} GPSIMD libraries"
        );
        let mut open: Vec<(&UcodeLib, Arc<Library>)> = Vec::new();
        let mut holders: BTreeMap<u32, Vec<(&UcodeLib, &str)>> = BTreeMap::new();
        for entry in entries {
            check_manifest(entry)?;
            let image = Image::parse(&entry.elf).map_err(|why| refused(entry, why))?;
            if !image.is_open() {
                image
                    .admit(entry.cpu_id, entry.total_cpus)
                    .map_err(|why| refused(entry, why))?;
            } else if open.iter().all(|(known, _)| known.elf != entry.elf) {
                open.push((
                    entry,
                    Library::load(&entry.elf)
                        .map_err(|why| refused(entry, why))?
                        .into(),
                ));
            }
            for function in entry
                .functions
                .iter()
                .filter(|function| function.opcode == CUSTOM_CALL_OPCODE)
            {
                holders
                    .entry(function.sub_opcode)
                    .or_default()
                    .push((entry, &function.name));
            }
        }
        let mut functions = BTreeMap::new();
        for (number, holders) in holders {
            let (entry, name) = holders[0];
            let library = open
                .iter()
                .find(|(known, _)| known.elf == entry.elf)
                .map(|(_, library)| library);
            check_holders(number, &holders, library.map(Arc::as_ref))?;
            let code = match library {
                Some(library) => Ok(Code::Open(
                    library.clone(),
                    library.find(name).map_err(|why| refused(entry, why))?,
                )),
                None => Builtin::named(name)
                    .filter(|_| entry.is_builtin)
                    .map(Code::Builtin)
                    .ok_or(()),
            };
            let function = code.map(|code| Function {
                name: name.into(),
                code,
            });
            functions.insert(number, function.map_err(|()| vendor_code(entry, name)));
        }
        Ok(Functions(functions))
    }

    pub fn get(&self, number: u8) -> Result<Function> {
        let missing = || {
            Err(error!(
                Illegal,
                "no GPSIMD library of this program has function {number}"
            ))
        };
        self.0
            .get(&number.into())
            .map_or_else(missing, Clone::clone)
    }
}

fn check_manifest(entry: &UcodeLib) -> Result {
    let UcodeLib {
        library,
        cpu_id,
        total_cpus,
        ..
    } = entry;
    let versions = [
        ("firmware", &entry.ulib_to_ucode_version),
        ("instruction set", &entry.ulib_to_isa_version),
    ];
    for (what, version) in versions
        .into_iter()
        .filter(|(_, version)| !version.is_empty())
    {
        let known = version.split('.').next() == Some("1");
        ensure!(
            known,
            Unsupported,
            "the GPSIMD library {library:?} needs version {version:?} of the {what}, not 1.x"
        );
    }
    let sound = matches!(total_cpus, 1 | 8) && cpu_id < total_cpus;
    let rule = "a library is for 1 or 8 cores, which are numbered from 0";
    ensure!(
        sound,
        BadInput,
        "the GPSIMD library {library:?} is for core {cpu_id} of {total_cpus}; {rule}"
    );
    Ok(())
}

/// Each of a function's cores must have it once.
fn check_holders(number: u32, holders: &[(&UcodeLib, &str)], library: Option<&Library>) -> Result {
    let (first, name) = holders[0];
    let agrees = |&(entry, other): &(&UcodeLib, &str)| {
        other == name
            && entry.total_cpus == first.total_cpus
            && (library.is_none() || entry.elf == first.elf)
    };
    ensure!(
        holders.iter().all(agrees),
        BadInput,
        "the GPSIMD libraries disagree on what function {number} is"
    );
    for core in 0..first.total_cpus {
        let count = holders
            .iter()
            .filter(|(entry, _)| entry.cpu_id == core)
            .count();
        let cores = first.total_cpus;
        ensure!(
            count == 1,
            BadInput,
            "{name:?} is for {cores} GPSIMD cores, and core {core} has {count} libraries with it"
        );
    }
    let built = library.map_or(first.total_cpus, |library| library.cores() as u32);
    let listed = first.total_cpus;
    let file = &first.library;
    ensure!(
        built == listed,
        BadInput,
        "the GPSIMD library {file:?} is built for {built} cores and listed for {listed}"
    );
    Ok(())
}

fn vendor_code(entry: &UcodeLib, name: &str) -> Error {
    let share = Image::parse(&entry.elf)
        .map(|image| Listing::new(&image).share())
        .unwrap_or_default();
    error!(
        Unsupported,
        "the operator {name:?} in {:?}, which `opentrn custom-op build` did not build. The \
         layouts of the vector bundles that the vendor's compiler uses are not public \
         ({share})",
        entry.library
    )
}
