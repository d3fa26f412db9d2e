//! A library of operators, admitted. `docs/custom-operators.md` has the layouts of its three kinds.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::bundle::Bundle;
use crate::cluster::Cluster;
use crate::image::{Functions, check_core_count, require};
use crate::instruction::Instruction;
use crate::{CORES, Image, Kernels, Refusal, map};

/// How a library is loaded and called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Convention {
    /// opentrn's own, for a library that `toolchain` built.
    Open,
    /// That of trn1's firmware.
    Vendor,
    /// That of trn3's firmware. A library that `toolchain` built is also told where to print.
    Kernels { prints: bool },
}

/// What a core loads.
pub(crate) struct CoreImage {
    pub entry: u32,
    pub code_start: u32,
    pub code: Arc<[u8]>,
    /// Bytes for the memory that has the stack, with their addresses.
    pub contents: Vec<(u32, Vec<u8>)>,
    pub functions: Functions,
}

pub struct Library {
    pub(crate) convention: Convention,
    cores: usize,
    /// Names and addresses. The vendor's library tells its own only as it starts.
    pub(crate) operators: Vec<(String, u32)>,
    /// One for all cores, or one for each.
    pub(crate) programs: Vec<CoreImage>,
    /// The cores as the last call left them. Firmware starts a library once, and keeps its globals.
    pub(crate) resident: Mutex<Option<Cluster>>,
}

/// The section `.opentrn`.
pub(crate) struct OperatorTable {
    pub cores: u32,
    /// In a library for trn3, the code that each kernel jumps to.
    pub trampoline: Option<u32>,
    pub operators: Vec<(String, u32)>,
}

impl OperatorTable {
    const OPEN_VERSION: u32 = 1;
    const KERNELS_VERSION: u32 = 2;

    pub fn read(image: &Image) -> Result<OperatorTable, Refusal> {
        let foreign = || {
            Refusal::invalid(
                "it has no table of operators; build it with `opentrn custom-op build`",
            )
        };
        let (words, _) = image.operator_table.ok_or_else(foreign)?.as_chunks::<4>();
        let words: Vec<_> = words.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let (cores, trampoline, records) = match words[..] {
            [Self::OPEN_VERSION, cores, ref records @ ..] => (cores, None, records),
            [Self::KERNELS_VERSION, cores, trampoline, ref records @ ..] => {
                (cores, Some(trampoline), records)
            }
            [version, _, ..] => {
                let known = Self::KERNELS_VERSION;
                let message = format!(
                    "it has version {version}, and this opentrn reads 1 to {known}; build it again"
                );
                return Err(if version > known {
                    Refusal::unsupported(message)
                } else {
                    Refusal::invalid(message)
                });
            }
            _ => return Err(foreign()),
        };
        check_core_count(cores)?;
        let count = records.len() / 2;
        let most = Library::MAX_OPERATORS;
        require!(
            count > 0,
            "it has no operator; define one with OPENTRN_OPERATOR(name)"
        );
        require!(
            count <= most,
            "it has {count} operators, and the limit is {most}"
        );
        let mut operators: Vec<(String, u32)> = Vec::new();
        for &[address, name] in records.as_chunks().0 {
            let name = image
                .bytes_at(name)
                .and_then(|bytes| std::ffi::CStr::from_bytes_until_nul(bytes).ok());
            let name = name.and_then(|name| name.to_str().ok()).unwrap_or_default();
            let plain = name
                .chars()
                .all(|letter| letter.is_alphanumeric() || letter == '_');
            let longest = Library::MAX_NAME_BYTES;
            require!(
                plain && (1..=longest).contains(&name.len()),
                "an operator's name is not 1 to {longest} letters"
            );
            require!(
                image.is_code(address),
                "its operator {name:?} is at {address:#x}, which is not in its code"
            );
            require!(
                operators.iter().all(|(other, _)| other != name),
                "it has two operators named {name:?}"
            );
            operators.push((name.into(), address));
        }
        Ok(OperatorTable {
            cores,
            trampoline,
            operators,
        })
    }
}

impl Library {
    /// A call names its function in one byte.
    pub const MAX_OPERATORS: usize = 255;
    pub(crate) const MAX_NAME_BYTES: usize = 255;

    fn new(
        convention: Convention,
        cores: usize,
        operators: Vec<(String, u32)>,
        programs: Vec<CoreImage>,
    ) -> Library {
        Library {
            convention,
            cores,
            operators,
            programs,
            resident: Mutex::default(),
        }
    }

