//! Comparing every output, and finding how much rounding may explain of those that are off.

use opentrn_hlo::{Literal, Module};
use opentrn_runtime::{Error, Tensors};

use crate::compare::{Comparison, Errors};
use crate::flow::Flow;
use crate::precision::Precision;
use crate::{Output, ports};

/// The roundings of fewer elements than this may cancel by chance, so their drift is measured
/// again. The number is a guess.
const FEW_ELEMENTS: usize = 64;
/// How often in all. A guess.
const MEASUREMENTS: u32 = 3;

/// `actual`, `expected` and `graphs` are by rank. Empty outputs are left out.
pub fn compare(
    actual: Vec<Tensors>,
    expected: &[Vec<Literal>],
    graphs: &[(&Module, &[Literal])],
    precision: &Precision,
) -> Result<Vec<Output>, Error> {
    let mut outputs = Vec::new();
    for (rank, actual) in actual.into_iter().enumerate() {
        let flow = Flow::of(graphs[rank].0);
        let ports = graphs[rank].0.outputs();
        let actual = ports::literals(&ports, &actual);
        for (position, port) in ports
            .iter()
            .enumerate()
            .filter(|(_, port)| port.shape.count() > 0)
        {
            let is_constant = flow.nodes[flow.outputs[position]].is_constant;
            let mut comparison = Comparison::new(
                &port.name,
                &actual[position],
                &expected[rank][position],
                is_constant,
            );
            comparison.allow(
                precision.limits(port.shape.element, Errors::default()),
                precision.is_given(),
            );
            outputs.push((position, Output { rank, comparison }));
        }
    }

    for round in (0..MEASUREMENTS).filter(|_| !precision.is_given()) {
        let is_open = |(position, Output { rank, comparison }): &&mut (usize, Output)| {
            let is_few = expected[*rank][*position].shape().count() < FEW_ELEMENTS;
            !comparison.matches && comparison.error.is_finite() && (round == 0 || is_few)
        };
        let open = Vec::from_iter(outputs.iter_mut().filter(is_open));
        if open.is_empty() {
            break;
        }
        let coarse = precision.evaluate_coarsely(graphs, round)?;
        for (position, Output { rank, comparison }) in open {
            let expected = &expected[*rank][*position];
            let drift = comparison.drift(&coarse[*rank][*position], expected);
            comparison.allow(precision.limits(expected.shape().element, drift), false);
        }
    }
    Ok(outputs.into_iter().map(|(_, output)| output).collect())
}
