//! StableHLO as input.

use std::borrow::Cow;

use opentrn_runtime::Error;
use opentrn_runtime::framework::stablehlo::convert;

const CONVERTER: &str = include_str!("../../../python/opentrn/_stablehlo.py");

/// HLO is given back as it is.
pub fn as_hlo(graph: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    match opentrn_runtime::is_mlir(graph) {
        true => convert(&["-c".as_ref(), CONVERTER.as_ref()], graph).map(Cow::Owned),
        false => Ok(graph.into()),
    }
}
