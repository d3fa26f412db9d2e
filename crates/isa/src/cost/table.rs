//! The numbers behind [`Costs`], for trn1, trn2 and trn3.
//!
//! Rows marked `given` come from the SDK's architecture guides or from single records of traces,
//! unless they name another source. Rows marked `fitted` are written by the `fit` example of
//! `opentrn-timing`, which starts from the figure in brackets and copies trn2's value to trn3.

use super::Parameter;

macro_rules! costs {
    ($($(#[doc = $doc:literal])* $source:ident $(($start:literal))? $name:ident = $values:expr;)*) => {
        /// The physical parameters of one core.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Costs {
            $($(#[doc = $doc])* pub $name: f64),*
        }

        impl Costs {
            pub const PARAMETERS: &[Parameter] = &[$(Parameter {
                name: stringify!($name),
                fitted_from: costs!(@ $source $($start)?),
                field: |costs| &mut costs.$name,
            }),*];

            pub(super) const fn column(generation: usize) -> Costs {
                Costs { $($name: $values[generation]),* }
            }
        }
    };
    (@ given) => { None };
    (@ fitted $start:literal) => { Some($start) };
}

costs! {
    given pe_ghz = [2.8, 2.4, 2.4];
    given act_ghz = [1.4, 1.2, 1.2];
    given pool_ghz = [1.4, 1.2, 1.2];
    given dve_ghz = [1.12, 0.96, 1.2];

    /// From the end of an instruction to the start of one that waits for it.
    given signal_ns = [35.0, 35.0, 35.0];
    /// Between one engine's start and the next one's.
    given wake_ns = [40.0, 55.0, 55.0];
    /// A sequencer's time to hand a compute instruction to its engine.
    given issue_ns = [10.0, 12.0, 12.0];
    /// A sequencer's time for a semaphore, register or branch instruction.
    fitted(100.0) control_ns = [43.6, 70.0, 70.0];
    /// A sequencer's time to load or store a register.
    fitted(300.0) register_access_ns = [421.0, 421.0, 421.0];
    /// From the last engine reaching a barrier to all going on. With this, a round of a loop takes
    /// the 2.4 us that OswaldHe/neuron-gpsimd-tool (`cf_loop`) measures on trn3. Nothing measures
    /// trn1's, which is that of any control instruction.
    given barrier_ns = [43.6, 216.0, 216.0];

    /// The rate at which SBUF delivers columns of weights, on each of the four buses.
    given weights_ghz = [1.4, 1.2, 1.2];
    /// How much longer weights take whose columns lie far apart.
    fitted(2.0) weights_stride_factor = [2.14, 2.14, 2.14];
    /// From the last column of weights entering the array to the end of their instruction.
    fitted(100.0) weights_latency_ns = [61.0, 83.3, 83.3];
    /// The least distance between two matmuls.
    given matmul_least_cycles = [64.0, 64.0, 64.0];
    /// What a matmul takes of the array besides its columns.
    fitted(5.0) matmul_gap_ns = [1.95, 4.9, 4.9];
    /// From a matmul's last column entering the array to its last sum in PSUM.
    fitted(100.0) matmul_latency_ns = [140.0, 164.0, 164.0];
    /// The share of its cycles in which the array may work. The vendor's profiles of inf2 report
    /// this limit.
    given pe_duty = [0.875, 1.0, 1.0];
    /// The tensor engine starts at half its clock, and reviews that after each window of this
    /// length. 0: it does not.
    given throttle_window_ns = [0.0, 3413.3, 3413.3];
    /// The share of a window that the array must work, on all its rows, to get its full clock.
    given throttle_release_share = [0.85, 0.85, 0.85];
    /// The same, to keep its full clock.
    fitted(0.5) throttle_hold_share = [0.296, 0.296, 0.296];

    /// What an instruction takes of the engine besides its elements.
    fitted(100.0) dve_overhead_ns = [61.3, 61.3, 61.3];
    /// From the engine being free to the result being in memory.
    fitted(100.0) dve_latency_ns = [169.0, 93.9, 93.9];
    /// Cycles an element when both inputs are in SBUF.
    given dve_two_input_cycles = [2.0, 1.0, 1.0];
    /// Elements a cycle when the only input and the output are in SBUF.
    given dve_one_input_lanes = [1.0, 2.0, 2.0];
    /// How much longer elements take that lie far apart.
    fitted(2.0) dve_stride_factor = [1.79, 1.79, 1.79];
    fitted(100.0) act_overhead_ns = [8.12, 63.3, 63.3];
    fitted(100.0) act_latency_ns = [141.0, 100.0, 100.0];
    fitted(2.0) act_stride_factor = [2.35, 2.35, 2.35];
    /// Elements a cycle in a copy or an operation with scalars, if they are neighbours of 16 bits.
    given act_packed_lanes = [1.0, 1.0, 2.0];
    /// What a function, with its scale and bias, costs beyond a copy.
    fitted(100.0) act_function_ns = [8.01, 123.0, 123.0];
    fitted(1000.0) act_tables_ns = [372.0, 1280.0, 1280.0];
    fitted(100.0) pool_overhead_ns = [131.0, 131.0, 131.0];
    given pool_latency_ns = [50.0, 60.0, 60.0];
    /// Fetching a scalar for each partition.
    fitted(100.0) pointer_ns = [63.5, 63.5, 63.5];
    /// Cycles to write an element of under four bytes that lies far from the last.
    fitted(4.0) narrow_write_cycles = [4.4, 4.4, 4.4];

    /// A sequencer's time to start descriptors that the NEFF holds.
    fitted(100.0) trigger_ns = [81.8, 93.5, 93.5];
    /// From the end of that to the first byte.
    fitted(500.0) trigger_start_ns = [270.0, 490.0, 490.0];
    /// A sequencer's time for a transfer whose descriptors hardware makes.
    fitted(600.0) hardware_dge_ns = [588.0, 588.0, 588.0];
    fitted(700.0) hardware_dge_start_ns = [407.0, 407.0, 407.0];
    /// A sequencer's time for a transfer whose descriptors GPSIMD makes.
    fitted(600.0) software_dge_ns = [600.0, 600.0, 600.0];
    fitted(1300.0) software_dge_start_ns = [618.0, 618.0, 618.0];
    /// What GPSIMD adds to that for each index of a gather or scatter, valid or skipped. On trn3, a
    /// gather of 640 rows takes 3.5 us (OswaldHe/neuron-gpsimd-tool, `dma_skip`).
    given software_dge_index_ns = [4.5, 4.5, 4.5];
    /// The peak rate of each of the 16 DMA engines.
    given dma_bytes_per_ns = [17.0, 23.0, 33.0];
    /// What an engine reaches, as a multiple of that, when it reads HBM.
    fitted(1.0) dma_load_factor = [1.07, 1.05, 1.05];
    /// The same when it reads SBUF: the distance between packets in traces. On trn3, two cores
    /// store 1.20 TB/s (jianyinglangaws/trn3-bench).
    given dma_store_factor = [1.02, 1.14, 1.14];
    /// The share of that rate which a transposing transfer reaches, from HBM and from SBUF.
    given dma_transpose_load_share = [0.9, 0.9, 0.9];
    given dma_transpose_on_chip_share = [0.5, 0.5, 0.5];
    /// What a run loses against that rate: this much if it is short, and nothing from 4 KiB. The
    /// SDK's guide to DMA bandwidth has the curve, and the sweep of tile sizes in
    /// Jerry2423/kda-for-trainium its height. The traces allow anything from 0 to this.
    given dma_short_run_ns = [6.0, 6.0, 6.0];
    /// The least time that an engine takes for a run, however short.
    fitted(10.0) dma_run_ns = [10.9, 10.9, 10.9];
    /// Each engine raises a transfer's semaphore for itself, and a core takes one such update at a
    /// time.
    fitted(10.0) dma_update_ns = [13.1, 13.1, 13.1];
    /// For each short run that HBM must merge into the burst that the run before it wrote.
    fitted(10.0) dma_merge_ns = [101.0, 101.0, 101.0];
    /// How much later the slowest of 16 engines ends than one alone.
    fitted(200.0) dma_stagger_ns = [201.0, 202.0, 202.0];
    /// What it adds to that if they read HBM.
    fitted(500.0) hbm_read_ns = [1120.0, 998.0, 998.0];
    /// From an engine's last byte to the semaphore.
    fitted(500.0) dma_finish_ns = [376.0, 566.0, 566.0];
    /// The bandwidth of the HBM stack that a logical core's physical cores share. trn3's is
    /// the 4.9 TB/s of a chip, of which jianyinglangaws/trn3-bench reaches 99%.
    given hbm_bytes_per_ns = [410.0, 716.0, 1225.0];
    /// The share of it that a copy from HBM to HBM reaches, reads and writes counted. The same
    /// source measures it on trn3.
    given hbm_copy_share = [1.0, 1.0, 0.81];
    /// One step of a collective, inside a node.
    given collective_hop_ns = [1500.0, 1500.0, 1500.0];
}
