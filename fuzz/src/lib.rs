//! What the fuzz targets share.

pub mod members;
pub mod mutate;

use opentrn_timing::Report;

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
