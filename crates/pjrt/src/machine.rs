//! The emulated devices, which all clients in a process share. The first client fixes them.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

use opentrn_isa::Chip;
use opentrn_runtime::settings::{Processes, Settings, chosen_target};
use opentrn_runtime::{CompileOptions, Error, Fault, Rank, Target};

use crate::options::MOST_DEVICES;

/// The physical cores of one Trainium2.
const DEFAULT_DEVICES: usize = 8;

/// One physical core.
pub struct Device {
    pub id: usize,
    /// The index of the process that runs it.
    pub process: usize,
    pub name: String,
    pub bytes_in_use: AtomicUsize,
    pub peak_bytes_in_use: AtomicUsize,
}

impl Device {
    pub fn hold(&self, bytes: usize) {
        let in_use = self.bytes_in_use.fetch_add(bytes, Relaxed) + bytes;
        self.peak_bytes_in_use.fetch_max(in_use, Relaxed);
    }

    pub fn release(&self, bytes: usize) {
        self.bytes_in_use.fetch_sub(bytes, Relaxed);
    }
}

pub struct Machine {
    pub target: Target,
    /// By id, those of other processes too.
    pub devices: Vec<&'static Device>,
    /// The ids of this process's.
    pub local: Range<usize>,
    /// Where there are several processes, this one's rank, which is also its one device's id.
    pub job: Option<Rank>,
}

static MACHINE: OnceLock<Machine> = OnceLock::new();

impl Machine {
    pub fn start() -> Result<&'static Machine, Error> {
        // A process can join its job only once.
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        match MACHINE.get() {
            Some(machine) => Ok(machine),
            None => Machine::from_environment().map(|machine| MACHINE.get_or_init(|| machine)),
        }
    }

    pub fn if_started() -> Option<&'static Machine> {
        MACHINE.get()
    }

    pub fn get() -> &'static Machine {
        MACHINE.get().expect("every handle comes from a client")
    }

    fn from_environment() -> Result<Machine, Error> {
        let settings = Settings::from_environment()?;
        let processes = Processes::from_environment()?;
        let count = match processes {
            Some(processes) => processes.count as usize,
            None => settings.cores.unwrap_or(DEFAULT_DEVICES),
        };
        if count > MOST_DEVICES {
            let message = format!(
                "NEURON_RT_NUM_CORES, NEURON_RT_VISIBLE_CORES or NEURON_PJRT_WORLD_SIZE asks for \
                 more than {MOST_DEVICES} devices"
            );
            return Err(Error::new(Fault::Input, message));
        }
        let target = chosen_target()?.unwrap_or(CompileOptions::default().target);
        let job = processes.map(|each| join(each, &settings)).transpose()?;
        let device = |id| {
            &*Box::leak(Box::new(Device {
                id,
                process: if job.is_some() { id } else { 0 },
                name: format!("NeuronDevice(id={id})"),
                bytes_in_use: AtomicUsize::new(0),
                peak_bytes_in_use: AtomicUsize::new(0),
            }))
        };
        Ok(Machine {
            target,
            devices: (0..count).map(device).collect(),
            local: (job.as_ref()).map_or(0..count, |rank| rank.index()..rank.index() + 1),
            job,
        })
    }

    pub fn device(&self, id: usize) -> Result<&'static Device, Error> {
        let missing = || Error::new(Fault::Input, format!("there is no device {id}"));
        self.devices.get(id).copied().ok_or_else(missing)
    }

    pub fn local_devices(&self) -> &[&'static Device] {
        &self.devices[self.local.clone()]
    }

    /// A core's share of its chip's HBM.
    pub fn bytes_per_device(&self) -> u64 {
        let chip = Chip::of(self.target);
        chip.stack_bytes * chip.stacks as u64 / chip.cores as u64
    }
}

fn join(processes: Processes, settings: &Settings) -> Result<Rank, Error> {
    let root = settings.root.as_deref().ok_or_else(|| {
        let message = "several processes need NEURON_RT_ROOT_COMM_ID, the host:port of the first";
        Error::new(Fault::Input, message)
    })?;
    let Processes { index, count } = processes;
    Rank::tcp(root, &settings.job_token, index, count, &settings.job)
}
