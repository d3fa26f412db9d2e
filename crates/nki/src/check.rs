//! What operands must be, in the words of a kernel's author. Each check takes the operands with the
//! names of their parameters. What the chip itself refuses is asked of [`opentrn_isa::rules`].

use opentrn_isa::{Chip, Engine, Generation, rules};

use crate::types::{self, DType};
use crate::{Result, Tensor};

pub type Operands<'a> = &'a [(&'a str, &'a Tensor)];

fn listing(operands: Operands, fact: impl Fn(&Tensor) -> String) -> String {
    let each = |&(name, tensor): &(&str, &Tensor)| format!("`{name}` is {}", fact(tensor));
    operands.iter().map(each).collect::<Vec<_>>().join(", ")
}

fn shapes(operands: Operands) -> String {
    listing(operands, |tensor| tensor.shape().to_string())
}

fn all_agree<T: PartialEq>(operands: Operands, fact: impl Fn(&Tensor) -> T) -> bool {
    operands
        .windows(2)
        .all(|pair| fact(pair[0].1) == fact(pair[1].1))
}

/// `what` is the subject of the message.
pub fn needs(chip: &Chip, first: Generation, what: impl std::fmt::Display) -> Result<()> {
    ensure!(
        chip.generation >= first,
        "{what} needs {first} or later, but the target is {}",
        chip.name
    );
    Ok(())
}

pub fn not_empty(operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            tensor.axes.iter().all(|axis| axis.count > 0),
            "`{name}` has shape {}: a slice that selects nothing cannot be an operand",
            tensor.shape()
        );
    }
    Ok(())
}

/// What every operand of an engine must be.
pub fn on_chip(operands: Operands) -> Result<()> {
    for &(name, tensor) in operands {
        not_empty(&[(name, tensor)])?;
        ensure!(
            tensor.on_chip(),
            "`{name}` is in HBM, but must be in SBUF or PSUM; load it with nisa.dma_copy"
        );
        narrow(tensor)?;
        let rows = tensor.axes[0];
        ensure!(
            rows.count == 1 || rows.step == 1,
            "`{name}` has a partition step of {}, but engines take consecutive partitions",
            rows.step
        );
        // A pattern that leaves the chip is refused with its bounds.
        let within = |number: i64| number.clamp(0, Chip::PARTITIONS as i64) as u32;
        let first = tensor.first_partition();
        ensure!(
            rules::may_start_at(within(first), within(rows.count)),
            "`{name}` starts at partition {first}, but {} partitions must start at a multiple of {}",
            rows.count,
            rules::start_alignment(within(rows.count))
        );
    }
    Ok(())
}

pub fn in_sbuf(why: &str, operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            tensor.in_sbuf(),
            "`{name}` is in {}, but must be in SBUF: {why}",
            tensor.memory
        );
    }
    Ok(())
}

pub fn in_hbm(operands: Operands) -> Result<()> {
    not_empty(operands)?;
    for (name, tensor) in operands {
        ensure!(
            !tensor.on_chip(),
            "`{name}` is in {}, but must be in HBM",
            tensor.memory
        );
    }
    Ok(())
}

pub fn on_gpsimd(operands: Operands) -> Result<()> {
    const { assert!(!rules::reaches_psum(Engine::Pool)) };
    on_chip(operands)?;
    in_sbuf("the GpSimd Engine cannot reach PSUM", operands)
}

pub fn within_reach_of_dma(operands: Operands) -> Result<()> {
    not_empty(operands)?;
    for (name, tensor) in operands {
        ensure!(
            !tensor.in_psum(),
            "`{name}` is in PSUM, which DMA cannot reach; go through SBUF with nisa.tensor_copy"
        );
    }
    Ok(())
}

/// The memory of a tile, as the chip's rules name it.
pub(crate) fn memory_of(tile: &Tensor) -> opentrn_isa::Memory {
    match tile.in_psum() {
        true => opentrn_isa::Memory::Psum,
        false => opentrn_isa::Memory::Sbuf,
    }
}

pub fn not_both_in_psum(operands: Operands) -> Result<()> {
    ensure!(
        rules::can_read_together(operands.iter().map(|(_, tile)| memory_of(tile))),
        "`{}` cannot both be in PSUM; copy one to SBUF",
        Vec::from_iter(operands.iter().map(|(name, _)| *name)).join("` and `")
    );
    Ok(())
}

pub fn same_partitions(operands: Operands) -> Result<()> {
    ensure!(
        all_agree(operands, Tensor::rows),
        "the operands must have the same number of partitions, but {}",
        shapes(operands)
    );
    Ok(())
}

