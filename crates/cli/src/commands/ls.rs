use opentrn_driver::{Counter, Counters, Process};
use opentrn_runtime::{Error, settings};
use serde_json::{Value, json};

use crate::monitor::{machine_name, refused, size, span, table};
use crate::terminal;

/// Lists the emulated devices, and the processes that have cores
#[derive(clap::Args)]
pub struct Ls {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub fn execute(self) -> Result<(), Error> {
        let machine = settings::machine()?;
        let processes = opentrn_driver::processes(&settings::state_folder()).map_err(refused)?;
        let instance = machine.instance;
        let per_device = machine.cores_per_device();
        let bytes = instance.chip.stacks as u64 * instance.chip.stack_bytes;
        let devices = (0..instance.devices).map(|device| {
            let shares = processes
                .iter()
                .map(|process| &process.owner)
                .filter(|owner| {
                    let per_device = instance.chip.cores / owner.lnc.max(1);
                    let overlaps = owner.cores.start < (device + 1) * per_device
                        && device * per_device < owner.cores.end;
                    machine.name.is_some() && owner.machine == machine.name && overlaps
                });
            (
                device,
                device * per_device..(device + 1) * per_device,
                shares.map(|owner| owner.pid).collect::<Vec<_>>(),
            )
        });
        if self.json {
            let devices = devices.map(|(device, cores, pids)| {
                json!({
                    "device": device,
                    "cores": Vec::from_iter(cores),
                    "memory_bytes": bytes,
                    "pids": pids,
                })
            });
            let listing = json!({
                "ls_version": 1,
                "machine": machine.name,
                "instance": instance.name(),
                "logical_core_size": machine.lnc,
                "devices": devices.collect::<Vec<_>>(),
                "processes": processes.iter().map(describe).collect::<Vec<_>>(),
            });
            return terminal::print(&format!("{listing:#}\n"));
        }

        let sharing = machine
            .name
            .as_ref()
            .map_or("one for each process".into(), |name| {
                format!("shared as {name}")
            });
        let mut text = format!(
            "{}, emulated, {sharing}; logical cores of {}\n\n",
            instance.name(),
            machine.lnc
        );
        let rows = devices.map(|(device, cores, pids)| {
            let pids: Vec<_> = pids.iter().map(u32::to_string).collect();
            [
                device.to_string(),
                span(&cores),
                size(bytes),
                pids.join(","),
            ]
        });
        text += &table(
            [
                "DEVICE",
                "CORES",
                "MEMORY",
                if machine.name.is_some() { "PIDS" } else { "" },
            ],
            rows,
        );
        let rows = processes.iter().map(|Process { owner, counters }| {
            let sum = |group| {
                counters
                    .iter()
                    .fold(0u64, |sum, core| sum.saturating_add(core.sum(group)))
            };
            [
                owner.pid.to_string(),
                machine_name(owner),
                owner.instance.clone(),
                span(&owner.cores),
                sum(&[(Counter::Models, "")]).to_string(),
                size(sum(Counter::MEMORY)),
                owner.command.clone(),
            ]
        });
        let listed = table(
            [
                "PID", "MACHINE", "INSTANCE", "CORES", "MODELS", "MEMORY", "COMMAND",
            ],
            rows,
        );
        terminal::print(&format!(
            "{text}\n{}",
            if processes.is_empty() {
                "No process has cores.\n"
            } else {
                &listed
            }
        ))
    }
}

pub fn describe(Process { owner, counters }: &Process) -> Value {
    let group = |counters: &Counters, names: &[(Counter, &str)]| -> Value {
        names
            .iter()
            .map(|&(counter, name)| (name, counters[counter]))
            .collect()
    };
    let cores = owner.cores.clone().zip(counters).map(|(core, counters)| {
        json!({
            "core": core,
            "models": counters[Counter::Models],
            "completed": counters[Counter::Completed],
            "failed": group(counters, Counter::FAILURES),
            "instructions": counters[Counter::Instructions],
            "busy_ns": counters.busy_ns(opentrn_driver::now_ns()),
            "memory_bytes": group(counters, Counter::MEMORY),
        })
    });
    json!({
        "pid": owner.pid,
        "command": owner.command,
        "machine": owner.machine,
        "instance": owner.instance,
        "logical_core_size": owner.lnc,
        "cores": cores.collect::<Vec<_>>(),
    })
}
