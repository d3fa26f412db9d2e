//! A library of kernels as trn3's runtime takes it: code and data that are relocated apart, and a
//! note that names each kernel.
//!
//! A kernel is called with no arguments of the program's. So each call of an operator gets a kernel
//! of its own: a table of the call's tensors, and three instructions that pass it on.

mod write;

use object::elf;

use crate::image::{Function, Functions, require};
use crate::library::{CoreImage, OperatorTable, find};
use crate::map::{self, trn3};
use crate::tensor::TENSOR_WORDS;
use crate::{Image, Refusal, Tensor};

/// Where the three parts are linked.
const CODE: u32 = 0x0100_0000;
const DATA: u32 = 0x0200_0000;
const DYNAMIC: u32 = 0x0300_0000;

/// The relocations that the runtime knows: none, an address in a word, and either half of one in a
/// `const16`.
const NONE: u32 = 0;
const WORD: u32 = 5;
const LOW_HALF: u32 = 20;
const HIGH_HALF: u32 = 35;
/// What the linker calls an address in a word.
const LINKED_WORD: u32 = 1;

/// `entry a1, 32`, then `l32r a2` of the word before that.
const PROLOGUE: [u8; 6] = [0x36, 0x41, 0x00, 0x21, 0xfe, 0xff];
/// Of a call, but for its tensors: four words of its table, the table's address, and the code.
const CALL_BYTES: u32 = 32;

/// A call of an operator. A tensor in HBM has the address of its window.
#[derive(Clone, PartialEq)]
pub struct Site {
    pub operator: String,
    pub outputs: usize,
    /// Outputs, then inputs.
    pub tensors: Vec<Tensor<u32>>,
}

impl Site {
    /// What a call with so many tensors adds to its library's code.
    pub fn code_bytes(tensors: usize) -> u32 {
        CALL_BYTES + 4 * TENSOR_WORDS * tensors as u32
    }

    /// The addresses of windows on tensors of these sizes, if there is room.
    pub fn windows(sizes: impl Iterator<Item = u64>) -> Option<Vec<u32>> {
        let mut next = u64::from(trn3::WINDOWS);
        let window = |bytes: u64| {
            let start = next;
            // An empty page follows each.
            next = (start + bytes + (1 << map::PAGE_BITS))
                .next_multiple_of(trn3::WINDOW_ALIGNMENT.into());
            (next <= 1 << 32).then_some(start as u32)
        };
        sizes.map(window).collect()
    }
}

pub struct Kernels {
    entry: u32,
    code: Vec<u8>,
    /// With its zeros.
    data: Vec<u8>,
    /// Each with its place, kind and addend.
    relocations: Vec<[u32; 3]>,
    /// Names and addresses.
    kernels: Vec<(String, u32)>,
    functions: Functions,
    /// Of a library that `toolchain` built, as stored and as read.
    table: Option<(Vec<u8>, OperatorTable)>,
}

fn words(bytes: &[u8]) -> Vec<u32> {
    (bytes.as_chunks().0.iter())
        .map(|word| u32::from_le_bytes(*word))
        .collect()
}

impl Kernels {
    /// The parts that a linker's output and a finished library have in common.
    fn of(image: &Image) -> Result<Kernels, Refusal> {
        let part = |address: u32, name: &str, room: u32| {
            let segment = image.segments.iter().find(|each| each.address == address);
            let mut bytes = segment.map_or(Vec::new(), |segment| segment.data.to_vec());
            let size = segment.map_or(0, |segment| segment.bytes);
            require!(
                size <= room,
                "it has {size} bytes of {name}, and trn3 has room for {room}"
            );
            bytes.resize(size as usize, 0);
            Ok(bytes)
        };
        let table = (image.operator_table)
            .map(|bytes| OperatorTable::read(image).map(|table| (bytes.to_vec(), table)));
        let library = Kernels {
            entry: image.entry,
            code: part(CODE, "code", trn3::CODE_BYTES)?,
            data: part(DATA, "data", trn3::DATA_BYTES)?,
            relocations: Vec::new(),
            kernels: image.kernels.clone(),
            functions: image.functions.clone(),
            table: table.transpose()?,
        };
        let entries = library.kernels.iter().map(|&(_, address)| address);
        for address in entries.chain([image.entry]) {
            require!(
                (address.wrapping_sub(CODE) as usize) < library.code.len(),
                "its entry point {address:#x} is not in a segment of code at {CODE:#x}"
            );
        }
        Ok(library)
    }

    pub fn parse(file: &[u8]) -> Result<Kernels, Refusal> {
        let image = Image::parse(file)?;
        require!(image.has_kernels(), "it has no note of a kernel");
        require!(
            image.has_build_id,
            "it has no GNU build ID, which trn3's runtime requires"
        );
        let dynamic = image
            .dynamic
            .ok_or_else(|| Refusal::invalid("it has no dynamic segment"))?;
        let dynamic = words(dynamic);
        let value = |tag: u32| {
            let entries = dynamic.as_chunks::<2>().0.iter();
            let mut entries = entries.take_while(|entry| entry[0] != 0);
            entries
                .find(|entry| entry[0] == tag)
                .map_or(0, |entry| entry[1])
        };
        let table = image.bytes_at(value(elf::DT_RELA)).unwrap_or_default();
        let table = table.get(..value(elf::DT_RELASZ) as usize);
        let table = table.ok_or_else(|| Refusal::invalid("its relocations are cut short"))?;
        Ok(Kernels {
            relocations: words(table).as_chunks().0.to_vec(),
            ..Kernels::of(&image)?
        })
    }

