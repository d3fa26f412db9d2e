//! The numbers behind [`Costs`], for trn1, trn2 and trn3.
//!
//! Rows marked `given` come from the SDK's architecture guides, or are defaults for what no trace covers. Rows marked
//! `fitted` are written by `cargo run --release -p opentrn-timing --example fit`, which copies trn2's value to trn3.

use super::Parameter;

macro_rules! costs {
    ($($(#[doc = $doc:literal])* $source:ident $name:ident = $values:expr;)*) => {
        /// The physical parameters of one core.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Costs {
            $($(#[doc = $doc])* pub $name: f64),*
        }

        impl Costs {
            pub const PARAMETERS: &[Parameter] = &[$(Parameter {
                name: stringify!($name),
                fitted: costs!(@ $source),
                field: |costs| &mut costs.$name,
            }),*];

            pub(super) const fn column(generation: usize) -> Costs {
                Costs { $($name: $values[generation]),* }
            }
        }
    };
    (@ given) => { false };
    (@ fitted) => { true };
}

costs! {
    given pe_ghz = [2.8, 2.4, 2.4];
    given act_ghz = [1.4, 1.2, 1.2];
    given pool_ghz = [1.4, 1.2, 1.2];
    given dve_ghz = [1.12, 0.96, 1.2];

    /// From the end of an instruction to the start of one that waits for it.
    fitted signal_ns = [30.0, 35.0, 35.0];
    /// Between one engine's start and the next one's.
    given wake_ns = [40.0, 55.0, 55.0];
    /// A sequencer's time to hand a compute instruction to its engine.
    given issue_ns = [10.0, 12.0, 12.0];
    /// A sequencer's time for a semaphore, register or branch instruction.
    fitted control_ns = [55.0, 80.0, 80.0];
    /// A sequencer's time to load or store a register.
    fitted register_access_ns = [380.0, 330.0, 330.0];

    /// The rate at which SBUF delivers columns of weights, on each of the four buses.
    given weights_ghz = [1.4, 1.2, 1.2];
    /// How much longer weights take whose columns lie far apart.
    fitted weights_stride_factor = [2.0, 2.2, 2.2];
    /// The least distance between two matmuls.
    given matmul_least_cycles = [64.0, 64.0, 64.0];
    /// From a matmul's last column entering the array to its last sum in PSUM.
    fitted matmul_latency_ns = [160.0, 165.0, 165.0];
    /// The tensor engine starts at half its clock, and reviews that after each window of this length. 0: it does not.
    given throttle_window_ns = [0.0, 3413.3, 3413.3];
    /// The share of a window that the array must work to get its full clock.
    fitted throttle_release_share = [0.9, 0.9, 0.9];
    /// The share of a window that the array must work to keep its full clock.
    fitted throttle_hold_share = [0.4, 0.4, 0.4];

    /// What an instruction takes of the engine besides its elements.
    fitted dve_overhead_ns = [90.0, 62.0, 62.0];
    /// From the engine being free to the result being in memory.
    fitted dve_latency_ns = [140.0, 88.0, 88.0];
    /// Cycles an element when both inputs are in SBUF.
    given dve_two_input_cycles = [2.0, 1.0, 1.0];
    /// Elements a cycle when the only input and the output are in SBUF.
    given dve_one_input_lanes = [1.0, 2.0, 2.0];
    /// How much longer elements take that lie far apart.
    fitted dve_stride_factor = [2.0, 1.4, 1.4];
    fitted act_overhead_ns = [60.0, 70.0, 70.0];
    fitted act_latency_ns = [60.0, 85.0, 85.0];
    fitted act_stride_factor = [2.0, 2.3, 2.3];
    /// What a function costs beyond a copy.
    fitted act_function_ns = [40.0, 110.0, 110.0];
    fitted act_tables_ns = [369.0, 1283.0, 1283.0];
    fitted pool_overhead_ns = [110.0, 140.0, 140.0];
    given pool_latency_ns = [50.0, 60.0, 60.0];
    /// Fetching a scalar for each partition.
    fitted pointer_ns = [60.0, 75.0, 75.0];
    /// Cycles to write an element of under four bytes that lies far from the last.
    fitted narrow_write_cycles = [4.0, 4.3, 4.3];

    /// A sequencer's time to start descriptors that the NEFF holds.
    fitted trigger_ns = [80.0, 82.0, 82.0];
    /// From the end of that to the first byte.
    fitted trigger_start_ns = [400.0, 700.0, 700.0];
    /// A sequencer's time for a transfer whose descriptors hardware makes.
    fitted hardware_dge_ns = [600.0, 590.0, 590.0];
    fitted hardware_dge_start_ns = [750.0, 750.0, 750.0];
    /// A sequencer's time for a transfer whose descriptors GPSIMD makes.
    fitted software_dge_ns = [650.0, 582.0, 582.0];
    fitted software_dge_start_ns = [1300.0, 1400.0, 1400.0];
    /// The peak rate of each of the 16 DMA engines.
    given dma_bytes_per_ns = [17.0, 23.0, 33.0];
    /// What an engine reaches, as a multiple of that, when it reads HBM and when it reads SBUF.
    fitted dma_load_factor = [1.0, 1.05, 1.05];
    fitted dma_store_factor = [1.1, 1.13, 1.13];
    /// The least time that an engine takes for a run, however short.
    fitted dma_run_ns = [7.0, 6.0, 6.0];
    /// What each transfer takes of the engines besides its runs.
    fitted dma_transfer_ns = [100.0, 10.0, 10.0];
    /// For each short run that HBM must merge into the burst that the run before it wrote.
    fitted dma_merge_ns = [6.0, 6.0, 6.0];
    /// From the last byte to the semaphore, on the slowest engine.
    fitted dma_finish_ns = [500.0, 650.0, 650.0];
    /// The bandwidth of the HBM stack that a logical core's physical cores share.
    given hbm_bytes_per_ns = [410.0, 716.0, 1175.0];
    /// One step of a collective, inside a node.
    given collective_hop_ns = [1500.0, 1500.0, 1500.0];
}
