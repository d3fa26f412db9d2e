//! Opening the NEFF and the graph that `verify` compares.

use std::path::{Path, PathBuf};

use opentrn_hlo::Module;
use opentrn_neff::Neff;
use opentrn_runtime::{Content, Error, Fault, Source};

use crate::mistaken::{Kind, advise};
use crate::stablehlo;

pub struct Sides {
    /// It takes its weights as inputs, as the graph does, even where they were stored with it.
    pub neff: Neff,
    /// Where `hlo` was read from.
    pub graph: PathBuf,
    pub hlo: Vec<u8>,
    pub module: Module,
}

impl Sides {
    /// Without a `graph`, the one beside the NEFF is taken.
    pub fn open(program: &Path, graph: Option<&Path>) -> Result<Sides, Error> {
        let source = Source::open(program)?;
        let neff = match &source.content {
            Content::Neff(neff) => neff.without_weights(),
            _ => Err(Error::new(Fault::Input, "this is not a NEFF")),
        };
        let neff =
            neff.map_err(|error| advise(error.in_file(&source.path), &source.path, &[Kind::Neff]))?;

        let unknown = || {
            Error::new(
                Fault::Input,
                "cannot tell which graph it was compiled from; name it with --hlo",
            )
        };
        let graph = graph.map(Path::to_owned).or_else(|| source.graph_beside());
        let Source { path, content, .. } =
            Source::open_graph(&graph.ok_or_else(|| unknown().in_file(&source.path))?)?;
        let of_graph = |error: Error| advise(error.in_file(&path), &path, &[Kind::Graph]);
        let Content::Graph(file) = content else {
            return Err(of_graph(Error::new(
                Fault::Input,
                "this holds a NEFF, not the graph that it was compiled from",
            )));
        };
        let hlo = stablehlo::as_hlo(&file).map_err(of_graph)?.into_owned();
        let module = opentrn_hlo::read(&hlo).map_err(|error| of_graph(error.into()))?;
        // `torch_neuronx.trace` lists here the parameters that the compiler is to make constants
        // of.
        if path.with_file_name("metadata.json").is_file()
            && neff.inputs.len() < module.inputs().len()
        {
            let why = "not supported: the weights that metadata.json lists are built into the \
                NEFF; trace the model with inline_weights_to_neff=False";
            return Err(Error::new(Fault::Unsupported, why).in_file(&path));
        }
        Ok(Sides {
            neff,
            graph: path,
            hlo,
            module,
        })
    }
}
