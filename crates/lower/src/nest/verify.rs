//! Checks the loop IR between passes:
//!
//! - control flow is balanced, and a temporary is written before it is read;
//! - every access has a stride for each axis and stays inside its buffer, and only writable buffers
//!   are written;
//! - operands come before their users, in the number and types that the operation takes;
//! - a nest that reads a buffer that it writes does both at the same place, once for each element.

use opentrn_hlo::ElementType;
use smallvec::SmallVec;

use super::{
    Access, Home, Nest, Node, NodeId, NodeOp, Opening, PerAxis, PerBuffer, Place, Product, Program,
    ProgramStep, Store,
};

pub(crate) type Checked = Result<(), String>;

pub(crate) fn require(holds: bool, why: &str) -> Checked {
    if holds { Ok(()) } else { Err(why.to_owned()) }
}

pub fn verify(program: &Program) -> Checked {
    let mut written: PerBuffer<bool> = program
        .buffers
        .iter()
        .map(|buffer| !matches!(buffer.home, Home::Temporary | Home::Output(_)))
        .collect();
    let mut open = Vec::new();
    for (number, step) in program.steps.iter().enumerate() {
        (check_order(program, step, &mut written))
            .and_then(|()| check_step(program, step, &mut open))
            .map_err(|why| format!("step {number}: {why}"))?;
    }
    require(open.is_empty(), "a loop or branch has no end")
}

fn check_order(program: &Program, step: &ProgramStep, written: &mut PerBuffer<bool>) -> Checked {
    let mut result = Ok(());
    if let ProgramStep::Open(opening) = step
        && opening.is_written
    {
        // What lies under a window may get its first contents through it.
        for under in opening.under() {
            (written.get_mut(under.buffer).into_iter()).for_each(|written| *written = true);
        }
    }
    step.for_each_access(|access, writes| {
        let why = match program
            .buffers
            .get(access.buffer)
            .map(|buffer| &buffer.home)
        {
            None => "is not declared",
            Some(Home::Input(_) | Home::Constant(_)) if writes => "cannot be written",
            Some(_) if !writes && !written[access.buffer] => "is read before it is written",
            Some(_) => return written[access.buffer] = true,
        };
        result = Err(format!("b{} {why}", access.buffer));
    });
    result
}

fn check_step<'a>(
    program: &Program,
    step: &'a ProgramStep,
    open: &mut Vec<&'a ProgramStep>,
) -> Checked {
    match step {
        ProgramStep::Nest(nest) => return check_nest(program, nest),
        ProgramStep::Fusion(fusion) => return crate::schedule::check(program, fusion),
        ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) => {
            check_access(program, &indexed.table, &[])?;
            check_access(program, &indexed.starts, &[indexed.count])?;
            return check_access(program, &indexed.runs, &[indexed.count, indexed.length]);
        }
        ProgramStep::Exchange(exchange) => {
            let sides = [&exchange.src, &exchange.dst];
            return sides
                .into_iter()
                .try_for_each(|(access, count)| check_access(program, access, &[*count]));
        }
        ProgramStep::Message(message) => {
            return check_access(program, &message.data.0, &[message.data.1]);
        }
        ProgramStep::Random(dst, count) => return check_access(program, dst, &[*count]),
        ProgramStep::Barrier => return Ok(()),
        ProgramStep::Microscaled(step) => {
            return step
                .boxes()
                .try_for_each(|(access, sizes)| check_access(program, access, &sizes));
        }
        ProgramStep::Rows(step) => {
            return step.operands().try_for_each(|(access, length)| {
                check_access(program, access, &[step.rows, *length])
            });
        }
        ProgramStep::Rank(dst) => return check_access(program, dst, &[]),
        ProgramStep::Kernel(call) => {
            return call
                .inputs
                .iter()
                .chain(&call.outputs)
                .try_for_each(|access| check_access(program, access, &[]));
        }
        ProgramStep::Operator(call) => {
            return call
                .outputs
                .iter()
                .chain(&call.inputs)
                .try_for_each(|access| check_access(program, access, &[]));
        }
        ProgramStep::End => {
            return require(
                !matches!(open.pop(), None | Some(ProgramStep::Loop)),
                "`end` closes nothing",
            );
        }
        ProgramStep::Open(opening) | ProgramStep::Close(opening) => {
            return check_opening(program, opening);
        }
        ProgramStep::While(_) | ProgramStep::Rounds(_) => require(
            matches!(open.pop(), Some(ProgramStep::Loop)),
            "`while` is not in a loop",
        )?,
        ProgramStep::Else => require(
            matches!(open.pop(), Some(ProgramStep::If(_))),
            "`else` has no `if`",
        )?,
        ProgramStep::Loop | ProgramStep::If(_) => {}
    }
    open.push(step);
    if let ProgramStep::While(condition) | ProgramStep::If(condition) = step {
        require(
            condition.element == ElementType::S32,
            "a condition must be s32",
        )?;
        check_access(program, condition, &[])?;
    }
    Ok(())
}

