//! Binary floating-point formats. Every limit follows from the widths of the two fields, and from
//! what the format does with its greatest exponent.

/// Which bit patterns of a format are no finite numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Specials {
    /// As in IEEE 754: the greatest exponent holds the infinities and the NaNs.
    Ieee,
    /// The greatest magnitude is NaN, and there is no infinity.
    NanOnly,
    /// Every pattern is a number.
    None,
}

/// From the highest bit: a sign, a biased exponent and a mantissa. A format without a mantissa is a
/// scale, which holds only powers of two: it has no sign, no zero and no subnormal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FloatFormat {
    pub exponent_bits: u32,
    /// Without the leading one.
    pub mantissa_bits: u32,
    pub specials: Specials,
}

impl FloatFormat {
    pub const fn is_scale(self) -> bool {
        self.mantissa_bits == 0
    }

    pub const fn bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    /// The bits below the sign.
    pub const fn magnitude_mask(self) -> u64 {
        (1 << (self.exponent_bits + self.mantissa_bits)) - 1
    }

    /// The bits of the largest finite value.
    pub const fn largest_bits(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.magnitude_mask() - (1 << self.mantissa_bits),
            Specials::NanOnly => self.magnitude_mask() - 1,
            Specials::None => self.magnitude_mask(),
        }
    }

    /// The bits of infinity, or of the largest value where there is none. Greater magnitudes are
    /// NaN.
    pub const fn top_bits(self) -> u64 {
        self.largest_bits() + matches!(self.specials, Specials::Ieee) as u64
    }

    /// The largest finite value.
    pub const fn largest(self) -> f64 {
        self.decode(self.largest_bits())
    }

    /// The exponent of the largest finite value.
    pub const fn max_exponent(self) -> i32 {
        (self.largest_bits() >> self.mantissa_bits) as i32 - self.bias()
    }

    /// The least positive value that has every bit of precision.
    pub const fn least_normal(self) -> f64 {
        power_of_two(!self.is_scale() as i32 - self.bias())
    }

    /// The distance from one to the next value.
    pub const fn epsilon(self) -> f64 {
        power_of_two(-(self.mantissa_bits as i32))
    }

    /// Exact. It works field by field; [`crate::Lane`] has the fast conversions.
    pub const fn decode(self, bits: u64) -> f64 {
        let magnitude = bits & self.magnitude_mask();
        let exponent = (magnitude >> self.mantissa_bits) as i32;
        let fraction = (magnitude & ((1 << self.mantissa_bits) - 1)) as f64 * self.epsilon();
        let value = if magnitude > self.top_bits() {
            f64::NAN
        } else if magnitude > self.largest_bits() {
            f64::INFINITY
        } else if exponent == 0 && !self.is_scale() {
            fraction * self.least_normal()
        } else {
            (1.0 + fraction) * power_of_two(exponent - self.bias())
        };
        let is_negative = !self.is_scale() && bits & (self.magnitude_mask() + 1) != 0;
        if is_negative { -value } else { value }
    }
}

/// For the exponents of normal `f64` values.
const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + f64::MAX_EXP - 1) as u64) << (f64::MANTISSA_DIGITS - 1))
}
