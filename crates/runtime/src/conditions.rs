//! The conditions that the vendor's runtime settings put on an execution, before it and after it.

use opentrn_sim::Summary;

use crate::{Error, Findings, Model, Options, check_logical_core_size, refuse_nan};

impl Model {
    pub(crate) fn emulate(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        settings: &opentrn_sim::Options,
        options: &Options,
        findings: &mut Option<Findings>,
    ) -> Result<Summary, Error> {
        if let Some(size) = options.logical_core_size {
            check_logical_core_size(&self.neff, size)?;
        }
        let summary = self.emulate_guarded(inputs, outputs, settings, options, findings)?;
        if options.fail_on_nan {
            self.outputs()
                .iter()
                .zip(outputs)
                .try_for_each(|(spec, data)| refuse_nan(spec, data))?;
        }
        Ok(summary)
    }
}
