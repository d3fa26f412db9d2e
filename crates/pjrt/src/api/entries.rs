//! The functions of `PJRT_Api`, in the order of its fields.

use opentrn_runtime::Error;

use super::{Function, Header, owned};
use crate::unsupported;

macro_rules! entries {
    ($($name:ident)*) => {
        /// Each is `PJRT_` and its name in the header.
        #[derive(Clone, Copy)]
        #[allow(non_camel_case_types, dead_code, reason = "PJRT's names, not all in use")]
        pub enum Entry { $($name),* }

        pub const COUNT: usize = [$(Entry::$name),*].len();

        /// For each, a function that says that it is not supported.
        pub const MISSING: [Function; COUNT] = [$({
            extern "C" fn missing(_: *mut Header) -> *mut Error {
                owned(unsupported(concat!("PJRT_", stringify!($name))))
            }
            missing
        }),*];
    };
}

entries! {
    Error_Destroy Error_Message Error_GetCode Plugin_Initialize Plugin_Attributes Event_Destroy
    Event_IsReady Event_Error Event_Await Event_OnReady Client_Create Client_Destroy
    Client_PlatformName Client_ProcessIndex Client_PlatformVersion Client_Devices
    Client_AddressableDevices Client_LookupDevice Client_LookupAddressableDevice
    Client_AddressableMemories Client_Compile Client_DefaultDeviceAssignment
    Client_BufferFromHostBuffer DeviceDescription_Id DeviceDescription_ProcessIndex
    DeviceDescription_Attributes DeviceDescription_Kind DeviceDescription_DebugString
    DeviceDescription_ToString Device_GetDescription Device_IsAddressable Device_LocalHardwareId
    Device_AddressableMemories Device_DefaultMemory Device_MemoryStats Memory_Id Memory_Kind
    Memory_DebugString Memory_ToString Memory_AddressableByDevices Executable_Destroy
    Executable_Name Executable_NumReplicas Executable_NumPartitions Executable_NumOutputs
    Executable_SizeOfGeneratedCodeInBytes Executable_GetCostAnalysis Executable_OutputMemoryKinds
    Executable_OptimizedProgram Executable_Serialize LoadedExecutable_Destroy
    LoadedExecutable_GetExecutable LoadedExecutable_AddressableDevices LoadedExecutable_Delete
    LoadedExecutable_IsDeleted LoadedExecutable_Execute Executable_DeserializeAndLoad
    LoadedExecutable_Fingerprint Buffer_Destroy Buffer_ElementType Buffer_Dimensions
    Buffer_UnpaddedDimensions Buffer_DynamicDimensionIndices Buffer_GetMemoryLayout
    Buffer_OnDeviceSizeInBytes Buffer_Device Buffer_Memory Buffer_Delete Buffer_IsDeleted
    Buffer_CopyToDevice Buffer_ToHostBuffer Buffer_IsOnCpu Buffer_ReadyEvent Buffer_UnsafePointer
    Buffer_IncreaseExternalReferenceCount Buffer_DecreaseExternalReferenceCount
    Buffer_OpaqueDeviceMemoryDataPointer CopyToDeviceStream_Destroy CopyToDeviceStream_AddChunk
    CopyToDeviceStream_TotalBytes CopyToDeviceStream_GranuleSize CopyToDeviceStream_CurrentBytes
    TopologyDescription_Create TopologyDescription_Destroy TopologyDescription_PlatformName
    TopologyDescription_PlatformVersion TopologyDescription_GetDeviceDescriptions
    TopologyDescription_Serialize TopologyDescription_Attributes Compile
    Executable_OutputElementTypes Executable_OutputDimensions Buffer_CopyToMemory
    Client_CreateViewOfDeviceBuffer Executable_Fingerprint Client_TopologyDescription
    Executable_GetCompiledMemoryStats Memory_Kind_Id ExecuteContext_Create ExecuteContext_Destroy
    Buffer_CopyRawToHost AsyncHostToDeviceTransferManager_Destroy
    AsyncHostToDeviceTransferManager_TransferData Client_CreateBuffersForAsyncHostToDevice
    AsyncHostToDeviceTransferManager_RetrieveBuffer AsyncHostToDeviceTransferManager_Device
    AsyncHostToDeviceTransferManager_BufferCount AsyncHostToDeviceTransferManager_BufferSize
    AsyncHostToDeviceTransferManager_SetBufferError AsyncHostToDeviceTransferManager_AddMetadata
    Client_DmaMap Client_DmaUnmap Client_CreateUninitializedBuffer Client_UpdateGlobalProcessInfo
    TopologyDescription_Deserialize Client_CreateAliasBuffer Client_FulfillAliasBuffer
    LoadedExecutable_GetDeviceAssignment Client_CreateErrorBuffer
    AsyncHostToDeviceTransferManager_TransferLiteral Buffer_CopyRawToHostFuture
    Device_PoisonExecution Device_CreateAsyncTrackingEvent AsyncTrackingEvent_Destroy
    Executable_GetCompileOptions Buffer_DonateWithControlDependency Event_Create Event_Set
    Device_GetAttributes Client_Load LoadedExecutable_AddressableDeviceLogicalIds Buffer_Bitcast
    Error_ForEachPayload TopologyDescription_Fingerprint Executable_ParameterMemoryKinds
}
