/* The library's version. Part of opentrn; Apache-2.0. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "nrt/nrt_status.h"

#ifdef __cplusplus
extern "C" {
#endif

#define RT_VERSION_DETAIL_LEN 128
#define GIT_HASH_LEN 64

typedef struct nrt_version {
    uint64_t rt_major, rt_minor, rt_patch, rt_maintenance; /* of the interface: 2.0.0.0 */
    char rt_detail[RT_VERSION_DETAIL_LEN]; /* "opentrn" and its release */
    char git_hash[GIT_HASH_LEN]; /* empty */
} nrt_version_t;

/* Writes at most `room` bytes. */
NRT_STATUS nrt_get_version(nrt_version_t *version, size_t room);

#ifdef __cplusplus
}
#endif
