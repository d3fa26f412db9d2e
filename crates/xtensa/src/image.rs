//! An Xtensa ELF file, and the checks that admit it to a core.

use std::ops::Range;

use object::LittleEndian as Little;
use object::elf::{self, FileHeader32};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};

use crate::{CORES, map};

/// More than any linker writes, and few enough to compare in pairs.
const MAX_SEGMENTS: usize = 64;

/// A note of this owner and kind holds a kernel's address, and then its name.
pub(crate) const KERNEL_NOTE_OWNER: &[u8] = b"Neuron";
pub(crate) const KERNEL_NOTE: u32 = 2;

/// Why a file is not admitted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The file may be sound, but needs something that opentrn lacks.
    pub unsupported: bool,
    message: String,
}

impl Refusal {
    pub(crate) fn invalid(message: impl ToString) -> Refusal {
        Refusal {
            unsupported: false,
            message: message.to_string(),
        }
    }

    pub(crate) fn unsupported(message: impl ToString) -> Refusal {
        Refusal {
            unsupported: true,
            message: message.to_string(),
        }
    }
}

macro_rules! require {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err($crate::Refusal::invalid(format!($($message)*)));
        }
    };
}
pub(crate) use require;

pub fn is_elf(file: &[u8]) -> bool {
    file.starts_with(&elf::ELFMAG)
}

#[derive(Clone, Copy)]
pub(crate) struct Segment<'a> {
    pub address: u32,
    pub data: &'a [u8],
    /// With the zeros that follow the data.
    pub bytes: u32,
}

impl Segment<'_> {
    pub fn range(&self) -> Range<u64> {
        self.address.into()..u64::from(self.address) + u64::from(self.bytes)
    }
}

#[derive(Clone)]
pub(crate) struct Function {
    pub address: u32,
    pub bytes: u32,
    pub name: String,
}

/// Functions, in order of address.
#[derive(Clone, Default)]
pub(crate) struct Functions(pub Vec<Function>);

impl Functions {
    /// Such as `main+0x1c`.
    pub fn name(&self, address: u32) -> Option<String> {
        let function = &self.0[self
            .0
            .partition_point(|function| function.address <= address)
            .checked_sub(1)?];
        match address - function.address {
            0 => Some(function.name.clone()),
            offset => (offset < function.bytes).then(|| format!("{}+{offset:#x}", function.name)),
        }
    }
}

pub struct Image<'a> {
    pub(crate) entry: u32,
    pub(crate) segments: Vec<Segment<'a>>,
    /// The executable sections, or the executable segments of a file without sections.
    pub(crate) code: Vec<Segment<'a>>,
    pub(crate) functions: Functions,
    /// The section that marks a library built by `toolchain`.
    pub(crate) operator_table: Option<&'a [u8]>,
    /// The names and addresses that its notes give.
    pub(crate) kernels: Vec<(String, u32)>,
    pub(crate) has_build_id: bool,
    pub(crate) dynamic: Option<&'a [u8]>,
    /// The sections of relocations that the linker kept.
    pub(crate) relocations: Vec<&'a [u8]>,
    kind: u16,
}

