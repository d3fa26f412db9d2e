//! The macros that turn declarations into types, codec and text form.

use std::fmt;

use crate::{Engine, Generation, Operand, Slot};

/// How an instruction's meaning or a numeric rule is known. Ordered from the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Evidence {
    /// Our best reading; nothing outside this project says so.
    Inferred,
    /// Public documents agree.
    Documented,
    /// Vendor-compiled programs that use it match an outside reference.
    Confirmed,
}

impl Evidence {
    pub const fn name(self) -> &'static str {
        match self {
            Evidence::Inferred => "inferred",
            Evidence::Documented => "documented",
            Evidence::Confirmed => "confirmed",
        }
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One row of the instruction table.
#[derive(Debug)]
pub struct Opcode {
    pub code: u8,
    pub name: &'static str,
    pub engines: &'static [Engine],
    /// The first generation that has it.
    pub since: Generation,
    pub evidence: Evidence,
    pub fields: &'static [&'static str],
}

pub(crate) trait Layout: Default {
    const FIELDS: &[&str];
    /// Fails with the name of a field whose bits mean nothing.
    fn read(slot: &Slot) -> Result<Self, &'static str>;
    fn write(&self, slot: &mut Slot);
    /// Writes ` name=value` for each field that is not at its default.
    fn print(&self, f: &mut fmt::Formatter) -> fmt::Result;
    /// `None` where there is no such field.
    fn set(&mut self, field: &str, text: &str) -> Option<Result<(), String>>;
    fn for_each_operand(&self, visit: impl FnMut(Operand));
}

/// Declares structs of `field: Type = place => role`, where a place is a byte offset or a
/// [`crate::field::At`]. A tile or a scalar with no role fails the build.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $(
        $(#[$field_doc:meta])* $field:ident: $type:ty = $at:expr
        $(=> $role:ident $(($($argument:expr),*))?)?
    ),* $(,)? })*) => {$(
        $(const _: () = assert!(
            <[&str]>::len(&[$(stringify!($role))?]) >= <$type as $crate::field::Field>::ROLES,
            concat!("`", stringify!($field), "` of `", stringify!($name), "` needs a role"),
        );)*

        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type),*
        }

        #[allow(unused_variables, unused_mut, reason = "not every field is an operand")]
        impl $crate::declare::Layout for $name {
            const FIELDS: &[&str] = &[$(stringify!($field)),*];

            fn read(slot: &$crate::Slot) -> Result<Self, &'static str> {
                Ok(Self { $($field: $crate::field::Field::read(slot, $at.into()).ok_or(stringify!($field))?),* })
            }

            fn write(&self, slot: &mut $crate::Slot) {
                $($crate::field::Field::write(&self.$field, slot, $at.into());)*
            }

            fn print(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                $($crate::field::print_named(f, stringify!($field), &self.$field)?;)*
                Ok(())
            }

            fn set(&mut self, field: &str, text: &str) -> Option<Result<(), String>> {
                $(if field == stringify!($field) {
                    return Some($crate::field::Field::parse(text).map(|value| self.$field = value));
                })*
                None
            }

            #[inline]
            fn for_each_operand(&self, visit: impl FnMut($crate::Operand)) {
                let Self { $($field),* } = *self;
                let mut roles = $crate::roles::Roles(visit);
                $($(roles.$role($field $($(, $argument)*)?);)?)*
            }
        }
    )*};
}

/// Declares one-byte enums of `Variant = code "text"`. The first variant is the default and has
/// code 0.
macro_rules! wire_enums {
    ($($(#[$doc:meta])* $name:ident {
        $first:ident = 0 $first_text:literal $(, $variant:ident = $code:literal $text:literal)* $(,)?
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $name {
            #[default]
            $first = 0,
            $($variant = $code),*
        }

        impl $name {
            pub const ALL: &[$name] = &[Self::$first, $(Self::$variant),*];

            pub const fn name(self) -> &'static str {
                match self {
                    Self::$first => $first_text,
                    $(Self::$variant => $text),*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl $crate::field::Field for $name {
            const BYTES: usize = 1;

            #[inline]
            fn read(slot: &$crate::Slot, at: $crate::field::At) -> Option<Self> {
                match <u8 as $crate::field::Field>::read(slot, at)? {
                    0 => Some(Self::$first),
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            #[inline]
            fn write(&self, slot: &mut $crate::Slot, at: $crate::field::At) {
                $crate::field::Field::write(&(*self as u8), slot, at);
            }

            fn print(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(self.name())
            }

            fn parse(text: &str) -> Result<Self, String> {
                Self::ALL.iter().copied().find(|value| value.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
                    let names: Vec<_> = Self::ALL.iter().map(|value| value.name()).collect();
                    format!("expected one of {}", names.join(", "))
                })
            }
        }
    )*};
}

/// Declares the table of `code Variant "mnemonic" Layout, engines, first generation, evidence,
/// class of work;`.
macro_rules! instructions {
    ($(
        $code:literal $variant:ident $text:literal $layout:ident, $engines:expr, $since:ident,
        $evidence:ident, $class:expr;
    )*) => {
        /// An opcode with its operands.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Op {
            $($variant($layout)),*
        }

        enum Row {
            $($variant),*
        }

        pub static OPCODES: &[Opcode] = &[$(Opcode {
            code: $code,
            name: $text,
            engines: $engines,
            since: Generation::$since,
            evidence: Evidence::$evidence,
            fields: <$layout as Layout>::FIELDS,
        }),*];

        impl Op {
            /// The position in [`OPCODES`].
            pub fn row(&self) -> usize {
                match self {
                    $(Op::$variant(_) => Row::$variant as usize),*
                }
            }

            /// What it asks of the chip.
            pub fn work(&self, chip: &Chip) -> Work<'_> {
                match self {
                    $(Op::$variant(operands) => $class.work(self, operands, chip)),*
                }
            }

            /// Visits what an engine reads and writes in SBUF and PSUM. A transfer has no such
            /// operand: its sides are in its [`Work`].
            pub fn for_each_operand(&self, visit: &mut dyn FnMut(Operand)) {
                match self {
                    $(Op::$variant(operands) => operands.for_each_operand(visit)),*
                }
            }

            /// The first row of each code.
            pub(crate) const ROW_OF_CODE: [Option<u8>; 256] = {
                let mut rows = [None; 256];
                $(if rows[$code].is_none() {
                    rows[$code] = Some(Row::$variant as u8);
                })*
                rows
            };

            pub(crate) const READERS: &[fn(&Slot) -> Result<Op, &'static str>] =
                &[$(|slot| Layout::read(slot).map(Op::$variant)),*];

            pub(crate) const DEFAULTS: &[fn() -> Op] = &[$(|| Op::$variant(Default::default())),*];

            pub(crate) fn write(&self, slot: &mut Slot) {
                match self {
                    $(Op::$variant(operands) => operands.write(slot)),*
                }
            }

            pub(crate) fn print(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                match self {
                    $(Op::$variant(operands) => operands.print(f)),*
                }
            }

            pub(crate) fn set(&mut self, field: &str, text: &str) -> Option<Result<(), String>> {
                match self {
                    $(Op::$variant(operands) => operands.set(field, text)),*
                }
            }
        }
    };
}
