/* Sending tensors from one core to another, perhaps on another host. Part of opentrn; Apache-2.0. */
#pragma once

#include "nrt/nrt.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nrt_async_sendrecv_comm nrt_async_sendrecv_comm_t;
typedef struct nrt_async_sendrecv_request nrt_async_sendrecv_request_t;

NRT_STATUS nrt_async_sendrecv_get_max_num_communicators_per_lnc(int *count);
NRT_STATUS nrt_async_sendrecv_get_max_num_pending_request(int *count);

/* Here, cores are numbered as the machine numbers them. */
NRT_STATUS nrt_async_sendrecv_init(int core);
NRT_STATUS nrt_async_sendrecv_close(int core);

/* The sender connects, and the receiver accepts. */
NRT_STATUS nrt_async_sendrecv_connect(const char *peer_ip, int peer_core, int core, nrt_async_sendrecv_comm_t **link);
NRT_STATUS nrt_async_sendrecv_accept(const char *peer_ip, int peer_core, int core, nrt_async_sendrecv_comm_t **link);
NRT_STATUS nrt_async_sendrecv_test_comm(nrt_async_sendrecv_comm_t *link, bool *connected);

NRT_STATUS nrt_async_sendrecv_send_tensor(nrt_tensor_t *tensor, size_t offset, size_t size,
                                          nrt_async_sendrecv_comm_t *link, nrt_async_sendrecv_request_t **request);
NRT_STATUS nrt_async_sendrecv_recv_tensor(nrt_tensor_t *tensor, size_t offset, size_t size,
                                          nrt_async_sendrecv_comm_t *link, nrt_async_sendrecv_request_t **request);
NRT_STATUS nrt_async_sendrecv_test_request(nrt_async_sendrecv_request_t *request, bool *done, size_t *size);
NRT_STATUS nrt_async_sendrecv_flush(int core);

#ifdef __cplusplus
}
#endif
