/* A trace of the runtime's calls and of executions, as JSON. Part of opentrn; Apache-2.0. */
#pragma once

#include "nrt/nrt.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- What to capture. By default: every core, every type, and the last 1,000,000 events of each core. ---- */

typedef struct nrt_sys_trace_config nrt_sys_trace_config_t;

NRT_STATUS nrt_sys_trace_config_allocate(nrt_sys_trace_config_t **config);
void nrt_sys_trace_config_set_defaults(nrt_sys_trace_config_t *config);
void nrt_sys_trace_config_free(nrt_sys_trace_config_t *config);
void nrt_sys_trace_config_set_max_events_per_nc(nrt_sys_trace_config_t *config, uint64_t capacity);
void nrt_sys_trace_config_set_capture_enabled_for_nc(nrt_sys_trace_config_t *config, uint32_t core, bool enabled);
NRT_STATUS nrt_sys_trace_config_set_capture_enabled_for_event_type(nrt_sys_trace_config_t *config, const char *name,
                                                                   bool enabled);

/* The array and each name come from malloc. */
NRT_STATUS nrt_sys_trace_get_event_types(const char ***names, size_t *count);
NRT_STATUS nrt_sys_trace_config_get_enabled_event_types(nrt_sys_trace_config_t *config, const char ***names,
                                                        size_t *count);
void nrt_sys_trace_free_event_types(const char **names, size_t count);

/* One trace at a time. `config` may be null. Stopping discards the events that were not fetched. */
NRT_STATUS nrt_sys_trace_start(nrt_sys_trace_config_t *config);
NRT_STATUS nrt_sys_trace_stop(void);

/* ---- What to fetch. By default: everything. ---- */

typedef struct nrt_sys_trace_fetch_options nrt_sys_trace_fetch_options_t;

NRT_STATUS nrt_sys_trace_fetch_options_allocate(nrt_sys_trace_fetch_options_t **options);
void nrt_sys_trace_fetch_options_set_defaults(nrt_sys_trace_fetch_options_t *options);
void nrt_sys_trace_fetch_options_free(nrt_sys_trace_fetch_options_t *options);
void nrt_sys_trace_fetch_options_set_max_events_per_nc(nrt_sys_trace_fetch_options_t *options, uint64_t most);
void nrt_sys_trace_fetch_options_set_nc_idx(nrt_sys_trace_fetch_options_t *options, uint64_t core);

/* Takes the oldest events out of the trace. `length` leaves out the final NUL, and `options` may be null. */
NRT_STATUS nrt_sys_trace_fetch_events(char **json, size_t *length, const nrt_sys_trace_fetch_options_t *options);
void nrt_sys_trace_buffer_free(char *json);

#ifdef __cplusplus
}
#endif
