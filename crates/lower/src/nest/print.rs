//! The text form. `parse` reads it back, except for origins.

use std::fmt::{self, Display, Formatter};

use index_vec::index_vec;
use opentrn_hlo::WindowDim;

use super::{
    Access, Affine, Axis, AxisKind, Exchange, Home, Indexed, Nest, NodeOp, PerBuffer, Program,
    ProgramStep, SharedHome, Slide,
};

pub(super) const AXIS_KINDS: [(AxisKind, &str); 4] = [
    (AxisKind::Plain, ""),
    (AxisKind::Reduced, "reduced"),
    (AxisKind::Row, "row"),
    (AxisKind::Column, "column"),
];

impl Display for Program {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mut used: PerBuffer<bool> = index_vec![false; self.buffers.len()];
        for step in &self.steps {
            step.for_each_access(|access, _| used[access.buffer] = true);
            if let ProgramStep::Fusion(fusion) = step {
                fusion.locals.iter().for_each(|&local| used[local] = true);
            }
        }
        for (id, buffer) in self.buffers.iter_enumerated().filter(|(id, _)| used[*id]) {
            write!(f, "buffer b{id} {} ", buffer.bytes)?;
            match &buffer.home {
                Home::Window => f.write_str("window")?,
                Home::Temporary => f.write_str("temporary")?,
                Home::Input(number) => write!(f, "input {number}")?,
                Home::Output(number) => write!(f, "output {number}")?,
                Home::Aliased(number) => write!(f, "aliased {number}")?,
                Home::Shared(SharedHome::Output(number)) => write!(f, "shared_output {number}")?,
                Home::Shared(SharedHome::Slot(slot)) => write!(f, "shared {}", slot.index())?,
                Home::Constant(literal) => {
                    f.write_str("constant ")?;
                    literal
                        .bytes()
                        .iter()
                        .try_for_each(|byte| write!(f, "{byte:02x}"))?;
                }
            }
            writeln!(f)?;
        }
        self.steps
            .iter()
            .try_for_each(|step| self.write_step(f, step))
    }
}

impl Display for ProgramStep {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Program::default().write_step(f, self)
    }
}

