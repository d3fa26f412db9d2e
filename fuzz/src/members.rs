//! The members of a NEFF, an archive or a folder, with no compression or checksum around them: for
//! each, a mark, its name, a newline and its data.

use opentrn_neff::{Header, Member, Package};

const MARK: &[u8; 4] = b"\n@@@";

/// `None` for input of another form.
pub fn split(input: &[u8]) -> Option<Vec<Member>> {
    let mut rest = input.strip_prefix(MARK)?;
    let mut members = Vec::new();
    loop {
        let end = rest
            .array_windows()
            .position(|window| u32::from_le_bytes(*window) == u32::from_le_bytes(*MARK));
        let mut parts = rest[..end.unwrap_or(rest.len())].splitn(2, |&byte| byte == b'\n');
        members.push(Member::new(
            String::from_utf8_lossy(parts.next()?),
            parts.next()?.to_vec(),
        ));
        let Some(end) = end else { return Some(members) };
        rest = &rest[end + MARK.len()..];
    }
}

pub fn join(members: &[Member]) -> Vec<u8> {
    members
        .iter()
        .flat_map(|member| [MARK, member.name.as_bytes(), b"\n", &member.data])
        .collect::<Vec<_>>()
        .concat()
}

pub fn package(input: &[u8]) -> Option<Package> {
    Some(Package {
        header: Header {
            package_version: 2,
            ..Header::default()
        },
        members: split(input)?,
    })
}
