//! What `ls` and `top` share.

use opentrn_driver::Owner;
use opentrn_runtime::{Error, Fault};

pub fn refused(error: opentrn_driver::Error) -> Error {
    Error::new(Fault::Input, error)
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

pub fn span(cores: &std::ops::Range<usize>) -> String {
    if cores.len() > 1 {
        format!("{}-{}", cores.start, cores.end - 1)
    } else {
        cores.start.to_string()
    }
}

pub fn machine_name(owner: &Owner) -> String {
    owner.machine.clone().unwrap_or_else(|| "(its own)".into())
}

pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [heading.map(String::from)]
        .into_iter()
        .chain(rows)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|n| {
        rows.iter()
            .map(|row| row[n].chars().count())
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
