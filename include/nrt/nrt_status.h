/* What a call returns. The log says more about each failure. Part of opentrn; Apache-2.0. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    NRT_SUCCESS = 0,
    NRT_FAILURE = 1, /* also: not supported, or called in a forked child */
    NRT_INVALID = 2, /* an argument, a setting or a NEFF */
    NRT_INVALID_HANDLE = 3, /* freed, of another kind, or never valid */
    NRT_RESOURCE = 4, /* memory or cores are taken */
    NRT_TIMEOUT = 5, /* also: a deadlock */
    NRT_HW_ERROR = 6, /* a bug in opentrn, which is the hardware here */
    NRT_QUEUE_FULL = 7,
    NRT_LOAD_NOT_ENOUGH_NC = 9,
    NRT_UNSUPPORTED_NEFF_VERSION = 10,
    NRT_UNINITIALIZED = 13,
    NRT_CLOSED = 14,
    NRT_EXEC_UNIT_UNRECOVERABLE = 101, /* an earlier execution in the queue was stuck */
    NRT_EXEC_BAD_INPUT = 1002, /* a tensor is missing, or has the wrong size */
    NRT_EXEC_COMPLETED_WITH_NUM_ERR = 1003, /* an output holds a NaN */
    NRT_EXEC_COMPLETED_WITH_ERR = 1004, /* another fault of the program */
    NRT_EXEC_OOB = 1006,
    NRT_EXEC_HW_ERR_COLLECTIVES = 1200, /* a collective cannot finish */

    /* opentrn has no cause to return these. */
    NRT_FAIL_HOST_MEM_ALLOC = 11,
    NRT_QUEUE_EMPTY = 15,
    NRT_EXEC_NC_BUSY = 1005,
    NRT_COLL_PENDING = 1100,
    NRT_EXEC_HW_ERR_HBM_UE = 1201,
    NRT_EXEC_HW_ERR_NC_UE = 1202,
    NRT_EXEC_HW_ERR_DMA_ABORT = 1203,
    NRT_EXEC_SW_NQ_OVERFLOW = 1204,
    NRT_EXEC_HW_ERR_REPAIRABLE_HBM_UE = 1205,
    NRT_NETWORK_PROXY_FAILURE = 1206
} NRT_STATUS;

/* The constant's name. Never null, and never to be freed. */
const char *nrt_get_status_as_str(NRT_STATUS code);

#ifdef __cplusplus
}
#endif
