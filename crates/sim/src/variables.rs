//! Where each variable's bytes are, and the bounds check of every DMA access.

use std::ops::Range;

use opentrn_isa::{Chip, Memory};
use opentrn_neff::{Bytes, Core, Neff, Variable, VariableKind};

use crate::error::{Result, ensure, error};
use crate::memory::{ByteStream, Loop, Space};

/// What stands behind one region of a run.
pub(crate) enum Backing {
    Input(usize),
    Output(usize),
    Constant(Bytes),
    OnChip(Space),
    Scratch(u64),
}

/// The first regions are these for each core: its [`Space`]s, then its scratch area. Inputs and
/// outputs follow.
pub(crate) const REGIONS_PER_CORE: usize = Space::ALL.len() + 1;

#[derive(Clone, Copy)]
enum Home {
    Sbuf {
        core: usize,
    },
    Hbm {
        region: usize,
        start: u64,
        size: u64,
    },
    /// A list of other variables.
    Nowhere,
}

/// A checked stream in one region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub region: usize,
    pub stream: ByteStream,
    /// For a span in SBUF: the bytes of a partition that it may touch.
    pub columns: Option<(u32, u32)>,
}

/// A variable's position in its core's list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Var(usize);

/// One core's variables. Its own SBUF is always the last, declared or not.
pub(crate) struct Variables {
    chip: &'static Chip,
    ids: Vec<u32>,
    names: Vec<String>,
    homes: Vec<Home>,
    /// Each with its own id.
    dge_tables: Vec<(u32, Vec<u32>)>,
}

/// Each variable has a device address of its own, this far from the next, so a stray address still
/// names it.
const ADDRESS_SPACING_BITS: u32 = 39;

/// Lays out the variables of every core.
pub(crate) fn lay_out(neff: &Neff, chip: &'static Chip) -> Result<(Vec<Backing>, Vec<Variables>)> {
    let mut backings = Vec::new();
    for _ in &neff.cores {
        backings.extend(
            Space::ALL
                .map(Backing::OnChip)
                .into_iter()
                .chain([Backing::Scratch(0)]),
        );
    }
    let first_input = backings.len();
    backings.extend((0..neff.inputs.len()).map(Backing::Input));
    let first_output = backings.len();
    backings.extend((0..neff.outputs.len()).map(Backing::Output));
    let mut input_regions: Vec<_> = (first_input..first_output).collect();
    for (n, output) in neff.outputs.iter().enumerate() {
        if let Some(input) = output.alias {
            input_regions[input] = first_output + n;
        }
    }

    let mut cores: Vec<Variables> = Vec::new();
    let scratch_of = |core: usize| core * REGIONS_PER_CORE + Space::ALL.len();
    let window = |backings: &mut [Backing], core: usize, start: u64, size: u64| {
        if let Backing::Scratch(end) = &mut backings[scratch_of(core)] {
            *end = (start + size).max(*end);
        }
        Home::Hbm {
            region: scratch_of(core),
            start,
            size,
        }
    };
    for (number, core) in neff.cores.iter().enumerate() {
        let mut homes = Vec::with_capacity(core.variables.len() + 1);
        for &Variable { size, ref kind, .. } in &core.variables {
            let whole = |region| Home::Hbm {
                region,
                start: 0,
                size,
            };
            let mut own = |backing| {
                backings.push(backing);
                whole(backings.len() - 1)
            };
            homes.push(match *kind {
                VariableKind::StateBuffer => Home::Sbuf { core: number },
                VariableKind::Input(index) => whole(input_regions[index]),
                VariableKind::Output(index) => whole(first_output + index),
                VariableKind::File(ref data) => own(Backing::Constant(data.clone())),
                VariableKind::TmpBuf => own(Backing::Scratch(size)),
                VariableKind::Pointer(id) => own(Backing::Constant(
                    address_of(core, id).to_le_bytes().to_vec().into(),
                )),
                VariableKind::Virtual { offset } => window(&mut backings, number, offset, size),
                VariableKind::Remote {
                    core,
                    offset: Some(offset),
                } => window(&mut backings, core, offset, size),
                VariableKind::Remote { .. } | VariableKind::DgeTable(_) | VariableKind::List(_) => {
                    Home::Nowhere
                }
            });
        }
        homes.push(Home::Sbuf { core: number });
        let dge_tables = core
            .variables
            .iter()
            .filter_map(|variable| match &variable.kind {
                VariableKind::DgeTable(ids) => Some((variable.id, ids.clone())),
                _ => None,
            });
        cores.push(Variables {
            chip,
            ids: core.variables.iter().map(|variable| variable.id).collect(),
            names: core
                .variables
                .iter()
                .map(|variable| variable.name.clone())
                .chain(["SB".into()])
                .collect(),
            homes,
            dge_tables: dge_tables.collect(),
        });
    }
    resolve_remotes(neff, &mut cores)?;
    Ok((backings, cores))
}

