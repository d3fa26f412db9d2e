//! The instance that the environment asks for, and which of its cores.

use std::ops::Range;

use opentrn_driver::{Instance, Machine, StateFolder, Wanted};

use super::values::{BadSetting, path, setting};

const DEFAULT_INSTANCE: &str = "trn2.48xlarge";

pub fn state_folder() -> StateFolder {
    StateFolder {
        chosen: path("OPENTRN_STATE_DIR"),
    }
}

pub fn chosen_instance() -> Result<Option<Instance>, BadSetting> {
    setting(
        &["OPENTRN_INSTANCE", "NEURON_RT_FAKE_INSTANCE_TYPE"],
        Instance::named,
    )
}

pub fn machine() -> Result<Machine, BadSetting> {
    let chosen = chosen_instance()?;
    let instance =
        chosen.map_or_else(|| Instance::named(DEFAULT_INSTANCE).map_err(BadSetting), Ok)?;
    let most = instance.chip.max_cores;
    let lnc = setting(
        &["NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE"],
        |text| {
            let allowed = if most == 1 { "1" } else { "1 or 2" };
            let lnc = text.parse().ok().filter(|lnc| (1..=most).contains(lnc));
            lnc.ok_or_else(|| format!("on {} it must be {allowed}, not {text:?}", instance.name()))
        },
    )?;
    let name = setting(&["OPENTRN_MACHINE"], Machine::check_name)?;
    Ok(Machine {
        name,
        instance,
        chosen: chosen.is_some(),
        lnc: lnc.unwrap_or(most),
    })
}

pub fn wanted_cores(machine: &Machine) -> Result<Wanted, BadSetting> {
    let total = machine.cores();
    let instance = machine.instance.name();
    let too_few =
        || format!("{instance} has {total} logical cores; OPENTRN_INSTANCE chooses another type");
    let exactly = setting(
        &["NEURON_RT_VISIBLE_CORES"],
        |text| match contiguous_cores(text)? {
            range if range.end <= total => Ok(range),
            range => Err(format!("there is no core {}: {}", range.end - 1, too_few())),
        },
    )?;
    if let Some(range) = exactly {
        return Ok(Wanted::Exactly(range));
    }
    let count = setting(&["NEURON_RT_NUM_CORES"], |text| match text.parse() {
        Ok(count) if count <= total => Ok(count),
        Ok(count) => Err(format!("{count} cores are too many: {}", too_few())),
        Err(_) => Err(format!("{text:?} is not a number of cores")),
    })?;
    Ok(Wanted::Any(
        count.filter(|&count| count > 0).unwrap_or(total),
    ))
}

/// The runs of cores in a list such as `0-3,6`.
pub fn listed_cores(list: &str) -> Result<Vec<Range<usize>>, String> {
    let number = |text: &str| {
        text.trim()
            .parse::<u32>()
            .ok()
            .map(|number| number as usize)
    };
    let run = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(number(first)?..number(last)? + 1).filter(|range| !range.is_empty())
    };
    let runs: Option<_> = list.split(',').map(run).collect();
    runs.ok_or_else(|| format!("{list:?} is not a list of cores, such as 2, 0-3 or 4,5"))
}

fn contiguous_cores(list: &str) -> Result<Range<usize>, String> {
    let runs = listed_cores(list)?;
    if runs.windows(2).any(|pair| pair[0].end != pair[1].start) {
        return Err(format!(
            "{list:?} is not one run of cores, such as 2, 0-3 or 4,5"
        ));
    }
    Ok(runs[0].start..runs[runs.len() - 1].end)
}
