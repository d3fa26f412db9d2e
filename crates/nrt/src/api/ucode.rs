//! Replacing the GPSIMD engine's code.

use crate::export::export;
use crate::pointers::In;
use crate::status::{Status, ensure};
use crate::{session, ucode};

#[repr(C)]
struct Image {
    bytes: In<u8>,
    size: usize,
}

#[repr(C)]
struct Images {
    instructions: Image,
    data: Image,
}

export!(
    fn nrt_set_pool_eng_ucode(images: In<Images>) -> Status {
        let Images { instructions, data } = &images.slice(1)?[0];
        ensure!(
            session::check().is_err(),
            Failure,
            "the GpSimd code must be set before nrt_init"
        );
        ucode::set(
            instructions.bytes.slice(instructions.size)?,
            data.bytes.slice(data.size)?,
        )
    }
);