impl<'a> Image<'a> {
    /// Checks the structure, which is all that a listing needs.
    pub fn parse(file: &'a [u8]) -> Result<Image<'a>, Refusal> {
        require!(is_elf(file), "it is not an ELF file");
        require!(
            file.len() >= size_of::<FileHeader32<Little>>(),
            "its ELF header is cut short"
        );
        let machine = u16::from_le_bytes([file[18], file[19]]);
        require!(
            file[5] != elf::ELFDATA2MSB,
            "it is big-endian, and the GPSIMD cores are little-endian"
        );
        require!(
            machine == elf::EM_XTENSA,
            "it is built for ELF machine {machine}, not for Xtensa ({})",
            elf::EM_XTENSA
        );
        require!(file[4] == elf::ELFCLASS32, "it is not a 32-bit ELF file");
        require!(
            file[6] == elf::EV_CURRENT,
            "it has ELF version {}, not 1",
            file[6]
        );
        Image::read(file)
            .map_err(|cause| Refusal::invalid(format_args!("it is damaged or cut short: {cause}")))
    }

    fn read(file: &'a [u8]) -> Result<Image<'a>, Box<dyn std::error::Error>> {
        let header = FileHeader32::<Little>::parse(file)?;
        let mut segments = Vec::new();
        let mut executable = Vec::new();
        let mut code = Vec::new();
        let mut notes = Vec::new();
        let mut note_bytes = 0;
        let mut dynamic = None;
        for (number, entry) in header.program_headers(Little, file)?.iter().enumerate() {
            if let Some(found) = entry.notes(Little, file)? {
                notes.push(found);
                note_bytes += entry.p_filesz(Little) as usize;
            }
            if entry.p_type(Little) == elf::PT_DYNAMIC {
                dynamic = entry.data(Little, file).ok();
            }
            if entry.p_type(Little) == elf::PT_LOAD && entry.p_memsz(Little) > 0 {
                let data = entry
                    .data(Little, file)
                    .map_err(|()| format!("segment {number} passes the file's end"))?;
                let segment = Segment {
                    address: entry.p_vaddr(Little),
                    data,
                    bytes: entry.p_memsz(Little),
                };
                if data.len() > segment.bytes as usize {
                    return Err(format!("segment {number} has more data than memory").into());
                }
                segments.push(segment);
                executable.extend((entry.p_flags(Little) & elf::PF_X != 0).then_some(segment));
            }
        }
        if note_bytes > file.len() {
            return Err("its segments of notes overlap".into());
        }
        let mut kernels = Vec::new();
        let mut has_build_id = false;
        for note in notes.into_iter().flatten() {
            let note = note?;
            match (
                note.name(),
                note.n_type(Little),
                note.desc().split_first_chunk(),
            ) {
                (elf::ELF_NOTE_GNU, elf::NT_GNU_BUILD_ID, _) => has_build_id = true,
                (KERNEL_NOTE_OWNER, KERNEL_NOTE, Some((address, name))) => {
                    let name = std::ffi::CStr::from_bytes_until_nul(name)?.to_str()?;
                    kernels.push((name.into(), u32::from_le_bytes(*address)));
                }
                _ => {}
            }
        }
        let sections = header.sections(Little, file)?;
        let relocations = (sections.iter())
            .filter(|section| section.sh_type(Little) == elf::SHT_RELA)
            .filter_map(|section| section.data(Little, file).ok())
            .collect();
        for section in sections
            .iter()
            .filter(|section| section.sh_flags(Little) & elf::SHF_EXECINSTR != 0)
        {
            let data = section.data(Little, file)?;
            code.push(Segment {
                address: section.sh_addr(Little),
                data,
                bytes: data.len() as u32,
            });
        }
        let mut code = if code.is_empty() { executable } else { code };
        code.retain(|part| !part.data.is_empty());
        if code.iter().map(|part| part.data.len()).sum::<usize>() > file.len() {
            return Err("its sections of code overlap".into());
        }
        let symbols = sections.symbols(Little, file, elf::SHT_SYMTAB)?;
        let mut functions = Vec::new();
        for symbol in symbols
            .iter()
            .filter(|symbol| symbol.st_type() == elf::STT_FUNC)
        {
            let name = symbols.symbol_name(Little, symbol)?;
            let name = name[..name.len().min(256)].escape_ascii().to_string();
            functions.push(Function {
                address: symbol.st_value(Little),
                bytes: symbol.st_size(Little),
                name,
            });
        }
        functions.sort_by_key(|function| function.address);
        let table = sections
            .section_by_name(Little, b".opentrn")
            .map(|(_, section)| section.data(Little, file));
        let entry = header.e_entry(Little);
        let kind = header.e_type(Little);
        let operator_table = table.transpose()?;
        Ok(Image {
            entry,
            segments,
            code,
            functions: Functions(functions),
            operator_table,
            kernels,
            has_build_id,
            dynamic,
            relocations,
            kind,
        })
    }

    /// Whether `opentrn custom-op build` made it.
    pub fn is_open(&self) -> bool {
        self.operator_table.is_some()
    }

    /// Whether it is a library of trn3's kernels.
    pub fn has_kernels(&self) -> bool {
        !self.kernels.is_empty()
    }

    /// Checks that it can be loaded as one of the vendor's libraries, which are linked once for
    /// each core.
    pub fn admit(&self, core: u32, cores: u32) -> Result<(), Refusal> {
        check_core_count(cores)?;
        require!(
            core < cores,
            "it is for core {core} of {cores}, and cores are numbered from 0"
        );
        let bytes = if cores == 1 {
            map::SINGLE_CORE_BYTES
        } else {
            map::PRIVATE_BYTES
        };
        let start = map::PRIVATE + core * bytes;
        self.check_bounds(start..start + bytes)
    }

    pub(crate) fn check_bounds(&self, window: Range<u32>) -> Result<(), Refusal> {
        if self.kind == elf::ET_DYN {
            return Err(Refusal::unsupported(
                "a library that needs relocating; link it at a fixed address",
            ));
        }
        require!(
            self.kind == elf::ET_EXEC,
            "it is not linked into a program (its ELF type is {})",
            self.kind
        );
        let count = self.segments.len();
        require!(
            (1..=MAX_SEGMENTS).contains(&count),
            "it has {count} segments to load, not 1 to {MAX_SEGMENTS}"
        );
        for (number, segment) in self.segments.iter().enumerate() {
            let Range { start, end } = segment.range();
            let inside = start >= window.start.into() && end <= window.end.into();
            require!(
                inside,
                "its segment at {start:#x}..{end:#x} lies outside the core's memory, {:#x}..{:#x}",
                window.start,
                window.end
            );
            let overlaps = |other: &Segment| other.range().start < end && start < other.range().end;
            require!(
                !self.segments[..number].iter().any(overlaps),
                "its segment at {start:#x} overlaps another"
            );
        }
        for part in &self.code {
            let loaded = self
                .bytes_at(part.address)
                .is_some_and(|bytes| bytes.len() >= part.data.len());
            require!(loaded, "its code at {:#x} is in no segment", part.address);
        }
        require!(
            self.is_code(self.entry),
            "its entry point, {:#x}, is not in its code",
            self.entry
        );
        Ok(())
    }

    pub(crate) fn is_code(&self, address: u32) -> bool {
        self.code
            .iter()
            .any(|part| (address.wrapping_sub(part.address) as usize) < part.data.len())
    }

    /// From `address` to the end of its segment's data.
    pub(crate) fn bytes_at(&self, address: u32) -> Option<&'a [u8]> {
        let rest = |segment: &Segment<'a>| {
            segment
                .data
                .get(address.checked_sub(segment.address)? as usize..)
        };
        self.segments
            .iter()
            .filter_map(rest)
            .find(|rest| !rest.is_empty())
    }
}

pub(crate) fn check_core_count(cores: u32) -> Result<(), Refusal> {
    require!(
        cores == 1 || cores == CORES as u32,
        "it is for {cores} cores, and a library is for 1 or {CORES}"
    );
    Ok(())
}
