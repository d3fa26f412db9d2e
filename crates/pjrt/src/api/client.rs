//! The client and its devices. A device, its description and its memory are one object.

use std::sync::OnceLock;

use opentrn_runtime::{Error, Fault};

use super::{List, functions, status};
use crate::frontend;

pub const MEMORY_KIND: &str = "device";

pub struct Device {
    pub id: usize,
    chip: String,
    name: String,
}

static DEVICES: OnceLock<Vec<&'static Device>> = OnceLock::new();

fn devices() -> &'static [&'static Device] {
    DEVICES.get().map_or(&[], Vec::as_slice)
}

pub fn device(id: usize) -> Result<&'static Device, Error> {
    devices()
        .get(id)
        .copied()
        .ok_or_else(|| Error::new(Fault::Input, format!("there is no device {id}")))
}

extern "C" fn keep(_: usize) {}

functions! {
    4 Plugin_Attributes(a: { attributes: List<usize> }) { a.attributes = List::of(&[]); }
    10 Client_Create(a: { options: [usize; 2], store: [usize; 4], client: *mut std::ffi::c_void }) {
        let (chip, count) = frontend().machine()?;
        let device = |id| &*Box::leak(Box::new(Device { id, chip: chip.clone(), name: format!("NeuronDevice(id={id})") }));
        DEVICES.get_or_init(|| (0..count).map(device).collect());
        // All clients share the devices, and have no state of their own.
        a.client = status::READY;
    }
    11 Client_Destroy(_a: {}) {}
    12 Client_PlatformName(a: { client: usize, name: List<u8> }) { a.name = List::of(b"neuron"); }
    14 Client_PlatformVersion(a: { client: usize, version: List<u8> }) {
        a.version = List::of(concat!("opentrn ", env!("CARGO_PKG_VERSION")).as_bytes());
    }
    // Also DeviceDescription_ProcessIndex and Memory_Kind_Id.
    13 | 24 | 97 Client_ProcessIndex(a: { owner: usize, index: i32 }) { a.index = 0; }
    // Also Client_AddressableDevices and Client_AddressableMemories.
    15 | 16 | 19 Client_Devices(a: { client: usize, devices: List<&'static Device> }) { a.devices = List::of(devices()); }
    // Also Client_LookupAddressableDevice.
    17 | 18 Client_LookupDevice(a: { client: usize, id: i32, device: *const Device }) { a.device = device(a.id as usize)?; }
    21 Client_DefaultDeviceAssignment(a: { client: usize, replicas: i32, partitions: i32, room: usize, ids: *mut i32 }) {
        for id in 0..a.room.min(a.replicas.saturating_mul(a.partitions) as usize) {
            // SAFETY: the caller has room for so many.
            unsafe { a.ids.add(id).write(device(id)?.id as i32) };
        }
    }
    // Also Device_LocalHardwareId and Memory_Id.
    23 | 31 | 35 DeviceDescription_Id(a: { device: &'static Device, id: i32 }) { a.id = a.device.id as i32; }
    25 DeviceDescription_Attributes(a: { device: usize, count: usize, attributes: usize }) { (a.count, a.attributes) = (0, 0); }
    128 Device_GetAttributes(a: { device: usize, attributes: List<usize>, owner: usize, free: Option<extern "C" fn(usize)> }) {
        (a.attributes, a.owner) = (List::of(&[]), 0);
        a.free = Some(keep);
    }
    26 DeviceDescription_Kind(a: { device: &'static Device, kind: List<u8> }) { a.kind = List::of(a.device.chip.as_bytes()); }
    // Also DeviceDescription_ToString, and both for a memory.
    27 | 28 | 37 | 38 DeviceDescription_DebugString(a: { device: &'static Device, text: List<u8> }) {
        a.text = List::of(a.device.name.as_bytes());
    }
    // Also Device_DefaultMemory.
    29 | 33 Device_GetDescription(a: { device: &'static Device, same: *const Device }) { a.same = a.device; }
    30 Device_IsAddressable(a: { device: usize, is_addressable: bool }) { a.is_addressable = true; }
    // Also Memory_AddressableByDevices.
    32 | 39 Device_AddressableMemories(a: { device: &'static Device, same: List<&'static Device> }) {
        a.same = List::of(&devices()[a.device.id..][..1]);
    }
    36 Memory_Kind(a: { memory: usize, kind: List<u8> }) { a.kind = List::of(MEMORY_KIND.as_bytes()); }
}
