//! Admits a core's libraries, and finds what each number in a call stands for.

use std::collections::BTreeMap;
use std::sync::Arc;

use opentrn_isa::{Chip, Generation, Instruction, Op};
use opentrn_neff::{Bytes, Core, GpsimdKernel, HbmWindow, UcodeLib};
use opentrn_xtensa::map::trn3;
use opentrn_xtensa::{Image, Kernels, Library, Refusal};

use crate::Error;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;

const CUSTOM_CALL_OPCODE: u8 = 0x85;
/// Eight for each of the functions that a call can name.
const MAX_ENTRIES: usize = 8 * 256;

#[derive(Clone)]
pub(crate) struct Function {
    pub(super) name: Arc<str>,
    pub(super) library: Arc<Library>,
    /// What calling it relies on.
    pub(super) rule: Rule,
}

/// By the number that a call gives.
#[derive(Default)]
pub(crate) struct Functions {
    /// One that cannot run is refused only if it is called.
    operators: BTreeMap<u32, Result<Function>>,
    kernels: Vec<(Function, Vec<HbmWindow>)>,
}

fn refused(file: &str, refusal: Refusal) -> Error {
    match refusal.unsupported {
        true => error!(Unsupported, "the GpSimd library {file:?}: {refusal}"),
        false => error!(
            BadInput,
            "the GpSimd library {file:?} is refused: {refusal}"
        ),
    }
}

/// Each library once, by its files, so that its functions share its globals.
#[derive(Default)]
struct Loaded<'a>(Vec<(Vec<&'a Bytes>, Arc<Library>)>);

impl<'a> Loaded<'a> {
    fn get(
        &mut self,
        name: &str,
        files: Vec<&'a Bytes>,
        load: impl FnOnce(&[&[u8]]) -> std::result::Result<Library, Refusal>,
    ) -> Result<Arc<Library>> {
        if let Some((_, library)) = self.0.iter().find(|(known, _)| *known == files) {
            return Ok(library.clone());
        }
        let contents: Vec<_> = files.iter().map(|file| &file[..]).collect();
        let library = Arc::new(load(&contents).map_err(|why| refused(name, why))?);
        self.0.push((files, library.clone()));
        Ok(library)
    }
}

impl Functions {
    pub fn load(core: &Core, chip: &Chip) -> Result<Functions> {
        ensure!(
            core.ucode_libs.len().max(core.gpsimd_kernels.len()) <= MAX_ENTRIES,
            Unsupported,
            "more than {MAX_ENTRIES} GpSimd libraries"
        );
        ensure!(
            core.gpsimd_kernels.is_empty() || chip.generation == Generation::Trn3,
            Unsupported,
            "GpSimd kernels on {}; their call is known only for trn3",
            chip.name
        );
        Ok(Functions {
            operators: operators(&core.ucode_libs)?,
            kernels: kernels(&core.gpsimd_kernels)?,
        })
    }

    pub fn get(&self, number: u8) -> Result<Function> {
        let missing = || {
            Err(error!(
                Illegal,
                "no GpSimd library of this program has function {number}"
            ))
        };
        (self.operators.get(&number.into())).map_or_else(missing, Clone::clone)
    }

    /// Whether a `custom_call` before these instructions is trn3's call of a kernel.
    pub fn is_kernel_call(&self, following: &[Instruction]) -> bool {
        let next = following.first().map(|next| &next.op);
        !self.kernels.is_empty() && !matches!(next, Some(Op::CustomArgument(_)))
    }

    pub fn kernel(&self, number: u8) -> Result<(Function, &[HbmWindow])> {
        let found = self.kernels.get(usize::from(number));
        let (function, windows) =
            found.ok_or_else(|| error!(Illegal, "this program has no GpSimd kernel {number}"))?;
        Ok((function.clone(), windows))
    }
}

