//! XLA's `HloModuleProtoWithConfig`, from which clients read an executable's shardings and layouts.

use opentrn_runtime::{Error, Fault};
use prost::Message;

use crate::program::RankProgram;

/// `PrimitiveType`s that have no layout.
const TUPLE: u32 = 13;
const TOKEN: u32 = 17;

#[derive(Message)]
pub struct ConfiguredProto {
    #[prost(bytes = "vec", tag = "1")]
    module: Vec<u8>,
    #[prost(message, required, tag = "2")]
    config: ConfigProto,
}

#[derive(Message)]
struct ConfigProto {
    #[prost(message, required, tag = "1")]
    signature: SignatureProto,
    #[prost(uint64, tag = "4")]
    replicas: u64,
    #[prost(uint64, tag = "5")]
    partitions: u64,
}

/// `HloModuleProto`, of which a configuration repeats one field.
#[derive(Message)]
struct ModuleProto {
    #[prost(message, required, tag = "4")]
    signature: SignatureProto,
}

#[derive(Message)]
struct SignatureProto {
    #[prost(message, repeated, tag = "1")]
    parameters: Vec<ShapeProto>,
    #[prost(message, required, tag = "2")]
    result: ShapeProto,
    #[prost(string, repeated, tag = "3")]
    parameter_names: Vec<String>,
}

#[derive(Message)]
struct ShapeProto {
    #[prost(uint32, tag = "2")]
    element: u32,
    #[prost(int64, repeated, tag = "3")]
    dims: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    parts: Vec<ShapeProto>,
    #[prost(message, optional, tag = "5")]
    layout: Option<LayoutProto>,
    #[prost(bool, repeated, tag = "6")]
    is_dynamic: Vec<bool>,
}

#[derive(Message)]
struct LayoutProto {
    #[prost(uint64, repeated, tag = "1")]
    minor_to_major: Vec<u64>,
}

impl ShapeProto {
    /// Our arrays are in C order, whatever the module says.
    fn set_c_order(&mut self) {
        self.parts.iter_mut().for_each(ShapeProto::set_c_order);
        self.layout = (![TUPLE, TOKEN].contains(&self.element)).then(|| LayoutProto {
            minor_to_major: (0..self.dims.len() as u64).rev().collect(),
        });
    }
}

fn malformed(error: prost::DecodeError) -> Error {
    Error::new(Fault::Input, format!("malformed HLO: {error}"))
}

impl ConfiguredProto {
    pub fn of(program: &RankProgram) -> Result<ConfiguredProto, Error> {
        let module = ModuleProto::decode(&*program.hlo).map_err(malformed)?;
        let mut signature = module.signature;
        let shapes = signature.parameters.iter_mut();
        (shapes.chain([&mut signature.result])).for_each(ShapeProto::set_c_order);
        Ok(ConfiguredProto {
            module: program.hlo.to_vec(),
            config: ConfigProto {
                signature,
                replicas: program.options.replicas() as u64,
                partitions: program.options.partitions() as u64,
            },
        })
    }

    /// The serialised `HloModuleProto` in one that is serialised.
    pub fn module_in(serialised: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(Self::decode(serialised).map_err(malformed)?.module)
    }
}