impl Program {
    fn write_step(&self, f: &mut Formatter, step: &ProgramStep) -> fmt::Result {
        match step {
            ProgramStep::Nest(nest) => self.write_nest(f, nest, ""),
            ProgramStep::Fusion(fusion) => self.write_fusion(f, fusion),
            ProgramStep::Gather(Indexed {
                count,
                length,
                table,
                starts,
                runs,
                ..
            })
            | ProgramStep::Scatter(Indexed {
                count,
                length,
                table,
                starts,
                runs,
                ..
            }) => {
                let name = if matches!(step, ProgramStep::Gather(_)) {
                    "gather"
                } else {
                    "scatter"
                };
                writeln!(
                    f,
                    "{name} [{count}, {length}] table {table} starts {starts} runs {runs}"
                )
            }
            ProgramStep::Exchange(exchange) => {
                let Exchange {
                    kind,
                    op,
                    ranks,
                    src: (src, read),
                    dst: (dst, written),
                    barriers_passed,
                    ..
                } = &**exchange;
                write!(
                    f,
                    "exchange {kind} {op} {ranks:?} from {src} {read} to {dst} {written}"
                )?;
                match barriers_passed {
                    0 => writeln!(f),
                    count => writeln!(f, " past {count}"),
                }
            }
            ProgramStep::Message(message) => {
                let (access, count) = &message.data;
                writeln!(
                    f,
                    "{} {} {access} {count}",
                    if message.is_sent { "send" } else { "receive" },
                    message.peer
                )
            }
            ProgramStep::Random(dst, count) => writeln!(f, "random {dst} {count}"),
            ProgramStep::Microscaled(step) => writeln!(f, "{step}"),
            ProgramStep::Rows(step) => writeln!(f, "{step}"),
            ProgramStep::Rank(dst) => writeln!(f, "rank {dst}"),
            ProgramStep::Kernel(call) => {
                let [inputs, outputs] = [&call.inputs, &call.outputs]
                    .map(|side| Vec::from_iter(side.iter().map(Access::to_string)).join(", "));
                let cores = std::iter::once(&call.kernel).chain(&call.partner);
                let text: String = cores
                    .flat_map(|kernel| kernel.to_string().into_bytes())
                    .map(|byte| format!("{byte:02x}"))
                    .collect();
                writeln!(f, "kernel [{inputs}] [{outputs}] {text}")
            }
            ProgramStep::Operator(call) => {
                let list = |all: &[Access]| {
                    all.iter()
                        .map(Access::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                };
                writeln!(
                    f,
                    "operator [{}] [{}] {}",
                    list(&call.outputs),
                    list(&call.inputs),
                    call.code
                )
            }
            ProgramStep::Barrier => writeln!(f, "barrier"),
            ProgramStep::Open(opening) => writeln!(f, "open {opening}"),
            ProgramStep::Close(opening) => writeln!(f, "close {opening}"),
            ProgramStep::Loop => writeln!(f, "loop"),
            ProgramStep::Rounds(count) => writeln!(f, "rounds {count}"),
            ProgramStep::While(condition) => writeln!(f, "while {condition}"),
            ProgramStep::If(condition) => writeln!(f, "if {condition}"),
            ProgramStep::Else => writeln!(f, "else"),
            ProgramStep::End => writeln!(f, "end"),
        }
    }

    pub(crate) fn write_nest(&self, f: &mut Formatter, nest: &Nest, indent: &str) -> fmt::Result {
        let axes: Vec<_> = nest.axes.iter().map(Axis::to_string).collect();
        writeln!(f, "{indent}nest [{}]", axes.join(", "))?;
        for (id, node) in nest.nodes.iter_enumerated() {
            write!(f, "{indent}  v{id} = {} {}", node.element, node.op)?;
            node.operands
                .iter()
                .try_for_each(|operand| write!(f, " v{operand}"))?;
            match node
                .origin
                .index()
                .checked_sub(1)
                .and_then(|origin| self.origins.get(origin))
            {
                Some(origin) if !matches!(node.op, NodeOp::Load(_)) => {
                    writeln!(f, "  # {}", origin.name.escape_debug())?
                }
                _ => writeln!(f)?,
            }
        }
        nest.stores
            .iter()
            .try_for_each(|store| writeln!(f, "{indent}  store {} v{}", store.to, store.value))
    }
}

impl Display for Axis {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if let Some((_, name)) = AXIS_KINDS[1..].iter().find(|(kind, _)| *kind == self.kind) {
            write!(f, "{name} ")?;
        }
        write!(f, "{}", self.size)?;
        self.slide
            .map_or(Ok(()), |slide| write!(f, " slide {slide}"))
    }
}

impl Display for NodeOp {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            NodeOp::Load(access) => write!(f, "load b{}{}", access.buffer, access.at),
            NodeOp::Constant(bits) => write!(f, "constant {bits:#x}"),
            NodeOp::Iota(at) => write!(f, "iota {at}"),
            NodeOp::Unary(op) => op.fmt(f),
            NodeOp::Binary(op) => op.fmt(f),
            NodeOp::Compare(direction) => write!(f, "compare {direction}"),
            NodeOp::Select => f.write_str("select"),
            NodeOp::Convert => f.write_str("convert"),
            NodeOp::Bitcast => f.write_str("bitcast"),
            NodeOp::Reduce(op) => write!(f, "reduce {op}"),
            NodeOp::Product(product) => {
                write!(f, "product {} {}", product.stationary, product.moving)?;
                product.slides.iter().try_for_each(
                    |Slide {
                         size,
                         stride,
                         window,
                     }| {
                        let WindowDim {
                            pad_low,
                            base_dilation,
                            window_dilation,
                            ..
                        } = window;
                        write!(
                            f,
                            " slide [{size}, {stride}] stride {} pad {pad_low}",
                            window.stride
                        )?;
                        write!(f, " dilate [{base_dilation}, {window_dilation}]")
                    },
                )
            }
        }
    }
}

impl Display for Affine {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "[{}", self.offset)?;
        for (axis, stride) in self.strides.iter().enumerate() {
            write!(f, "{} {stride}", if axis == 0 { ";" } else { "," })?;
        }
        f.write_str("]")
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{} b{}{}", self.element, self.buffer, self.at)
    }
}
