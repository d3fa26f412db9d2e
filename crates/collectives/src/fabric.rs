//! How ranks are wired together. Consecutive ranks share a chip, and consecutive chips share a
//! node.

use opentrn_isa::Chip;

/// The rates are the SDK's peak figures for the largest instance, in bytes a nanosecond for one
/// rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fabric {
    pub ranks_per_chip: u32,
    pub ranks_per_node: u32,
    pub(crate) hop_ns: f64,
    pub(crate) memory_rate: f64,
    pub(crate) link_rate: f64,
    pub(crate) network_rate: f64,
}

impl Fabric {
    /// For ranks that each take `cores` physical cores.
    pub fn new(chip: &Chip, cores: usize) -> Fabric {
        let ranks_per_chip = (chip.cores / cores.max(1)).max(1) as u32;
        let costs = chip.costs();
        let sizes = chip.instances.iter().map(|&(_, _, chips)| chips as u32);
        let ranks_per_node = ranks_per_chip * sizes.max().unwrap_or(1);
        Fabric {
            ranks_per_chip,
            ranks_per_node,
            hop_ns: costs.collective_hop_ns,
            memory_rate: costs.dma_bytes_per_ns * f64::from(Chip::DMA_ENGINES) * cores as f64,
            link_rate: chip.link_bytes_per_ns / f64::from(ranks_per_chip),
            network_rate: chip.network_gigabits / 8.0 / f64::from(ranks_per_node),
        }
    }

    pub(crate) fn node(&self, rank: u32) -> u32 {
        rank / self.ranks_per_node
    }

    /// Named by its first rank, so that no chip lies in two nodes.
    pub(crate) fn chip(&self, rank: u32) -> u32 {
        rank - rank % self.ranks_per_node % self.ranks_per_chip
    }
}
