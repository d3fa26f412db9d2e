//! What the compiler's settings mean, and which source of one wins: an argument, then our variable,
//! then the vendor's.

use opentrn_isa::Chip;

use super::flags::{ACTIVATIONS_ON_GPSIMD, SATURATE_INFINITY, SPLIT_SEED};
use super::instance::chosen_instance;
use super::values::{self, named, setting};
use super::{Downcasts, Flags, Settings, logical_core_size};
use crate::{AutoCast, CompileOptions, Error, Fault, Target};

/// All that the settings add to a graph to decide its NEFF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompilerSettings {
    pub target: Target,
    pub auto_cast: AutoCast,
    pub downcasts: Downcasts,
    pub two_cores: bool,
    pub split_seed: Option<u64>,
}

/// The chip that the environment names, if it names one. Otherwise it is the default of
/// [`CompileOptions`].
pub fn chosen_target() -> Result<Option<Target>, Error> {
    target_under(&Flags::from_environment())
}

fn target_under(environment: &Flags) -> Result<Option<Target>, Error> {
    let ours = setting(
        &["OPENTRN_TARGET", "NEURON_PLATFORM_TARGET_OVERRIDE"],
        values::target,
    )?;
    let flag = environment.parsed("--target", values::target)?;
    let instance = chosen_instance()?.map(|instance| instance.chip.generation);
    Ok(ours.or(flag).or(instance))
}

/// Who compiles, which decides the size of a logical core if no flag does.
#[derive(Clone, Copy)]
enum Caller {
    /// The command or an API, with the size that it was given. Otherwise the size is the runtime's
    /// if that is set, or else 1.
    Own(Option<usize>),
    /// The size is the runtime's, which is 2 unless it is set.
    Framework,
    /// The vendor's assumes 2, whatever the runtime has.
    NeuronxCc,
}

impl CompilerSettings {
    /// The environment's, but for those that are given.
    pub fn new(
        target: Option<Target>,
        auto_cast: Option<AutoCast>,
        lnc: Option<usize>,
    ) -> Result<CompilerSettings, Error> {
        CompilerSettings::resolve(target, auto_cast, &Flags::default(), Caller::Own(lnc))
    }

    /// The same for a graph of JAX's or PyTorch's, which may come with flags of `neuronx-cc`.
    pub fn for_framework(
        target: Option<Target>,
        auto_cast: Option<AutoCast>,
        arguments: &Flags,
    ) -> Result<CompilerSettings, Error> {
        CompilerSettings::resolve(target, auto_cast, arguments, Caller::Framework)
    }

    /// The environment's, but for those that `neuronx-cc` was given.
    pub fn under(arguments: &Flags) -> Result<CompilerSettings, Error> {
        CompilerSettings::resolve(None, None, arguments, Caller::NeuronxCc)
    }

    fn resolve(
        target: Option<Target>,
        auto_cast: Option<AutoCast>,
        arguments: &Flags,
        caller: Caller,
    ) -> Result<Self, Error> {
        let target = target.or(arguments.parsed("--target", values::target)?);
        let auto_cast = auto_cast.or(arguments.parsed("--auto-cast", values::auto_cast)?);
        let environment = Flags::from_environment();
        let sources = [arguments, &environment];
        if let Some(objection) = sources.iter().find_map(|flags| flags.objection.clone()) {
            return Err(objection);
        }
        let source = |name: &str| {
            if arguments.value(name).is_some() {
                arguments
            } else {
                &environment
            }
        };
        let choice = |name: &str, choices: &[&'static str]| {
            source(name).parsed(name, |text| named(text, choices, |choice| choice))
        };
        let refuse = |name: &str, value: &str, why: &str| {
            Err(source(name).refuse(&format!("{name} {value}"), why))
        };

        let target = target
            .or(target_under(&environment)?)
            .unwrap_or(CompileOptions::default().target);
        let auto_cast = auto_cast
            .or(setting(&["OPENTRN_AUTO_CAST"], values::auto_cast)?)
            .or(environment.parsed("--auto-cast", values::auto_cast)?)
            .unwrap_or_default();
        choice("--framework", &["XLA"])?;
        let flag = choice("--logical-nc-config", &["1", "2"])?.and_then(|lnc| lnc.parse().ok());
        let most_cores = Chip::of(target).max_cores;
        let lnc = match caller {
            Caller::Own(Some(lnc)) if !(1..=most_cores).contains(&lnc) => {
                let allowed = if most_cores == 1 { "1" } else { "1 or 2" };
                let message = format!("lnc must be {allowed} on {target}, not {lnc}");
                return Err(Error::new(Fault::Input, message));
            }
            Caller::Own(given) => given.or(flag).or(logical_core_size()?).unwrap_or(1),
            Caller::Framework => flag.or(logical_core_size()?).unwrap_or(2),
            Caller::NeuronxCc => flag.unwrap_or(2),
        };
        let two_cores = lnc.min(most_cores) > 1;
        let split_seed = source(SPLIT_SEED).parsed(SPLIT_SEED, values::whole_number)?;
        match choice("--auto-cast-type", &["bf16", "fp16", "tf32", "fp8_e4m3"])? {
            Some(kind) if kind != "bf16" && auto_cast != AutoCast::None => {
                return refuse("--auto-cast-type", kind, "only bf16 is");
            }
            _ => {}
        }
        if choice("--native-int64", &["default", "enabled", "disabled"])? == Some("disabled") {
            return refuse(
                "--native-int64",
                "disabled",
                "64-bit integers always keep all their bits",
            );
        }
        for (flag, chip) in [
            (SATURATE_INFINITY, Target::Trn1),
            (ACTIVATIONS_ON_GPSIMD, Target::Trn3),
        ] {
            if target == chip && source(flag).value(flag).is_some() {
                return Err(
                    source(flag).refuse(flag, &format!("on {chip} it would change the result"))
                );
            }
        }
        let downcasts = source(Downcasts::FLAG)
            .parsed(Downcasts::FLAG, Downcasts::parse)?
            .unwrap_or_default();
        Ok(CompilerSettings {
            target,
            auto_cast,
            downcasts,
            two_cores,
            split_seed,
        })
    }

    pub fn options<'a>(self) -> CompileOptions<'a> {
        let CompilerSettings {
            target,
            auto_cast,
            downcasts,
            two_cores,
            split_seed,
        } = self;
        CompileOptions {
            target,
            auto_cast,
            downcasts,
            two_cores,
            split_seed,
            ..CompileOptions::default()
        }
    }
}

impl CompileOptions<'_> {
    /// The defaults, as the environment's variables and `NEURON_CC_FLAGS` change them.
    pub fn from_environment() -> Result<Self, Error> {
        Ok(CompileOptions {
            strict: Settings::from_environment()?.strict,
            ..CompilerSettings::new(None, None, None)?.options()
        })
    }
}
