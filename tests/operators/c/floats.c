/* Every helper of guest/arithmetic.c on each pair of 64-bit inputs. */
#include <opentrn.h>
#include <string.h>

#define PUT(type, value)             \
    do {                             \
        type result = (value);       \
        uint64_t bits = 0;           \
        memcpy(&bits, &result, sizeof result); \
        *out++ = bits;               \
    } while (0)

OPENTRN_OPERATOR(arithmetic) {
    opentrn_range mine = opentrn_share(call->outputs[0].shape[0]);
    for (uint32_t n = mine.begin; n < mine.end; n++) {
        double a = OPENTRN_AT(double, &call->inputs[0], 2 * n), b = OPENTRN_AT(double, &call->inputs[0], 2 * n + 1);
        float x = OPENTRN_AT(float, &call->inputs[1], 2 * n), y = OPENTRN_AT(float, &call->inputs[1], 2 * n + 1);
        int64_t i = OPENTRN_AT(int64_t, &call->inputs[2], 2 * n), j = OPENTRN_AT(int64_t, &call->inputs[2], 2 * n + 1);
        uint64_t *out = opentrn_at(&call->outputs[0], n * call->outputs[0].shape[1]);
        PUT(double, a + b); PUT(double, a - b); PUT(double, a * b); PUT(double, a / b);
        PUT(double, x); PUT(double, (int32_t)i); PUT(double, (uint32_t)i);
        PUT(float, x + y); PUT(float, x - y); PUT(float, x * y); PUT(float, x / y);
        PUT(float, a); PUT(float, (int32_t)i); PUT(float, (uint32_t)i);
        PUT(uint64_t, (uint64_t)i * j); PUT(uint64_t, (uint64_t)i / j); PUT(uint64_t, (uint64_t)i % j);
        PUT(int64_t, i / j);
        PUT(int32_t, a > -2e9 && a < 2e9 ? (int32_t)a : 0);
        PUT(uint32_t, a >= 0 && a < 4e9 ? (uint32_t)a : 0);
        PUT(uint32_t, x >= 0 && x < 4e9f ? (uint32_t)x : 0);
        PUT(uint16_t, opentrn_to_bfloat16(x));
    }
}
