//! What has no meaning without a device.

use super::not_supported;
use crate::export::export;
use crate::pointers::Out;
use crate::status::{Status, unsupported};

not_supported!("there is no network adapter to share memory with":
    nrt_get_dmabuf_fd, nrt_get_attached_efa_bdf);
not_supported!("the debug stream": nrt_debug_client_connect, nrt_debug_client_read_one_event);

export!(
    fn nrt_get_hbm_mmap_va() -> Status {
        Err(Status::Invalid.because(
            "not supported: the emulated HBM is not one mapping; \
             use nrt_tensor_get_va",
        ))
    }

    fn nrt_get_libnccl_net(error: Out<i32>, message: Out<u8>, room: usize) -> *const u8 {
        const WHY: &str = "there is no network plug-in";
        error.offer(libc::ENOSYS);
        if room > 0 && !message.is_null() {
            message.set_all(&[&WHY.as_bytes()[..WHY.len().min(room - 1)], b"\0"].concat())?;
        }
        unsupported(WHY)
    }

    fn nrt_debug_client_connect_close() {
        unsupported("the debug stream")
    }
);
