//! What the compiler's settings mean, and which source of one wins: an argument, then our variable,
//! then the vendor's.

use opentrn_isa::Chip;

use super::flags::{ACTIVATIONS_ON_GPSIMD, SATURATE_INFINITY};
use super::instance::chosen_instance;
use super::values::{self, named, setting};
use super::{Downcasts, Flags, Settings};
use crate::{AutoCast, CompileOptions, Error, Target};

/// All that the settings add to a graph to decide its NEFF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompilerSettings {
    pub target: Target,
    pub auto_cast: AutoCast,
    pub downcasts: Downcasts,
    pub two_cores: bool,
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

impl CompilerSettings {
    /// The environment's, but for those that are given.
    pub fn new(
        target: Option<Target>,
        auto_cast: Option<AutoCast>,
    ) -> Result<CompilerSettings, Error> {
        CompilerSettings::resolve(target, auto_cast, &Flags::default(), "1")
    }

    /// The environment's, but for those that `neuronx-cc` was given. As the vendor's does, it
    /// assumes `--lnc 2`.
    pub fn under(arguments: &Flags) -> Result<CompilerSettings, Error> {
        let target = arguments.parsed("--target", values::target)?;
        CompilerSettings::resolve(
            target,
            arguments.parsed("--auto-cast", values::auto_cast)?,
            arguments,
            "2",
        )
    }

    fn resolve(
        target: Option<Target>,
        auto_cast: Option<AutoCast>,
        arguments: &Flags,
        usual_lnc: &str,
    ) -> Result<Self, Error> {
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
        let lnc = choice("--logical-nc-config", &["1", "2"])?.unwrap_or(usual_lnc);
        let two_cores = lnc == "2" && Chip::of(target).max_cores > 1;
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
        })
    }

    pub fn options<'a>(self) -> CompileOptions<'a> {
        let CompilerSettings {
            target,
            auto_cast,
            downcasts,
            two_cores,
        } = self;
        CompileOptions {
            target,
            auto_cast,
            downcasts,
            two_cores,
            ..CompileOptions::default()
        }
    }
}

impl CompileOptions<'_> {
    /// The defaults, as the environment's variables and `NEURON_CC_FLAGS` change them.
    pub fn from_environment() -> Result<Self, Error> {
        Ok(CompileOptions {
            strict: Settings::from_environment()?.strict,
            ..CompilerSettings::new(None, None)?.options()
        })
    }
}
