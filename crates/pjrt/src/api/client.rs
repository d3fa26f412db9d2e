//! The client and its devices. A client is the machine, and a device, its description and its
//! memory are one object.

use std::sync::LazyLock;

use super::property::Property;
use super::{List, functions};
use crate::machine::{Device, Machine};

pub const MEMORY_KIND: &str = "device";

/// A client writes the older of this version of StableHLO and its own, and without one fails on its
/// newest operations. The client's own jaxlib reads the module for us, so none is too new.
static ATTRIBUTES: LazyLock<[Property; 1]> = LazyLock::new(|| {
    [Property::integers(
        "stablehlo_current_version",
        &[999, 0, 0],
    )]
});

extern "C" fn keep(_: usize) {}

functions! {
    Plugin_Attributes(a: { attributes: List<Property> }) { a.attributes = List::of(&*ATTRIBUTES); }
    Client_Create(a: { options: [usize; 2], store: [usize; 4], client: *const Machine }) {
        a.client = Machine::start()?;
    }
    Client_Destroy(_a: {}) {}
    Client_PlatformName(a: { client: usize, name: List<u8> }) { a.name = List::of(b"neuron"); }
    Client_PlatformVersion(a: { client: usize, version: List<u8> }) {
        a.version = List::of(concat!("opentrn ", env!("CARGO_PKG_VERSION")).as_bytes());
    }
    Client_ProcessIndex(a: { client: &'static Machine, index: i32 }) {
        a.index = a.client.local_devices()[0].process as i32;
    }
    Client_Devices(a: { client: &'static Machine, devices: List<&'static Device> }) {
        a.devices = List::of(&a.client.devices);
    }
    Client_AddressableDevices | Client_AddressableMemories(a: {
        client: &'static Machine, devices: List<&'static Device>,
    }) {
        a.devices = List::of(a.client.local_devices());
    }
    Client_LookupDevice(a: { client: &'static Machine, id: u32, device: *const Device }) {
        a.device = a.client.device(a.id as usize)?;
    }
    Client_LookupAddressableDevice(a: {
        client: &'static Machine, id: u32, device: *const Device,
    }) {
        a.device = a.client.device(a.client.local.start + a.id as usize)?;
    }
    Client_DefaultDeviceAssignment(a: {
        client: &'static Machine, replicas: i32, partitions: i32, room: usize, ids: *mut i32,
    }) {
        for id in 0..a.room.min(a.replicas.saturating_mul(a.partitions) as usize) {
            // SAFETY: the caller has room for so many.
            unsafe { a.ids.add(id).write(a.client.device(id)?.id as i32) };
        }
    }

    DeviceDescription_Id | Memory_Id(a: { device: &'static Device, id: i32 }) {
        a.id = a.device.id as i32;
    }
    DeviceDescription_ProcessIndex(a: { device: &'static Device, index: i32 }) {
        a.index = a.device.process as i32;
    }
    DeviceDescription_Attributes(a: { device: usize, count: usize, attributes: usize }) {
        a.count = 0;
        a.attributes = 0;
    }
    DeviceDescription_Kind(a: { device: usize, kind: List<u8> }) {
        a.kind = List::of(Machine::get().target.name().as_bytes());
    }
    DeviceDescription_DebugString | DeviceDescription_ToString | Memory_DebugString
    | Memory_ToString(a: { device: &'static Device, text: List<u8> }) {
        a.text = List::of(a.device.name.as_bytes());
    }
    Device_GetAttributes(a: {
        device: usize, attributes: List<usize>, owner: usize, free: Option<extern "C" fn(usize)>,
    }) {
        a.attributes = List::of(&[]);
        a.owner = 0;
        a.free = Some(keep);
    }
    Device_GetDescription | Device_DefaultMemory(a: {
        device: &'static Device, same: *const Device,
    }) {
        a.same = a.device;
    }
    Device_IsAddressable(a: { device: &'static Device, is_addressable: bool }) {
        a.is_addressable = Machine::get().local.contains(&a.device.id);
    }
    Device_LocalHardwareId(a: { device: &'static Device, id: i32 }) {
        let mut local = Machine::get().local.clone();
        a.id = local.position(|id| id == a.device.id).map_or(-1, |position| position as i32);
    }
    Device_AddressableMemories | Memory_AddressableByDevices(a: {
        device: &'static Device, same: List<&'static Device>,
    }) {
        a.same = List::of(&Machine::get().devices[a.device.id..][..1]);
    }
    Memory_Kind(a: { memory: usize, kind: List<u8> }) { a.kind = List::of(MEMORY_KIND.as_bytes()); }
    Memory_Kind_Id(a: { memory: usize, id: i32 }) { a.id = 0; }
}
