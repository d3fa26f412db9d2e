//! Rewrites a module into the core operations and types that the tiler takes.

use opentrn_hlo::{Module, Result};

use crate::Options;

pub struct Legalized {
    pub module: Module,
    pub warnings: Vec<String>,
}

pub fn legalize(module: &Module, _options: &Options) -> Result<Legalized> {
    Ok(Legalized { module: module.clone(), warnings: Vec::new() })
}
