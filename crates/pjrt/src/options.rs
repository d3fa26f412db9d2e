//! What a client asks of a compile: the parts of XLA's `CompileOptionsProto` that we act on.

use std::collections::HashSet;
use std::num::NonZeroU16;

use opentrn_runtime::{Error, Fault};
use prost::Message;
use serde_json::json;

/// The cores of eight of the largest instances. Each device of an execution takes a thread.
pub const MOST_DEVICES: usize = 1024;
/// Starts a serialised executable. The length of the options follows, then they, then the module.
const MAGIC: &[u8] = b"opentrn executable 2\n";
/// Starts one of release 0.1, which chose otherwise where a sharding was left open.
const FIRST_MAGIC: &[u8] = b"opentrn executable 1\n";

#[derive(Message)]
struct CompileOptionsProto {
    #[prost(message, required, tag = "3")]
    build: BuildOptionsProto,
}

#[derive(Message)]
struct BuildOptionsProto {
    #[prost(int64, tag = "4")]
    replicas: i64,
    #[prost(int64, tag = "5")]
    partitions: i64,
    #[prost(bool, tag = "6")]
    uses_spmd: bool,
    #[prost(bool, tag = "7")]
    uses_auto_sharding: bool,
    #[prost(message, optional, tag = "9")]
    assignment: Option<AssignmentProto>,
    #[prost(bool, repeated, tag = "12")]
    open_results: Vec<bool>,
    #[prost(bool, repeated, tag = "18")]
    open_parameters: Vec<bool>,
    #[prost(bool, tag = "19")]
    uses_shardy: bool,
}

#[derive(Message)]
struct AssignmentProto {
    #[prost(int32, tag = "1")]
    replicas: i32,
    #[prost(int32, tag = "2")]
    partitions: i32,
    #[prost(message, repeated, tag = "3")]
    by_partition: Vec<ReplicasProto>,
}

#[derive(Message)]
struct ReplicasProto {
    #[prost(int64, repeated, tag = "1")]
    devices: Vec<i64>,
}

#[derive(Debug, PartialEq)]
pub struct Options {
    /// How many replicas and partitions there are.
    pub grid: [NonZeroU16; 2],
    /// Each rank's device, all different. Rank `replica * partitions + partition` runs that
    /// partition of that replica.
    pub devices: Vec<usize>,
    /// Whether the module is on whole arrays, and must still be partitioned.
    pub uses_spmd: bool,
    uses_shardy: bool,
    open_parameters: Vec<bool>,
    open_results: Vec<bool>,
    is_first_format: bool,
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::new(Fault::Input, format!("bad compile options: {cause}"))
}

impl Options {
    pub fn decode(serialised: &[u8]) -> Result<Options, Error> {
        let build = CompileOptionsProto::decode(serialised)
            .map_err(malformed)?
            .build;
        if build.uses_auto_sharding {
            return Err(crate::unsupported("XLA's search for shardings"));
        }
        // A count that is left out reads as 0.
        let [replicas, partitions] =
            [build.replicas, build.partitions].map(|count| if count == 0 { 1 } else { count });
        let count = |count: i64| u16::try_from(count).ok().and_then(NonZeroU16::new);
        let ranks = replicas.saturating_mul(partitions);
        let grid = (count(replicas).zip(count(partitions)))
            .filter(|_| ranks <= MOST_DEVICES as i64)
            .ok_or_else(|| {
                malformed(format!(
                    "{replicas} replicas of {partitions} partitions are not 1 to {MOST_DEVICES} \
                     devices"
                ))
            })?;
        let devices = match build.assignment {
            Some(assignment) => assignment.by_rank(replicas as usize, partitions as usize)?,
            None => (0..ranks as usize).collect(),
        };
        Ok(Options {
            grid: grid.into(),
            devices,
            uses_spmd: build.uses_spmd,
            uses_shardy: build.uses_shardy,
            open_parameters: build.open_parameters,
            open_results: build.open_results,
            is_first_format: false,
        })
    }

