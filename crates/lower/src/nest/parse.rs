//! Reads the text form, so that a pass can be tested on a small file.

use std::cell::Cell;
use std::str::FromStr;

use index_vec::Idx;
use opentrn_backend::ir::{AluOp, CollectiveKind, SharedId, from_hex};
use opentrn_hlo::ArrayShape;
use opentrn_hlo::{BinaryOp, Direction, ElementType, Literal, UnaryOp, WindowDim};

use super::print::AXIS_KINDS;
use super::{
    Access, Affine, Axis, AxisKind, Buffer, Exchange, Home, Indexed, KernelCall, Nest,
    NestBufferId, NodeOp, Opening, OperatorCall, Place, Product, Program, ProgramStep, SharedHome,
    Slide, Store,
};

pub(crate) type Parsed<T> = Result<T, String>;

impl FromStr for Program {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Program> {
        let mut program = Program::default();
        let spaced = (text.replace('[', " [ ").replace(']', " ] ")).replace([',', ';', '='], " ");
        let number = Cell::new(0);
        let words = |line| {
            number.set(number.get() + 1);
            let code = str::split(line, '#').next().unwrap_or_default();
            Some(Words(code.split_whitespace().rev().collect())).filter(|words| !words.0.is_empty())
        };
        let mut lines = spaced.lines().filter_map(words).peekable();
        while let Some(mut words) = lines.next() {
            let read = match words.peek() {
                Some("fusion") => crate::schedule::parse(&mut words, &mut lines)
                    .map(|fusion| program.steps.push(ProgramStep::Fusion(Box::new(fusion)))),
                _ => words.line(&mut program),
            };
            read.map_err(|why| format!("line {}: {why}", number.get()))?;
        }
        Ok(program)
    }
}

/// The rest of a line, last word first.
pub(crate) struct Words<'a>(Vec<&'a str>);

