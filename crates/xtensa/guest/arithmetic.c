/* The helpers that Debian's libgcc leaves out, because the ESP8266 has them in ROM.
 *
 * Floats are passed in integer registers, so they appear here as their bits. They round to nearest even. */
#include <stdint.h>

typedef uint32_t u32;
typedef uint64_t u64;

/* An instruction of the Q7 that this assembler does not know, as `OP a2, a2, a3`. */
#define NATIVE(name, opcode)                                              \
    static inline u32 name(u32 a, u32 b) {                                \
        register u32 left __asm__("a2") = a, right __asm__("a3") = b;     \
        __asm__ volatile(".byte 0x30, 0x22, " #opcode : "+r"(left) : "r"(right)); \
        return left;                                                      \
    }
NATIVE(muluh, 0xa2)
NATIVE(quou, 0xc2)
NATIVE(quos, 0xd2)
NATIVE(remu, 0xe2)
NATIVE(rems, 0xf2)

u32 __udivsi3(u32 a, u32 b) { return quou(a, b); }
u32 __divsi3(u32 a, u32 b) { return quos(a, b); }
u32 __umodsi3(u32 a, u32 b) { return remu(a, b); }
u32 __modsi3(u32 a, u32 b) { return rems(a, b); }

static inline u64 product(u32 a, u32 b) { return (u64)muluh(a, b) << 32 | a * b; }
u64 __umulsidi3(u32 a, u32 b) { return product(a, b); }
u64 __muldi3(u64 a, u64 b) { return product(a, b) + ((u64)((u32)(a >> 32) * (u32)b + (u32)a * (u32)(b >> 32)) << 32); }

u64 __udivmoddi4(u64 a, u64 b, u64 *remainder);
static inline u64 magnitude(int64_t value) { return value < 0 ? -(u64)value : (u64)value; }
u64 __udivdi3(u64 a, u64 b) { return __udivmoddi4(a, b, 0); }

u64 __umoddi3(u64 a, u64 b) {
    __udivmoddi4(a, b, &a);
    return a;
}

u64 __divdi3(int64_t a, int64_t b) {
    u64 quotient = __udivdi3(magnitude(a), magnitude(b));
    return (a ^ b) < 0 ? -quotient : quotient;
}

/* The upper half of a product, with its lowest bit set if the lower half has any. */
static inline u32 upper_sf(u32 a, u32 b) { return muluh(a, b) | (a * b != 0); }

static inline u64 upper_df(u64 a, u64 b) {
    u64 low = product(a, b), inner = product(a >> 32, b) + (low >> 32), outer = product(a, b >> 32) + (u32)inner;
    return (product(a >> 32, b >> 32) + (inner >> 32) + (outer >> 32)) | (((u32)outer | (u32)low) != 0);
}

#define Bits u32
#define WIDTH 32
#define MANTISSA 23
#define LEADING_ZEROS __builtin_clz
#define NAME(before, after) before##sf##after
#include "float.inc"

#define Bits u64
#define WIDTH 64
#define MANTISSA 52
#define LEADING_ZEROS __builtin_clzll
#define NAME(before, after) before##df##after
#include "float.inc"

u64 __divdf3(u64 a, u64 b) {
    const u64 infinity = 0x7ffull << 52, nan = 0xfffull << 51, sign = (a ^ b) & 1ull << 63;
    a &= ~0ull >> 1, b &= ~0ull >> 1;
    if (a > infinity || b > infinity || (a == b && (a == 0 || a == infinity))) return nan;
    if (a == infinity || b == 0) return sign | infinity;
    if (b == infinity || a == 0) return sign;
    int a_exponent, b_exponent;
    u64 rest = unpack_df(a, &a_exponent) >> 1, divisor = unpack_df(b, &b_exponent) >> 1, quotient = 0;
    for (int bit = 0; bit < 58; bit++, rest <<= 1) {
        quotient <<= 1;
        if (rest >= divisor) rest -= divisor, quotient |= 1;
    }
    return pack_df(sign, a_exponent - b_exponent + 6, quotient | (rest != 0));
}

u64 __extendsfdf2(u32 a) {
    u64 sign = (u64)(a >> 31) << 63;
    int exponent;
    a &= ~0u >> 1;
    if (a >= 0xffu << 23) return sign | 0x7ffull << 52 | (u64)a << 29 | (u64)(a > 0xffu << 23) << 51;
    if (a == 0) return sign;
    u64 significand = (u64)unpack_sf(a, &exponent) << 32;
    return pack_df(sign, exponent, significand);
}

u32 __truncdfsf2(u64 a) {
    u32 sign = (u32)(a >> 63) << 31;
    int exponent;
    a &= ~0ull >> 1;
    if (a > 0x7ffull << 52) return sign | 0x1ffu << 22;
    if (a == 0) return sign;
    u64 significand = unpack_df(a, &exponent);
    return pack_sf(sign, exponent, significand >> 32 | ((u32)significand != 0));
}

/* Toward zero. A value out of range, which C leaves undefined, saturates. */
u32 __fixunsdfsi(u64 a) {
    int exponent = (int)(a >> 52) - 1023;
    if (a >> 63 || exponent < 0) return 0;
    return exponent > 31 ? ~0u : (u32)(a >> 21 | 1u << 31) >> (31 - exponent);
}

u32 __fixdfsi(u64 a) {
    u32 size = __fixunsdfsi(a & ~0ull >> 1), negative = a >> 63;
    if (size >> 31) return 0x7fffffff + negative;
    return negative ? -size : size;
}

u32 __fixunssfsi(u32 a) { return __fixunsdfsi(__extendsfdf2(a)); }
