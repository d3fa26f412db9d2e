//! The folder that stands in for the vendor's SDK, and the settings that make programs use it.
//!
//! It holds `bin/neuronx-cc`, `bin/neuron-profile`, `lib/libnrt.so.1`, `include/nrt` and `python`.
//! The wheel installs it. In a checkout it is made of links, beside the command, so that
//! `cargo build` is the only step and edits to Python take effect at once.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use opentrn_runtime::{Error, Fault};

use crate::linux::{LOADER_PATH, NRT, NRT_SONAME, PJRT, PYTHON_BUILT, PYTHON_MODULE};
use crate::terminal;

/// From the folder of the installed command. `python/packaging/backend.py` puts it there.
const INSTALLED: &str = "lib/opentrn";

/// What `cargo build` makes beside the command, and `cargo run` does not.
const LIBRARIES: [&str; 3] = [NRT, PJRT, PYTHON_BUILT];
const ALONE: &str = "`exec` and `env` need libnrt and the Python modules, and this is the command alone, as `cargo \
    install` leaves it. Every other command works.\n  To get them, activate a Python virtual environment and run `pip \
    install .` in a checkout of opentrn, or `pip install git+URL`. Then use that environment's `opentrn`.";

/// What makes frameworks use the emulator, unless the user has said otherwise.
const DEFAULTS: [(&str, &str); 4] = [
    // The first is JAX's default.
    ("JAX_PLATFORMS", "neuron,cpu"),
    ("PJRT_DEVICE", "NEURON"),
    // Or else `torch_xla` may ask a cloud's metadata service whether this machine has a TPU.
    ("TPU_SKIP_MDS_QUERY", "1"),
    ("NO_GCE_CHECK", "true"),
];

pub struct Sdk {
    root: PathBuf,
}

impl Sdk {
    pub fn find() -> Result<Sdk, Error> {
        let failed = |cause: io::Error| {
            Error::new(
                Fault::Input,
                format!("cannot set up the SDK's stand-ins: {cause}"),
            )
        };
        let command = env::current_exe().map_err(failed)?;
        let installed = command
            .ancestors()
            .nth(2)
            .map(|prefix| prefix.join(INSTALLED));
        if let Some(root) = installed.filter(|root| root.join("lib").join(NRT_SONAME).exists()) {
            // A wheel cannot hold a link, so it has a linker script here, which serves `-lnrt` but
            // not `dlopen`. Where the folder cannot be written, that stays.
            let _ = link(&root.join("lib").join(NRT), Path::new(NRT_SONAME));
            return Ok(Sdk { root });
        }
        let built_from = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
        let checkout = command
            .ancestors()
            .chain(built_from)
            .find(|folder| folder.join("python/shims").is_dir());
        match checkout.filter(|_| command.with_file_name("deps").is_dir()) {
            Some(checkout) => link_checkout(checkout, &command)
                .map(|root| Sdk { root })
                .map_err(failed),
            None => Err(Error::new(Fault::Input, ALONE).in_file(&command)),
        }
    }

    /// Each variable's new value, with our folder ahead of what the search paths hold now.
    pub fn settings(&self) -> Result<Vec<(&'static str, OsString)>, Error> {
        let searched = [
            ("PATH", "bin"),
            (LOADER_PATH, "lib"),
            ("LIBRARY_PATH", "lib"),
            ("CPATH", "include"),
            ("PYTHONPATH", "python"),
        ];
        let mut settings = vec![("NEURON_ROOT", self.root.clone().into())];
        for (name, folder) in searched {
            let ours = self.root.join(folder);
            // An empty entry would stand for the working directory.
            let present = env::var_os(name).filter(|value| !value.is_empty());
            let others = present
                .iter()
                .flat_map(env::split_paths)
                .filter(|path| *path != ours);
            let joined = env::join_paths([ours.clone()].into_iter().chain(others)).map_err(|_| {
                let message = "a search path cannot hold a folder with ':' in its name; install opentrn \
                     elsewhere";
                Error::new(Fault::Input, message).in_file(&self.root)
            });
            settings.push((name, joined?));
        }
        let unset = DEFAULTS
            .iter()
            .filter(|(name, _)| env::var_os(name).is_none());
        settings.extend(unset.map(|&(name, value)| (name, value.into())));
        Ok(settings)
    }
}

fn link_checkout(checkout: &Path, command: &Path) -> io::Result<PathBuf> {
    let root = command.with_file_name("sdk");
    for (folder, name, built) in [
        ("bin", "neuronx-cc", "opentrn"),
        ("bin", "neuron-profile", "opentrn"),
        ("lib", NRT, NRT),
        ("lib", NRT_SONAME, NRT),
        ("python/opentrn", PJRT, PJRT),
        ("python/opentrn", PYTHON_MODULE, PYTHON_BUILT),
    ] {
        link(
            &root.join(folder).join(name),
            &command.with_file_name(built),
        )?;
    }
    if let Some(missing) = LIBRARIES
        .iter()
        .find(|name| !command.with_file_name(name).exists())
    {
        let flag = if command
            .parent()
            .is_some_and(|folder| folder.ends_with("release"))
        {
            " --release"
        } else {
            ""
        };
        terminal::say(&format!(
            "warning: {missing} is not built; run `cargo build{flag}` in {}",
            checkout.display()
        ));
    }
    link(&root.join("include"), &checkout.join("include"))?;
    for (folder, source) in [
        ("python", "python/shims"),
        ("python/opentrn", "python/opentrn"),
    ] {
        for entry in fs::read_dir(checkout.join(source))? {
            let entry = entry?;
            if !["__pycache__", PYTHON_MODULE]
                .iter()
                .any(|made| entry.file_name() == *made)
            {
                link(&root.join(folder).join(entry.file_name()), &entry.path())?;
            }
        }
    }
    Ok(root)
}

/// Several commands may do this at once, so a link is replaced in one step.
fn link(name: &Path, target: &Path) -> io::Result<()> {
    if fs::read_link(name).is_ok_and(|present| present == target) {
        return Ok(());
    }
    name.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = name.with_added_extension(std::process::id().to_string());
    std::os::unix::fs::symlink(target, &draft)?;
    fs::rename(draft, name)
}
