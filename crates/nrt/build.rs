//! Gives the library the vendor's soname and symbol versions.
//!
//! rustc hands the linker a version script of its own, which only LLD can combine with ours, so we
//! link with the LLD that comes with the toolchain.

use std::env::var;
use std::error::Error;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=symbols.map");
    println!("cargo::rustc-check-cfg=cfg(versioned)");
    // Its threads and its fork handler must outlive `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnrt.so.1,-z,nodelete");

    let sysroot = String::from_utf8(
        Command::new(var("RUSTC")?)
            .args(["--print", "sysroot"])
            .output()?
            .stdout,
    )?;
    let linkers = format!("{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim(), var("HOST")?);
    if !Path::new(&linkers).join("ld.lld").exists()
        || !["x86_64", "aarch64"].contains(&&*var("CARGO_CFG_TARGET_ARCH")?)
    {
        println!(
            "cargo::warning=libnrt's symbols get no versions: that needs rust-lld, on x86-64 \
             or AArch64"
        );
        return Ok(());
    }
    let script = format!(
        "--version-script={}/symbols.map",
        var("CARGO_MANIFEST_DIR")?
    );
    for argument in [&format!("-B{linkers}"), "-fuse-ld=lld", "-Xlinker", &script] {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
    println!("cargo::rustc-cfg=versioned");
    Ok(())
}
