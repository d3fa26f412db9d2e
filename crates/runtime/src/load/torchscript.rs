//! What `torch.jit.save` makes of a module from `torch_neuronx.trace`: a zip archive around a
//! pickle.
//!
//! Each NEFF is a string in the state of an object, followed by its description. With
//! `inline_weights_to_neff=False`, the module that owns that object also has the attribute
//! `weights`, whose tensors are the NEFF's last inputs. The module's code is not read.
//!
//! Python cannot make such an object, so our own `trace` keeps the two in a tensor of bytes, the
//! attribute `model`, which [`super::traced`] reads.

use std::collections::HashMap;
use std::io::Cursor;

use bytes::Bytes;
use flate2::bufread::DeflateDecoder;
use opentrn_neff::Header;
use opentrn_neff::limits::MAX_DIMENSIONS;
use opentrn_tensors::strided;
use zip::{CompressionMethod, ZipArchive};

use super::compiled::MetaNeff;
use super::pickle::{Pickle, Value, ValueId};
use super::{Precompiled, inflate, refusal, traced};
use crate::{DType, Error, Fault};

const MAX_LISTED: usize = 40;
/// Of the attributes that lead to a NEFF, the listing shows so many, and so many bytes of each.
const SHOWN_ATTRIBUTES: usize = 8;
const SHOWN_BYTES: usize = 80;

const NO_NEFF: &str = "this saved model holds no NEFF, so it is not what `torch.jit.save` wrote of \
    a module from `torch_neuronx.trace`. To run a PyTorch model, use `torch.compile(model, \
     backend=\"opentrn\")`";

struct Archive<'a> {
    file: &'a Bytes,
    zip: ZipArchive<Cursor<&'a [u8]>>,
    /// The folder that holds every member, with its slash.
    root: String,
    /// The members that have been checked and unpacked, since many tensors may share one.
    read: HashMap<String, Bytes>,
}

/// A NEFF in the pickle.
struct Found<'a> {
    form: Form<'a>,
    /// The value that holds it.
    holder: ValueId,
    /// For the listing.
    bytes: usize,
}

enum Form<'a> {
    /// Strings in a tuple, which is the state of the module's attribute.
    Vendor {
        neff: &'a [u8],
        description: &'a [u8],
    },
    /// A tensor, which is the module's attribute.
    Ours(View<'a>),
}

/// The value through which another was first reached, and the attribute that the other is there.
type Parent<'a> = (ValueId, Option<&'a [u8]>);

/// By value.
struct Parents<'a>(Vec<Option<Parent<'a>>>);

/// `number` picks one of several NEFFs, counting from 0.
pub fn read(file: &Bytes, number: Option<usize>) -> Result<Precompiled, Error> {
    let mut archive = Archive::open(file)?;
    let data = archive.member("data.pkl")?;
    let (pickle, root) = Pickle::parse(&data).map_err(refusal)?;
    let (found, parents) = search(&pickle, root);
    let chosen = match (&found[..], number) {
        ([], _) => return Err(refusal(NO_NEFF)),
        ([only], None) => only,
        (_, Some(number)) if number < found.len() => &found[number],
        _ => return Err(choices(&found, &parents)),
    };
    let mut owners = parents.above(chosen.holder);
    let (file, description) = match &chosen.form {
        Form::Vendor { neff, description } => {
            owners.next();
            (data.slice_ref(neff), MetaNeff::parse(description)?)
        }
        Form::Ours(view) => traced::read(&view.read(&mut archive)?.unwrap_or_default())?,
    };
    let mut neff = Precompiled::embedded(file);
    neff.note_keys(&description);

    let holder = owners.next().and_then(|(module, _)| {
        pickle
            .attributes(module)
            .find(|(name, _)| *name == b"weights")
    });
    let attributes = holder
        .into_iter()
        .flat_map(|(_, holder)| pickle.attributes(holder));
    let weights: Vec<_> = attributes
        .filter_map(|(name, id)| Some((name, tensor_arguments(&pickle, id)?)))
        .collect();
    let first = description.inputs.len().checked_sub(weights.len());
    let first = first.ok_or_else(|| refusal("it holds more weights than its NEFF has inputs"))?;
    let by_key: HashMap<_, _> = description
        .inputs
        .iter()
        .flat_map(|input| {
            let keys = [input.name.clone(), input.checkpoint_key.replace("->", ".")];
            keys.map(|key| (key, input))
        })
        .collect();
    for ((name, arguments), in_order) in weights.into_iter().zip(&description.inputs[first..]) {
        let key = String::from_utf8_lossy(name).replace("->", ".");
        let input = by_key.get(&key).copied().unwrap_or(in_order);
        let data = View::of(&pickle, arguments).map(|view| view.read(&mut archive));
        let data = data.transpose()?.flatten().ok_or_else(|| {
            refusal(format!(
                "the weight {key:?} is not stored as a plain tensor"
            ))
        })?;
        neff.weights.insert(input.name.clone(), data);
    }
    Ok(neff)
}

