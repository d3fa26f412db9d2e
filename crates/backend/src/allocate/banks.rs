//! Lets the scheduler choose the banks of PSUM, in the order in which things will run.
//!
//! PSUM has eight banks, so a tile that takes them in program order inherits one from work just
//! before it, and waits for that. The next iteration of a loop could never start early. So the
//! scan's addresses are only reservations, and a tile is admitted when the scheduler is about to
//! start its first statement, to whichever banks are free soonest.
//!
//! A tenancy is a tile's lifetime, or a lease of one bank by pinned tiles. It may have a bank that
//! is empty, and whose other open reservations all start after it ends. Hence the scheduler cannot
//! get stuck: whoever has a bank that the program's first unscheduled statement has reserved ends
//! before that statement, so is all scheduled and has left. Leases, and tiles that cross a control
//! statement, are admitted only to the banks that they have reserved.

use std::ops::Range;

use index_vec::{IndexVec, index_vec};

use super::{Layout, OnChip, pins_of};
use crate::ir::*;
use crate::liveness::{BlockId, Interval, Liveness};
use crate::order::NodeId;
use crate::program::{KernelProgram, Position};

const BANKS: usize = OnChip::PSUM.granules;
/// The banks that tiles may have while an earlier tile has none yet. That leaves three for the
/// oldest work: an accumulator, a product, and the one before it that is being read. On eight
/// attention kernels, anything from 3 to 6 gives times within 15% of each other.
const MOST_AHEAD: usize = 5;

index_vec::define_index_type! {
    /// Tenancies are numbered by their start.
    struct TenancyId = u32;
}

struct Tenancy {
    /// `None` for a lease.
    tile: Option<BufferId>,
    life: Interval,
    /// Those that it has reserved, and once it is admitted those that it has.
    banks: Range<usize>,
    /// It keeps its banks until this block, even when its statements are all scheduled.
    last_block: BlockId,
    is_movable: bool,
    is_admitted: bool,
    unscheduled: u32,
}

/// For each engine, the last statement that has used a bank.
type Users = [Option<NodeId>; Engine::ALL.len()];

#[derive(Default)]
struct Bank {
    holder: Option<TenancyId>,
    /// The last first. Admitted tenancies are dropped from the end.
    reservations: Vec<TenancyId>,
    /// Leases that follow each other count as one, since their statements are ordered by bytes.
    is_leased: bool,
    users: Users,
    earlier_users: Users,
    /// When the users, and the earlier users, are all complete.
    busy_until: u64,
    free_from: u64,
}

pub(crate) enum Admission {
    /// The statement's tiles have banks, which are free from this time on.
    From(u64),
    /// Not before another statement is scheduled.
    Refused,
}

pub(crate) struct Banks {
    tenancies: IndexVec<TenancyId, Tenancy>,
    /// For each position, its tenancies in order; `starts` says where those of each begin.
    uses: Vec<TenancyId>,
    starts: Vec<u32>,
    banks: [Bank; BANKS],
    /// No movable tenancy before this one waits for admission.
    oldest: TenancyId,
    block: BlockId,
}

impl Banks {
    pub fn new(program: &KernelProgram, liveness: &Liveness, layout: &Layout) -> Banks {
        let kernel = &program.kernel;
        let memory = OnChip::PSUM;
        let pins = pins_of(program, liveness, &memory);
        let banks_of = |tile| memory.granules_of(layout.address(tile), kernel.buffer(tile).bytes);
        let tenancy = |tile: Option<BufferId>, life: Interval, banks| {
            // A lifetime that ends at an `end` lasts through the block before it.
            let last_block = liveness.block_at(life.last + 1);
            Tenancy {
                tile,
                life,
                banks,
                last_block,
                is_movable: tile.is_some() && liveness.block_at(life.first) == last_block,
                is_admitted: false,
                unscheduled: 0,
            }
        };
        let tiles = liveness.lifetimes(kernel, Space::Psum);
        let mut all: Vec<Tenancy> = tiles
            .filter(|(_, tile, _)| tile.address.is_none())
            .map(|(id, _, life)| tenancy(Some(id), life, banks_of(id)))
            .chain((pins.leases()).map(|(life, banks)| tenancy(None, life, banks.clone())))
            .collect();
        all.sort_by_key(|tenancy| tenancy.life.first);
        let mut tenancies: IndexVec<TenancyId, Tenancy> = all.into_iter().collect();

        let mut banks: [Bank; BANKS] = Default::default();
        let mut of_tile: IndexVec<BufferId, Option<TenancyId>> =
            index_vec![None; kernel.buffers.len()];
        let mut leases: [Vec<TenancyId>; BANKS] = Default::default();
        for (id, tenancy) in tenancies.iter_enumerated() {
            match tenancy.tile {
                Some(tile) => of_tile[tile] = Some(id),
                None => leases[tenancy.banks.start].push(id),
            }
            for bank in &mut banks[tenancy.banks.clone()] {
                bank.reservations.push(id);
            }
        }
        banks
            .iter_mut()
            .for_each(|bank| bank.reservations.reverse());

        let mut uses = Vec::new();
        let mut starts = vec![0];
        let mut own = Vec::new();
        for now in (0..liveness.length()).map(Position::new) {
            for tile in liveness.mentions(now).iter().map(|mention| mention.buffer) {
                own.extend(of_tile[tile]);
                if !pins.segments.is_empty()
                    && kernel.pin(tile).is_some()
                    && kernel.buffer(tile).space == Space::Psum
                {
                    let lease = |bank: usize| leases[bank][pins.segments[bank].lease_from(now)];
                    own.extend(banks_of(tile).map(lease));
                }
            }
            own.sort_unstable();
            own.dedup();
            own.iter().for_each(|&id| tenancies[id].unscheduled += 1);
            uses.append(&mut own);
            starts.push(uses.len() as u32);
        }
        Banks {
            tenancies,
            uses,
            starts,
            banks,
            oldest: TenancyId::new(0),
            block: BlockId::new(0),
        }
    }

