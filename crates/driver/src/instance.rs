//! Instance types, as rows of data.

/// One chip with its memory.
#[derive(Debug, PartialEq, Eq)]
pub struct Device {
    /// The generation of its cores, as a NEFF's target.
    pub chip: &'static str,
    /// The vendor's name for that generation.
    pub architecture: &'static str,
    /// Physical cores.
    pub cores: usize,
    /// Neighbouring cores share a stack of HBM.
    pub stacks: usize,
    pub stack_bytes: u64,
    /// The most physical cores in a logical one, which is also the default.
    pub max_lnc: usize,
}

const TRN1: &Device =
    &Device { chip: "trn1", architecture: "sunda", cores: 2, stacks: 2, stack_bytes: 16 << 30, max_lnc: 1 };
const TRN2: &Device =
    &Device { chip: "trn2", architecture: "cayman", cores: 8, stacks: 4, stack_bytes: 24 << 30, max_lnc: 2 };
const TRN3: &Device =
    &Device { chip: "trn3", architecture: "mariana", cores: 8, stacks: 4, stack_bytes: 36 << 30, max_lnc: 2 };

#[derive(Debug, PartialEq, Eq)]
pub struct Instance {
    pub family: &'static str,
    pub size: &'static str,
    pub device: &'static Device,
    pub devices: usize,
}

const fn row(family: &'static str, size: &'static str, device: &'static Device, devices: usize) -> Instance {
    Instance { family, size, device, devices }
}

impl Instance {
    /// Within a family, from the smallest.
    pub const ALL: &[Instance] = &[
        row("inf2", "xlarge", TRN1, 1),
        row("inf2", "8xlarge", TRN1, 1),
        row("inf2", "24xlarge", TRN1, 6),
        row("inf2", "48xlarge", TRN1, 12),
        row("trn1", "2xlarge", TRN1, 1),
        row("trn1", "32xlarge", TRN1, 16),
        row("trn1n", "32xlarge", TRN1, 16),
        row("trn2", "3xlarge", TRN2, 1),
        row("trn2", "48xlarge", TRN2, 16),
        row("trn2u", "48xlarge", TRN2, 16),
        row("trn3", "3xlarge", TRN3, 1),
        row("trn3", "48xlarge", TRN3, 16),
    ];

    /// A family's name alone stands for its largest size.
    pub fn named(name: &str) -> Result<&'static Instance, String> {
        let fits = |row: &&Instance| row.name().eq_ignore_ascii_case(name) || row.family.eq_ignore_ascii_case(name);
        Instance::ALL.iter().rfind(fits).ok_or_else(|| {
            let known: Vec<_> = Instance::ALL.iter().map(Instance::name).collect();
            format!("{name:?} is not an instance type; choose from {}", known.join(", "))
        })
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.family, self.size)
    }
}