/// In the order of the module's attributes.
fn search<'a>(pickle: &Pickle<'a>, root: ValueId) -> (Vec<Found<'a>>, Parents<'a>) {
    let mut found = Vec::new();
    let mut parents = vec![None; pickle.values.len()];
    let mut seen = vec![false; pickle.values.len()];
    let mut pending: Vec<(ValueId, Option<Parent>)> = vec![(root, None)];
    while let Some((id, parent)) = pending.pop() {
        if std::mem::replace(&mut seen[id.index()], true) {
            continue;
        }
        parents[id.index()] = parent;
        if let Some((_, Some(b"model"))) = parent
            && let Some(view) = tensor_arguments(pickle, id).and_then(|each| View::of(pickle, each))
            && view.shape.len() == 1
        {
            found.push(Found {
                bytes: view.shape[0],
                form: Form::Ours(view),
                holder: id,
            });
        }
        let start = pending.len();
        match &pickle.values[id.index()] {
            &Value::Object {
                arguments, state, ..
            } => {
                pending.push((arguments, Some((id, None))));
                match state {
                    Some(state) if matches!(pickle.values[state.index()], Value::Dictionary(_)) => {
                        if !std::mem::replace(&mut seen[state.index()], true) {
                            pending.extend(
                                pickle
                                    .attributes(id)
                                    .map(|(name, value)| (value, Some((id, Some(name))))),
                            );
                        }
                    }
                    _ => pending.extend(state.map(|state| (state, Some((id, None))))),
                }
            }
            Value::Sequence(items) | Value::Dictionary(items) => {
                let text = |position: usize| pickle.text(*items.get(position)?);
                for position in 0..items.len() {
                    let neff = text(position).filter(|text| Header::is_plausible(text));
                    let description = text(position + 1).filter(|text| !Header::is_plausible(text));
                    found.extend(neff.map(|neff| Found {
                        form: Form::Vendor {
                            neff,
                            description: description.unwrap_or_default(),
                        },
                        holder: id,
                        bytes: neff.len(),
                    }));
                }
                pending.extend(items.iter().map(|&item| (item, Some((id, None)))));
            }
            _ => {}
        }
        pending[start..].reverse();
    }
    (found, Parents(parents))
}

impl<'a> Parents<'a> {
    /// The values that lead to `id`, the nearest first, each with the attribute that was followed.
    fn above(&self, id: ValueId) -> impl Iterator<Item = (ValueId, Option<&'a [u8]>)> {
        std::iter::successors(self.0[id.index()], |&(parent, _)| self.0[parent.index()])
    }
}

fn choices(found: &[Found], parents: &Parents) -> Error {
    let mut message = format!(
        "it holds {} NEFFs; add one of these to the file's name:",
        found.len()
    );
    for (number, each) in found.iter().enumerate().take(MAX_LISTED) {
        let names = parents
            .above(each.holder)
            .filter_map(|(_, name)| name)
            .take(SHOWN_ATTRIBUTES);
        let mut names: Vec<_> = names
            .map(|name| {
                name[..name.len().min(SHOWN_BYTES)]
                    .escape_ascii()
                    .to_string()
            })
            .collect();
        names.reverse();
        message += &format!("\n  #{number}  {} ({} bytes)", names.join("."), each.bytes);
    }
    if found.len() > MAX_LISTED {
        message += &format!("\n  and so on, to #{}", found.len() - 1);
    }
    refusal(message)
}

/// `None` if the value is not a tensor.
fn tensor_arguments<'p>(pickle: &'p Pickle, id: ValueId) -> Option<&'p [ValueId]> {
    let Value::Object {
        callee, arguments, ..
    } = pickle.values[id.index()]
    else {
        return None;
    };
    let is_tensor = matches!(pickle.values[callee.index()], Value::Global(name)
        if name.starts_with(b"_rebuild_"));
    is_tensor.then(|| pickle.sequence(arguments))?
}

