//! Listings of GpSimd code.

use std::path::Path;

use opentrn_neff::{Member, Neff};
use opentrn_runtime::Error;
use opentrn_xtensa::{Image, Library, Listing, Refusal};

fn listing(elf: &[u8]) -> Result<String, Refusal> {
    let image = Image::parse(elf)?;
    let heading = match (image.is_open() || image.has_kernels()).then(|| Library::load(elf)) {
        None => String::new(),
        Some(Ok(library)) => format!(
            "# operators: {}\n",
            library.operators().collect::<Vec<_>>().join(", ")
        ),
        Some(Err(why)) => format!("# cannot be loaded: {why}\n"),
    };
    Ok(format!("{heading}{}", Listing::new(&image)))
}

/// `None` if the path names no ELF file.
pub fn of_file(path: &Path) -> Result<Option<Member>, Error> {
    let Some(file) = path
        .is_file()
        .then(|| opentrn_tensors::map(path))
        .transpose()?
    else {
        return Ok(None);
    };
    let text = opentrn_xtensa::is_elf(&file)
        .then(|| listing(&file))
        .transpose();
    Ok(text
        .map_err(|why| Error::from(why).in_file(path))?
        .map(|text| Member::new("library.s", text.into_bytes())))
}

/// One for each distinct library, named like its file in the assembly.
pub fn of_neff(neff: &Neff) -> Vec<Member> {
    let mut listings = Vec::new();
    for (number, core) in neff.cores.iter().enumerate() {
        let libraries = core.ucode_libs.iter().map(|each| &each.elf).collect();
        let kernels = core.gpsimd_kernels.iter().map(|each| &each.elf).collect();
        let kinds: [(_, Vec<_>); 2] = [("ucode", libraries), ("kernel", kernels)];
        for (stem, files) in kinds {
            for (position, elf) in files.iter().enumerate() {
                if !files[..position].contains(elf) {
                    let text =
                        listing(elf).unwrap_or_else(|why| format!("# cannot be loaded: {why}\n"));
                    let name = format!("core{number}.{stem}{position}.s");
                    listings.push(Member::new(name, text.into_bytes()));
                }
            }
        }
    }
    listings
}

/// So that the text that they follow still assembles.
pub fn as_comments(listings: &[Member]) -> String {
    let mut text = String::new();
    for listing in listings {
        text.extend(["\n# ", &listing.name, "\n"]);
        String::from_utf8_lossy(&listing.data)
            .lines()
            .for_each(|line| text.extend(["#   ", line, "\n"]));
    }
    text
}
