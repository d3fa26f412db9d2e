/* Ordinary C for the compiler to turn into many kinds of instruction. 256 words in, 1024 out. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int ascending(const void *a, const void *b) {
    int32_t x = *(const int32_t *)a, y = *(const int32_t *)b;
    return (x > y) - (x < y);
}

static uint32_t crc(const uint8_t *bytes, int count) {
    uint32_t sum = ~0u;
    while (count--) {
        sum ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) sum = sum >> 1 ^ (sum & 1 ? 0xedb88320 : 0);
    }
    return ~sum;
}

static uint32_t ackermann(uint32_t m, uint32_t n) {
    return m == 0 ? n + 1 : ackermann(m - 1, n == 0 ? 1 : ackermann(m, n - 1));
}

static uint32_t mixed(uint32_t a, uint32_t b) {
    uint64_t wide = (uint64_t)a << 32 | b;
    switch (a % 11) {
    case 0: return (int32_t)a / (int32_t)(b >> 1 | 1);
    case 1: return a % (b | 1);
    case 2: return wide / (b | 1) >> 7;
    case 3: return (int64_t)wide % -(int64_t)(a | 1);
    case 4: return wide * wide >> 29;
    case 5: return (int16_t)a * (int8_t)b;
    case 6: return __builtin_popcount(a) + __builtin_clz(b | 1) + __builtin_bswap32(a);
    case 7: return (int64_t)wide >> (b & 63);
    case 8: return a << (b & 31) | a >> (-b & 31);
    case 9: return (int64_t)wide / ((int32_t)b >> 9 | 2);
    default: return wide % (a >> 3 | 1);
    }
}

void work(const uint32_t *in, uint32_t *out) {
    uint32_t *sorted = malloc(1024);
    memcpy(sorted, in, 1024);
    qsort(sorted, 256, 4, ascending);
    memset(out, 0, 4096);
    memcpy(out, sorted, 1024);
    for (int n = 0; n < 256; n++) out[256 + n] = mixed(in[n], in[255 - n]);
    for (int n = 0; n < 64; n++) out[512 + n] = crc((const uint8_t *)in + n, 5 * n);
    out[576] = ackermann(2, 200);
    for (int n = 0; n < 32; n++) {
        float x = (int32_t)in[n] / 3e8f, values[3] = {expf(x), sinf(x), sqrtf(fabsf(x))};
        memcpy(&out[600 + 3 * n], values, sizeof values);
        snprintf((char *)&out[700 + 10 * n], 40, "%lx %ld %g", (unsigned long)in[n], (long)in[n + 1], x);
    }
}
