//! Makes a new tensor start as poison, even where it takes over the memory of an old one.
//!
//! Without this, a tile that is read before it is written shows whatever the last tile at its
//! address held, and the sanitizer takes those bytes to be initialized. Only a tile that may be
//! read in this way is filled, so most kernels stay as they are.

use crate::ir::*;
use crate::{Error, verify};

const POISON: u8 = 0xff;
/// The most bytes in one loop of a fill: an engine's counts and steps have 16 bits.
const RUN: u32 = 1 << 14;

/// A bit for each byte of a partition.
type Bytes = Vec<u64>;

#[derive(Clone, Default)]
struct Tile {
    /// For some sets of partitions, the bytes that are surely written in all of them.
    written: Vec<(u128, Bytes)>,
    is_whole: bool,
    is_suspect: bool,
    /// The first statement that mentions it, and the last.
    mentions: Option<(usize, usize)>,
}

fn rows_of(first: u8, count: u8) -> u128 {
    u128::MAX
        .unbounded_shr(128 - u32::from(count))
        .unbounded_shl(first.into())
}

fn bytes_in(view: ViewRef, buffer: &Buffer) -> Bytes {
    let size = bytes_of(view.dtype) as i64;
    let mut loops: Vec<_> = view
        .dims
        .iter()
        .filter(|dim| dim.step != 0 && dim.count > 1)
        .collect();
    loops.sort_unstable_by_key(|dim| dim.step.unsigned_abs());
    let mut starts = vec![view.span().0];
    let mut run = size;
    for dim in loops {
        let step = i64::from(dim.step).abs() * size;
        if step <= run {
            run += step * (i64::from(dim.count) - 1);
        } else {
            starts = (0..dim.count.into())
                .flat_map(|n: i64| starts.iter().map(move |at| at + n * step))
                .collect();
        }
    }
    let mut bytes = vec![0; buffer.bytes.div_ceil(64) as usize];
    for start in starts {
        let end = (start + run).min(buffer.bytes as i64);
        let mut at = start.max(0);
        while at < end {
            let count = (64 - at % 64).min(end - at);
            bytes[at as usize / 64] |= u64::MAX >> (64 - count) << (at % 64);
            at += count;
        }
    }
    bytes
}

impl Tile {
    fn write(&mut self, view: ViewRef, buffer: &Buffer) {
        let rows = rows_of(view.first_partition, view.partitions);
        let bytes = bytes_in(view, buffer);
        let position = self
            .written
            .iter()
            .position(|(own, _)| *own == rows)
            .unwrap_or_else(|| {
                self.written.push((rows, vec![0; bytes.len()]));
                self.written.len() - 1
            });
        let own = &mut self.written[position].1;
        own.iter_mut().zip(bytes).for_each(|(own, new)| *own |= new);
        let count: u64 = own.iter().map(|word| u64::from(word.count_ones())).sum();
        self.is_whole = count == buffer.bytes && rows == rows_of(0, buffer.partitions);
        if self.is_whole {
            self.written = Vec::new();
        }
    }

    fn has(&self, view: ViewRef, buffer: &Buffer) -> bool {
        let rows = rows_of(view.first_partition, view.partitions);
        let wanted = bytes_in(view, buffer);
        // A partition is like the one above it unless some set starts or ends there.
        let edges = self
            .written
            .iter()
            .fold(rows ^ rows << 1, |edges, (own, _)| edges | own ^ own << 1)
            & rows;
        (0..128).filter(|row| edges >> row & 1 == 1).all(|row| {
            let mut missing = wanted.clone();
            for (_, bytes) in self.written.iter().filter(|(own, _)| own >> row & 1 == 1) {
                missing
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(missing, own)| *missing &= !own);
            }
            missing.iter().all(|&word| word == 0)
        })
    }
}

/// Whether an update writes every element that its view names, and reads none.
fn overwrites(op: &Op) -> bool {
    matches!(
        op,
        Op::Matmul { .. }
            | Op::DynamicDma {
                on_dst: false,
                skip: false,
                ..
            }
            | Op::IndexedDma {
                on_dst: false,
                skip: false,
                add: false,
                ..
            }
            | Op::DynamicCopy { on_dst: false, .. }
    )
}

/// Follows the tiles that the back end places. Also gives the first and last statement of each loop
/// or branch, outer ones first.
fn survey(kernel: &Kernel) -> (Vec<Tile>, Vec<(usize, usize)>) {
    let mut tiles = vec![Tile::default(); kernel.buffers.len()];
    let mut scopes = Vec::new();
    let mut open = Vec::new();
    for (at, Statement { op, .. }) in kernel.statements.iter().enumerate() {
        match op {
            Op::Loop {} | Op::If { .. } => open.push(at),
            Op::End {} => scopes.extend(open.pop().map(|start| (start, at))),
            _ => {}
        }
        let mut operands = Vec::new();
        op.for_each_operand(|role, view| {
            let role = if role == Role::Update && overwrites(op) {
                Role::Write
            } else {
                role
            };
            let is_placed = kernel.space(&view).on_chip() && kernel.pin(view.buffer).is_none();
            operands.extend(is_placed.then_some((role, view)));
        });
        operands.sort_by_key(|(role, _)| *role == Role::Write);
        for (role, view) in operands {
            let buffer = kernel.buffer(view.buffer);
            let tile = &mut tiles[view.buffer.index()];
            let first = tile.mentions.map_or(at, |(first, _)| first);
            tile.mentions = Some((first, at));
            match role {
                _ if tile.is_whole || tile.is_suspect => {}
                Role::Write => tile.write(view, buffer),
                _ => {
                    tile.is_suspect = op.displaced() == Some(view.buffer) || !tile.has(view, buffer)
                }
            }
        }
    }
    scopes.sort_unstable();
    (tiles, scopes)
}

