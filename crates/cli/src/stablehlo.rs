//! StableHLO as input.

use std::borrow::Cow;

use opentrn_runtime::Error;
use opentrn_runtime::framework::stablehlo::{convert, in_file};

const CONVERTER: &str = include_str!("../../../python/opentrn/_stablehlo.py");

/// HLO is given back as it is.
pub fn as_hlo(graph: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    match in_file(graph) {
        Some(module) => convert(&["-c".as_ref(), CONVERTER.as_ref()], &module).map(Cow::Owned),
        None => Ok(graph.into()),
    }
}
