//! The cost and the memory of an executable, and the memory in use on a device.

use std::sync::atomic::Ordering::Relaxed;

use super::executable::Handle;
use super::property::Property;
use super::{List, functions};
use crate::analysis::Cost;
use crate::machine::{Device, Machine};

fn properties(cost: Cost) -> [Property; 3] {
    let named = [
        ("flops", cost.flops),
        ("transcendentals", cost.transcendentals),
        ("bytes accessed", cost.bytes_accessed),
    ];
    named.map(|(name, value)| Property::float(name, value as f32))
}

/// A number that a plugin may leave out.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Statistic {
    value: u64,
    is_set: bool,
}

fn known(value: u64) -> Statistic {
    Statistic {
        value,
        is_set: true,
    }
}

functions! {
    Executable_GetCostAnalysis(a: {
        executable: &'static Handle, count: usize, all: *const Property,
    }) {
        let cost = a.executable.program.cost()?;
        let properties = List::of(a.executable.properties.get_or_init(|| properties(cost)));
        a.count = properties.length;
        a.all = properties.start;
    }
    Executable_SizeOfGeneratedCodeInBytes(a: { executable: &'static Handle, bytes: usize }) {
        a.bytes = a.executable.program.memory_use().code;
    }
    Executable_GetCompiledMemoryStats(a: {
        executable: &'static Handle, on_device: [usize; 5], on_host: [usize; 5], peak: usize,
        total: usize, allocated: usize, indefinite: usize, peak_temporary: usize,
    }) {
        let used = a.executable.program.memory_use();
        a.on_device = [used.code, used.arguments, used.results, used.aliased, used.temporary];
        a.on_host = [0; 5];
        // All of it is held for the whole execution.
        a.indefinite = used.arguments + used.results - used.aliased;
        a.peak_temporary = used.temporary;
        a.peak = a.indefinite + used.temporary;
        a.total = a.peak;
        a.allocated = a.peak;
    }
    Device_MemoryStats(a: {
        device: &'static Device, in_use: usize, peak: Statistic, allocations: [Statistic; 2],
        limit: Statistic, reserves: [Statistic; 6],
    }) {
        a.in_use = a.device.bytes_in_use.load(Relaxed);
        a.peak = known(a.device.peak_bytes_in_use.load(Relaxed) as u64);
        a.allocations = Default::default();
        a.limit = known(Machine::get().bytes_per_device());
        a.reserves = Default::default();
    }
}