fn kernels(entries: &[GpsimdKernel]) -> Result<Vec<(Function, Vec<HbmWindow>)>> {
    let mut loaded = Loaded::default();
    let mut code_bytes = 0;
    let mut data_bytes = 0;
    let mut kernels = Vec::new();
    for GpsimdKernel {
        name,
        lib,
        elf,
        windows,
        ..
    } in entries
    {
        ensure!(
            !lib.is_empty(),
            Unsupported,
            "the GpSimd kernel {name:?}, whose library is not in the NEFF"
        );
        let library = loaded.get(lib, vec![elf], |files| {
            let [code, data] = Kernels::parse(files[0])?.sizes();
            code_bytes += code;
            data_bytes += data;
            Library::load(files[0])
        })?;
        library.find(name).map_err(|why| refused(lib, why))?;
        let function = Function {
            name: name.as_str().into(),
            library,
            rule: Rule::KernelCall,
        };
        kernels.push((function, windows.clone()));
    }
    ensure!(
        code_bytes <= trn3::CODE_BYTES && data_bytes <= trn3::DATA_BYTES,
        BadInput,
        "the GpSimd libraries have {code_bytes} bytes of code and {data_bytes} of data, and trn3 \
         has room for {} and {}",
        trn3::CODE_BYTES,
        trn3::DATA_BYTES
    );
    Ok(kernels)
}

fn operators(entries: &[UcodeLib]) -> Result<BTreeMap<u32, Result<Function>>> {
    let mut open = Loaded::default();
    let mut holders: BTreeMap<u32, (Option<Arc<Library>>, Holders)> = BTreeMap::new();
    for entry in entries {
        check_manifest(entry)?;
        let file = &entry.library;
        let image = Image::parse(&entry.elf).map_err(|why| refused(file, why))?;
        ensure!(
            !image.has_kernels(),
            BadInput,
            "the GpSimd library {file:?} has kernels for trn3, so it does not belong in `ucode_lib`"
        );
        let library = if image.is_open() {
            Some(open.get(file, vec![&entry.elf], |files| Library::load(files[0]))?)
        } else {
            (image.admit(entry.cpu_id, entry.total_cpus)).map_err(|why| refused(file, why))?;
            None
        };
        for function in (entry.functions.iter()).filter(|each| each.opcode == CUSTOM_CALL_OPCODE) {
            let known = holders.entry(function.sub_opcode);
            let (_, holders) = known.or_insert_with(|| (library.clone(), Vec::new()));
            holders.push((entry, &function.name));
        }
    }
    let mut vendors = Loaded::default();
    let mut functions = BTreeMap::new();
    for (number, (library, mut holders)) in holders {
        check_holders(number, &holders, library.as_deref())?;
        holders.sort_by_key(|(entry, _)| entry.cpu_id);
        let (UcodeLib { library: file, .. }, name) = holders[0];
        let (library, rule) = match library {
            Some(library) => {
                library.find(name).map_err(|why| refused(file, why))?;
                (Ok(library), Rule::OpenOperator)
            }
            None => {
                let files = holders.iter().map(|(entry, _)| &entry.elf).collect();
                (
                    vendors.get(file, files, Library::load_vendors),
                    Rule::VendorOperator,
                )
            }
        };
        let name = name.into();
        functions.insert(
            number,
            library.map(|library| Function {
                name,
                library,
                rule,
            }),
        );
    }
    Ok(functions)
}

/// The entries that list one function, each with the name that it gives it.
type Holders<'a> = Vec<(&'a UcodeLib, &'a str)>;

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
            "the GpSimd library {library:?} needs version {version:?} of the {what}, not 1.x"
        );
    }
    let sound = matches!(total_cpus, 1 | 8) && cpu_id < total_cpus;
    let rule = "a library is for 1 or 8 cores, which are numbered from 0";
    ensure!(
        sound,
        BadInput,
        "the GpSimd library {library:?} is for core {cpu_id} of {total_cpus}; {rule}"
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
        "the GpSimd libraries disagree on what function {number} is"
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
            "{name:?} is for {cores} GpSimd cores, and core {core} has {count} libraries with it"
        );
    }
    let built = library.map_or(first.total_cpus, |library| library.cores() as u32);
    let listed = first.total_cpus;
    let file = &first.library;
    ensure!(
        built == listed,
        BadInput,
        "the GpSimd library {file:?} is built for {built} cores and listed for {listed}"
    );
    Ok(())
}
