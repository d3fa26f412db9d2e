//! The place of this process among several that share one PJRT machine, as `torch_xla` describes it
//! under `torchrun` and `torch_xla.launch`.

use std::num::NonZeroU32;

use super::values::{count, setting, whole_number};
use crate::{Error, Fault};

/// Each process has one device.
#[derive(Clone, Copy, Debug)]
pub struct Processes {
    pub index: u32,
    pub count: u32,
}

impl Processes {
    /// `None` for a process on its own.
    pub fn from_environment() -> Result<Option<Processes>, Error> {
        let Some(index) = setting(&["NEURON_PJRT_PROCESS_INDEX"], whole_number::<u32>)? else {
            return Ok(None);
        };
        let devices = setting(&["NEURON_PJRT_PROCESSES_NUM_DEVICES"], |text| {
            text.split(',').map(|each| count(each.trim())).collect()
        })?;
        let devices: Vec<NonZeroU32> = devices.unwrap_or_default();
        let world = setting(&["NEURON_PJRT_WORLD_SIZE"], count)?;
        let count = world.map_or(devices.len() as u32, NonZeroU32::get);
        if count <= 1 {
            return Ok(None);
        }
        if devices.iter().any(|each| each.get() > 1) {
            let message = "not supported: NEURON_PJRT_PROCESSES_NUM_DEVICES gives a process \
                 several devices; give each one, or use one process for all";
            return Err(Error::new(Fault::Unsupported, message));
        }
        if index >= count {
            let message =
                format!("NEURON_PJRT_PROCESS_INDEX is {index}, but there are {count} processes");
            return Err(Error::new(Fault::Input, message));
        }
        Ok(Some(Processes { index, count }))
    }
}