fn address_of(core: &Core, id: u32) -> u64 {
    (core.variables.partition_point(|variable| variable.id < id) as u64 + 1) << ADDRESS_SPACING_BITS
}

fn resolve_remotes(neff: &Neff, cores: &mut [Variables]) -> Result {
    for (number, core) in neff.cores.iter().enumerate() {
        for (position, variable) in core.variables.iter().enumerate() {
            let VariableKind::Remote {
                core: owner,
                offset: None,
            } = variable.kind
            else {
                continue;
            };
            let name = Variable::remote_name(&variable.name).map_or("", |(name, _)| name);
            let found = cores[owner].names.iter().position(|known| known == name);
            let found = found.ok_or_else(|| {
                error!(BadInput, "core {owner} has no variable {name:?} to share")
            })?;
            cores[number].homes[position] = cores[owner].homes[found];
        }
    }
    Ok(())
}

impl Variables {
    pub fn sbuf(&self) -> Var {
        Var(self.homes.len() - 1)
    }

    pub fn chip(&self) -> &'static Chip {
        self.chip
    }

    /// The id, name, region and bytes of each variable in HBM.
    pub fn in_hbm(&self) -> impl Iterator<Item = (u32, &str, usize, Range<usize>)> {
        self.names
            .iter()
            .zip(&self.homes)
            .zip(&self.ids)
            .filter_map(|((name, home), &id)| match *home {
                Home::Hbm {
                    region,
                    start,
                    size,
                } => Some((
                    id,
                    name.as_str(),
                    region,
                    start as usize..(start + size) as usize,
                )),
                _ => None,
            })
    }

    /// These bytes of a region, with all of each variable that has any of them.
    pub fn around(&self, region: usize, bytes: Range<usize>) -> Range<usize> {
        let met = self.in_hbm().filter(|(.., other, own)| {
            *other == region && own.start < bytes.end && bytes.start < own.end
        });
        met.fold(bytes.clone(), |all, (.., own)| {
            all.start.min(own.start)..all.end.max(own.end)
        })
    }

    pub fn by_id(&self, id: u32) -> Result<Var> {
        self.ids
            .binary_search(&id)
            .map(Var)
            .map_err(|_| error!(Illegal, "no variable has id {id}"))
    }

    /// An entry of the table that a call brought, or else of the program's first.
    pub fn in_table(&self, arguments: Option<u32>, index: u32) -> Result<Var> {
        let table = self
            .dge_tables
            .iter()
            .find(|(id, _)| arguments.is_none_or(|wanted| wanted == *id));
        let id = table.and_then(|(_, ids)| ids.get(index as usize));
        self.by_id(*id.ok_or_else(|| error!(Illegal, "the DGE table has no entry {index}"))?)
    }

    pub fn is_table(&self, id: u32) -> bool {
        self.dge_tables.iter().any(|(known, _)| *known == id)
    }

    /// The variable nearest to a device address, and the offset from its start.
    pub fn at_address(&self, address: u64) -> Result<(Var, i64)> {
        let nearest = address.wrapping_add(1 << (ADDRESS_SPACING_BITS - 1)) >> ADDRESS_SPACING_BITS;
        let known = (1..=self.ids.len() as u64).contains(&nearest);
        ensure!(
            known,
            OutOfBounds,
            "device address {address:#x} lies in no variable"
        );
        Ok((
            Var(nearest as usize - 1),
            address.wrapping_sub(nearest << ADDRESS_SPACING_BITS) as i64,
        ))
    }

    pub fn is_list(&self, var: Var) -> bool {
        matches!(self.homes[var.0], Home::Nowhere)
    }

    pub fn name(&self, var: Var) -> &str {
        &self.names[var.0]
    }

    /// The region and the start of one run, or `None` if it is out of bounds. The outer `None` is
    /// for a variable that is not in HBM.
    #[inline]
    pub fn run_in_hbm(&self, var: Var, offset: i64, run: usize) -> Option<Option<(usize, usize)>> {
        let Home::Hbm {
            region,
            start,
            size,
        } = self.homes[var.0]
        else {
            return None;
        };
        let offset = u64::try_from(offset).ok();
        let offset = offset.filter(|offset| offset + run as u64 <= size);
        Some(offset.map(|offset| (region, (start + offset) as usize)))
    }

    /// Checks a stream of runs against the variable's bounds.
    pub fn span(&self, var: Var, offset: i64, run: usize, loops: &[Loop]) -> Result<Span> {
        let name = self.name(var);
        let home = self.homes[var.0];
        let stream = |start: i128, loops: &mut dyn Iterator<Item = Loop>| {
            ByteStream::new(start as usize, run, loops).ok_or_else(|| {
                error!(
                    Unsupported,
                    "DMA with more than {} nested loops",
                    ByteStream::MAX_LOOPS
                )
            })
        };
        if run == 0 || loops.iter().any(|each| each.count == 0) {
            return Ok(Span {
                region: 0,
                stream: ByteStream::contiguous(0, 0),
                columns: None,
            });
        }
        match home {
            Home::Nowhere => Err(error!(Illegal, "variable {name:?} is a list, not memory")),
            Home::Hbm {
                region,
                start,
                size,
            } => {
                let Range {
                    start: low,
                    end: high,
                } = extent(offset.into(), run, loops.iter().copied());
                let inside = low >= 0 && high <= size.into();
                ensure!(
                    inside,
                    OutOfBounds,
                    "bytes {low}..{high} of variable {name:?}, which has {size}"
                );
                let stream = stream(
                    i128::from(start) + i128::from(offset),
                    &mut loops.iter().copied(),
                )?;
                Ok(Span {
                    region,
                    stream,
                    columns: None,
                })
            }
            Home::Sbuf { core } => {
                // An address holds a partition and an offset, and so does each step.
                let pitch = Memory::Sbuf.stride() as isize;
                let host = Space::Sbuf.stride() as isize;
                let split = |each: &Loop| {
                    // A loop of one round may have any step. In a longer one, a step this large is
                    // out of bounds anyway.
                    let step = each.step.clamp(-1 << 40, 1 << 40);
                    let rows = if step.abs() < pitch {
                        0
                    } else {
                        (step + pitch / 2).div_euclid(pitch)
                    };
                    (
                        Loop {
                            step: rows,
                            ..*each
                        },
                        Loop {
                            step: step - rows * pitch,
                            ..*each
                        },
                    )
                };
                let row = offset.div_euclid(pitch as i64);
                let column = offset.rem_euclid(pitch as i64);
                let rows = extent(row.into(), 1, loops.iter().map(|each| split(each).0));
                let columns = extent(column.into(), run, loops.iter().map(|each| split(each).1));
                check_on_chip(
                    format_args!("variable {name:?}"),
                    &rows,
                    &columns,
                    self.chip.sbuf_bytes,
                )?;
                let on_host = |(down, across): (Loop, Loop)| Loop {
                    step: down.step * host + across.step,
                    ..down
                };
                let stream = stream(
                    (row * host as i64 + column).into(),
                    &mut loops.iter().map(split).map(on_host),
                )?;
                let columns = Some((columns.start as u32, columns.end as u32));
                Ok(Span {
                    region: core * REGIONS_PER_CORE + Space::Sbuf as usize,
                    stream,
                    columns,
                })
            }
        }
    }
}

fn extent(first: i128, run: usize, loops: impl Iterator<Item = Loop>) -> Range<i128> {
    loops.fold(first..first + run as i128, |extent, each| {
        extent.start + each.reach().0..extent.end + each.reach().1
    })
}

pub(crate) fn check_on_chip(
    what: std::fmt::Arguments,
    rows: &Range<i128>,
    columns: &Range<i128>,
    size: u32,
) -> Result {
    let partitions = Chip::PARTITIONS as i128;
    ensure!(
        rows.start >= 0 && rows.end <= partitions,
        OutOfBounds,
        "partitions {rows:?} of {what}, which has {partitions}"
    );
    let inside = columns.start >= 0 && columns.end <= size.into();
    ensure!(
        inside,
        OutOfBounds,
        "bytes {columns:?} of each partition of {what}, which has {size}"
    );
    Ok(())
}
