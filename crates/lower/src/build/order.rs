//! The order in which a computation is built, chosen so that its updates can happen in place.
//!
//! An update needs a copy of its whole array if anything reads the old one later. A slice is only a
//! view, which is read when it is used. So the slices and gathers of an array go before its update
//! wherever their operands allow, and a slice that is still needed then is copied out. Swapping two
//! rows then moves those rows.

use opentrn_hlo::{Computation, InstructionId, Module, Op};
use rustc_hash::FxHashMap;

use crate::rounds;

/// The most operations that move with a slice: those of its starts. The number is a guess.
const MOST_MOVED: usize = 64;

pub struct Turn {
    pub id: InstructionId,
    /// Whether the value is a slice that needs a buffer of its own.
    pub is_copied: bool,
}

fn is_slice(op: &Op) -> bool {
    matches!(op, Op::Slice(_) | Op::DynamicSlice)
}

/// Whether it shows all of its operand.
fn is_view(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Reshape | Transpose { .. } | Reverse { .. } | Broadcast { .. } | BitcastConvert
    )
}

/// The arrays that an instruction may update in place.
fn targets(module: &Module, computation: &Computation, id: InstructionId) -> Vec<InstructionId> {
    let instruction = &computation[id];
    let parts = |tuple: &InstructionId| computation[*tuple].operands.iter().copied();
    match instruction.op {
        Op::DynamicUpdateSlice | Op::Scatter(_) => vec![instruction.operands[0]],
        Op::While { body, .. } => (parts(&instruction.operands[0]))
            .zip(rounds::steps(module, body))
            .filter_map(|(part, step)| (step != Some(0)).then_some(part))
            .collect(),
        Op::Conditional { .. } => {
            let results = instruction.shape.leaves();
            let arguments = instruction.operands[1..].iter().flat_map(parts);
            (arguments.filter(|&part| results.contains(&computation[part].array()))).collect()
        }
        _ => Vec::new(),
    }
}

/// An instruction and those that it still waits for, in order, if they can all go before `update`.
fn movable(
    computation: &Computation,
    id: InstructionId,
    update: InstructionId,
    is_placed: &[bool],
) -> Option<Vec<InstructionId>> {
    let mut moved = Vec::new();
    let mut pending = vec![id];
    while let Some(id) = pending.pop() {
        if is_placed[id.index()] || moved.contains(&id) {
            continue;
        }
        let instruction = &computation[id];
        let stays = matches!(
            instruction.op,
            Op::DynamicUpdateSlice | Op::Scatter(_) | Op::While { .. } | Op::Conditional { .. }
        );
        (id != update && !stays && !instruction.has_effect && moved.len() < MOST_MOVED)
            .then_some(())?;
        moved.push(id);
        pending.extend(&instruction.operands);
    }
    moved.sort_unstable();
    Some(moved)
}

/// The live instructions, with operands before their users and effects in their order.
pub fn order(module: &Module, computation: &Computation) -> Vec<Turn> {
    let live = computation.live();
    let bytes = |id: InstructionId| computation[id].shape.as_array().map_or(0, |it| it.bytes());
    // For each value, the one whose memory it shows, and for each of those what reads parts of it.
    let mut bases: Vec<InstructionId> = Vec::with_capacity(live.len());
    let mut readers: FxHashMap<InstructionId, Vec<InstructionId>> = FxHashMap::default();
    for (id, instruction) in computation.iter() {
        let op = &instruction.op;
        let base = || bases[instruction.operands[0].index()];
        if live[id.index()] && (is_slice(op) || matches!(op, Op::Gather(_))) {
            readers.entry(base()).or_default().push(id);
        }
        bases.push(if is_slice(op) || is_view(op) {
            base()
        } else {
            id
        });
    }

    let mut order = Vec::with_capacity(live.len());
    let mut is_placed = vec![false; live.len()];
    // The slices of each array that is updated, with the place of the update in the order.
    let mut endangered = Vec::new();
    for (id, _) in computation.iter().filter(|(id, _)| live[id.index()]) {
        let mut slices = Vec::new();
        for target in targets(module, computation, id) {
            let base = bases[target.index()];
            let updates_all = bytes(target) == bytes(base);
            let own = updates_all.then(|| readers.remove(&base)).flatten();
            for reader in own.into_iter().flatten() {
                for moved in movable(computation, reader, id, &is_placed).unwrap_or_default() {
                    is_placed[moved.index()] = true;
                    order.push(moved);
                }
                let is_small =
                    is_slice(&computation[reader].op) && 2 * bytes(reader) <= bytes(base);
                slices.extend((is_small && is_placed[reader.index()]).then_some(reader));
            }
        }
        endangered.extend(slices.into_iter().map(|slice| (slice, order.len())));
        order.extend((!std::mem::replace(&mut is_placed[id.index()], true)).then_some(id));
    }

    let mut last_uses = vec![0; live.len()];
    last_uses[computation.root.index()] = order.len();
    for (place, &id) in order.iter().enumerate().rev() {
        let instruction = &computation[id];
        let passes_on = is_view(&instruction.op) || instruction.op == Op::Tuple;
        let until = place.max(if passes_on { last_uses[id.index()] } else { 0 });
        for operand in &instruction.operands {
            last_uses[operand.index()] = last_uses[operand.index()].max(until);
        }
    }
    let mut is_copied = vec![false; live.len()];
    for (slice, update) in endangered {
        is_copied[slice.index()] = last_uses[slice.index()] >= update;
    }
    let turn = |id: InstructionId| Turn {
        id,
        is_copied: is_copied[id.index()],
    };
    order.into_iter().map(turn).collect()
}
