//! Communication between ranks.

use super::{models, not_supported};
use crate::export::export;
use crate::handles::Handle;
use crate::model::Model;
use crate::pointers::{In, Out};
use crate::status::{Status, ensure};

export! {
    fn nrt_load_collectives(
        file: In<u8>,
        size: usize,
        core: i32,
        cores: i32,
        rank: u32,
        ranks: u32,
        model: Out<Handle<Model>>,
    ) -> Status {
        let loaded = models::load(file, size, core, cores, model)?;
        ensure!(rank < ranks, Invalid, "there is no rank {rank} among {ranks}");
        Handle::create(loaded, model)
    }
}

not_supported!("collectives":
    nrt_build_global_comm,
    nrt_cc_global_comm_init,
    nrt_barrier,
    nrt_all_gather,
    nrta_cc_prepare,
    nrta_cc_schedule,
);

not_supported!("sending tensors between hosts":
    nrt_async_sendrecv_get_max_num_communicators_per_lnc,
    nrt_async_sendrecv_get_max_num_pending_request,
    nrt_async_sendrecv_init,
    nrt_async_sendrecv_close,
    nrt_async_sendrecv_connect,
    nrt_async_sendrecv_accept,
    nrt_async_sendrecv_test_comm,
    nrt_async_sendrecv_send_tensor,
    nrt_async_sendrecv_recv_tensor,
    nrt_async_sendrecv_test_request,
    nrt_async_sendrecv_flush,
);
