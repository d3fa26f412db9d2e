//! Semaphore waits and updates.

use std::fmt::{self, Formatter};

use crate::Slot;
use crate::field::{At, Field, call};

wire_enums! {
    WaitMode {
        None = 0 "none", Eq = 1 "eq", Lt = 2 "lt", Le = 3 "le", Gt = 4 "gt", Ge = 5 "ge",
        EventSet = 6 "event_set", EventSetThenClear = 7 "event_set_then_clear",
        EventClear = 14 "event_clear", EventClearThenSet = 15 "event_clear_then_set",
        EqRegister = 129 "eq_register", LtRegister = 130 "lt_register", LeRegister = 131 "le_register",
        GtRegister = 132 "gt_register", GeRegister = 133 "ge_register",
    }
    /// The `OnRead` forms fire when the inputs have been read, the others on completion.
    UpdateMode {
        None = 0 "none",
        SetEventOnRead = 1 "set_event_on_read", ClearEventOnRead = 2 "clear_event_on_read",
        IncrementOnRead = 3 "increment_on_read", DecrementOnRead = 4 "decrement_on_read",
        AddOnRead = 5 "add_on_read", SubtractOnRead = 7 "subtract_on_read", WriteOnRead = 9 "write_on_read",
        SetEvent = 17 "set_event", ClearEvent = 18 "clear_event",
        Increment = 19 "increment", Decrement = 20 "decrement",
        Add = 21 "add", Subtract = 23 "subtract", Write = 25 "write",
        AddRegisterOnRead = 133 "add_register_on_read", SubtractRegisterOnRead = 135 "subtract_register_on_read",
        WriteRegisterOnRead = 137 "write_register_on_read",
        AddRegister = 149 "add_register", SubtractRegister = 151 "subtract_register",
        WriteRegister = 153 "write_register",
    }
}

impl UpdateMode {
    pub const fn takes_value(self) -> bool {
        self as u8 & 0xf >= 5
    }
}

/// The short spellings, such as `s3>=5`, with longer operators before their prefixes.
const WAIT_SIGNS: &[(WaitMode, &str)] = &[
    (WaitMode::Ge, ">="),
    (WaitMode::Le, "<="),
    (WaitMode::Eq, "=="),
    (WaitMode::Gt, ">"),
    (WaitMode::Lt, "<"),
];
const UPDATE_SIGNS: &[(UpdateMode, &str)] = &[
    (UpdateMode::Increment, "++"),
    (UpdateMode::Decrement, "--"),
    (UpdateMode::Add, "+="),
    (UpdateMode::Subtract, "-="),
    (UpdateMode::Write, "="),
];

macro_rules! semaphore_operation {
    ($name:ident, $mode:ident, $signs:ident, $example:literal) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name {
            pub mode: $mode,
            pub semaphore: u8,
            pub value: u32,
        }

        impl Field for $name {
            const BYTES: usize = 2;

            #[inline]
            fn read(slot: &Slot, at: At) -> Option<Self> {
                let value = u32::read(slot, at.second.into())?;
                Some(Self {
                    mode: Field::read(slot, at)?,
                    semaphore: slot[at.byte + 1],
                    value,
                })
            }

            #[inline]
            fn write(&self, slot: &mut Slot, at: At) {
                self.mode.write(slot, at);
                slot[at.byte + 1] = self.semaphore;
                // In the header a wait and an update share one value, which only one of them may
                // use.
                if self.value != 0 {
                    self.value.write(slot, at.second.into());
                }
            }

            fn print(&self, f: &mut Formatter) -> fmt::Result {
                let Self {
                    mode,
                    semaphore,
                    value,
                } = *self;
                match $signs.iter().find(|(known, _)| *known == mode) {
                    Some((_, sign @ ("++" | "--"))) if value == 0 => {
                        write!(f, "s{semaphore}{sign}")
                    }
                    Some((_, "++" | "--")) | None => write!(f, "{mode}(s{semaphore},{value})"),
                    Some((_, sign)) => write!(f, "s{semaphore}{sign}{value}"),
                }
            }

            fn parse(text: &str) -> Result<Self, String> {
                let short = || {
                    $signs.iter().find_map(|&(mode, sign)| {
                        let (semaphore, value) = text.split_once(sign)?;
                        let takes_value = !matches!(sign, "++" | "--");
                        (takes_value || value.is_empty()).then_some((
                            mode,
                            semaphore,
                            if takes_value { value } else { "0" },
                        ))
                    })
                };
                let (mode, semaphore, value) = match call(text) {
                    Some((mode, semaphore, value)) => (Field::parse(&mode)?, semaphore, value),
                    None => short().ok_or(concat!("expected a form such as ", $example))?,
                };
                let semaphore = semaphore
                    .strip_prefix(['s', 'S'])
                    .and_then(|digits| digits.parse().ok());
                Ok(Self {
                    mode,
                    semaphore: semaphore.ok_or("semaphores are s0 to s255")?,
                    value: u32::parse(value)?,
                })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut Formatter) -> fmt::Result {
                self.print(f)
            }
        }
    };
}
semaphore_operation!(Wait, WaitMode, WAIT_SIGNS, "s3>=5");
semaphore_operation!(Update, UpdateMode, UPDATE_SIGNS, "s3++");

impl Wait {
    pub const fn at_least(semaphore: u8, value: u32) -> Wait {
        Wait {
            mode: WaitMode::Ge,
            semaphore,
            value,
        }
    }
}

impl Update {
    pub const fn increment(semaphore: u8) -> Update {
        Update {
            mode: UpdateMode::Increment,
            semaphore,
            value: 0,
        }
    }
}