    /// From a program that the linker made with `guest/kernels.ld`, and kept the relocations of.
    /// Each operator gets a kernel of its own name, which calls it with no tensors.
    pub(crate) fn from_linked(file: &[u8]) -> Result<Kernels, Refusal> {
        let image = Image::parse(file)?;
        let mut library = Kernels::of(&image)?;
        for section in &image.relocations {
            for &[place, kind, _] in words(section).as_chunks().0 {
                let target = image.bytes_at(place).and_then(<[u8]>::first_chunk);
                // Not so an absolute symbol, or a weak one that nothing defines.
                let moves =
                    target.is_some_and(|word| (CODE..DYNAMIC).contains(&u32::from_le_bytes(*word)));
                if kind & 0xff == LINKED_WORD && moves {
                    library.relocations.push([place, WORD, 0]);
                }
            }
        }
        for (operator, _) in OperatorTable::read(&image)?.operators {
            let site = Site {
                operator: operator.clone(),
                outputs: 0,
                tensors: Vec::new(),
            };
            library.add(operator, &site)?;
        }
        Ok(library)
    }

    /// Of its code and of its data.
    pub fn sizes(&self) -> [u32; 2] {
        [self.code.len() as u32, self.data.len() as u32]
    }

    /// The table of operators, and where the kernels jump to.
    fn table(&self) -> Result<(&OperatorTable, u32), Refusal> {
        let table = self.table.as_ref();
        (table.and_then(|(_, table)| Some((table, table.trampoline?)))).ok_or_else(|| {
            Refusal::invalid("its kernels take no tensors; build it with `opentrn custom-op build`")
        })
    }

    /// The address of an operator that [`Kernels::add`] can call.
    pub fn find(&self, operator: &str) -> Result<u32, Refusal> {
        find(&self.table()?.0.operators, operator)
    }

    /// Adds a kernel of this name, which makes the call. It replaces any of that name, such as a
    /// library that was taken out of a NEFF has.
    pub fn add(&mut self, name: String, site: &Site) -> Result<(), Refusal> {
        let (&OperatorTable { cores, .. }, trampoline) = self.table()?;
        let inputs = site.tensors.len() - site.outputs;
        let mut table = vec![
            self.find(&site.operator)?,
            cores,
            site.outputs as u32,
            inputs as u32,
        ];
        for tensor in &site.tensors {
            table.extend(tensor.words(trn3::SBUF, |&address| address));
        }
        self.code.resize(self.code.len().next_multiple_of(4), 0);
        let start = CODE + self.code.len() as u32;
        table.push(start);
        let kernel = start + 4 * table.len() as u32;
        self.relocations
            .extend([[start, WORD, 0], [kernel - 4, WORD, 0]]);
        self.code
            .extend(table.into_iter().flat_map(u32::to_le_bytes));
        self.code.extend(PROLOGUE);
        let distance = trampoline.wrapping_sub(kernel + PROLOGUE.len() as u32 + 4);
        let jump = distance << 6 | 0x06;
        self.code.extend(&jump.to_le_bytes()[..3]);
        self.functions.0.push(Function {
            address: kernel,
            bytes: CODE + self.code.len() as u32 - kernel,
            name: name.clone(),
        });
        self.kernels.retain(|(known, _)| *known != name);
        self.kernels.push((name, kernel));
        Ok(())
    }

    /// As the runtime loads it, with the kernels' names and addresses.
    pub(crate) fn relocated(mut self) -> Result<(CoreImage, Vec<(String, u32)>), Refusal> {
        // The runtime takes an address up to this far below the data for one in it.
        const MARGIN: u32 = 1024;
        let moved = |address: u32| match address < DATA - MARGIN {
            true => address.wrapping_sub(CODE).wrapping_add(trn3::CODE),
            false => address.wrapping_sub(DATA).wrapping_add(trn3::DATA),
        };
        for &[place, kind, addend] in &self.relocations {
            let rest = match place.checked_sub(DATA) {
                Some(offset) => self.data.get_mut(offset as usize..),
                None => self.code.get_mut(place.wrapping_sub(CODE) as usize..),
            };
            match (kind, rest.unwrap_or_default()) {
                (NONE, _) => {}
                (WORD, [a, b, c, d, ..]) => {
                    let linked = u32::from_le_bytes([*a, *b, *c, *d]).wrapping_add(addend);
                    [*a, *b, *c, *d] = moved(linked).to_le_bytes();
                }
                (LOW_HALF | HIGH_HALF, [opcode, low, high, ..]) if *opcode & 15 == 4 => {
                    let half = moved(addend) >> if kind == HIGH_HALF { 16 } else { 0 };
                    [*low, *high] = (half as u16).to_le_bytes();
                }
                _ => {
                    return Err(Refusal::unsupported(format_args!(
                        "a relocation of kind {kind:#x} at {place:#x}"
                    )));
                }
            }
        }
        (self.functions.0).retain(|function| (CODE..DATA - MARGIN).contains(&function.address));
        let functions = self.functions.0.iter_mut().map(|each| &mut each.address);
        let kernels = self.kernels.iter_mut().map(|(_, address)| address);
        functions
            .chain(kernels)
            .for_each(|address| *address = moved(*address));
        let program = CoreImage {
            entry: moved(self.entry),
            code_start: trn3::CODE,
            code: self.code.into(),
            contents: vec![(trn3::DATA, self.data)],
            functions: self.functions,
        };
        Ok((program, self.kernels))
    }
}
