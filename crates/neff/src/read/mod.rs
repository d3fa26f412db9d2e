//! From a package's members to the typed model. Names are followed from one manifest to the next,
//! never assumed.

mod core;
mod dma;

use std::collections::HashMap;

use bytes::Bytes;
use opentrn_isa::Generation;
use serde::Deserialize;

use crate::error::{ensure, invalid, unsupported};
use crate::schema::{Graph, Info, Kelf, parse_json};
use crate::{DType, Error, Neff, Origin, Package, Provenance, Tensor, limits};

impl Neff {
    pub fn parse(file: &[u8]) -> Result<Neff, Error> {
        Neff::from_package(&Package::parse(file)?)
    }

    pub fn from_package(package: &Package) -> Result<Neff, Error> {
        let members = package
            .members
            .iter()
            .map(|member| (member.name.as_str(), &member.data))
            .collect();
        let root = Folder {
            members: &members,
            path: "",
        };
        let graph: Graph = root.json("neff.json")?;
        let kelf: Kelf = root.json(kelf_name(&graph)?)?;
        let target = Generation::from_name(&kelf.target)
            .ok_or_else(|| unsupported!("the chip {:?}", kelf.target))?;
        let (inputs, outputs) = signature(&graph).map_err(|error| error.within("neff.json"))?;
        ensure!(
            kelf.graphs.len() <= limits::MAX_CORES,
            "it has more cores than the limit of {}",
            limits::MAX_CORES
        );
        let tensors = TensorIndex {
            inputs: index_by_name(&inputs),
            outputs: index_by_name(&outputs),
        };
        let cores = kelf.graphs.iter().map(|graph| {
            let (path, name) = graph
                .definition
                .split_at(graph.definition.rfind('/').map_or(0, |slash| slash + 1));
            core::read(
                Folder {
                    members: &members,
                    path,
                },
                name,
                &tensors,
            )
        });
        let cores = cores.collect::<Result<_, _>>()?;
        let header = &package.header;
        let digest = &header.digest[..crate::package::digest_length(header.package_version)];
        let origin = Origin {
            name: header.name.clone(),
            compiler: root
                .json::<Info>("info.json")
                .unwrap_or_default()
                .tool_version,
            features: header.features,
            digest: hex::encode(digest),
            uuid: header.uuid,
            provenance: Provenance::of(package),
        };
        let neff = Neff {
            target,
            inputs,
            outputs,
            cores,
            origin,
        };
        neff.validate()?;
        Ok(neff)
    }
}

/// The members under one path.
#[derive(Clone, Copy)]
struct Folder<'a> {
    members: &'a HashMap<&'a str, &'a Bytes>,
    /// Empty, or ends in a slash.
    path: &'a str,
}

impl<'a> Folder<'a> {
    fn full_name(self, name: &str) -> String {
        format!("{}{name}", self.path)
    }

    fn bytes(self, name: &str) -> Result<&'a Bytes, Error> {
        let name = self.full_name(name);
        self.members
            .get(name.as_str())
            .copied()
            .ok_or_else(|| invalid!("member {name:?} is missing"))
    }

    fn json<T: Deserialize<'a>>(self, name: &str) -> Result<T, Error> {
        parse_json(&self.full_name(name), self.bytes(name)?)
    }
}

struct TensorIndex<'a> {
    inputs: HashMap<&'a str, usize>,
    outputs: HashMap<&'a str, usize>,
}

fn index_by_name(tensors: &[Tensor]) -> HashMap<&str, usize> {
    tensors
        .iter()
        .enumerate()
        .map(|(index, tensor)| (tensor.name.as_str(), index))
        .collect()
}

fn dtype(name: &str) -> Result<DType, Error> {
    DType::from_name(name).ok_or_else(|| unsupported!("the element type {name:?}"))
}

fn kelf_name(graph: &Graph) -> Result<&str, Error> {
    let mut names = graph
        .nodes
        .iter()
        .filter_map(|node| node.attrs.as_ref()?.kelf.as_deref());
    let name = names
        .next()
        .ok_or_else(|| invalid!("neff.json names no program"))?;
    if graph.nodes.len() > graph.arg_nodes.len() + 1 {
        return Err(unsupported!(
            "a graph of several operators, as the first Inferentia has,"
        ));
    }
    Ok(name)
}

fn signature(graph: &Graph) -> Result<(Vec<Tensor>, Vec<Tensor>), Error> {
    let dtypes = graph.attrs.dltype.1.as_deref();
    let shapes = graph.attrs.shape.1.as_deref();
    let mut inputs = Vec::new();
    let mut outputs = Vec::<Tensor>::new();
    let mut output_index = HashMap::new();
    for (n, node) in graph.nodes.iter().enumerate() {
        let is_program = node
            .attrs
            .as_ref()
            .is_some_and(|attrs| attrs.kelf.is_some());
        let own_name = if is_program {
            &[]
        } else {
            std::slice::from_ref(&node.name)
        };
        for (position, name) in node
            .output_names
            .as_deref()
            .unwrap_or(own_name)
            .iter()
            .enumerate()
        {
            let row = graph
                .node_row_ptr
                .get(n)
                .and_then(|first| first.checked_add(position));
            let entry = row.and_then(|row| Some((dtypes?.get(row)?, shapes?.get(row)?)));
            let (type_name, shape) =
                entry.ok_or_else(|| invalid!("tensor {name:?} has no type or shape"))?;
            let tensor = Tensor::new(name, dtype(type_name)?, shape.clone().unwrap_or_default());
            if !is_program {
                inputs.push(tensor);
            } else if *output_index.entry(name).or_insert(outputs.len()) == outputs.len() {
                // Some compilers list every output twice.
                outputs.push(tensor);
            }
        }
    }
    let signatures = graph
        .metadata
        .as_ref()
        .and_then(|metadata| metadata.signatures.as_ref());
    let declared = signatures.and_then(|signatures| signatures.get("default")?.inputs.as_ref());
    for (index, input) in inputs.iter().enumerate() {
        for name in declared
            .and_then(|declared| declared.get(&input.name)?.must_alias.as_ref())
            .into_iter()
            .flatten()
        {
            let output = output_index
                .get(name)
                .ok_or_else(|| invalid!("the aliased output {name:?} does not exist"))?;
            let earlier = outputs[*output].alias.replace(index);
            ensure!(
                earlier.is_none_or(|earlier| earlier == index),
                "output {name:?} aliases two inputs"
            );
        }
    }
    Ok((inputs, outputs))
}