    /// One that `toolchain` built, or any library of trn3's kernels.
    pub fn load(file: &[u8]) -> Result<Library, Refusal> {
        let image = Image::parse(file)?;
        if image.has_kernels() {
            let (program, kernels) = Kernels::parse(file)?.relocated()?;
            let convention = Convention::Kernels {
                prints: image.is_open(),
            };
            return Ok(Library::new(convention, CORES, kernels, vec![program]));
        }
        if image.is_open() {
            image.check_bounds(map::STACK_TOP..map::PRIVATE + map::PRIVATE_BYTES)?;
        }
        let table = OperatorTable::read(&image)?;
        require!(
            table.trampoline.is_none(),
            "it is for trn3, and has no notes of its kernels"
        );
        let programs = vec![CoreImage::of(image)?];
        Ok(Library::new(
            Convention::Open,
            table.cores as usize,
            table.operators,
            programs,
        ))
    }

    /// One from the vendor's compiler for trn1, which links a file for each core.
    pub fn load_vendors(files: &[&[u8]]) -> Result<Library, Refusal> {
        check_core_count(files.len() as u32)?;
        let program = |(file, core): (&&[u8], u32)| {
            let image = Image::parse(file)?;
            image.admit(core, files.len() as u32)?;
            let room = map::PRIVATE_BYTES - map::STACK_BYTES;
            let end = u64::from(map::PRIVATE + core * map::PRIVATE_BYTES + room);
            if image
                .segments
                .iter()
                .any(|segment| segment.range().end > end)
            {
                return Err(Refusal::unsupported(format_args!(
                    "a library of more than {} KiB",
                    room >> 10
                )));
            }
            CoreImage::of(image)
        };
        let programs = files
            .iter()
            .zip(0..)
            .map(program)
            .collect::<Result<_, _>>()?;
        Ok(Library::new(
            Convention::Vendor,
            files.len(),
            Vec::new(),
            programs,
        ))
    }

    /// 1 or 8.
    pub fn cores(&self) -> usize {
        self.cores
    }

    pub fn is_for_trn3(&self) -> bool {
        matches!(self.convention, Convention::Kernels { .. })
    }

    pub fn operators(&self) -> impl Iterator<Item = &str> {
        self.operators.iter().map(|(name, _)| name.as_str())
    }

    /// The operator's address.
    pub fn find(&self, name: &str) -> Result<u32, Refusal> {
        find(&self.operators, name)
    }

    pub(crate) fn program(&self, core: usize) -> &CoreImage {
        &self.programs[core % self.programs.len()]
    }

    /// An address on a core, with its function and instruction where they are known.
    pub fn describe(&self, core: usize, pc: u32) -> String {
        let program = self.program(core);
        let function = program.functions.name(pc).map(|name| format!(" <{name}>"));
        let code = program
            .code
            .get(pc.wrapping_sub(program.code_start) as usize..);
        let instruction = code.filter(|code| !code.is_empty()).map(|code| {
            match Bundle::decode(code, pc).filter(|_| !self.is_for_trn3()) {
                Some(bundle) => format!(": {bundle}"),
                None => format!(": {}", Instruction::decode(code, pc)),
            }
        });
        format!(
            "{pc:#x}{}{}",
            function.unwrap_or_default(),
            instruction.unwrap_or_default()
        )
    }
}

pub(crate) fn find(operators: &[(String, u32)], name: &str) -> Result<u32, Refusal> {
    let found = operators.iter().find(|(known, _)| known == name);
    found.map(|&(_, address)| address).ok_or_else(|| {
        let known: Vec<_> = operators.iter().map(|(name, _)| name.as_str()).collect();
        Refusal::invalid(format_args!(
            "it has no operator {name:?}, only {}",
            known.join(", ")
        ))
    })
}

impl CoreImage {
    /// Of an image whose bounds are checked.
    fn of(image: Image) -> Result<CoreImage, Refusal> {
        let parts = || image.code.iter();
        let start = parts()
            .map(|part| part.address)
            .min()
            .unwrap_or(image.entry);
        let ends = parts().map(|part| part.address + part.data.len() as u32);
        let bytes = (ends.max().unwrap_or(start) - start) as usize;
        let code = image.bytes_at(start).and_then(|rest| rest.get(..bytes));
        let code =
            code.ok_or_else(|| Refusal::invalid("its code is spread over several segments"))?;
        let segments = image.segments.iter();
        Ok(CoreImage {
            entry: image.entry,
            code_start: start,
            code: code.into(),
            contents: segments
                .map(|each| (each.address, each.data.to_vec()))
                .collect(),
            functions: image.functions,
        })
    }

    pub fn code_range(&self) -> Range<u32> {
        self.code_start..self.code_start + self.code.len() as u32
    }
}
