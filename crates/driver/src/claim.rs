//! One process's cores, and the memory that it uses on them.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use crate::record::{self, CORE_BYTES, HEADER_BYTES, Record, trouble};
use crate::system::Words;
use crate::{Counter, Error, Machine, Owner, StateFolder, Wanted};

/// Its methods number the cores from 0, as the process sees them.
pub struct Claim {
    pub machine: Machine,
    /// As the machine numbers them.
    pub cores: Range<usize>,
    /// Why monitors cannot see this process, if so.
    pub unlisted: Option<Error>,
    record: Mutex<Option<Record>>,
    words: Words,
    /// Bytes in use on each stack of HBM.
    stacks: Vec<AtomicU64>,
}

impl Claim {
    /// A process may hold one claim at a time.
    pub fn new(
        folder: &StateFolder,
        machine: Machine,
        wanted: &Wanted,
    ) -> Result<Arc<Claim>, Error> {
        let turn = machine
            .name
            .as_deref()
            .map(|name| wait_for_turn(folder, name))
            .transpose()?;
        // A machine of one's own needs no folder, and reads it only to clear it.
        let others = record::processes(folder).or_else(|error| {
            if turn.is_some() {
                Err(error)
            } else {
                Ok(Vec::new())
            }
        })?;
        let neighbours = others.into_iter().map(|process| process.owner);
        let neighbours: Vec<_> = neighbours
            .filter(|owner| turn.is_some() && owner.machine == machine.name)
            .collect();
        let cores = choose(&machine, wanted, &neighbours)?;
        let (record, words, unlisted) =
            match Record::publish(folder, &Owner::this_process(&machine, cores.clone())) {
                Ok((record, words)) => (Some(record), words, None),
                Err(error) if turn.is_some() => return Err(error),
                Err(error) => {
                    let words = Words::private(HEADER_BYTES + cores.len() * CORE_BYTES);
                    (
                        None,
                        words.map_err(|cause| Error::System(cause.to_string()))?,
                        Some(error),
                    )
                }
            };
        let stacks = (0..machine.stack(machine.cores()))
            .map(|_| AtomicU64::new(0))
            .collect();
        Ok(Arc::new(Claim {
            machine,
            cores,
            unlisted,
            record: Mutex::new(record),
            words,
            stacks,
        }))
    }

    /// Lets others have the cores, even while charges are still held.
    pub fn release(&self) {
        self.record
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
    }

    pub fn counter(&self, core: usize, counter: Counter) -> &AtomicU64 {
        &self.words.get()[(HEADER_BYTES + core * CORE_BYTES) / size_of::<u64>() + counter as usize]
    }

    pub fn stack(&self, core: usize) -> usize {
        self.machine.stack(self.cores.start + core)
    }

    /// The bytes in use on this core's stack of HBM, and the most that it holds.
    pub fn memory(&self, core: usize) -> (u64, u64) {
        (
            self.stacks[self.stack(core)].load(Relaxed),
            self.machine.instance.chip.stack_bytes,
        )
    }

    /// What takes up a core's HBM.
    pub fn describe_memory(&self, core: usize) -> String {
        let (used, limit) = self.memory(core);
        let part =
            |&(counter, name)| format!("{name} {}", self.counter(core, counter).load(Relaxed));
        let parts: Vec<_> = Counter::MEMORY.iter().map(part).collect();
        format!(
            "{used} of the {limit} bytes in its HBM are in use (on this core: {})",
            parts.join(", ")
        )
    }

    /// `purpose` is one of [`Counter::MEMORY`].
    pub fn charge(
        self: &Arc<Self>,
        core: usize,
        purpose: Counter,
        bytes: u64,
    ) -> Result<Charge, Error> {
        let (_, limit) = self.memory(core);
        let grow = |used: u64| used.checked_add(bytes).filter(|&total| total <= limit);
        if self.stacks[self.stack(core)]
            .fetch_update(Relaxed, Relaxed, grow)
            .is_err()
        {
            return Err(Error::Exhausted(format!(
                "out of device memory: core {core} of {} needs {bytes} more bytes, and {}",
                self.machine.instance.name(),
                self.describe_memory(core)
            )));
        }
        self.counter(core, purpose).fetch_add(bytes, Relaxed);
        Ok(Charge {
            claim: self.clone(),
            core,
            purpose,
            bytes,
        })
    }
}

/// Device memory that is in use until this is dropped.
pub struct Charge {
    claim: Arc<Claim>,
    core: usize,
    purpose: Counter,
    bytes: u64,
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.claim
            .counter(self.core, self.purpose)
            .fetch_sub(self.bytes, Relaxed);
        self.claim.stacks[self.claim.stack(self.core)].fetch_sub(self.bytes, Relaxed);
    }
}

/// The right to choose among one machine's cores.
struct Turn(File);

fn wait_for_turn(folder: &StateFolder, machine: &str) -> Result<Turn, Error> {
    let path = folder.open()?.join(format!("{machine}.lock"));
    let file = File::options()
        .append(true)
        .create(true)
        .open(&path)
        .map_err(trouble(&path))?;
    file.lock().map_err(trouble(&path))?;
    Ok(Turn(file))
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Closing is not enough if another thread has forked meanwhile.
        let _ = self.0.unlock();
    }
}

fn choose(machine: &Machine, wanted: &Wanted, neighbours: &[Owner]) -> Result<Range<usize>, Error> {
    let name = machine.name.as_deref().unwrap_or_default();
    let instance = machine.instance.name();
    if let Some(other) = neighbours
        .iter()
        .find(|other| (&other.instance, other.lnc) != (&instance, machine.lnc))
    {
        return Err(Error::Setting(format!(
            "process {} uses machine {name} as {} with logical cores of {}, and this one asks \
             for {instance} with {}",
            other.pid, other.instance, other.lnc, machine.lnc
        )));
    }
    let (count, starts) = match wanted {
        Wanted::Exactly(range) => (range.len(), range.start..=range.start),
        Wanted::Any(count) => (*count, 0..=machine.cores().saturating_sub(*count)),
    };
    let is_free = |range: &Range<usize>| {
        neighbours
            .iter()
            .all(|other| other.cores.end <= range.start || range.end <= other.cores.start)
    };
    starts
        .map(|start| start..start + count)
        .find(is_free)
        .ok_or_else(|| {
            let held = |other: &Owner| {
                format!(
                    "process {} has {}-{}",
                    other.pid,
                    other.cores.start,
                    other.cores.end - 1
                )
            };
            let held: Vec<_> = neighbours.iter().map(held).collect();
            Error::Exhausted(format!(
                "the {count} cores that this process needs are not free on machine {name} ({}); \
             ask for others with NEURON_RT_VISIBLE_CORES, or for fewer with \
             NEURON_RT_NUM_CORES",
                held.join(", ")
            ))
        })
}