pub fn elementwise(operands: Operands) -> Result<()> {
    on_chip(operands)?;
    ensure!(
        all_agree(operands, |tensor| (tensor.rows(), tensor.elements())),
        "the operands must have the same partitions and elements in each, but {}",
        shapes(operands)
    );
    Ok(())
}

pub fn same_size(dst: &Tensor, src: &Tensor) -> Result<()> {
    ensure!(
        dst.size() == src.size(),
        "`dst` is {} and the source is {}, but they must have the same number of elements",
        dst.shape(),
        src.shape()
    );
    Ok(())
}

pub fn typed(allowed: &[DType], operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            allowed.contains(&tensor.dtype),
            "`{name}` is {}, but must be {}",
            tensor.type_name(),
            Vec::from_iter(allowed.iter().map(|&dtype| types::name(dtype))).join(" or ")
        );
    }
    Ok(())
}

pub fn not_typed(refused: &[DType], operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            !refused.contains(&tensor.dtype),
            "`{name}` cannot be {}",
            tensor.type_name()
        );
    }
    Ok(())
}

pub fn same_dtype(operands: Operands) -> Result<()> {
    ensure!(
        all_agree(operands, Tensor::dtype),
        "the operands must have the same type, but {}",
        listing(operands, |tensor| tensor.type_name().into())
    );
    Ok(())
}

fn of_kind(kind: &str, is_of_it: fn(DType) -> bool, operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            is_of_it(tensor.dtype),
            "`{name}` is {}, but must have {kind} type",
            tensor.type_name()
        );
    }
    Ok(())
}

pub fn integers(operands: Operands) -> Result<()> {
    of_kind("an integer", types::is_integer, operands)
}

pub fn floats(operands: Operands) -> Result<()> {
    of_kind("a float", types::is_float, operands)
}

pub fn bitwise(operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            types::is_integer(tensor.dtype),
            "bitwise operators take integer types, but `{name}` is {}; use .view() for its bits",
            tensor.type_name()
        );
    }
    Ok(())
}

pub fn within_rank(most: usize, operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            tensor.rank() <= most,
            "`{name}` has shape {}, but can have at most {most} dimensions",
            tensor.shape()
        );
    }
    Ok(())
}

/// A tile that has one element in each partition of `like`.
pub fn column(name: &str, tensor: &Tensor, like: &Tensor) -> Result<()> {
    on_chip(&[(name, tensor)])?;
    ensure!(
        tensor.rows() == like.rows() && tensor.elements() == 1,
        "`{name}` has shape {}, but as a tile must have shape ({}, 1)",
        tensor.shape(),
        like.rows()
    );
    not_listed(&[(name, tensor)])
}

pub fn not_listed(operands: Operands) -> Result<()> {
    for (name, tensor) in operands {
        ensure!(
            !tensor.is_listed(),
            "`{name}` cannot be an `.indirect()` view; gather it with nisa.tensor_copy first"
        );
    }
    Ok(())
}

fn list_of(tensor: &Tensor) -> Option<&Tensor> {
    tensor.index().filter(|_| tensor.is_listed())
}

/// Only tiles with addresses are held to this: the compiler may move the others.
fn start_together(names: impl FnOnce() -> String, one: &Tensor, other: &Tensor) -> Result<()> {
    let starts = [one, other].map(Tensor::first_partition);
    ensure!(
        !(one.home.has_address && other.home.has_address) || starts[0] == starts[1],
        "{} must start on the same partition, but start on {} and {}",
        names(),
        starts[0],
        starts[1]
    );
    Ok(())
}

/// For an instruction that takes `.indirect()` views. The index of `dst` goes with the first source.
pub fn lists(dst: &Tensor, engine: Option<Engine>, sources: Operands) -> Result<()> {
    for (name, tensor) in sources {
        if let Some(index) = list_of(tensor) {
            start_together(|| format!("`{name}` and its index"), tensor, index)?;
        }
    }
    let (Some(index), Some((name, source))) = (list_of(dst), sources.first()) else {
        return Ok(());
    };
    ensure!(
        engine != Some(Engine::Act) || !dst.in_psum(),
        "the Scalar Engine cannot scatter to PSUM; make `dst` a tile of SBUF"
    );
    if source.in_sbuf() {
        start_together(|| format!("the index of `dst` and `{name}`"), index, source)
    } else if let Some(theirs) = list_of(source) {
        let names = || format!("the index of `dst` and that of `{name}`");
        start_together(names, index, theirs)
    } else {
        Ok(())
    }
}

/// Only transfers and registers take integers of 64 bits.
pub(crate) fn narrow(tensor: &Tensor) -> Result<()> {
    ensure!(
        tensor.type_size() < 8,
        "the engines cannot compute with {}, which only nisa.dma_copy and scalars take; use int32",
        tensor.type_name()
    );
    Ok(())
}