/// Where a tensor's elements lie in a member of the archive. The offset and the strides count
/// elements.
struct View<'a> {
    key: &'a [u8],
    stored_elements: usize,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    /// From the arguments of `torch._utils._rebuild_tensor_v2`.
    fn of(pickle: &Pickle<'a>, arguments: &[ValueId]) -> Option<View<'a>> {
        let &[storage, offset, shape, strides, ..] = arguments else {
            return None;
        };
        let Value::Persistent(storage) = pickle.values[storage.index()] else {
            return None;
        };
        let &[_tag, _class, key, _device, stored_elements] = pickle.sequence(storage)? else {
            return None;
        };
        let counts = |id: ValueId| -> Option<Vec<usize>> {
            let items = pickle
                .sequence(id)
                .filter(|items| items.len() <= MAX_DIMENSIONS)?;
            items.iter().map(|&item| pickle.count(item)).collect()
        };
        Some(View {
            key: pickle.text(key)?,
            stored_elements: pickle.count(stored_elements)?,
            offset: pickle.count(offset)?,
            shape: counts(shape)?,
            strides: counts(strides)?,
        })
    }

    /// `None` if the elements lie outside their member.
    fn read(&self, archive: &mut Archive) -> Result<Option<Bytes>, Error> {
        let name = format!("data/{}", String::from_utf8_lossy(self.key));
        Ok(self.elements(&archive.member(&name)?))
    }

    /// In C order, and not copied if it is stored so.
    fn elements(&self, storage: &Bytes) -> Option<Bytes> {
        let element_size = storage.len().checked_div(self.stored_elements).unwrap_or(0);
        let data = storage.get(self.offset.checked_mul(element_size)?..)?;
        if self.strides == strided::c_strides(&self.shape) {
            let length = DType::U8.bytes(&self.shape)?.checked_mul(element_size)?;
            return Some(storage.slice_ref(data.get(..length)?));
        }
        strided::gather(data, element_size, &self.shape, &self.strides).map(Bytes::from)
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    refusal(format!(
        "the file is truncated or corrupted ({cause}); save or copy it again"
    ))
}

impl<'a> Archive<'a> {
    fn open(file: &'a Bytes) -> Result<Archive<'a>, Error> {
        let zip = ZipArchive::new(Cursor::new(&file[..])).map_err(damaged)?;
        let is_top_folder =
            |root: &&str| root.find('/').is_some_and(|slash| slash + 1 == root.len());
        let root = zip
            .file_names()
            .filter_map(|name| name.strip_suffix("data.pkl"))
            .find(is_top_folder);
        let root = root
            .ok_or_else(|| refusal("this zip archive is no TorchScript file"))?
            .to_owned();
        if zip
            .index_for_name(&format!("{root}constants.pkl"))
            .is_none()
        {
            return Err(refusal(NO_NEFF));
        }
        let has_byte_order = zip.index_for_name(&format!("{root}byteorder")).is_some();
        let mut archive = Archive {
            file,
            zip,
            root,
            read: HashMap::new(),
        };
        if has_byte_order && archive.member("byteorder")? != "little" {
            return Err(Error::new(
                Fault::Unsupported,
                "a model saved on a big-endian machine is not supported",
            ));
        }
        Ok(archive)
    }

    fn member(&mut self, name: &str) -> Result<Bytes, Error> {
        if let Some(data) = self.read.get(name) {
            return Ok(data.clone());
        }
        let index = self.zip.index_for_name(&format!("{}{name}", self.root));
        let index = index.ok_or_else(|| damaged(format_args!("its member {name:?} is missing")))?;
        let member = self.zip.by_index_raw(index).map_err(damaged)?;
        let rest = self.file.get(member.data_start() as usize..);
        let packed = rest.and_then(|rest| rest.get(..member.compressed_size() as usize));
        let packed =
            packed.ok_or_else(|| damaged(format_args!("its member {name:?} is cut short")))?;
        let data = if member.compression() == CompressionMethod::STORE {
            self.file.slice_ref(packed)
        } else {
            inflate(DeflateDecoder::new(packed), packed.len())?
        };
        let mut checksum = flate2::Crc::new();
        checksum.update(&data);
        // PyTorch writes 0 when it is told to compute no checksums.
        if ![0, checksum.sum()].contains(&member.crc32()) {
            return Err(damaged(format_args!(
                "the checksum of its member {name:?} is wrong"
            )));
        }
        self.read.insert(name.to_owned(), data.clone());
        Ok(data)
    }
}