/// Views that together cover so many elements, in loops that any instruction can count.
fn in_runs(whole: View, elements: u64) -> impl Iterator<Item = View> {
    let runs = (elements / u64::from(RUN)) as u32;
    let rest = (elements % u64::from(RUN)) as u32;
    let body = (runs > 0).then(|| whole.strided(0, [Dim::new(runs, RUN as i32), Dim::new(RUN, 1)]));
    body.into_iter()
        .chain((rest > 0).then(|| whole.run(elements - u64::from(rest), rest)))
}

/// Fills each tile that may be read before it is written, and gives scratch tensors memory that is
/// never reused. `core` tells those of a logical core's kernels apart. Returns whether anything
/// changed.
pub(crate) fn poison_new_tensors(kernel: &mut Kernel) -> bool {
    let (tiles, scopes) = survey(kernel);
    let mut fills = Vec::new();
    for (id, tile) in (0..).map(BufferId).zip(tiles) {
        let Some((first, last)) = tile.mentions.filter(|_| tile.is_suspect) else {
            continue;
        };
        // A tile that outlives a loop keeps what each round wrote.
        let around = scopes
            .iter()
            .find(|&&(start, end)| start < first && first < end && end < last);
        let buffer = kernel.buffer(id);
        let dtype = [Dtype::U32, Dtype::U16]
            .into_iter()
            .find(|&dtype| buffer.bytes.is_multiple_of(bytes_of(dtype)));
        let whole = View {
            buffer: id,
            dtype: dtype.unwrap_or(Dtype::U8),
            partitions: buffer.partitions,
            ..View::default()
        };
        let views = in_runs(whole, buffer.bytes / bytes_of(whole.dtype));
        let ops = views.map(|dst| Op::Memset {
            dst,
            bits: Word(u32::from_ne_bytes([POISON; 4])),
        });
        let user = kernel.origins[kernel.statements[first].origin.index()].clone();
        kernel.origins.push(Origin {
            kind: Origin::UNINITIALIZED.into(),
            ..user
        });
        let origin = OriginId::new(kernel.origins.len() - 1);
        fills.extend(ops.map(|op| {
            (
                around.map_or(first, |scope| scope.0),
                Statement::new(op, origin),
            )
        }));
    }
    let mut changed = !fills.is_empty();
    fills.sort_by_key(|(at, _)| *at);
    let mut fills = fills.into_iter().peekable();
    for (at, statement) in std::mem::take(&mut kernel.statements)
        .into_iter()
        .enumerate()
    {
        kernel.statements.extend(
            std::iter::from_fn(|| fills.next_if(|fill| fill.0 == at)).map(|(_, fill)| fill),
        );
        kernel.statements.push(statement);
    }
    for buffer in kernel
        .buffers
        .iter_mut()
        .filter(|buffer| buffer.space == Space::Scratch)
    {
        buffer.space = Space::Private;
        changed = true;
    }
    changed
}

/// For a kernel inside a graph, whose outputs take memory that the graph has used: starts them as
/// poison.
pub fn poisoned_for_graph(kernel: &Kernel) -> Result<Kernel, Error> {
    verify(kernel)?;
    let mut kernel = kernel.clone();
    poison_new_tensors(&mut kernel);
    let poison = kernel.add_buffer(
        Buffer::new(
            Space::Constant(vec![POISON; RUN as usize].into()),
            1,
            RUN.into(),
        ),
        Dtype::U8,
    );
    let mut fills = Vec::new();
    for (id, buffer) in (0..).map(BufferId).zip(&kernel.buffers) {
        if matches!(buffer.space, Space::Output(n) if kernel.outputs[n.index()].alias.is_none()) {
            for dst in in_runs(
                View {
                    buffer: id,
                    ..poison
                },
                buffer.bytes,
            ) {
                let repeated = dst
                    .dims
                    .iter()
                    .map(|dim| Dim::new(dim.count, i32::from(dim.step == 1)));
                let op = Op::Dma {
                    dst: dst.into(),
                    src: poison.region(0, Vec::from_iter(repeated)),
                };
                fills.push(Statement::new(op, OriginId::default()));
            }
        }
    }
    kernel.prepend(fills);
    Ok(kernel)
}

/// The key of a core's settings that asks the runtime to check each run. A kernel inside a graph
/// asks for it with an origin of this `kind`.
pub const CHECK_EACH_RUN: &str = "opentrn_check";
