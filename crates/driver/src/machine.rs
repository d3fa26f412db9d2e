//! The machine that the environment asks for, and which of its cores.

use std::ops::Range;

use crate::{Error, Instance};

const DEFAULT_INSTANCE: &str = "trn2.48xlarge";
const MAX_NAME: usize = 64;

#[derive(Clone, Debug)]
pub struct Machine {
    /// Processes that give the same name share its cores. Without one, a process has a machine of
    /// its own.
    pub name: Option<String>,
    pub instance: Instance,
    /// Whether the user chose the instance type.
    pub chosen: bool,
    /// Physical cores in a logical one.
    pub lnc: usize,
}

/// Logical cores that a process asks for.
#[derive(Clone, Debug)]
pub enum Wanted {
    Exactly(Range<usize>),
    Any(usize),
}

/// Parses the first of these variables that is set and not empty. An error names the variable.
pub fn setting<T>(
    names: &[&str],
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Error> {
    let value = |name| {
        Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
            .filter(|text| !text.is_empty())
    };
    let Some((name, text)) = names.iter().find_map(|name| Some((name, value(name)?))) else {
        return Ok(None);
    };
    parse(&text)
        .map(Some)
        .map_err(|cause| Error::Setting(format!("{name}: {cause}")))
}

impl Machine {
    pub fn chosen_instance() -> Result<Option<Instance>, Error> {
        setting(
            &["OPENTRN_INSTANCE", "NEURON_RT_FAKE_INSTANCE_TYPE"],
            Instance::named,
        )
    }

    pub fn from_environment() -> Result<Machine, Error> {
        let chosen = Machine::chosen_instance()?;
        let instance = chosen.map_or_else(
            || Instance::named(DEFAULT_INSTANCE).map_err(Error::Setting),
            Ok,
        )?;
        let most = instance.chip.max_cores;
        let lnc = setting(
            &["NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE"],
            |text| {
                let allowed = if most == 1 { "1" } else { "1 or 2" };
                let lnc = text.parse().ok().filter(|lnc| (1..=most).contains(lnc));
                lnc.ok_or_else(|| {
                    format!("on {} it must be {allowed}, not {text:?}", instance.name())
                })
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

    /// The name goes into that of a file.
    pub fn check_name(name: &str) -> Result<String, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(allowed) {
            return Ok(name.to_owned());
        }
        Err(format!(
            "a machine's name is 1 to {MAX_NAME} letters, digits, '.', '_' or '-', not {name:?}"
        ))
    }

    /// Logical cores.
    pub fn cores(&self) -> usize {
        self.instance.devices * self.cores_per_device()
    }

    pub fn cores_per_device(&self) -> usize {
        self.instance.chip.cores / self.lnc
    }

    /// The stack of HBM that a logical core uses, counted over all devices.
    pub fn stack(&self, core: usize) -> usize {
        core * self.instance.chip.stacks / self.cores_per_device()
    }

    pub fn wanted(&self) -> Result<Wanted, Error> {
        let total = self.cores();
        let instance = self.instance.name();
        let too_few = || {
            format!("{instance} has {total} logical cores; OPENTRN_INSTANCE chooses another type")
        };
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
}

impl Wanted {
    pub fn count(&self) -> usize {
        match self {
            Wanted::Exactly(range) => range.len(),
            Wanted::Any(count) => *count,
        }
    }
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
