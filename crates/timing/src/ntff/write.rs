//! From a modelled timeline to an NTFF of version 6, which says that it is modelled.

use opentrn_isa::{Chip, UpdateMode};
use prost::Message;

use super::schema::{Core, Device, EngineCode, Node, Records, Root};
use super::{COUNTER_BITS, HEADER_BYTES, MODELLED, VERSIONS, kind};
use crate::timeline::united;
use crate::{Timeline, Workload};

/// A time, and the two words.
type Record = (f64, u32, u32);

impl Timeline {
    /// The streams are the NEFF's own, with no preamble. DMA is one packet, of no stated size, for
    /// each stretch of activity.
    pub fn to_ntff(&self, workload: &Workload) -> Vec<u8> {
        let mut blobs = Vec::new();
        let mut store = |data: &[u8]| {
            blobs.extend_from_slice(data);
            ((blobs.len() - data.len()) as u64, data.len() as u64)
        };
        let mut cores = Vec::new();
        let mut records = Vec::new();
        for (physical, streams) in (0..).zip(workload.scripts.chunks(5)) {
            let streams = (0..).zip(streams).map(|(engine, stream)| {
                let (offset, size) = store(&stream.bytes);
                EngineCode {
                    engine,
                    offset,
                    size,
                    ..EngineCode::default()
                }
            });
            let name = format!("sg{physical:02}");
            let picoseconds = picoseconds(self.total_ns());
            cores.push(Core {
                name,
                physical,
                streams: streams.collect(),
                picoseconds,
                ..Core::default()
            });
            for (kind, mut list) in self.records(workload, physical as u8) {
                list.sort_by(|a, b| a.0.total_cmp(&b.0));
                let (offset, size) = store(&list.into_iter().flat_map(encode).collect::<Vec<u8>>());
                let block = u32::from(kind == Records::DMA);
                records.push(Records {
                    kind,
                    block,
                    offset,
                    size,
                    physical,
                    ..Records::default()
                });
            }
        }
        let root = Root {
            name: workload.name.clone().into(),
            uuid: workload.uuid.into(),
            nodes: vec![Node {
                device: Some(Device { cores }),
            }],
            generation: workload.chip.generation as u32 + 1,
            instance_type: MODELLED.into(),
            records,
        };
        let message = root.encode_to_vec();
        let mut file = vec![*VERSIONS.end()];
        file.extend((message.len() as u64).to_le_bytes());
        file.resize(HEADER_BYTES, 0);
        [file, message, blobs].concat()
    }

    fn records(&self, workload: &Workload, core: u8) -> [(u32, Vec<Record>); 3] {
        let mut transfers = Vec::new();
        let mut instructions = Vec::new();
        for event in self.events.iter().filter(|event| event.core == core) {
            if event.is_transfer {
                transfers.extend(
                    workload
                        .transfer(event)
                        .map(|transfer| (event.end, transfer.done)),
                );
                continue;
            }
            let word = (kind::FIRST_ENGINE + 4 * event.engine as u32) << 24
                | (event.slot % (1 << COUNTER_BITS));
            instructions.extend([(event.start, word, 0), (event.end, word + (1 << 24), 0)]);
        }
        transfers.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut values = [0u32; Chip::SEMAPHORES];
        let semaphores = transfers
            .into_iter()
            .filter(|(_, done)| done.mode == UpdateMode::Add)
            .map(|(time, done)| {
                let value = &mut values[usize::from(done.semaphore)];
                *value = value.wrapping_add(done.value);
                (
                    time,
                    kind::OUTSIDE_SEMAPHORE << 24 | kind::IS_SEMAPHORE | u32::from(done.semaphore),
                    *value,
                )
            });
        let packets = united(self.dma_activity[usize::from(core)].clone())
            .into_iter()
            .flat_map(|(start, end)| {
                [
                    (start, 0, kind::PACKET_READ_BEGINS),
                    (end, 0, kind::PACKET_WRITTEN),
                ]
            });
        [
            (Records::INSTRUCTIONS, instructions),
            (Records::SEMAPHORES, semaphores.collect()),
            (Records::DMA, packets.collect()),
        ]
    }
}

fn picoseconds(ns: f64) -> u64 {
    (ns * 1000.0).round() as u64
}

fn encode((time, first, second): Record) -> [u8; 16] {
    (u128::from(picoseconds(time)) << 64 | u128::from(second) << 32 | u128::from(first))
        .to_le_bytes()
}
