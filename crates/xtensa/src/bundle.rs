//! The formats of the wide instructions. Only their lengths and slots are public, not what the
//! slots hold.

#[derive(Debug, PartialEq, Eq)]
pub struct Bundle {
    pub name: &'static str,
    pub bytes: usize,
    pub slots: &'static str,
    mask: u32,
    bits: u32,
}

const fn format(
    name: &'static str,
    bytes: usize,
    mask: u32,
    bits: u32,
    slots: &'static str,
) -> Bundle {
    Bundle {
        name,
        bytes,
        slots,
        mask,
        bits,
    }
}

pub(crate) static BUNDLES: [Bundle; 11] = [
    format("F0", 16, 0x0b00_000f, 0x0100_000f, "ldst, ld, mul, alu"),
    format("F1", 16, 0x3700_000f, 0x0300_000f, "ldstalu, ld, mul, alu"),
    format("F2", 16, 0x3700_000f, 0x3300_000f, "ldst, ld, mul, alu"),
    format(
        "F3",
        16,
        0x0800_000f,
        0x0000_000e,
        "ldst, ld, mul, alu, alu",
    ),
    format("F4", 16, 0x0b00_000f, 0x0900_000f, "ld, ld, mul, alu"),
    format("F6", 16, 0x3700_000f, 0x2300_000f, "ldst, ld, mul, alu"),
    format("F7", 16, 0x3700_000f, 0x1300_000f, "ldst, ld, mul, alu"),
    format(
        "F11",
        16,
        0x0800_000f,
        0x0800_000e,
        "ld, alu, mul, alu, alu",
    ),
    format("N0", 8, 0x0900_000f, 0x0000_000f, "ldst, none, none, alu"),
    format("N1", 8, 0x1900_000f, 0x0800_000f, "ldst, none, mul"),
    format("N2", 8, 0x1900_000f, 0x1800_000f, "ldst, ld"),
];

/// The position in [`BUNDLES`] of the format that starts with these four bytes.
pub(crate) fn find(word: u32) -> Option<usize> {
    BUNDLES
        .iter()
        .position(|bundle| word & bundle.mask == bundle.bits)
}
