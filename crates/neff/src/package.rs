//! The container: a header, then a tar archive of named members.

mod gzip;

use std::collections::HashSet;
use std::io::{self, Read};

use bytes::Bytes;
use flate2::bufread::GzDecoder;
use md5::{Digest, Md5};
use sha2::Sha256;

use self::gzip::Gzip;
use crate::error::{ensure, invalid};
use crate::header::HEADER_BYTES;
use crate::{Error, Header, limits};

/// Below this many bytes, hashing takes less time than starting a thread. The number is a guess.
const HASH_ON_A_THREAD: usize = 64 << 10;
const TAR_RECORD: usize = 10240;

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// A relative path with `/` between its parts, none of which is `..`.
    pub name: String,
    pub data: Bytes,
}

impl Member {
    pub fn new(name: impl Into<String>, data: impl Into<Bytes>) -> Member {
        Member {
            name: name.into(),
            data: data.into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Package {
    /// After reading, `digest` is the payload's true digest in plain byte order.
    pub header: Header,
    pub members: Vec<Member>,
}

impl Package {
    pub fn parse(file: &[u8]) -> Result<Package, Error> {
        let (mut header, payload) = Header::parse(file)?;
        let hash = || digest(header.package_version, payload);
        let (digest, members) = std::thread::scope(|scope| {
            let thread = (payload.len() >= HASH_ON_A_THREAD)
                .then(|| std::thread::Builder::new().spawn_scoped(scope, hash));
            let members = unpack(payload);
            (
                thread
                    .and_then(|thread| thread.ok()?.join().ok())
                    .unwrap_or_else(hash),
                members,
            )
        });
        let mut words_reversed = digest;
        words_reversed.chunks_exact_mut(4).for_each(<[u8]>::reverse);
        // Compilers 2.18 to 2.24 reverse each word, and 2.6 pads with ASCII zeros. A digest of
        // zeros claims nothing.
        let length = digest_length(header.package_version);
        let claims = [digest, words_reversed, [0; 32], [b'0'; 32]];
        ensure!(
            claims
                .iter()
                .any(|claim| claim[..length] == header.digest[..length]),
            "the file is corrupted: its payload does not match the digest in its header; copy \
             it again"
        );
        header.digest = digest;
        Ok(Package {
            header,
            members: members?,
        })
    }

    pub fn member(&self, name: &str) -> Option<&Bytes> {
        self.members
            .iter()
            .find(|member| member.name == name)
            .map(|member| &member.data)
    }

    /// The same package always gives the same bytes. A UUID of zeros is replaced by the digest.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let mut names = HashSet::new();
        for member in &self.members {
            ensure!(
                checked_name(&member.name)? == member.name,
                "member name {:?} is not a plain path",
                member.name
            );
            ensure!(
                names.insert(&member.name),
                "two members are named {:?}",
                member.name
            );
        }
        let start = vec![0; HEADER_BYTES];
        let file = match self.header.package_version {
            1 => self.pack(start),
            _ => self.pack(Gzip::new(start)).and_then(Gzip::finish),
        };
        let mut file = file.map_err(|error| invalid!("cannot pack the members: {error}"))?;
        // Zeros compress so well that our own reader could take a sound file for a bomb; padding
        // prevents that.
        let unpacked: u64 = self
            .members
            .iter()
            .map(|member| (member.data.len() + member.name.len()) as u64 + 2048)
            .sum();
        let least = limits::min_packed_bytes(unpacked + TAR_RECORD as u64) as usize;
        let payload_size = (file.len() - HEADER_BYTES)
            .max(least)
            .next_multiple_of(TAR_RECORD);
        file.resize(HEADER_BYTES + payload_size, 0);
        let mut header = self.header.clone();
        header.digest = digest(header.package_version, &file[HEADER_BYTES..]);
        if header.uuid == [0; 16] {
            header.uuid.copy_from_slice(&header.digest[..16]);
        }
        file[..HEADER_BYTES].copy_from_slice(&header.encode(payload_size));
        Ok(file)
    }

    fn pack<W: io::Write>(&self, sink: W) -> io::Result<W> {
        let mut archive = tar::Builder::new(sink);
        for member in &self.members {
            let mut entry = tar::Header::new_ustar();
            entry.set_size(member.data.len() as u64);
            entry.set_mode(0o644);
            entry.set_uid(0);
            entry.set_gid(0);
            entry.set_mtime(0);
            archive.append_data(&mut entry, &member.name, &member.data[..])?;
        }
        archive.into_inner()
    }
}

/// How much of the header's field the hash fills. The rest is padding.
pub(crate) fn digest_length(package_version: u64) -> usize {
    if package_version == 1 { 32 } else { 16 }
}

fn digest(package_version: u64, payload: &[u8]) -> [u8; 32] {
    let mut digest = [0; 32];
    match package_version {
        1 => digest.copy_from_slice(&Sha256::digest(payload)),
        _ => digest[..16].copy_from_slice(&Md5::digest(payload)),
    }
    digest
}

fn checked_name(name: &str) -> Result<&str, Error> {
    let plain = name.trim_start_matches("./");
    let escapes = plain
        .split(['/', '\\'])
        .any(|part| matches!(part, "" | ".." | "."));
    ensure!(
        !escapes && !plain.contains('\0'),
        "member name {name:?} is not a path inside the package"
    );
    Ok(plain)
}

fn unpack(payload: &[u8]) -> Result<Vec<Member>, Error> {
    let limit = limits::max_unpacked_bytes(payload.len() as u64);
    let bomb = || {
        invalid!(
            "its {} bytes of payload would unpack to more than the limit of {limit}",
            payload.len()
        )
    };
    let damaged = |error: io::Error| {
        invalid!(
            "the file is corrupted: its archive cannot be read ({}); copy it again",
            error.to_string().escape_debug()
        )
    };
    let stream: Box<dyn Read> = match payload {
        [0x1f, 0x8b, ..] => Box::new(io::BufReader::with_capacity(
            32 << 10,
            GzDecoder::new(payload),
        )),
        _ => Box::new(payload),
    };
    let mut archive = tar::Archive::new(stream.take(limit));
    let mut members = Vec::new();
    let mut names = HashSet::new();
    for (count, entry) in archive.entries().map_err(damaged)?.enumerate() {
        let mut entry = entry.map_err(damaged)?;
        ensure!(
            count < limits::MAX_MEMBERS,
            "it has more members than the limit of {}",
            limits::MAX_MEMBERS
        );
        let size = entry.size();
        let kind = entry.header().entry_type();
        if entry.raw_file_position().saturating_add(size) > limit {
            return Err(bomb());
        }
        if kind.is_dir() || kind.is_pax_global_extensions() {
            continue;
        }
        ensure!(
            entry.path_bytes().len() <= 4096,
            "a member's name is longer than the limit of 4096 bytes"
        );
        let name = checked_name(&String::from_utf8_lossy(&entry.path_bytes()))?.to_owned();
        ensure!(kind.is_file(), "member {name:?} is not a regular file");
        ensure!(names.insert(name.clone()), "two members are named {name:?}");
        let mut data = Vec::new();
        opentrn_tensors::heap::try_reserve(&mut data, size as usize)
            .map_err(|_| invalid!("member {name:?} does not fit in memory"))?;
        entry.read_to_end(&mut data).map_err(damaged)?;
        ensure!(
            data.len() as u64 == size,
            "the archive is truncated inside member {name:?}; copy the file again"
        );
        members.push(Member::new(name, data));
    }
    // gzip's checksum comes last, so read on to it.
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink()).map_err(damaged)?;
    if rest.limit() == 0 {
        Err(bomb())
    } else {
        Ok(members)
    }
}
