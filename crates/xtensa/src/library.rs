//! A library of operators that `toolchain` built, admitted and decoded. `docs/formats.md` has its
//! layout.

use std::ops::Range;

use crate::image::{Functions, check_core_count, require};
use crate::instruction::Instruction;
use crate::memory::Private;
use crate::{Image, Refusal, map};

/// An instruction for every byte of code, because a jump may land on any.
pub(crate) struct Code {
    pub start: u32,
    pub instructions: Vec<Instruction>,
}

pub struct Library {
    pub(crate) entry: u32,
    pub(crate) code: Code,
    cores: usize,
    /// Names and addresses.
    pub(crate) operators: Vec<(String, u32)>,
    contents: Vec<(u32, Vec<u8>)>,
    functions: Functions,
}

impl Library {
    /// Of the calling convention and the table of operators.
    pub const VERSION: u32 = 1;
    /// A call names its function in one byte.
    pub const MAX_OPERATORS: usize = 255;
    const MAX_NAME_BYTES: usize = 255;

    pub fn load(file: &[u8]) -> Result<Library, Refusal> {
        let image = Image::parse(file)?;
        let foreign = || {
            Refusal::invalid(
                "it has no table of operators; build it with `opentrn custom-op build`",
            )
        };
        let (words, _) = image.operator_table.ok_or_else(foreign)?.as_chunks::<4>();
        let words: Vec<_> = words.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let [version, cores, ref records @ ..] = words[..] else {
            return Err(foreign());
        };
        if version != Library::VERSION {
            let known = Library::VERSION;
            let message =
                format!("it has version {version}, and this opentrn reads {known}; build it again");
            return Err(if version > known {
                Refusal::unsupported(message)
            } else {
                Refusal::invalid(message)
            });
        }
        check_core_count(cores)?;
        image.check_bounds(map::STACK_TOP..map::PRIVATE + map::PRIVATE_BYTES)?;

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
        let contents = image
            .segments
            .iter()
            .map(|segment| (segment.address, segment.data.to_vec()))
            .collect();
        let entry = image.entry;
        let code = Code::decode(&image)?;
        Ok(Library {
            entry,
            code,
            cores: cores as usize,
            operators,
            contents,
            functions: image.functions,
        })
    }

    /// 1 or 8.
    pub fn cores(&self) -> usize {
        self.cores
    }

    pub fn operators(&self) -> impl Iterator<Item = &str> {
        self.operators.iter().map(|(name, _)| name.as_str())
    }

    /// The operator's number.
    pub fn find(&self, name: &str) -> Result<usize, Refusal> {
        self.operators()
            .position(|known| known == name)
            .ok_or_else(|| {
                let known: Vec<_> = self.operators().collect();
                Refusal::invalid(format_args!(
                    "it has no operator {name:?}, only {}",
                    known.join(", ")
                ))
            })
    }

    /// An address, with its function and instruction where they are known.
    pub fn describe(&self, pc: u32) -> String {
        let function = self.functions.name(pc).map(|name| format!(" <{name}>"));
        let instruction = self
            .code
            .instructions
            .get(pc.wrapping_sub(self.code.start) as usize);
        let instruction = instruction.map(|instruction| format!(": {instruction}"));
        format!(
            "{pc:#x}{}{}",
            function.unwrap_or_default(),
            instruction.unwrap_or_default()
        )
    }

    /// A core's memory as each call finds it.
    pub(crate) fn fresh_memory(&self) -> Private {
        Private::new(
            self.contents
                .iter()
                .map(|(address, data)| (*address, &data[..])),
            self.code.range(),
        )
    }
}

impl Code {
    fn decode(image: &Image) -> Result<Code, Refusal> {
        let start = image
            .code
            .iter()
            .map(|part| part.address)
            .min()
            .unwrap_or(image.entry);
        let end = image
            .code
            .iter()
            .map(|part| part.address + part.data.len() as u32)
            .max()
            .unwrap_or(start);
        let bytes = image
            .bytes_at(start)
            .and_then(|bytes| bytes.get(..(end - start) as usize));
        let bytes =
            bytes.ok_or_else(|| Refusal::invalid("its code is spread over several segments"))?;
        let instructions =
            (start..end).map(|pc| Instruction::decode(&bytes[(pc - start) as usize..], pc));
        Ok(Code {
            start,
            instructions: instructions.collect(),
        })
    }

    fn range(&self) -> Range<u32> {
        self.start..self.start + self.instructions.len() as u32
    }
}
