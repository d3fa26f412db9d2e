//! Semaphores, registers and branches, which every engine has.

use crate::field::both;
use crate::*;

layouts! {
    Empty {}
    /// The fields that several instructions without tensor operands share.
    Control {
        /// The position of the table set that `load_tables` selects.
        set: u8 = 35,
        cycles: u32 = 12, hint: u16 = 36, interrupt: bool = 38, notification: u8 = 39,
        payload: [u32; 6] = 40,
    }
    /// A second wait and update, beside those of the header.
    Semaphores { wait2: Wait = both(32, 36), update2: Update = both(34, 40), setter: u8 = 12 }
    ClearSemaphores { mode: ClearMode = 12, first: u8 = 13, last: u8 = 14, mask: [u32; 8] = 32 }
    Ordering { mode: u8 = 12 }
    CoreBarrier { id: u32 = 12, semaphore: u32 = 16 }
    /// `values` holds `count` packed elements of `dtype`.
    Move {
        dst: [Register; 8] = 24, src: [Register; 8] = 16, values: [Word; 8] = 32, count: u8 = 12,
        dtype: Dtype = 13, source: DataSource = 14,
    }
    /// The `_high` registers hold the upper halves of 64-bit operands.
    RegisterAlu {
        op: AluOp = 12, dtype: Dtype = 13, dst: Register = 20, dst_high: Register = 21,
        dst_type: Dtype = 15, src0: Register = 16, src0_high: Register = 17,
        source: DataSource = 14, src1: Register = 18, src1_high: Register = 19, value: u64 = 24,
    }
    /// In a NEFF, `target` is the id of a label in the same stream.
    Branch {
        test: BranchTest = 12, dtype: Dtype = 13, src0: Register = 32, src1: Register = 33,
        value: Word = 16, mode: BranchMode = 14, target: i32 = 48, target_high: i32 = 52,
        target_registers: [Register; 2] = 34,
    }
    Label { id: u32 = 12, align: u8 = 16 }
    BranchHint {
        unlikely: bool = 12, branch_mode: BranchMode = 13, branch_registers: [Register; 2] = 14,
        branch: i64 = 16, target_mode: BranchMode = 29, target_registers: [Register; 2] = 30,
        target: i64 = 32, from_register: bool = 40, register: Register = 41,
    }
    PseudoBranchHint {
        branch: u64 = 16, unlikely: bool = 12, cache_line: u8 = 13, second_level: bool = 14,
    }
    /// `data` lists registers, or holds packed elements. Steps count elements.
    VariableAccess {
        data: [u8; 32] = 32, source: DataSource = 13, dtype: Dtype = 12, var: u32 = 16,
        offset: u32 = 20, counts: [u8; 2] = 14, steps: [i32; 2] = 24,
    }
    MemoryAccess {
        data: [u8; 32] = 32, source: DataSource = 13, dtype: Dtype = 12, address: DmaAddress = 16,
        counts: [u8; 2] = 14, steps: [i32; 2] = 24,
    }
    DeviceWrite { addresses: [u64; 2] = 16, values: [u64; 2] = 32, sizes: [u8; 2] = 12 }
    SetSeed { source: DataSource = 12, seed: Word = 16 }
    FunctionBegin {
        name: Name<36> = 12, reset_semaphores: u8 = 48, return_address: [Register; 2] = 49,
    }
    FunctionCall { name: Name<36> = 12, arguments: u32 = 48 }
    TensorDone { var: u32 = 12, debug_read: bool = 16 }
    Runtime { action: RuntimeAction = 12, library: u32 = 16 }
    /// Fills or reads `count` shape registers. `data` lists registers, or holds the shapes.
    MoveShape {
        mode: ShapeMove = 12, shapes: [u8; 4] = 16, count: u8 = 13, kind: u8 = 14,
        data: [u8; 32] = 32,
    }
    /// Folds `count` words into `dst`, and writes a result other than zero as many times at
    /// `write_back`.
    PollSemaphores {
        op: AluOp = 14, dst: Register = 13, address: DmaAddress = 16, count: u8 = 12,
        write_back: DmaAddress = 24,
    }
    /// Reads or updates `count` semaphores or events, each through its own register.
    TestSemaphores {
        action: SemaphoreAction = 12, semaphores: [u8; 16] = 16, registers: [Register; 16] = 32,
        count: u8 = 15, update_mode: UpdateMode = 13, threshold: u32 = 48, repeats: u8 = 14,
        setter: u8 = 52,
    }
}