fn check_opening(program: &Program, opening: &Opening) -> Checked {
    let window = &program.buffers[opening.window.buffer];
    require(window.home == Home::Window, "only a window can be opened")?;
    if let Place::Displaced { index, .. } = &opening.place {
        require(index.element == ElementType::S32, "an index must be s32")?;
        check_access(program, index, &[])?;
    }
    opening.under().iter().try_for_each(|start| {
        require(start.element == ElementType::U8, "a window starts at a u8")?;
        check_reach(program, start, [(window.bytes, 1)].into_iter())
    })
}

fn check_access(program: &Program, access: &Access, sizes: &[usize]) -> Checked {
    require(
        access.at.strides.len() == sizes.len(),
        "an access lacks a stride for each axis",
    )?;
    check_reach(
        program,
        access,
        sizes.iter().copied().zip(access.at.strides.iter().copied()),
    )
}

fn check_reach(
    program: &Program,
    access: &Access,
    loops: impl Iterator<Item = (usize, i64)>,
) -> Checked {
    let mut low = access.at.offset;
    let mut high = access.at.offset;
    for (size, stride) in loops {
        *(if stride < 0 { &mut low } else { &mut high }) += (size as i64 - 1) * stride;
    }
    let inside = low >= 0
        && (high as usize + 1) * access.element.bytes() <= program.buffers[access.buffer].bytes;
    if inside {
        Ok(())
    } else {
        Err(format!("{access} leaves its buffer"))
    }
}

pub(crate) fn check_nest(program: &Program, nest: &Nest) -> Checked {
    let sizes: PerAxis<usize> = nest.axes.iter().map(|axis| axis.size).collect();
    require(!sizes.contains(&0), "an axis is empty")?;
    nest.accesses()
        .try_for_each(|access| check_access(program, access, &sizes))?;
    for (id, node) in nest.nodes.iter_enumerated() {
        check_node(nest, id, node).map_err(|why| format!("v{id}: {why}"))?;
    }
    if let Some((_, Product { moving, slides, .. })) = nest.product() {
        let plain = sizes.iter().copied().zip(moving.at.strides.iter().copied());
        check_reach(
            program,
            moving,
            plain.chain(slides.iter().map(|slide| (slide.size, slide.stride))),
        )?;
        let sums = nest
            .nodes
            .iter()
            .filter(|node| matches!(node.op, NodeOp::Product(_) | NodeOp::Reduce(_)));
        require(
            sums.count() == 1,
            "a product shares its nest with another sum",
        )?;
    }
    for Store { value, to } in &nest.stores {
        require(
            nest.nodes
                .get(*value)
                .is_some_and(|node| node.element == to.element),
            "a store has the wrong type",
        )?;
        require(
            to.at.strides.iter().all(|&stride| stride >= 0),
            "a store runs backwards",
        )?;
    }
    require(
        nest.updates_safely(),
        "a buffer is written, and also reached at another place",
    )
}

fn check_node(nest: &Nest, id: NodeId, node: &Node) -> Checked {
    require(
        node.operands.iter().all(|&operand| operand < id),
        "an operand comes later",
    )?;
    let types: SmallVec<[_; 3]> = node
        .operands
        .iter()
        .map(|&operand| nest.nodes[operand].element)
        .collect();
    let element = node.element;
    let fits = match (&node.op, &types[..]) {
        (NodeOp::Load(access), []) => access.element == element,
        (NodeOp::Constant(_), []) | (NodeOp::Convert, [_]) => true,
        (NodeOp::Iota(at), []) => at.strides.len() == nest.axes.len(),
        (NodeOp::Unary(_), &[a]) => a == element,
        (NodeOp::Binary(_), &[a, b]) | (NodeOp::Select, &[ElementType::Pred, a, b]) => {
            a == element && b == element
        }
        (NodeOp::Compare(_), [a, b]) => a == b && element == ElementType::Pred,
        (NodeOp::Bitcast, [a]) => a.bytes() == element.bytes(),
        (NodeOp::Reduce(_), [_]) => element == ElementType::F32,
        (NodeOp::Product(product), []) => {
            let [a, b] = [&product.stationary, &product.moving].map(|it| it.element);
            (a == b || a.bytes() != b.bytes() || a.bytes() == 1) && element == ElementType::F32
        }
        _ => false,
    };
    require(fits, "the operands do not fit the operation")
}

impl Nest {
    /// Whether tiles can run one after another, although the nest may read buffers that it writes.
    pub fn updates_safely(&self) -> bool {
        let multiplied = |buffer| {
            self.product().is_some_and(|(_, product)| {
                [product.stationary.buffer, product.moving.buffer].contains(&buffer)
            })
        };
        self.stores.iter().all(|Store { to, .. }| {
            let mut sharers = self
                .accesses()
                .filter(|other| other.buffer == to.buffer && !std::ptr::eq(*other, to));
            sharers.all(|other| {
                let is_store = self
                    .stores
                    .iter()
                    .any(|store| std::ptr::eq(&store.to, other));
                let once = self.axes.iter().zip(&to.at.strides).all(|(axis, &stride)| {
                    stride != 0 || axis.size == 1 || axis.is_reduced() && self.product().is_some()
                });
                !is_store && once && other.coincides(to) && !multiplied(to.buffer)
            })
        })
    }
}
