//! Shielding our arithmetic from a host program that has changed the floating-point mode, as
//! `-ffast-math` does.
#![allow(unsafe_code, reason = "the mode is a processor register")]

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Mode = u32;
    /// Round to nearest, keep subnormals, trap nothing.
    pub const DEFAULT: Mode = 0x1f80;

    pub fn replace(new: Mode) -> Mode {
        let mut old = 0;
        // SAFETY: both words are ours, and `new` is the default or what the register held before.
        unsafe {
            asm!("stmxcsr [{}]", "ldmxcsr [{}]",
                in(reg) &raw mut old, in(reg) &raw const new, options(nostack))
        };
        old
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// Control and status.
    pub type Mode = (u64, u64);
    pub const DEFAULT: Mode = (0, 0);

    pub fn replace(new: Mode) -> Mode {
        let mut old = DEFAULT;
        // SAFETY: `new` is the default or what the registers held before.
        unsafe {
            asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) old.0, out(reg) old.1, options(nostack));
            asm!("msr fpcr, {}", "msr fpsr, {}", in(reg) new.0, in(reg) new.1, options(nostack));
        }
        old
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Mode = ();
    pub const DEFAULT: Mode = ();

    pub fn replace(_: Mode) -> Mode {}
}

/// Runs `work`, and the threads that it starts, in the default mode; then restores the caller's
/// mode and flags. Every call from C or Python goes through this. For opentrn's own crates.
pub fn in_default_float_mode<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(register::Mode);
    impl Drop for Restore {
        fn drop(&mut self) {
            register::replace(self.0);
        }
    }

    /// Keeps the compiler from moving arithmetic across the change of mode.
    #[inline(never)]
    fn apart<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    let _restore = Restore(register::replace(register::DEFAULT));
    apart(work)
}
