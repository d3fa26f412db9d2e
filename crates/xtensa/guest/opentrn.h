/* Custom operators for opentrn's GPSIMD cores. See docs/custom-operators.md. */
#ifndef OPENTRN_H
#define OPENTRN_H

#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    OPENTRN_UINT64 = 1,
    OPENTRN_INT8 = 2,
    OPENTRN_UINT8 = 3, /* also booleans */
    OPENTRN_INT16 = 4,
    OPENTRN_UINT16 = 5,
    OPENTRN_BFLOAT16 = 6,
    OPENTRN_FLOAT16 = 7,
    OPENTRN_INT32 = 8,
    OPENTRN_UINT32 = 9,
    OPENTRN_FLOAT32 = 10,
    OPENTRN_FLOAT32R = 11,
    OPENTRN_INT64 = 12,
    OPENTRN_FLOAT8_E3 = 13,
    OPENTRN_FLOAT8_E4 = 14,
    OPENTRN_FLOAT8_E5 = 15
};

/* Elements are in C order. A tensor in HBM is one row; one in SBUF has a row in each of its partitions. */
typedef struct opentrn_tensor {
    void *data;
    uint32_t dtype;
    uint32_t element_bytes;
    uint32_t elements;
    uint32_t rank;     /* at least 1: a scalar has the shape [1] */
    uint32_t shape[8]; /* zeros follow the last dimension */
    uint32_t rows;
    uint32_t row_elements;
    uint32_t row_stride; /* in bytes */
} opentrn_tensor;

typedef struct opentrn_call {
    uint32_t core_count;
    uint32_t output_count;
    uint32_t input_count;
    const opentrn_tensor *outputs;
    const opentrn_tensor *inputs;
    const opentrn_tensor *scratch; /* bytes in SBUF, or null */
    uint32_t reserved[2];
} opentrn_call;

typedef void opentrn_function(const opentrn_call *call);

/* Starts the definition of an operator, whose body sees `call`. Every core runs it. */
#define OPENTRN_OPERATOR(name)                                                      \
    opentrn_function opentrn_operator_##name;                                       \
    __attribute__((used, section(".opentrn"))) static const struct {                \
        opentrn_function *function;                                                 \
        const char *text;                                                           \
    } opentrn_record_##name = {opentrn_operator_##name, #name};                     \
    void opentrn_operator_##name(__attribute__((unused)) const opentrn_call *call)

/* Prints the message and stops the whole run with it. */
__attribute__((noreturn, format(printf, 1, 2))) void opentrn_fail(const char *format, ...);

#define OPENTRN_REQUIRE(condition) \
    ((condition) ? (void)0 : opentrn_fail("%s:%d: requires %s", __FILE_NAME__, __LINE__, #condition))

/* From 0. */
static inline uint32_t opentrn_core_id(void) {
    uint32_t id;
    __asm__("rsr.prid %0" : "=r"(id));
    return id & 0xff;
}

/* 1 or 8. */
uint32_t opentrn_core_count(void);

typedef struct opentrn_range {
    uint32_t begin, end;
} opentrn_range;

/* This core's even share of `total` items. */
static inline opentrn_range opentrn_share(uint32_t total) {
    uint32_t id = opentrn_core_id(), each = total / opentrn_core_count(), extra = total % opentrn_core_count();
    opentrn_range range;
    range.begin = id * each + (id < extra ? id : extra);
    range.end = range.begin + each + (id < extra);
    return range;
}

/* The address of an element, counted in C order, whether the tensor is in HBM or SBUF. */
static inline void *opentrn_at(const opentrn_tensor *tensor, uint32_t index) {
    uint32_t row = index < tensor->row_elements || tensor->rows == 1 ? 0 : index / tensor->row_elements;
    return (char *)tensor->data + row * tensor->row_stride + (index - row * tensor->row_elements) * tensor->element_bytes;
}

/* An element, to read or to assign. */
#define OPENTRN_AT(type, tensor, index) (*(type *)opentrn_at((tensor), (index)))

static inline float opentrn_from_bfloat16(uint16_t bits) {
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    __builtin_memcpy(&value, &wide, 4);
    return value;
}

/* Rounds to nearest, ties to even. */
static inline uint16_t opentrn_to_bfloat16(float value) {
    uint32_t bits;
    __builtin_memcpy(&bits, &value, 4);
    if ((bits & 0x7fffffff) > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#ifdef __cplusplus
}
#endif

#endif
