//! From an NTFF's bytes to its records.

use opentrn_isa::{Chip, SLOT_BYTES};
use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::FxHashMap;

use super::schema::{self, Clock, Patch, Records};
use super::{COUNTER_BITS, CoreTrace, EngineTrace, HEADER_BYTES, Trace, VERSIONS, kind};
use crate::error::{Error, Result};

/// Far more than a logical core has.
const MAX_CORES: usize = 64;
/// Far more starts of one instruction than can be without their ends.
const MAX_UNFINISHED: usize = 64;

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::BadInput(format!(
        "this is not a whole NTFF trace: {cause}; capture or copy it again"
    ))
}

/// The data after the message.
struct Blobs {
    data: Bytes,
    /// No byte is pointed to twice, so a small file cannot stand for a vast trace.
    unread: u64,
}

impl Blobs {
    fn take(&mut self, inline: &Bytes, offset: u64, size: u64) -> Result<Bytes> {
        if size == 0 || !inline.is_empty() {
            return Ok(inline.clone());
        }
        let end = offset
            .checked_add(size)
            .filter(|&end| end <= self.data.len() as u64 && size <= self.unread);
        let end = end.ok_or_else(|| damaged("it points past its own end"))?;
        self.unread -= size;
        Ok(self.data.slice(offset as usize..end as usize))
    }
}

impl Trace {
    pub fn parse(file: Bytes) -> Result<Trace> {
        let header = file
            .get(..HEADER_BYTES)
            .ok_or_else(|| damaged("it is shorter than the header"))?;
        let version = header[0];
        let length = u64::from_le_bytes(header[1..9].try_into().expect("eight bytes"));
        if length == 0 || length > (file.len() - HEADER_BYTES) as u64 {
            return Err(damaged(
                "the length in its header is not that of its contents",
            ));
        } else if !VERSIONS.contains(&version) {
            return Err(Error::Unsupported(format!(
                "NTFF version {version}; opentrn reads versions 4 to 6"
            )));
        }
        let end = HEADER_BYTES + length as usize;
        let root = schema::Root::decode(file.slice(HEADER_BYTES..end)).map_err(damaged)?;
        let chip = (root.generation as usize)
            .checked_sub(1)
            .and_then(|position| Chip::ALL.get(position));
        let chip = chip.ok_or_else(|| {
            Error::Unsupported(format!("a trace of chip generation {}", root.generation))
        })?;
        let cores: Vec<_> = root
            .nodes
            .iter()
            .filter_map(|node| node.device.as_ref())
            .flat_map(|it| &it.cores)
            .collect();
        if !(1..=MAX_CORES).contains(&cores.len()) {
            return Err(damaged(format_args!("it has {} cores", cores.len())));
        }
        let mut blobs = Blobs {
            data: file.slice(end..),
            unread: (file.len() - end) as u64,
        };
        let cores = cores.into_iter().map(|core| {
            let shared = root
                .records
                .iter()
                .filter(|records| records.physical == core.physical);
            read_core(core, core.records.iter().chain(shared), &mut blobs)
        });
        Ok(Trace {
            version,
            chip,
            cores: cores.collect::<Result<_>>()?,
            instance_type: root.instance_type,
        })
    }
}

