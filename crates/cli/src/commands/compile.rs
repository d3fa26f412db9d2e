use std::cell::RefCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use opentrn_isa::Chip;
use opentrn_runtime::{AutoCast, CompileOptions, Error, Fault, Loaded, Target};
use opentrn_tensors::atomic;

use super::save;
use crate::mistaken::{Kind, PROGRAMS, advise};
use crate::terminal;

/// Compiles HLO into a NEFF
#[derive(clap::Args)]
pub struct Compile {
    /// An HloModuleProto or HLO text; where jaxlib is installed, also StableHLO
    graph: PathBuf,
    /// The NEFF to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    flags: CompilerFlags,
    /// Write the program after each pass into this folder
    #[arg(long, value_name = "DIR")]
    dump_ir: Option<PathBuf>,
}

#[derive(Clone, clap::Args)]
pub struct CompilerFlags {
    /// The chip to compile for; inf2 is the same as trn1 [default: trn2]
    #[arg(long, value_name = "CHIP", ignore_case = true, value_parser = target_parser())]
    target: Option<Target>,
    /// Which fp32 work to do in bf16 [default: none]
    #[arg(long, value_name = "WHAT", ignore_case = true, value_parser = auto_cast_parser())]
    auto_cast: Option<AutoCast>,
}

fn target_parser() -> impl TypedValueParser<Value = Target> {
    let names = Chip::ALL.iter().map(|chip| PossibleValue::new(chip.name));
    let same_cores = Chip::ALL.iter().flat_map(|chip| chip.aliases).map(|&name| PossibleValue::new(name).hide(true));
    PossibleValuesParser::new(names.chain(same_cores)).try_map(|name| Target::from_name(&name).ok_or("no such chip"))
}

fn auto_cast_parser() -> impl TypedValueParser<Value = AutoCast> {
    PossibleValuesParser::new(AutoCast::ALL.iter().map(|it| it.name()))
        .try_map(|name| AutoCast::from_name(&name).ok_or("no such mode"))
}

impl CompilerFlags {
    fn compile(&self, hlo: &[u8], mut options: CompileOptions) -> Result<Vec<u8>, Error> {
        options.target = self.target.unwrap_or(options.target);
        options.auto_cast = self.auto_cast.unwrap_or(options.auto_cast);
        let compiled = opentrn_runtime::compile(&crate::stablehlo::as_hlo(hlo)?, &options)?;
        compiled.warnings.iter().for_each(|warning| terminal::say(&format!("warning: {warning}")));
        Ok(compiled.neff)
    }

    /// Opens a program of any kind, and compiles it if it is HLO.
    pub fn open(&self, path: &Path) -> Result<Loaded, Error> {
        let mut unused = self.target.is_some() || self.auto_cast.is_some();
        let loaded = Loaded::open_with(path, |hlo| {
            unused = false;
            self.compile(hlo, CompileOptions::default())
        });
        let loaded = loaded.map_err(|error| advise(error, path, PROGRAMS))?;
        if unused {
            let message = "--target and --auto-cast are for HLO, and this program is compiled already";
            return Err(Error::new(Fault::Input, message).in_file(path));
        }
        Ok(loaded)
    }
}

impl Compile {
    pub fn execute(self) -> Result<(), Error> {
        let hlo = opentrn_tensors::map(&self.graph)?;
        if opentrn_neff::Header::is_plausible(&hlo) {
            return Err(Error::new(Fault::Input, "this is a NEFF already; `opentrn run` runs it").in_file(&self.graph));
        }
        atomic::check_file(&self.output, &[&self.graph])?;

        // Each stage is written as it comes, so that those before a failure are there to read.
        let dumps = RefCell::new(Vec::new());
        let dump = |stage: &str, program: &dyn Display| {
            let name = format!("{}-{stage}", dumps.borrow().len());
            dumps.borrow_mut().push(self.dump(&name, program));
        };
        let mut options = CompileOptions::default();
        options.dump = self.dump_ir.is_some().then_some(&dump);
        let neff = self
            .flags
            .compile(&hlo, options)
            .map_err(|error| advise(error.in_file(&self.graph), &self.graph, &[Kind::Graph]))?;
        dumps.into_inner().into_iter().collect::<Result<(), _>>()?;
        save(&self.output, &neff, &[&self.graph])
    }

    fn dump(&self, name: &str, program: &dyn Display) -> Result<(), Error> {
        let Some(folder) = &self.dump_ir else { return Ok(()) };
        std::fs::create_dir_all(folder)
            .map_err(|error| Error::new(Fault::Input, format!("cannot make this folder: {error}")).in_file(folder))?;
        save(&folder.join(name), program.to_string().as_bytes(), &[&self.graph])
    }
}
