//! A library of kernels as an ELF file, with the segments of one that has run on a chip.

use object::elf::{self, PF_R, PF_W, PF_X, SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE};
use sha2::{Digest, Sha256};

use super::{CODE, DATA, DYNAMIC, Kernels};
use crate::image::{KERNEL_NOTE, KERNEL_NOTE_OWNER};

/// The vendor's libraries have these.
const ALIGNMENT: u32 = 0x80;
const ELF_FLAGS: u32 = 0x300;

const HEADER_BYTES: u32 = 52;
const SEGMENT_HEADER_BYTES: u32 = 32;
const SECTION_HEADER_BYTES: u32 = 40;
const SYMBOL_BYTES: u32 = 16;
const RELOCATION_BYTES: u32 = 12;
const SEGMENTS: u32 = 6;
/// Positions among the sections, after the null one.
const TEXT_SECTION: u32 = 1;
const STRINGS_SECTION: u32 = 7;

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn note(owner: &[u8], kind: u32, description: Vec<u8>) -> Vec<u8> {
    let header = bytes(&[owner.len() as u32 + 1, description.len() as u32, kind]);
    [header, padded([owner, &[0]].concat()), padded(description)].concat()
}

impl Kernels {
    fn notes(&self) -> Vec<u8> {
        let digest = Sha256::new()
            .chain_update(&self.code)
            .chain_update(&self.data)
            .finalize();
        // As long as the linker's own, which is a SHA-1.
        let mut notes = note(
            elf::ELF_NOTE_GNU,
            elf::NT_GNU_BUILD_ID,
            digest[..20].to_vec(),
        );
        for (name, address) in &self.kernels {
            let description = [&address.to_le_bytes(), name.as_bytes(), &[0]].concat();
            notes.extend(note(KERNEL_NOTE_OWNER, KERNEL_NOTE, description));
        }
        notes
    }

    /// The dynamic table, tables of no symbols, and the relocations. With the size of the first.
    fn dynamic(&self) -> (Vec<u8>, u32) {
        const TABLE_BYTES: u32 = 9 * 8;
        let hash = DYNAMIC + TABLE_BYTES;
        let relocations = bytes(self.relocations.as_flattened());
        let table = [
            (elf::DT_HASH, hash),
            (elf::DT_SYMTAB, hash + 16),
            (elf::DT_SYMENT, SYMBOL_BYTES),
            (elf::DT_STRTAB, hash + 32),
            (elf::DT_STRSZ, 1),
            (elf::DT_RELA, hash + 36),
            (elf::DT_RELASZ, relocations.len() as u32),
            (elf::DT_RELAENT, RELOCATION_BYTES),
            (elf::DT_NULL, 0),
        ];
        let table = bytes(table.map(|(tag, value)| [tag, value]).as_flattened());
        let no_symbols = bytes(&[1, 1, 0, 0, 0, 0, 0, 0, 0]);
        ([table, no_symbols, relocations].concat(), TABLE_BYTES)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut strings = vec![0];
        let mut string = |text: &str| {
            let offset = strings.len() as u32;
            strings.extend(text.bytes().chain([0]));
            offset
        };
        let mut symbols = vec![0; SYMBOL_BYTES as usize];
        for function in &self.functions.0 {
            let kind = u32::from(elf::STB_GLOBAL << 4 | elf::STT_FUNC) | TEXT_SECTION << 16;
            symbols.extend(bytes(&[
                string(&function.name),
                function.address,
                function.bytes,
                kind,
            ]));
        }
        let code = padded(self.code.clone());
        let (dynamic, table_bytes) = self.dynamic();
        let table = self.table.as_ref().map_or(&[][..], |(stored, _)| stored);
        // Each with its name, kind, flags, address and contents.
        let sections: [(u32, u32, u32, u32, &[u8]); STRINGS_SECTION as usize] = [
            (
                string(".text"),
                elf::SHT_PROGBITS,
                SHF_ALLOC | SHF_EXECINSTR,
                CODE,
                &code,
            ),
            (
                string(".note"),
                elf::SHT_NOTE,
                SHF_ALLOC,
                CODE + code.len() as u32,
                &self.notes(),
            ),
            (
                string(".data"),
                elf::SHT_PROGBITS,
                SHF_ALLOC | SHF_WRITE,
                DATA,
                &self.data,
            ),
            (
                string(".dynamic"),
                elf::SHT_DYNAMIC,
                SHF_ALLOC | SHF_WRITE,
                DYNAMIC,
                &dynamic,
            ),
            (string(".opentrn"), elf::SHT_PROGBITS, 0, 0, table),
            (string(".symtab"), elf::SHT_SYMTAB, 0, 0, &symbols),
            (string(".strtab"), elf::SHT_STRTAB, 0, 0, &strings),
        ];

        let mut file = vec![0; (HEADER_BYTES + SEGMENTS * SEGMENT_HEADER_BYTES) as usize];
        let mut section_headers = vec![0; SECTION_HEADER_BYTES as usize];
        let places = sections.map(|(name, kind, flags, address, contents)| {
            let gap = address.wrapping_sub(file.len() as u32) % ALIGNMENT;
            file.resize(file.len() + gap as usize, 0);
            let offset = file.len() as u32;
            let size = contents.len() as u32;
            file.extend(contents);
            let (size_alone, link, first_global, entry_bytes) = match kind {
                elf::SHT_SYMTAB => (size, STRINGS_SECTION, 1, SYMBOL_BYTES),
                elf::SHT_DYNAMIC => (table_bytes, STRINGS_SECTION, 0, 8),
                _ => (size, 0, 0, 0),
            };
            section_headers.extend(bytes(&[name, kind, flags, address, offset, size_alone]));
            section_headers.extend(bytes(&[link, first_global, 4, entry_bytes]));
            [offset, address, size]
        });
        let mut file = padded(file);

        let [code, notes, data, dynamic @ [offset, ..], ..] = places;
        let segments: [_; SEGMENTS as usize] = [
            (elf::PT_LOAD, code, PF_R | PF_X),
            (elf::PT_LOAD, notes, PF_R),
            (elf::PT_NOTE, notes, PF_R),
            (elf::PT_LOAD, data, PF_R | PF_W | PF_X),
            (elf::PT_LOAD, dynamic, PF_W | PF_X),
            (elf::PT_DYNAMIC, [offset, DYNAMIC, table_bytes], PF_R | PF_W),
        ];
        let halves = |low: u32, high: u32| low | high << 16;
        let mut header = elf::ELFMAG.to_vec();
        header.extend([elf::ELFCLASS32, elf::ELFDATA2LSB, elf::EV_CURRENT]);
        header.resize(16, 0);
        header.extend(bytes(&[
            halves(elf::ET_EXEC.into(), elf::EM_XTENSA.into()),
            elf::EV_CURRENT.into(),
            self.entry,
            HEADER_BYTES,
            file.len() as u32,
            ELF_FLAGS,
            halves(HEADER_BYTES, SEGMENT_HEADER_BYTES),
            halves(SEGMENTS, SECTION_HEADER_BYTES),
            halves(STRINGS_SECTION + 1, STRINGS_SECTION),
        ]));
        for (kind, [offset, address, size], flags) in segments {
            let alignment = if kind == elf::PT_LOAD { ALIGNMENT } else { 4 };
            header.extend(bytes(&[
                kind, offset, address, address, size, size, flags, alignment,
            ]));
        }
        file[..header.len()].copy_from_slice(&header);
        file.extend(section_headers);
        file
    }
}