impl<'a> Words<'a> {
    pub(crate) fn peek(&self) -> Option<&'a str> {
        self.0.last().copied()
    }

    fn next(&mut self) -> Parsed<&'a str> {
        self.0
            .pop()
            .ok_or_else(|| "the line ends too soon".to_owned())
    }

    pub(crate) fn take(&mut self, word: &str) -> bool {
        self.0.pop_if(|next| *next == word).is_some()
    }

    pub(crate) fn expect(&mut self, word: &str) -> Parsed<&mut Self> {
        if self.take(word) {
            Ok(self)
        } else {
            Err(format!("expected `{word}`"))
        }
    }

    fn read<T>(&mut self, what: &str, read: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
        let word = self.next()?;
        read(word).ok_or_else(|| format!("expected {what}, not `{word}`"))
    }

    pub(crate) fn number<T: FromStr>(&mut self) -> Parsed<T> {
        self.read("a number", |word| word.parse().ok())
    }

    pub(crate) fn id<Id: Idx>(&mut self, prefix: &str) -> Parsed<Id> {
        self.read(&format!("`{prefix}` and a number"), |word| {
            word.strip_prefix(prefix)?.parse::<u16>().ok()
        })
        .map(usize::from)
        .map(Id::from_usize)
    }

    pub(crate) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        self.expect("[")?;
        let mut items = Vec::new();
        while !self.take("]") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn pair(&mut self) -> Parsed<[i64; 2]> {
        self.list(Self::number)?
            .try_into()
            .map_err(|_| "expected two numbers".to_owned())
    }

    pub(crate) fn line(&mut self, program: &mut Program) -> Parsed<()> {
        match (self.peek(), program.steps.last_mut()) {
            (Some("buffer"), _) => {
                let id: NestBufferId = self.expect("buffer")?.id("b")?;
                let bytes = self.number()?;
                let unused = Buffer {
                    home: Home::Temporary,
                    bytes: 0,
                };
                program
                    .buffers
                    .resize(program.buffers.len().max(id.index() + 1), unused);
                program.buffers[id] = Buffer {
                    home: self.home()?,
                    bytes,
                };
            }
            (Some("store"), Some(ProgramStep::Nest(nest))) => {
                let to = self.expect("store")?.access()?;
                nest.stores.push(Store {
                    value: self.id("v")?,
                    to,
                });
            }
            (Some(word), Some(ProgramStep::Nest(nest)))
                if word == format!("v{}", nest.nodes.len()) =>
            {
                self.next()?;
                let element = self.read("a type", ElementType::from_name)?;
                let op = self.node_op(element)?;
                let operands: Vec<_> = (0..self.0.len())
                    .map(|_| self.id("v"))
                    .collect::<Parsed<_>>()?;
                nest.push(op, element, &operands, Default::default());
            }
            _ => program.steps.push(self.step()?),
        }
        self.0
            .pop()
            .map_or(Ok(()), |word| Err(format!("unexpected `{word}`")))
    }

    fn home(&mut self) -> Parsed<Home> {
        Ok(match self.next()? {
            "temporary" => Home::Temporary,
            "window" => Home::Window,
            "input" => Home::Input(self.number()?),
            "output" => Home::Output(self.number()?),
            "aliased" => Home::Aliased(self.number()?),
            "shared_output" => Home::Shared(SharedHome::Output(self.number()?)),
            "shared" => Home::Shared(SharedHome::Slot(SharedId::new(
                self.number::<u16>()?.into(),
            ))),
            "constant" => {
                let bytes: Vec<u8> = self.read("hexadecimal bytes", |word| {
                    (0..word.len())
                        .step_by(2)
                        .map(|at| u8::from_str_radix(word.get(at..at + 2)?, 16).ok())
                        .collect()
                })?;
                Home::Constant(Literal::from_slice(
                    ArrayShape::new(ElementType::U8, [bytes.len()]),
                    &bytes,
                ))
            }
            other => return Err(format!("`{other}` is not a kind of buffer")),
        })
    }

    fn step(&mut self) -> Parsed<ProgramStep> {
        Ok(match self.next()? {
            "nest" => ProgramStep::Nest(Nest {
                axes: self.list(Self::axis)?.into(),
                ..Nest::default()
            }),
            "gather" => ProgramStep::Gather(self.indexed()?),
            "scatter" => ProgramStep::Scatter(self.indexed()?),
            "exchange" => ProgramStep::Exchange(Box::new(Exchange {
                kind: self.read("a kind", |word| {
                    CollectiveKind::ALL
                        .iter()
                        .copied()
                        .find(|kind| kind.name() == word)
                })?,
                op: self.read("an operation", |word| {
                    AluOp::ALL.iter().copied().find(|op| op.name() == word)
                })?,
                ranks: self.list(|words| words.list(Self::number))?,
                src: (self.expect("from")?.access()?, self.number()?),
                dst: (self.expect("to")?.access()?, self.number()?),
                barriers_passed: if self.take("past") { self.number()? } else { 0 },
                origin: Default::default(),
            })),
            word @ ("send" | "receive") => ProgramStep::Message(Box::new(super::Message {
                is_sent: word == "send",
                peer: self.number()?,
                data: (self.access()?, self.number()?),
                origin: Default::default(),
            })),
            "random" => ProgramStep::Random(self.access()?, self.number()?),
            "microscaled" => {
                let operand = |words: &mut Self| -> Parsed<_> {
                    Ok(super::ScaledOperand {
                        format: words.read("a type", ElementType::from_name)?,
                        values: words.access()?,
                        scales: words.access()?,
                    })
                };
                ProgramStep::Microscaled(Box::new(super::Microscaled {
                    sizes: (self.list(Self::number)?.try_into())
                        .map_err(|_| "expected three sizes")?,
                    depth: self.number()?,
                    operands: [operand(self)?, operand(self)?],
                    result: self.expect("to")?.access()?,
                    origin: Default::default(),
                }))
            }
            "rows" => {
                let operand = |words: &mut Self| Ok((words.access()?, words.number()?));
                ProgramStep::Rows(Box::new(super::Rows {
                    rows: self.number()?,
                    work: self.read("a kind of work", |word| {
                        let mut names = super::RowWork::NAMES.into_iter();
                        names.find_map(|(work, name)| (name == word).then_some(work))
                    })?,
                    inputs: self.list(operand)?,
                    outputs: self.list(operand)?,
                    origin: Default::default(),
                }))
            }
            "rank" => ProgramStep::Rank(self.access()?),
            "kernel" => {
                let inputs = self.list(Self::access)?;
                let outputs = self.list(Self::access)?;
                let (kernel, partner) = self.read("a kernel's text in hex", |word| {
                    crate::legalize::kernel::parse(&from_hex(word)?).ok()
                })?;
                ProgramStep::Kernel(Box::new(KernelCall {
                    kernel,
                    partner,
                    inputs,
                    outputs,
                    origin: Default::default(),
                }))
            }
            "barrier" => ProgramStep::Barrier,
            "operator" => {
                let outputs = self.list(Self::access)?;
                let inputs = self.list(Self::access)?;
                ProgramStep::Operator(Box::new(OperatorCall {
                    outputs,
                    inputs,
                    code: self.next()?.parse()?,
                    origin: Default::default(),
                }))
            }
            "open" => ProgramStep::Open(self.opening()?.into()),
            "close" => ProgramStep::Close(self.opening()?.into()),
            "loop" => ProgramStep::Loop,
            "rounds" => ProgramStep::Rounds(self.number()?),
            "while" => ProgramStep::While(self.access()?),
            "if" => ProgramStep::If(self.access()?),
            "else" => ProgramStep::Else,
            "end" => ProgramStep::End,
            other => return Err(format!("unexpected `{other}`")),
        })
    }

    fn opening(&mut self) -> Parsed<Opening> {
        let is_written = self.take("written");
        let window = self.id("b")?;
        let place = if self.take("rounds") {
            Place::ByRound(self.list(Self::access)?)
        } else {
            Place::Displaced {
                start: self.expect("at")?.access()?,
                index: self.expect("plus")?.access()?,
                step: self.expect("times")?.number()?,
            }
        };
        Ok(Opening::new(window, place, is_written))
    }

    fn indexed(&mut self) -> Parsed<Indexed> {
        let [count, length] = self.pair()?.map(|size| size as usize);
        let table = self.expect("table")?.access()?;
        let starts = self.expect("starts")?.access()?;
        Ok(Indexed {
            count,
            length,
            table,
            starts,
            runs: self.expect("runs")?.access()?,
            origin: Default::default(),
        })
    }

    fn axis(&mut self) -> Parsed<Axis> {
        let kind = AXIS_KINDS
            .iter()
            .find(|(_, name)| self.take(name))
            .map_or(AxisKind::Plain, |(kind, _)| *kind);
        Ok(Axis {
            size: self.number()?,
            kind,
            slide: self.take("slide").then(|| self.number()).transpose()?,
        })
    }

    fn affine(&mut self) -> Parsed<Affine> {
        let numbers = self.list(Self::number)?;
        let (&offset, strides) = numbers.split_first().ok_or("expected an offset")?;
        Ok(Affine {
            offset,
            strides: strides.into(),
        })
    }

    fn access(&mut self) -> Parsed<Access> {
        Ok(Access {
            element: self.read("a type", ElementType::from_name)?,
            buffer: self.id("b")?,
            at: self.affine()?,
        })
    }

    fn node_op(&mut self, element: ElementType) -> Parsed<NodeOp> {
        Ok(match self.next()? {
            "load" => NodeOp::Load(Access {
                element,
                buffer: self.id("b")?,
                at: self.affine()?,
            }),
            "constant" => NodeOp::Constant(self.read("bits", |word| {
                u32::from_str_radix(word.strip_prefix("0x")?, 16).ok()
            })?),
            "iota" => NodeOp::Iota(self.affine()?),
            "compare" => NodeOp::Compare(self.read("a direction", Direction::from_name)?),
            "select" => NodeOp::Select,
            "convert" => NodeOp::Convert,
            "bitcast" => NodeOp::Bitcast,
            "reduce" => NodeOp::Reduce(self.read("an operation", BinaryOp::from_name)?),
            "product" => {
                let mut product = Product {
                    stationary: self.access()?,
                    moving: self.access()?,
                    slides: Vec::new(),
                };
                while self.take("slide") {
                    product.slides.push(self.slide()?);
                }
                NodeOp::Product(Box::new(product))
            }
            name => (UnaryOp::from_name(name).map(NodeOp::Unary))
                .or_else(|| BinaryOp::from_name(name).map(NodeOp::Binary))
                .ok_or_else(|| format!("`{name}` is not an operation"))?,
        })
    }

    fn slide(&mut self) -> Parsed<Slide> {
        let [size, stride] = self.pair()?;
        let mut window = WindowDim::of_size(0);
        window.stride = self.expect("stride")?.number()?;
        window.pad_low = self.expect("pad")?.number()?;
        [window.base_dilation, window.window_dilation] =
            self.expect("dilate")?.pair()?.map(|step| step as usize);
        Ok(Slide {
            size: size as usize,
            stride,
            window,
        })
    }
}