    fn uses_at(&self, position: Position) -> Range<usize> {
        self.starts[position.index()] as usize..self.starts[position.index() + 1] as usize
    }

    pub fn is_used_at(&self, position: Position) -> bool {
        !self.uses_at(position).is_empty()
    }

    /// All engines have met, so nothing earlier needs to be waited for.
    pub fn start_block(&mut self, block: BlockId) {
        self.block = block;
        for bank in &mut self.banks {
            let stays = |&id: &TenancyId| {
                self.tenancies[id].unscheduled > 0 || self.tenancies[id].last_block > block
            };
            *bank = Bank {
                holder: bank.holder.filter(stays),
                reservations: std::mem::take(&mut bank.reservations),
                is_leased: bank.is_leased,
                ..Bank::default()
            };
        }
    }

    /// Finds banks for those of the statement's tiles that have none.
    pub fn admit(&mut self, position: Position) -> Admission {
        let mut free_from = 0;
        for n in self.uses_at(position) {
            let id = self.uses[n];
            if !self.tenancies[id].is_admitted {
                match self.choose(id) {
                    Some(banks) => self.move_in(id, banks),
                    None => return Admission::Refused,
                }
            }
            for bank in &self.banks[self.tenancies[id].banks.clone()] {
                free_from = free_from.max(bank.free_from);
            }
        }
        Admission::From(free_from)
    }

    fn choose(&mut self, id: TenancyId) -> Option<Range<usize>> {
        let is_settled = |tenancy: &Tenancy| tenancy.is_admitted || !tenancy.is_movable;
        while self.tenancies.get(self.oldest).is_some_and(is_settled) {
            self.oldest += 1;
        }
        let tenancy = &self.tenancies[id];
        let is_open = |bank: &Bank| {
            let reservations = bank.reservations.iter().rev();
            let mut meanwhile = reservations
                .take_while(|&&other| self.tenancies[other].life.first <= tenancy.life.last);
            bank.holder.is_none()
                && meanwhile.all(|&other| other == id || self.tenancies[other].is_admitted)
        };
        if !tenancy.is_movable {
            let own = tenancy.banks.clone();
            return self.banks[own.clone()].iter().all(is_open).then_some(own);
        }
        let count = tenancy.banks.len();
        let is_ahead = |bank: &&Bank| {
            (bank.holder).is_some_and(|id| id > self.oldest && self.tenancies[id].is_movable)
        };
        if id > self.oldest && self.banks.iter().filter(is_ahead).count() + count > MOST_AHEAD {
            return None;
        }
        let open = self.banks.each_ref().map(is_open);
        let busy_until = |banks: &Range<usize>| {
            let banks = self.banks[banks.clone()].iter();
            banks.map(|bank| bank.busy_until).max()
        };
        (0..=BANKS - count)
            .map(|first| first..first + count)
            .filter(|banks| !open[banks.clone()].contains(&false))
            .min_by_key(busy_until)
    }

    fn move_in(&mut self, id: TenancyId, banks: Range<usize>) {
        let tenancy = &mut self.tenancies[id];
        let is_lease = tenancy.tile.is_none();
        tenancy.is_admitted = true;
        let reserved = std::mem::replace(&mut tenancy.banks, banks.clone());
        for bank in &mut self.banks[reserved] {
            let is_admitted = |id: &mut TenancyId| self.tenancies[*id].is_admitted;
            while bank.reservations.pop_if(is_admitted).is_some() {}
        }
        for bank in &mut self.banks[banks] {
            bank.holder = Some(id);
            if !(std::mem::replace(&mut bank.is_leased, is_lease) && is_lease) {
                bank.earlier_users = std::mem::take(&mut bank.users);
                bank.free_from = bank.busy_until;
            }
        }
    }

    /// Notes that an admitted statement is scheduled, and will be complete at `end`. It must wait
    /// for the nodes that `wait_for` is given: an engine completes its statements in order, so
    /// these stand for all that the banks' earlier tenants did.
    pub fn schedule(
        &mut self,
        position: Position,
        node: NodeId,
        engine: Engine,
        end: u64,
        mut wait_for: impl FnMut(NodeId),
    ) {
        for n in self.uses_at(position) {
            let tenancy = &mut self.tenancies[self.uses[n]];
            tenancy.unscheduled -= 1;
            let leaves = tenancy.unscheduled == 0 && tenancy.last_block <= self.block;
            for bank in &mut self.banks[tenancy.banks.clone()] {
                if bank.users[engine as usize].replace(node).is_none() {
                    bank.earlier_users
                        .into_iter()
                        .flatten()
                        .for_each(&mut wait_for);
                }
                bank.busy_until = bank.busy_until.max(end);
                bank.holder = bank.holder.filter(|_| !leaves);
            }
        }
    }

    /// Gives each tile the address of the banks that it had.
    pub fn finish(self, layout: &mut Layout) {
        for tenancy in &self.tenancies {
            if let Some(tile) = tenancy.tile {
                let address = tenancy.banks.start as u64 * u64::from(Chip::PSUM_BANK_BYTES);
                layout.place(tile, address, &[]);
            }
        }
    }
}
