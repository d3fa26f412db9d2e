/* Tensors that a kernel prints. Not supported: connecting always fails. Part of opentrn; Apache-2.0. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "nrt/nrt_status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ndebug_stream_event_type {
    NDEBUG_STREAM_EVENT_TYPE_INVALID = 0,
    NDEBUG_STREAM_EVENT_TYPE_DEBUG_TENSOR_READ = 1
} ndebug_stream_event_type_t;

typedef struct ndebug_stream_event_header {
    uint64_t data_size;
    uint32_t type;
    char reserved[52];
} ndebug_stream_event_header_t;

typedef struct ndebug_stream_payload_debug_tensor_read {
    char prefix[512];
    uint32_t logical_nc_id, pipe;
    char tensor_dtype[16];
    uint64_t tensor_shape[8], tensor_data_size;
    char reserved0[416], tensor_data[];
} ndebug_stream_payload_debug_tensor_read_t;

NRT_STATUS nrt_debug_client_connect(int core, int *descriptor);
void nrt_debug_client_connect_close(int descriptor);
NRT_STATUS nrt_debug_client_read_one_event(int descriptor, ndebug_stream_event_header_t *header, void **payload);

#ifdef __cplusplus
}
#endif
