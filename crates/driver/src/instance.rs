//! Instance types, from the chip table.

use opentrn_isa::Chip;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instance {
    pub family: &'static str,
    pub size: &'static str,
    pub chip: &'static Chip,
    pub devices: usize,
}

impl Instance {
    fn all() -> impl DoubleEndedIterator<Item = Instance> {
        Chip::ALL.iter().flat_map(|chip| {
            chip.instances
                .iter()
                .map(move |&(family, size, devices)| Instance {
                    family,
                    size,
                    chip,
                    devices,
                })
        })
    }

    /// A family's name alone stands for its largest size.
    pub fn named(name: &str) -> Result<Instance, String> {
        let fits = |row: &Instance| {
            row.name().eq_ignore_ascii_case(name) || row.family.eq_ignore_ascii_case(name)
        };
        Instance::all().rfind(fits).ok_or_else(|| {
            let known: Vec<_> = Instance::all().map(|row| row.name()).collect();
            format!(
                "{name:?} is not an instance type; choose from {}",
                known.join(", ")
            )
        })
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.family, self.size)
    }
}
