//! Functions that the vendor's library exports, and whose arguments or results its manual does not
//! describe. They are here so that a program which links them starts, and fails only if it calls
//! one.

super::not_supported! { "this function, whose prototype is not public; \
    nrta_cc_prepare takes lists of tensors too":
    nrt_cc_prepare_coalesced,
    nrta_cc_prepare_coalesced,
}

super::not_supported! { "this function, whose prototype is not public":
    nrt_tensor_compute,
    nrta_tensor_compute,
    nrt_dump_device_allocation_info,
}

super::not_supported! { "profile sessions; use nrt_inspect_begin or nrt_profile_start":
    nrt_profile_session_start,
    nrt_profile_session_stop,
    nrt_profile_session_serialize,
    nrt_profile_session_drop,
    nrt_profile_session_drop_all,
}