    pub fn replicas(&self) -> usize {
        self.grid[0].get().into()
    }

    pub fn partitions(&self) -> usize {
        self.grid[1].get().into()
    }

    /// A serialised `DeviceAssignmentProto`.
    pub fn assignment(&self) -> Vec<u8> {
        let of_partition = |partition: usize| {
            let devices = self.devices[partition..].iter().step_by(self.partitions());
            ReplicasProto {
                devices: devices.map(|&id| id as i64).collect(),
            }
        };
        let assignment = AssignmentProto {
            replicas: self.replicas() as i32,
            partitions: self.partitions() as i32,
            by_partition: (0..self.partitions()).map(of_partition).collect(),
        };
        assignment.encode_to_vec()
    }

    /// The fields of `Partitioning` in `python/opentrn/_stablehlo.py`, as JSON.
    pub fn partitioning(&self, is_hlo: bool) -> String {
        let fields = json!({
            "is_hlo": is_hlo,
            "replicas": self.replicas(),
            "partitions": if self.uses_spmd { self.partitions() } else { 1 },
            "uses_shardy": self.uses_shardy,
            "open_parameters": self.open_parameters,
            "open_results": self.open_results,
            "is_first_format": self.is_first_format,
        });
        fields.to_string()
    }
}

impl AssignmentProto {
    fn by_rank(&self, replicas: usize, partitions: usize) -> Result<Vec<usize>, Error> {
        let is_whole = |each: &ReplicasProto| each.devices.len() == replicas;
        if self.by_partition.len() != partitions || !self.by_partition.iter().all(is_whole) {
            return Err(malformed(format!(
                "the devices are not those of {replicas} replicas of {partitions} partitions"
            )));
        }
        let mut seen = HashSet::new();
        let device = |rank: usize| {
            let id = self.by_partition[rank % partitions].devices[rank / partitions];
            usize::try_from(id)
                .ok()
                .filter(|&id| seen.insert(id))
                .ok_or_else(|| malformed(format!("device {id} is negative, or named twice")))
        };
        (0..replicas * partitions).map(device).collect()
    }
}

/// All that an executable was compiled from, and all that is saved of it, so that any release can
/// load it. The compile cache makes that quick.
pub struct Source<'a> {
    /// A serialised `CompileOptionsProto`.
    pub options: &'a [u8],
    /// StableHLO or HLO.
    pub module: &'a [u8],
    is_first_format: bool,
}

impl<'a> Source<'a> {
    pub fn new(options: &'a [u8], module: &'a [u8]) -> Source<'a> {
        Source {
            options,
            module,
            is_first_format: false,
        }
    }

    pub fn decode_options(&self) -> Result<Options, Error> {
        let mut options = Options::decode(self.options)?;
        // JAX saved the shardings that were chosen then, and reads each device's arrays by them.
        if self.is_first_format {
            options.is_first_format = true;
            options.open_parameters.clear();
            options.open_results.clear();
        }
        Ok(options)
    }

    pub fn serialise(&self) -> Vec<u8> {
        let magic = if self.is_first_format {
            FIRST_MAGIC
        } else {
            MAGIC
        };
        let length = (self.options.len() as u64).to_le_bytes();
        [magic, &length, self.options, self.module].concat()
    }

    pub fn deserialise(serialised: &'a [u8]) -> Result<Source<'a>, Error> {
        let (options, module) = (serialised.strip_prefix(MAGIC))
            .or(serialised.strip_prefix(FIRST_MAGIC))
            .and_then(<[u8]>::split_first_chunk)
            .and_then(|(length, rest)| rest.split_at_checked(u64::from_le_bytes(*length) as usize))
            .ok_or_else(|| Error::new(Fault::Input, "opentrn did not serialise this executable"))?;
        Ok(Source {
            options,
            module,
            is_first_format: serialised.starts_with(FIRST_MAGIC),
        })
    }
}
