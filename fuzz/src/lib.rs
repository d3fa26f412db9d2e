//! What the fuzz targets share.

pub mod members;
pub mod mutate;

use opentrn_neff::Neff;
use opentrn_tensors::Stored;
use opentrn_timing::Report;

/// A program may rightly ask for more memory than this, but it would only be slow.
pub fn is_small(neff: &Neff) -> bool {
    const MAX_BYTES: u64 = 16 << 20;
    let variables = neff.cores.iter().flat_map(|core| &core.variables);
    let tensors = neff.inputs.iter().chain(&neff.outputs);
    let sizes = variables.map(|variable| variable.size);
    let sizes = sizes.chain(tensors.map(|tensor| tensor.bytes() as u64));
    sizes.fold(0, u64::saturating_add) <= MAX_BYTES
}

/// A tensor that can be read has the bytes of its shape.
pub fn check_size(tensor: &Stored) {
    if let Ok(data) = tensor.data() {
        let elements = tensor
            .shape()
            .iter()
            .copied()
            .fold(1, usize::saturating_mul);
        assert_eq!(data.len(), elements * tensor.element_size());
    }
}

/// Every form of a report.
pub fn render(report: &Report) {
    let _ = (
        report.to_text(),
        report.to_json(),
        report.to_html(),
        report.to_ntff(),
    );
    report
        .write_perfetto(&mut std::io::sink())
        .expect("a sink takes everything");
}
