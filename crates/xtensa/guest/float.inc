/* IEEE 754 arithmetic for one format. arithmetic.c defines Bits, WIDTH, MANTISSA, LEADING_ZEROS and NAME. */
#define SIGN ((Bits)1 << (WIDTH - 1))
#define SPARE (WIDTH - 1 - MANTISSA)
#define BIAS ((1 << (SPARE - 1)) - 1)
#define INFINITE ((Bits)(2 * BIAS + 1) << MANTISSA)
#define NOT_A_NUMBER (INFINITE | (Bits)1 << (MANTISSA - 1))

/* Shifts right, and sets the lowest bit if any is lost. */
static inline Bits NAME(sticky_, )(Bits value, int shift) {
    if (shift == 0) return value;
    return shift >= WIDTH ? value != 0 : value >> shift | (value << (WIDTH - shift) != 0);
}

/* A finite positive value as a significand with its top bit set, which stands for 2 to the `exponent`. */
static inline Bits NAME(unpack_, )(Bits value, int *exponent) {
    if (value >> MANTISSA) {
        *exponent = (int)(value >> MANTISSA) - BIAS;
        return value << SPARE | SIGN;
    }
    int zeros = LEADING_ZEROS(value);
    *exponent = 1 - BIAS + SPARE - zeros;
    return value << zeros;
}

/* The reverse, with rounding, for any significand but zero. */
static inline Bits NAME(pack_, )(Bits sign, int exponent, Bits significand) {
    int zeros = LEADING_ZEROS(significand), field = exponent - zeros + BIAS - 1;
    significand <<= zeros;
    if (field >= 2 * BIAS) return sign | INFINITE;
    if (field < 0) significand = NAME(sticky_, )(significand, -field), field = 0;
    /* The leading bit adds one to the exponent's field, and so does a carry out of the rounding. */
    Bits value = ((Bits)field << MANTISSA) + (significand >> SPARE);
    u32 rest = (u32)significand & ((1u << SPARE) - 1);
    return sign | (value + (rest + ((u32)value & 1) > 1u << (SPARE - 1)));
}

Bits NAME(__add, 3)(Bits a, Bits b) {
    if ((a & ~SIGN) < (b & ~SIGN)) {
        Bits larger = b;
        b = a, a = larger;
    }
    Bits large = a & ~SIGN, small = b & ~SIGN;
    if (large >= INFINITE) return large > INFINITE || (a ^ b) == SIGN ? NOT_A_NUMBER : a;
    if ((a ^ b) == SIGN) return 0;
    if (small == 0) return a;
    int exponent, small_exponent;
    large = NAME(unpack_, )(large, &exponent) >> 1, small = NAME(unpack_, )(small, &small_exponent) >> 1;
    small = NAME(sticky_, )(small, exponent - small_exponent);
    return NAME(pack_, )(a & SIGN, exponent + 1, (a ^ b) & SIGN ? large - small : large + small);
}

Bits NAME(__sub, 3)(Bits a, Bits b) { return NAME(__add, 3)(a, b ^ SIGN); }

Bits NAME(__mul, 3)(Bits a, Bits b) {
    Bits sign = (a ^ b) & SIGN;
    a &= ~SIGN, b &= ~SIGN;
    if (a > INFINITE || b > INFINITE) return NOT_A_NUMBER;
    if (a == INFINITE || b == INFINITE) return a && b ? sign | INFINITE : NOT_A_NUMBER;
    if (a == 0 || b == 0) return sign;
    int a_exponent, b_exponent;
    a = NAME(unpack_, )(a, &a_exponent), b = NAME(unpack_, )(b, &b_exponent);
    return NAME(pack_, )(sign, a_exponent + b_exponent + 1, NAME(upper_, )(a, b));
}

Bits NAME(__floatunsi, )(u32 value) { return value ? NAME(pack_, )(0, WIDTH - 1, value) : 0; }

Bits NAME(__floatsi, )(int32_t value) {
    return value < 0 ? SIGN | NAME(__floatunsi, )(-(u32)value) : NAME(__floatunsi, )(value);
}

#undef SIGN
#undef SPARE
#undef BIAS
#undef INFINITE
#undef NOT_A_NUMBER
#undef Bits
#undef WIDTH
#undef MANTISSA
#undef LEADING_ZEROS
#undef NAME
