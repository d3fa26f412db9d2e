use std::cell::RefCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use opentrn_isa::Chip;
use opentrn_runtime::settings::{CompilerSettings, Settings};
use opentrn_runtime::{
    AutoCast, CompileOptions, Compiled, Content, Error, Fault, Loaded, Precompiled, Source, Target,
};
use opentrn_tensors::atomic;

use super::{as_paths, save};
use crate::mistaken::{Kind, PROGRAMS, advise};
use crate::terminal;

const COMPILED_ALREADY: &str =
    "--target, --auto-cast and --lnc are for HLO, and this program is compiled already";

/// Compiles HLO into a NEFF
#[derive(clap::Args)]
pub struct Compile {
    /// HLO in any form, a folder that holds it, or - for standard input; where jaxlib is installed,
    /// also StableHLO
    graph: PathBuf,
    /// The NEFF to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    flags: CompilerFlags,
    /// Refuse a graph that the vendor's compiler is known to reject or to compute otherwise
    #[arg(long)]
    strict: bool,
    /// Write a JSON report, with the time that the compiler expects on the chip
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write the program after each pass into this folder
    #[arg(long, value_name = "DIR")]
    dump_ir: Option<PathBuf>,
}

#[derive(Clone, clap::Args)]
pub struct CompilerFlags {
    /// The chip to compile for; inf2 is the same as trn1 [default: the environment's, or trn2]
    #[arg(long, value_name = "CHIP", ignore_case = true, value_parser = target_parser())]
    target: Option<Target>,
    /// Which fp32 work to do in bf16 [default: the environment's, or none]
    #[arg(long, value_name = "WHAT", ignore_case = true, value_parser = auto_cast_parser())]
    auto_cast: Option<AutoCast>,
    /// How many cores of a logical core share the graph, from trn2 on [default: the environment's, or 1]
    #[arg(long, value_name = "N", alias = "logical-nc-config", value_parser = lnc_parser())]
    lnc: Option<usize>,
}

pub(super) fn target_parser() -> impl TypedValueParser<Value = Target> {
    let names = Chip::ALL.iter().map(|chip| PossibleValue::new(chip.name));
    let same_cores = Chip::ALL
        .iter()
        .flat_map(|chip| chip.aliases)
        .map(|&name| PossibleValue::new(name).hide(true));
    PossibleValuesParser::new(names.chain(same_cores))
        .try_map(|name| Target::from_name(&name).ok_or("no such chip"))
}

fn auto_cast_parser() -> impl TypedValueParser<Value = AutoCast> {
    PossibleValuesParser::new(AutoCast::ALL.iter().map(|it| it.name()))
        .try_map(|name| AutoCast::from_name(&name).ok_or("no such mode"))
}

fn lnc_parser() -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(["1", "2"]).try_map(|count| count.parse::<usize>())
}

fn compile(hlo: &[u8], mut options: CompileOptions, strict: bool) -> Result<Compiled, Error> {
    options.strict = strict || Settings::from_environment()?.strict;
    let compiled = opentrn_runtime::compile(&crate::stablehlo::as_hlo(hlo)?, &options)?;
    for warning in warnings_of(&compiled) {
        terminal::say(&format!("warning: {warning}"));
    }
    Ok(compiled)
}

fn warnings_of(compiled: &Compiled) -> Vec<String> {
    [compiled.warnings.clone(), compiled.portability_warnings()].concat()
}

/// Within one version, fields are only ever added.
fn report_of(compiled: &Compiled, options: &CompileOptions) -> String {
    let report = serde_json::json!({
        "compile_report_version": 1,
        "chip": options.target.name(),
        "auto_cast": options.auto_cast.name(),
        "lnc": 1 + usize::from(options.two_cores),
        "cores": compiled.cores,
        "estimated_ns": compiled.estimated_ns,
        "warnings": warnings_of(compiled),
    });
    format!("{report:#}\n")
}

/// As `opentrn compile GRAPH --output OUTPUT`.
pub fn compile_file(graph: &Path, output: &Path, settings: CompilerSettings) -> Result<(), Error> {
    let flags = CompilerFlags {
        target: None,
        auto_cast: None,
        lnc: None,
    };
    Compile {
        graph: graph.into(),
        output: output.into(),
        flags,
        strict: false,
        report: None,
        dump_ir: None,
    }
    .under(settings)
}

