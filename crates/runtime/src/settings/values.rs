//! The kinds of value that a setting can have. An error is a phrase, to which the caller adds the
//! setting's name.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use opentrn_isa::Chip;

use crate::{AutoCast, Error, Fault, Target};

/// Names a variable, and says why its value cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadSetting(pub String);

#[doc(hidden)]
impl From<BadSetting> for Error {
    fn from(BadSetting(message): BadSetting) -> Error {
        Error::new(Fault::Input, message)
    }
}

/// Parses the first of these variables that is set and not empty. An error names the variable.
pub fn setting<T>(
    names: &[&str],
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, BadSetting> {
    let value = |name| {
        Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
            .filter(|text| !text.is_empty())
    };
    let Some((name, text)) = names.iter().find_map(|name| Some((name, value(name)?))) else {
        return Ok(None);
    };
    parse(&text)
        .map(Some)
        .map_err(|cause| BadSetting(format!("{name}: {cause}")))
}

/// A variable that is on or off.
pub fn switch(variable: &str) -> Result<Option<bool>, Error> {
    Ok(setting(&[variable], |text| match &*text.to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is not 1, 0, true or false")),
    })?)
}

/// A variable that may hold anything.
pub fn text(variable: &str) -> Result<Option<String>, Error> {
    Ok(setting(&[variable], |text| Ok(text.to_owned()))?)
}

/// A variable that names a file, byte for byte.
pub fn path(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

pub fn whole_number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| {
        format!(
            "{text:?} is not a whole number of {} bits",
            8 * size_of::<T>()
        )
    })
}

pub fn count(text: &str) -> Result<NonZeroU32, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not a whole number above 0"))
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let time = text
        .trim()
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero())
        .ok_or_else(|| format!("{text:?} is not a number of seconds above 0"))
}

/// The choice that has this name, in any letter case.
pub fn named<T: Copy>(text: &str, choices: &[T], name: fn(T) -> &'static str) -> Result<T, String> {
    let found = choices
        .iter()
        .copied()
        .find(|&choice| name(choice).eq_ignore_ascii_case(text.trim()));
    found.ok_or_else(|| {
        let names: Vec<_> = choices.iter().copied().map(name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

/// A product, such as `inf2`, or a generation as NKI counts them, such as `gen2`.
pub fn target(text: &str) -> Result<Target, String> {
    let is_generation =
        |chip: &Chip| text.eq_ignore_ascii_case(&format!("gen{}", chip.core_version));
    if let Some(chip) = Chip::ALL.iter().find(|chip| is_generation(chip)) {
        return Ok(chip.generation);
    }
    let products = Chip::ALL
        .iter()
        .flat_map(|chip| chip.products().map(|name| (name, chip.generation)));
    Ok(named(text, &Vec::from_iter(products), |(name, _)| name)?.1)
}

/// The vendor's compiler also takes `matmul`.
pub fn auto_cast(text: &str) -> Result<AutoCast, String> {
    if text.eq_ignore_ascii_case("matmul") {
        Ok(AutoCast::Matmult)
    } else {
        named(text, AutoCast::ALL, AutoCast::name)
    }
}
