//! The ways in which one opcode can be work of another sort. A trace of one form says little about
//! the next, so reports count them apart.

use std::fmt;
use std::ops::BitOrAssign;

use opentrn_isa::PerfMode;
use opentrn_isa::cost::{Compute, TransferWork, Walk};

/// What a port moves in about half a microsecond. Less than that is lost in a transfer's latency.
const LONG_BYTES: u64 = 16 << 10;

/// A set of forms. The plain one is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Forms(u16);

macro_rules! forms {
    ($($(#[$doc:meta])* $bit:literal $name:ident $text:literal;)*) => {
        impl Forms {
            $($(#[$doc])* pub const $name: Forms = Forms(1 << $bit);)*
            const NAMES: &[(Forms, &str)] = &[$((Forms::$name, $text)),*];
        }
    };
}

forms! {
    0 FP32 "fp32";
    1 BYTES "8-bit";
    /// All operands are neighbours of 16 bits, for which engines have faster modes.
    2 PACKED "packed";
    3 STRIDED "strided";
    /// A matmul that takes two rows, columns or pixels at once.
    4 DOUBLED "doubled";
    /// A matmul on a part of the array.
    5 TILED "tiled";
    6 TRANSPOSING "transposing";
    7 CONVERTING "converting";
    8 COMBINING "combining";
    9 INDIRECT "indirect";
    10 WITHIN_SBUF "sbuf-to-sbuf";
    11 WITHIN_HBM "hbm-to-hbm";
    /// Short writes that HBM must merge.
    12 MERGING "merging";
    /// A transfer over so few partitions that their ports set its pace.
    13 NARROW "narrow";
}

impl Forms {
    pub fn when(self, condition: bool) -> Forms {
        if condition { self } else { Forms::default() }
    }

    pub fn has(self, form: Forms) -> bool {
        self.0 & form.0 != 0
    }

    pub fn of(compute: &Compute) -> Forms {
        let mut forms = Forms::default();
        match compute {
            Compute::Tables => {}
            Compute::Weights(work) => forms |= Forms::STRIDED.when(work.walk.is_far()),
            Compute::Matmul(work) => {
                forms |= Forms::FP32.when(work.walk.element_bytes == 4);
                forms |= Forms::BYTES.when(work.walk.element_bytes == 1);
                forms |= Forms::STRIDED.when(work.walk.is_far());
                forms |= Forms::DOUBLED.when(work.perf != PerfMode::None);
                forms |= Forms::TILED.when(work.tiles != u16::MAX);
                forms |= Forms::TRANSPOSING.when(work.transposes);
            }
            Compute::Vector(work) => {
                forms |= Forms::PACKED.when(work.elements > 1 && work.walks().all(Walk::is_packed));
                forms |= Forms::STRIDED.when(work.walks().any(Walk::is_far));
            }
        }
        forms
    }

    pub fn of_descriptor(work: &TransferWork) -> Forms {
        let writes_hbm = work.hbm_written_bytes > 0;
        let mut forms = Forms::TRANSPOSING.when(work.transposes);
        forms |= Forms::WITHIN_SBUF.when(!work.reads_hbm() && !writes_hbm);
        forms |= Forms::WITHIN_HBM.when(work.reads_hbm() && writes_hbm);
        forms |= Forms::MERGING.when(work.merges > 0);
        let is_long = work.bytes >= u64::from(work.ports) * LONG_BYTES;
        forms |= Forms::NARROW.when(work.ports < work.engines && is_long);
        forms
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let own = Forms::NAMES.iter().filter(move |(form, _)| self.has(*form));
        own.map(|&(_, name)| name)
    }
}

impl BitOrAssign for Forms {
    fn bitor_assign(&mut self, other: Forms) {
        self.0 |= other.0;
    }
}

/// Each name, after a space.
impl fmt::Display for Forms {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.names().try_for_each(|name| write!(f, " {name}"))
    }
}