impl CompilerFlags {
    fn are_given(&self) -> bool {
        self.target.is_some() || self.auto_cast.is_some() || self.lnc.is_some()
    }

    fn settings(&self) -> Result<CompilerSettings, Error> {
        CompilerSettings::new(self.target, self.auto_cast, self.lnc)
    }

    /// Opens a program of any kind, and compiles it if it is HLO.
    pub fn open(&self, path: &Path) -> Result<Loaded, Error> {
        self.open_strictly(path, false)
    }

    /// The same, for a command with `--strict`.
    pub fn open_strictly(&self, path: &Path, strict: bool) -> Result<Loaded, Error> {
        let mut unused = self.are_given();
        let loaded = Loaded::open_with(path, |hlo| {
            unused = false;
            compile(hlo, self.settings()?.options(), strict).map(|compiled| compiled.neff)
        });
        let loaded = loaded.map_err(|error| advise(error, path, PROGRAMS))?;
        if unused {
            return Err(Error::new(Fault::Input, COMPILED_ALREADY).in_file(path));
        }
        Ok(loaded)
    }
}

impl Compile {
    pub fn execute(self) -> Result<(), Error> {
        self.under(self.flags.settings()?)
    }

    fn under(&self, settings: CompilerSettings) -> Result<(), Error> {
        let Source {
            path,
            content,
            companions,
        } = Source::open_graph(&self.graph)?;
        let read = [vec![path.as_path()], as_paths(&companions)].concat();
        atomic::check_file(&self.output, &read)?;
        if let Some(report) = &self.report {
            atomic::check_file(report, &read)?;
            if atomic::is_same(report, &self.output) {
                let cause = "--output and --report need different names";
                return Err(Error::new(Fault::Input, cause).in_file(report));
            }
        }
        let hlo = match content {
            Content::Graph(hlo) | Content::Assembly(hlo) => hlo,
            Content::Neff(neff) => {
                return save(
                    &self.output,
                    &self.extract(&neff).map_err(|error| error.in_file(&path))?,
                    &[],
                );
            }
        };

        // Each stage is written as it comes, so that those before a failure are there to read.
        let dumps = RefCell::new(Vec::new());
        let dump = |stage: &str, program: &dyn Display| {
            let name = format!("{}-{stage}", dumps.borrow().len());
            dumps.borrow_mut().push(self.dump(&name, program, &path));
        };
        let mut options = settings.options();
        options.dump = self.dump_ir.is_some().then_some(&dump);
        let compiled = compile(&hlo, options, self.strict)
            .map_err(|error| advise(error.in_file(&path), &path, &[Kind::Graph]))?;
        dumps.into_inner().into_iter().collect::<Result<(), _>>()?;
        atomic::together(|| {
            if let Some(report) = &self.report {
                save(
                    report,
                    report_of(&compiled, &settings.options()).as_bytes(),
                    &read,
                )?;
            }
            save(&self.output, &compiled.neff, &read)
        })
    }

    /// Takes the NEFF out of a file that holds one.
    fn extract(&self, neff: &Precompiled) -> Result<Vec<u8>, Error> {
        if self.flags.are_given() {
            return Err(Error::new(Fault::Input, COMPILED_ALREADY));
        }
        if self.report.is_some() {
            let cause = "--report is for HLO, and this program is compiled already; use `profile`";
            return Err(Error::new(Fault::Input, cause));
        }
        let (file, warnings) = neff.extracted()?;
        warnings
            .iter()
            .for_each(|warning| terminal::say(&format!("warning: {warning}")));
        Ok(file)
    }

    fn dump(&self, name: &str, program: &dyn Display, graph: &Path) -> Result<(), Error> {
        let Some(folder) = &self.dump_ir else {
            return Ok(());
        };
        std::fs::create_dir_all(folder).map_err(|error| {
            Error::new(Fault::Input, format!("cannot make this folder: {error}")).in_file(folder)
        })?;
        save(&folder.join(name), program.to_string().as_bytes(), &[graph])
    }
}
