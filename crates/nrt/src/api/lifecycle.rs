//! Starting and ending, and what the machine is.

use std::ffi::c_char;

use crate::export::export;
use crate::log::log;
use crate::pointers::{Out, Text, fixed};
use crate::session;
use crate::status::{self, Result, Status, ensure};

/// `NRT_INSTANCE_*`, by value.
const FAMILIES: [&str; 15] = [
    "", "inf1", "trn1", "trn1n", "inf2", "trn2", "trn2n", "inf2e", "trn2p", "trn2u", "trn2e",
    "trn2eu", "trn2ac", "trn2uac", "trn3",
];
/// `NRT_INSTANCE_SIZE_*`, by value.
const SIZES: [&str; 9] = [
    "xlarge", "2xlarge", "4xlarge", "6xlarge", "8xlarge", "24xlarge", "32xlarge", "48xlarge",
    "3xlarge",
];

#[derive(Clone, Copy)]
#[repr(C)]
struct InstanceInfo {
    family: u32,
    size: u32,
    architecture: [u8; 16],
    revision: [u8; 8],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Version {
    numbers: [u64; 4],
    detail: [u8; 128],
    commit: [u8; 64],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct MemoryStats {
    used: usize,
    limit: usize,
}

fn total_cores(count: Out<u32>) -> Result {
    count.set(session::machine()?.0.cores() as u32)
}

fn visible_cores(count: Out<u32>) -> Result {
    count.set(session::machine()?.1 as u32)
}

export!(
    fn nrt_init(framework: u32, version: Text, _layer_version: Text) -> Status {
        session::open()?;
        log!(
            Debug,
            "framework {framework}, version {:?}",
            version.optional().unwrap_or_default()
        );
        Ok(())
    }

    fn nrt_close() {
        session::close();
        Ok(())
    }

    fn nrt_get_status_as_str(code: u32) -> *const c_char {
        Ok(status::name(code).as_ptr())
    }

    fn nrt_get_version(version: Out<Version>, room: usize) -> Status {
        let detail = fixed(concat!("opentrn ", env!("CARGO_PKG_VERSION")));
        version
            .set_within(
                Version {
                    numbers: [2, 0, 0, 0],
                    detail,
                    commit: fixed(""),
                },
                room,
            )
            .map(drop)
    }

    fn nrt_get_instance_info(info: Out<InstanceInfo>, room: usize) -> Status {
        let instance = session::machine()?.0.instance;
        let code = |names: &[&str], name| {
            names.iter().position(|known| *known == name).unwrap_or(0) as u32
        };
        let family = code(&FAMILIES, instance.family);
        let size = code(&SIZES, instance.size);
        let architecture = fixed(instance.chip.codename);
        info.set_within(
            InstanceInfo {
                family,
                size,
                architecture,
                revision: fixed(""),
            },
            room,
        )
        .map(drop)
    }

    fn nrt_get_total_nc_count(count: Out<u32>) -> Status {
        total_cores(count)
    }

    fn nrt_get_total_vnc_count(count: Out<u32>) -> Status {
        total_cores(count)
    }

    fn nrt_get_visible_nc_count(count: Out<u32>) -> Status {
        visible_cores(count)
    }

    fn nrt_get_visible_vnc_count(count: Out<u32>) -> Status {
        visible_cores(count)
    }

    fn nrt_get_vnc_memory_stats(
        core: u32,
        stats: Out<MemoryStats>,
        room: usize,
        written: Out<usize>,
    ) -> Status {
        let session = session::current()?;
        let (used, limit) = session.claim.memory(session.core(core)?);
        written.offer(stats.set_within(
            MemoryStats {
                used: used as usize,
                limit: limit as usize,
            },
            room,
        )?);
        Ok(())
    }

    fn nrt_debug_log_oom_report(core: i32) -> Status {
        let session = session::current()?;
        log!(
            Error,
            "core {core}: {}",
            session.claim.describe_memory(session.core(core)?)
        );
        Ok(())
    }

    fn nrt_get_device_id(core: i32, device: Out<i32>) -> Status {
        let session = session::current()?;
        let on_the_machine = session.claim.cores.start + session.core(core)?;
        device.set((on_the_machine / session.claim.machine.cores_per_device()) as i32)
    }

    fn nrt_host_device_id_get(device: i32, host_device: Out<u32>) -> Status {
        let devices = session::machine()?.0.instance.devices;
        ensure!(
            (0..devices as i32).contains(&device),
            Invalid,
            "there is no device {device} among {devices}"
        );
        host_device.set(device as u32)
    }

    fn nrt_host_device_id_rid_map_get(count: Out<u32>, map: Out<u32>) -> Status {
        let devices = session::machine()?.0.instance.devices as u32;
        let room = count.get()?;
        ensure!(
            devices <= room,
            Invalid,
            "the table has room for {room} of the {devices} devices"
        );
        map.set_all(&Vec::from_iter(0..devices))?;
        count.set(devices)
    }
);
