//! The 1024 bytes that start a NEFF.

use crate::Error;
use crate::error::{ensure, unsupported};

pub(crate) const HEADER_BYTES: usize = 1024;

const PACKAGE_VERSION: usize = 0x000;
const HEADER_SIZE: usize = 0x008;
const PAYLOAD_SIZE: usize = 0x010;
const MAJOR_VERSION: usize = 0x018;
const MINOR_VERSION: usize = 0x020;
const LOGICAL_CORES: usize = 0x0A8;
const DIGEST: usize = 0x0AC;
const UUID: usize = 0x0CC;
const NAME: usize = 0x0DC;
const NAME_BYTES: usize = 256;
const REQUESTED_CORES: usize = 0x1DC;
const CORES_PER_NODE: usize = 0x1E0;
const FEATURES: usize = 0x220;
const PHYSICAL_CORES: usize = 0x228;

/// Bits of [`Header::features`]: what a program needs of the vendor's runtime. Reading ignores
/// them.
pub mod feature {
    pub const CUSTOM_OPS: u64 = 1 << 2;
    pub const QUEUE_INSTANCES: u64 = 1 << 4;
    pub const FUNCTIONS: u64 = 1 << 5;
    pub const VIRTUAL_CORE: u64 = 1 << 10;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    /// 2 is a gzip tar with an MD5 digest; 1 is a plain tar with SHA-256.
    pub package_version: u64,
    pub major_version: u64,
    pub minor_version: u64,
    /// The payload's digest as stored. Writing a package computes it anew.
    pub digest: [u8; 32],
    pub uuid: [u8; 16],
    pub name: String,
    pub features: u64,
    /// Physical cores in the logical NeuronCore.
    pub cores: u32,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[at + i])
}

impl Header {
    /// Whether `start`, the first bytes of a file, could be those of a NEFF, which has no magic
    /// number.
    pub fn is_plausible(start: &[u8]) -> bool {
        start.len() >= 16 && u64::from_le_bytes(field(start, HEADER_SIZE)) == HEADER_BYTES as u64
    }

    /// Splits a file into header and payload.
    pub(crate) fn parse(file: &[u8]) -> Result<(Header, &[u8]), Error> {
        ensure!(!file.is_empty(), "the file is empty");
        ensure!(
            !opentrn_tensors::is_lfs_pointer(file),
            "{}",
            opentrn_tensors::LFS_POINTER
        );
        ensure!(
            Header::is_plausible(file),
            "this is not a NEFF: it does not start with the 1024-byte NEFF header"
        );
        ensure!(
            file.len() >= HEADER_BYTES,
            "the file is truncated inside its header; copy it again"
        );
        let number = |at| u64::from_le_bytes(field(file, at));
        let name = file[NAME..NAME + NAME_BYTES]
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        let header = Header {
            package_version: number(PACKAGE_VERSION),
            major_version: number(MAJOR_VERSION),
            minor_version: number(MINOR_VERSION),
            digest: field(file, DIGEST),
            uuid: field(file, UUID),
            name: String::from_utf8_lossy(name).into_owned(),
            features: number(FEATURES),
            cores: u32::from_le_bytes(field(file, PHYSICAL_CORES)),
        };
        if !matches!(header.package_version, 1 | 2) {
            return Err(unsupported!(
                "NEFF package version {}",
                header.package_version
            ));
        }
        if header.major_version > 2 {
            return Err(unsupported!(
                "NEFF version {}.{}",
                header.major_version,
                header.minor_version
            ));
        }
        let payload = &file[HEADER_BYTES..];
        let size = number(PAYLOAD_SIZE);
        ensure!(
            size <= payload.len() as u64,
            "the file is truncated: its header announces {size} bytes of payload, and {} are \
             there; copy it again",
            payload.len()
        );
        Ok((header, &payload[..size as usize]))
    }

    pub(crate) fn encode(&self, payload_size: usize) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        let mut put = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
        put(PACKAGE_VERSION, &self.package_version.to_le_bytes());
        put(HEADER_SIZE, &(HEADER_BYTES as u64).to_le_bytes());
        put(PAYLOAD_SIZE, &(payload_size as u64).to_le_bytes());
        put(MAJOR_VERSION, &self.major_version.to_le_bytes());
        put(MINOR_VERSION, &self.minor_version.to_le_bytes());
        put(DIGEST, &self.digest);
        put(UUID, &self.uuid);
        put(
            NAME,
            &self.name.as_bytes()[..self.name.floor_char_boundary(NAME_BYTES - 1)],
        );
        put(FEATURES, &self.features.to_le_bytes());
        put(PHYSICAL_CORES, &self.cores.to_le_bytes());
        for one_logical_core in [LOGICAL_CORES, REQUESTED_CORES, CORES_PER_NODE] {
            put(one_logical_core, &[1]);
        }
        bytes
    }
}
