//! Replacing the GPSIMD engine's code.

super::not_supported!("GPSIMD microcode images": nrt_set_pool_eng_ucode);
