//! Builds a library of operators from C, with Debian's Xtensa GCC and picolibc.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use opentrn_tensors::draft::Draft;

use crate::image::check_core_count;
use crate::{Kernels, Library, Refusal};

pub const HEADER: &str = include_str!("../guest/opentrn.h");
const FILES: [(&str, &str); 7] = [
    ("opentrn.h", HEADER),
    ("operator.ld", include_str!("../guest/operator.ld")),
    ("kernels.ld", include_str!("../guest/kernels.ld")),
    ("kernels.inc", include_str!("../guest/kernels.inc")),
    ("runtime.c", include_str!("../guest/runtime.c")),
    ("arithmetic.c", include_str!("../guest/arithmetic.c")),
    ("float.inc", include_str!("../guest/float.inc")),
];

const COMPILER: &str = "xtensa-lx106-elf-gcc";
const DEBIAN_SPECS: &str = "/usr/lib/xtensa-lx106-elf/picolibc.specs";
const INSTALL: &str = "install Debian's gcc-xtensa-lx106 and picolibc-xtensa-lx106-elf";
const FLAGS: [&str; 8] = [
    "--picolibc-buildtype=release",
    "-O2",
    "-mlongcalls",
    "-mtext-section-literals",
    "-ffunction-sections",
    "-fno-exceptions",
    "-nostartfiles",
    "-Wl,--strip-debug",
];

pub struct Built {
    pub elf: Vec<u8>,
    pub library: Library,
    /// The compiler's warnings.
    pub messages: String,
}

/// `flags` go to the compiler after ours. Without a `compiler` it is Debian's.
pub fn build(
    compiler: Option<&Path>,
    sources: &[PathBuf],
    flags: &[OsString],
    cores: u32,
    for_trn3: bool,
) -> Result<Built, Refusal> {
    check_core_count(cores).map_err(|_| {
        Refusal::invalid(format_args!("a library is for 1 or 8 cores, not {cores}"))
    })?;
    let failed = |cause| {
        Refusal::invalid(format_args!(
            "the temporary folder for the build cannot be used: {cause}"
        ))
    };
    let folder = Draft::folder(&std::env::temp_dir(), 0o700).map_err(failed)?;
    let ours = |name: &str| folder.path().join(name);
    FILES
        .iter()
        .try_for_each(|(name, text)| std::fs::write(ours(name), text))
        .map_err(failed)?;

    let compiler = compiler.unwrap_or(Path::new(COMPILER));
    let mut command = Command::new(compiler);
    let specs = if compiler == Path::new(COMPILER) && Path::new(DEBIAN_SPECS).exists() {
        DEBIAN_SPECS
    } else {
        "picolibc.specs"
    };
    command
        .arg(format!("--specs={specs}"))
        .args(FLAGS)
        .arg("-I")
        .arg(folder.path())
        .arg("-T")
        .arg(ours(if for_trn3 {
            "kernels.ld"
        } else {
            "operator.ld"
        }));
    if for_trn3 {
        command.args(["-DOPENTRN_TRN3", "-Wl,--emit-relocs"]);
    }
    command
        .arg(format!("-Wl,--defsym=opentrn_cores={cores}"))
        .args([ours("runtime.c"), ours("arithmetic.c")]);
    for source in sources {
        std::fs::File::open(source)
            .map_err(|cause| Refusal::invalid(format_args!("{}: {cause}", source.display())))?;
        // So that a name which starts with `-` or `@` is not taken for options.
        command.arg(Path::new(".").join(source));
    }
    command.args(flags).arg("-o").arg(ours("library.elf"));
    let done = command.stdin(Stdio::null()).output().map_err(|cause| {
        Refusal::unsupported(format_args!(
            "{} cannot be run ({cause}); {INSTALL}",
            compiler.display()
        ))
    })?;
    let messages = String::from_utf8_lossy(&done.stderr).trim_end().to_owned();
    if !done.status.success() {
        return Err(match messages.contains("cannot read spec file") {
            true => Refusal::unsupported(format_args!("the compiler has no picolibc; {INSTALL}")),
            false => Refusal::invalid(format_args!("the compiler failed:\n{messages}")),
        });
    }
    let refused = |why| Refusal::invalid(format_args!("the library is refused: {why}"));
    let mut elf = std::fs::read(ours("library.elf")).map_err(failed)?;
    if for_trn3 {
        elf = Kernels::from_linked(&elf).map_err(refused)?.to_bytes();
    }
    let library = Library::load(&elf).map_err(refused)?;
    Ok(Built {
        elf,
        library,
        messages,
    })
}
