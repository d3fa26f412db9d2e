/* Queued work. A queue runs its requests in order; nothing orders one queue against another. Part of opentrn; Apache-2.0. */
#pragma once

#include "nrt/nrt.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each core has these units, with so many queues. */
typedef enum {
    NRTA_XU_TENSOR_READ = 0, /* 2 */
    NRTA_XU_TENSOR_WRITE = 1, /* 2 */
    NRTA_XU_TENSOR_OP = 2, /* 2 */
    NRTA_XU_COMPUTE = 3, /* 1 */
    NRTA_XU_COLLECTIVES = 4, /* 3 */
    NRTA_XU_TYPE_NUM = 5
} nrta_xu_t;

/* A request's id: its queue in the top 16 bits, and below them its place there, from 1. */
typedef uint64_t nrta_seq_t;
typedef uint16_t nrta_xu_id_t;

#define NRTA_SEQ_NUM_MAX 0xffffffffffffull
#define NRTA_SEQ_NUM_MASK NRTA_SEQ_NUM_MAX
#define NRTA_SEQ_GET_SEQ_NUM(request) ((request) & NRTA_SEQ_NUM_MASK)
#define NRTA_SEQ_GET_XU_ID(request) ((request) >> 48)

/* ---- Error trackers, which list the failed requests of one core ---- */

typedef struct nrta_error_tracker nrta_error_tracker_t;

typedef struct nrta_error {
    nrta_seq_t seq_id;
    uint64_t error_code; /* an NRT_STATUS */
} nrta_error_t;

NRT_STATUS nrta_error_tracker_create(uint32_t core, nrta_error_tracker_t **tracker);
void nrta_error_tracker_destroy(nrta_error_tracker_t *tracker);
/* Every failure so far. The list is the tracker's, and lasts until the next call with it. */
NRT_STATUS nrta_error_tracker_get_list(nrta_error_tracker_t *tracker, const nrta_error_t **list, size_t *count);

/* ---- Scheduling ----
 * Arguments are checked at once, and NRT_QUEUE_FULL asks the caller to try again. `tracker` and `request` may be null.
 * Host buffers must last until the request completes; models, tensors and sets need not. */

NRT_STATUS nrta_tensor_write(nrt_tensor_t *tensor, const void *buffer, uint64_t offset, uint64_t size, int queue,
                             nrta_error_tracker_t *tracker, nrta_seq_t *request);
NRT_STATUS nrta_tensor_read(void *buffer, nrt_tensor_t *tensor, uint64_t offset, uint64_t size, int queue,
                            nrta_error_tracker_t *tracker, nrta_seq_t *request);
NRT_STATUS nrta_tensor_copy(nrt_tensor_t *from, uint64_t from_offset, nrt_tensor_t *to, uint64_t to_offset,
                            uint64_t size, int queue, nrta_error_tracker_t *tracker, nrta_seq_t *request);
NRT_STATUS nrta_execute_schedule(nrt_model_t *model, const nrt_tensor_set_t *inputs, nrt_tensor_set_t *outputs,
                                 int queue, nrta_error_tracker_t *tracker, nrta_seq_t *request);
NRT_STATUS nrta_cc_prepare(nrt_cc_comm_t *group, nrt_tensor_list_t *inputs, nrt_tensor_list_t *outputs,
                           nrt_dtype_t dtype, nrt_op_type_t reduction, nrt_cc_op_type_t kind,
                           nrt_cc_context_t **prepared);
NRT_STATUS nrta_cc_schedule(nrt_cc_context_t **prepared, int queue, nrta_error_tracker_t *tracker, nrta_seq_t *request);

/* ---- Completion. A request that has failed is complete too. ---- */

NRT_STATUS nrta_is_completed(nrta_seq_t request, bool *completed);
/* The last request that a queue completed; its place is 0 if there is none. */
NRT_STATUS nrta_get_sequence(uint32_t core, nrta_xu_t unit, int queue, nrta_seq_t *request);
/* A descriptor that polls as readable once the request is complete. The caller closes it. */
NRT_STATUS nrta_get_completion_handle(nrta_seq_t request, int *descriptor);

#ifdef __cplusplus
}
#endif