fn read_core<'a>(
    core: &schema::Core,
    lists: impl Iterator<Item = &'a Records>,
    blobs: &mut Blobs,
) -> Result<CoreTrace> {
    let mut trace = CoreTrace::default();
    let mut first_counters = [0; 5];
    for stream in core
        .streams
        .iter()
        .filter(|stream| stream.block == 0 && !stream.is_function)
    {
        let Some(engine) = trace.engines.get_mut(stream.engine as usize) else {
            continue;
        };
        engine.stream = blobs.take(&stream.inline, stream.offset, stream.size)?;
        first_counters[stream.engine as usize] = (stream.address / SLOT_BYTES as u64) as u32;
    }
    for (number, engine) in (0..).zip(&mut trace.engines) {
        let patches = core
            .patches
            .iter()
            .filter(|patches| patches.engine == number)
            .flat_map(|it| &it.list);
        engine.origins = origins(engine.stream.len() / SLOT_BYTES, patches);
    }
    let clocks = core.clocks.clone().unwrap_or_default();
    let engine_clocks = [clocks.pe, clocks.act, clocks.pool, clocks.dve, clocks.sp];
    let mut started: FxHashMap<(usize, u32), Vec<f64>> = FxHashMap::default();
    let mut reading: FxHashMap<(u32, u32), std::collections::VecDeque<f64>> = FxHashMap::default();
    for list in lists {
        for record in blobs
            .take(&list.inline, list.offset, list.size)?
            .as_chunks::<16>()
            .0
        {
            let record = u128::from_le_bytes(*record);
            let first = record as u32;
            let second = (record >> 32) as u32;
            let ticks = (record >> 64) as u64;
            let kind = first >> 24 & 0x1f;
            match list.kind {
                Records::INSTRUCTIONS => {
                    let number = (kind.wrapping_sub(kind::FIRST_ENGINE) / 4) as usize;
                    let Some(engine) = trace.engines.get_mut(number) else {
                        continue;
                    };
                    let slot = engine.slot_at(first.wrapping_sub(first_counters[number]));
                    let time = time(ticks, engine_clocks[number]);
                    let starts = started.entry((number, slot)).or_default();
                    match kind % 4 {
                        0 => starts.push(time),
                        // In a short loop an instruction may start again before it has ended.
                        1 if !starts.is_empty() => {
                            engine.executions.push((slot, starts.remove(0), time))
                        }
                        _ => {}
                    }
                    starts.truncate(MAX_UNFINISHED);
                }
                Records::SEMAPHORES
                    if kind == kind::OUTSIDE_SEMAPHORE && first & kind::IS_SEMAPHORE != 0 =>
                {
                    trace
                        .semaphores
                        .push((first as u8, time(ticks, clocks.semaphores), second));
                }
                Records::DMA => {
                    let clock = clocks
                        .dma
                        .get(kind as usize % clocks.dma.len().max(1))
                        .copied();
                    let time = time(ticks, clock);
                    let starts = reading.entry((kind, second >> 4 & 0xf)).or_default();
                    match second & 0xf {
                        kind::PACKET_READ_BEGINS => starts.push_back(time),
                        kind::PACKET_WRITTEN => trace
                            .packets
                            .extend(starts.pop_front().map(|start| (start, time))),
                        _ => {}
                    }
                }
                _ => {}
            }
        }
    }
    trace
        .semaphores
        .sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    Ok(trace)
}

fn time(ticks: u64, clock: Option<Clock>) -> f64 {
    let clock = clock.filter(|clock| clock.actual_step > 0 && clock.intended_step > 0);
    let (start, scale) = clock.map_or((0, 1.0), |it| {
        (
            it.start,
            f64::from(it.intended_step) / f64::from(it.actual_step),
        )
    });
    ticks.wrapping_sub(start) as i64 as f64 * scale / 1000.0
}

impl EngineTrace {
    /// In a stream too long for the counter, the slot is the one nearest to the last.
    fn slot_at(&self, counter: u32) -> u32 {
        let spare = u32::BITS - COUNTER_BITS;
        match self.executions.last() {
            Some(&(last, ..)) if self.origins.len() >> COUNTER_BITS > 0 => {
                last.wrapping_add_signed((counter.wrapping_sub(last) << spare) as i32 >> spare)
            }
            _ => counter << spare >> spare,
        }
    }
}

fn origins<'a>(slots: usize, patches: impl Iterator<Item = &'a Patch>) -> Vec<Option<u32>> {
    let mut origins = Vec::with_capacity(slots);
    let mut next = 0u32;
    let keep_until = |origins: &mut Vec<_>, next: &mut u32, end: usize| {
        while origins.len() < end.min(slots) {
            origins.push(Some(*next));
            *next = next.saturating_add(1);
        }
    };
    for patch in patches.filter(|patch| !patch.in_function) {
        keep_until(&mut origins, &mut next, patch.offset as usize / SLOT_BYTES);
        match patch.kind {
            Patch::INSERT => {
                origins.resize((origins.len() + patch.slots as usize).min(slots), None)
            }
            Patch::DELETE => next = next.saturating_add(patch.slots),
            _ => {}
        }
    }
    keep_until(&mut origins, &mut next, slots);
    origins
}
