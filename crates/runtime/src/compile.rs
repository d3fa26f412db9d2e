//! From HLO to a NEFF.

use std::fmt::Display;
use std::num::NonZeroU16;

use opentrn_isa::Chip;

use crate::logical_core::TWO_CORES_MARK;
use crate::portability::Notice;
use crate::settings::Downcasts;
use crate::{AutoCast, Error, Fault, Target};

/// Is given a file name for each stage, and the program after it.
type Dump<'a> = &'a dyn Fn(&str, &dyn Display);

/// How to compile. Start from the default, and set what differs.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct CompileOptions<'a> {
    /// trn2 unless set.
    pub target: Target,
    /// Nothing unless set.
    pub auto_cast: AutoCast,
    /// How many replicas and partitions there are, in place of what the text says. A proto does not
    /// say.
    pub grid: Option<[NonZeroU16; 2]>,
    /// Refuses a graph that the vendor's compiler is known to reject or to compute otherwise.
    pub strict: bool,
    /// From `--implicit-integer-downcast`; no stability promise.
    #[doc(hidden)]
    pub downcasts: Downcasts,
    /// As `--lnc 2`: the graph is split between the two cores of a logical core, if it gains by
    /// that, and only such a logical core may load the NEFF. trn1 has none, and ignores this.
    pub two_cores: bool,
    /// From `--internal-split-seed`; no stability promise.
    #[doc(hidden)]
    pub split_seed: Option<u64>,
    /// The program takes and gives a framework's arrays: they are in C order whatever the graph
    /// says, and each donor is paired with a result. No stability promise.
    #[doc(hidden)]
    pub on_arrays: bool,
    /// For `--dump-ir`; no stability promise.
    #[doc(hidden)]
    pub dump: Option<Dump<'a>>,
}

impl Default for CompileOptions<'_> {
    fn default() -> Self {
        CompileOptions {
            target: Target::Trn2,
            auto_cast: AutoCast::None,
            downcasts: Downcasts::default(),
            two_cores: false,
            split_seed: None,
            on_arrays: false,
            grid: None,
            strict: false,
            dump: None,
        }
    }
}

/// What [`compile`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// The file's contents, which [`Model::from_bytes`](crate::Model::from_bytes) loads.
    pub neff: Vec<u8>,
    /// Where the program is less exact than its graph.
    pub warnings: Vec<String>,
    /// How long the compiler expects a run to take on the chip, with each loop's body counted once.
    pub estimated_ns: u64,
    /// How many physical cores the program takes.
    pub cores: usize,
    #[doc(hidden)]
    pub notices: Vec<Notice>,
    /// Whether it also depends on files that the graph names.
    pub(crate) has_read_files: bool,
}

impl Compiled {
    /// Where the vendor's compiler is known to reject the graph or to compute it otherwise.
    pub fn portability_warnings(&self) -> Vec<String> {
        self.notices.iter().map(Notice::to_string).collect()
    }
}

/// Follows the compiler's name and version in a NEFF.
const AUTO_CAST_MARK: &str = " auto-cast=";

/// Compiles an `HloModuleProto` or HLO text. The same input and options always give the same bytes.
pub fn compile(hlo: &[u8], options: &CompileOptions) -> Result<Compiled, Error> {
    let chip = Chip::of(options.target);
    let mut show = |stage: &str, program: &dyn Display| {
        options.dump.iter().for_each(|dump| dump(stage, program))
    };
    let lowering = opentrn_lower::Options {
        auto_cast: options.auto_cast,
        two_cores: options.two_cores && chip.max_cores > 1,
        split_seed: options.split_seed,
        ..Default::default()
    };
    let mut module = opentrn_hlo::read(hlo)?;
    module.grid = options
        .grid
        .map(|grid| grid.map(|count| count.get().into()))
        .or(module.grid);
    if module
        .grid
        .is_some_and(|[replicas, partitions]| replicas * partitions > opentrn_hlo::limits::REPLICAS)
    {
        return Err(Error::new(
            Fault::Unsupported,
            format!("more than {} ranks", opentrn_hlo::limits::REPLICAS),
        ));
    }
    if options.on_arrays {
        crate::framework::fit_to_arrays(&mut module);
    }
    options.downcasts.check(&module)?;
    let lowered = opentrn_lower::lower(&module, chip, &lowering, &mut show)?;
    let has_read_files = opentrn_lower::legalize::reads_files(&module);
    drop(module);
    if options.strict && !lowered.portability.is_empty() {
        let reasons: Vec<_> = lowered.portability.iter().map(Notice::to_string).collect();
        return Err(Error::new(
            Fault::Unsupported,
            format!("strict mode refuses what is {}", reasons.join("\nand ")),
        ));
    }

    let mut show_kernel =
        |pass: &str, kernel: &opentrn_backend::ir::Kernel| show(&format!("{pass}.kernel"), kernel);
    let show_kernel = options
        .dump
        .map(|_| &mut show_kernel as opentrn_backend::Show);
    let backend_options = opentrn_backend::Options {
        show: show_kernel,
        estimate: true,
        ..Default::default()
    };
    let mut compiled =
        opentrn_backend::compile_with(&lowered.module, backend_options).map_err(backend_error)?;
    drop(lowered.module);
    compiled.neff.origin.compiler += &format!("{AUTO_CAST_MARK}{}", options.auto_cast.name());
    if lowering.two_cores {
        compiled.neff.origin.compiler += &format!(" {TWO_CORES_MARK}");
    }
    Ok(Compiled {
        neff: compiled.to_bytes().map_err(backend_error)?,
        warnings: lowered.warnings,
        estimated_ns: compiled.estimated_ns.unwrap_or(0),
        cores: compiled.neff.cores.len(),
        notices: lowered.portability,
        has_read_files,
    })
}

/// `None` for a NEFF that was not compiled from HLO by opentrn.
pub fn auto_cast_of(compiler: &str) -> Option<&str> {
    compiler.split_once(AUTO_CAST_MARK)?.1.split(' ').next()
}

fn backend_error(error: opentrn_backend::Error) -> Error {
    match error {
        opentrn_backend::Error::Invalid(why) => opentrn_lower::our_fault("tile", why).into(),
        other => Error::new(Fault::Unsupported, other),
    }
}

#[doc(hidden)]
impl From<opentrn_hlo::Error> for Error {
    fn from(error: opentrn_hlo::Error) -> Error {
        let fault = match error.fault {
            opentrn_hlo::Fault::Malformed => Fault::Input,
            opentrn_hlo::Fault::Unsupported => Fault::Unsupported,
            opentrn_hlo::Fault::Internal => Fault::Internal,
        };
        Error::new(fault, error)
    }
}
