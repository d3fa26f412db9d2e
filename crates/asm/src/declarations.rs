//! The lines that declare one thing: a tensor, a variable, a queue, a DMA descriptor.

use std::collections::HashMap;

use opentrn_isa::Memory;
use opentrn_neff::{
    Access, Bytes, DType, Descriptor, DmaOp, Engine, Queue, Source, Tensor, Variable, VariableKind,
};
use opentrn_tensors::npy;

use crate::source::Files;
use crate::syntax::{Arguments, Outcome, float, items, list, name, number, shown, split_at};

/// Positions of tensors, or ids of variables, by name.
#[derive(Default)]
pub struct Names(pub HashMap<String, usize>);

impl Names {
    pub fn add(&mut self, name: &str, value: usize) -> Outcome<()> {
        match self.0.insert(name.to_owned(), value) {
            Some(_) => Err(format!("{} is declared twice", shown(name))),
            None => Ok(()),
        }
    }

    pub fn find(&self, what: &str, name: &str) -> Outcome<usize> {
        self.0
            .get(name)
            .copied()
            .ok_or_else(|| format!("no {what} {} is declared above", shown(name)))
    }

    /// A variable's id, from its name or from the id itself.
    pub fn id(&self, text: &str) -> Outcome<u32> {
        number(text).or_else(|_| Ok(self.find("variable", &name(text)?)? as u32))
    }
}

fn dtype(text: &str) -> Outcome<DType> {
    DType::from_name(&text.to_ascii_lowercase()).ok_or_else(|| {
        let names: Vec<_> = DType::all().map(DType::name).collect();
        format!(
            "there is no type {}; there are {}",
            shown(text),
            names.join(", ")
        )
    })
}

pub fn engine(text: &str) -> Outcome<Engine> {
    Engine::from_name(text).ok_or_else(|| {
        format!(
            "there is no engine {}; there are pe, act, pool, dve, sp",
            shown(text)
        )
    })
}

/// `TYPE[...]`.
fn typed_list(text: &str) -> Outcome<(DType, &str)> {
    let bracket = text.find('[').ok_or_else(|| {
        format!(
            "expected a form such as float32[128,512], found {}",
            shown(text)
        )
    })?;
    Ok((dtype(&text[..bracket])?, &text[bracket..]))
}

pub fn tensor(arguments: &mut Arguments) -> Outcome<Tensor> {
    let name = name(arguments.word("the tensor's name")?)?;
    let (dtype, shape) =
        typed_list(arguments.word("a type and shape, such as float32[128,512],")?)?;
    Ok(Tensor::new(name, dtype, list(shape, number)?))
}

fn values(text: &str) -> Outcome<Bytes> {
    let (dtype, values) = typed_list(text)?;
    let bits = |value: &str| -> Outcome<i128> {
        Ok(match dtype {
            DType::F32 => float(value)?.to_bits().into(),
            DType::I8 => number::<i8>(value)?.into(),
            DType::U8 => number::<u8>(value)?.into(),
            DType::I16 => number::<i16>(value)?.into(),
            DType::U16 => number::<u16>(value)?.into(),
            DType::I32 => number::<i32>(value)?.into(),
            DType::U32 => number::<u32>(value)?.into(),
            DType::I64 => number::<i64>(value)?.into(),
            DType::U64 => number::<u64>(value)?.into(),
            _ => {
                return Err(format!(
                    "give {dtype} values as their bits, in an integer type, or in a file"
                ));
            }
        })
    };
    Ok(list(values, bits)?
        .into_iter()
        .flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size()))
        .collect())
}

fn constant(arguments: &mut Arguments, files: &mut Files) -> Outcome<Bytes> {
    match (
        arguments.optional("values", values)?,
        arguments.optional("file", name)?,
    ) {
        (Some(values), None) => Ok(values),
        (None, Some(file)) if file.to_ascii_lowercase().ends_with(".npy") => {
            let bytes = files.bytes(&file)?;
            npy::Header::parse(&bytes)
                .and_then(|header| header.data(&bytes))
                .map_err(|cause| format!("{file:?}: {cause}"))
        }
        (None, Some(file)) => files.bytes(&file),
        _ => Err("a constant takes either `values=` or `file=`".into()),
    }
}

/// What a variable's declaration can refer to.
pub struct Scope<'a> {
    pub inputs: (&'a Names, &'a [Tensor]),
    pub outputs: (&'a Names, &'a [Tensor]),
    pub variables: &'a Names,
    pub next_id: u32,
}

pub fn variable(arguments: &mut Arguments, scope: Scope, files: &mut Files) -> Outcome<Variable> {
    let name = name(arguments.word("the variable's name")?)?;
    let kind = arguments.word("the variable's kind")?.to_ascii_lowercase();
    let id = arguments.optional("id", number)?.unwrap_or(scope.next_id);
    let ids = |text: &str| list(text, |item| scope.variables.id(item));
    let tensor = |(names, tensors): (&Names, &[Tensor])| {
        names
            .find(&kind, &name)
            .map(|n| (n, tensors[n].bytes() as u64))
    };
    let (kind, size) = match kind.as_str() {
        "state-buffer" => (VariableKind::StateBuffer, 0),
        "input" => tensor(scope.inputs).map(|(index, size)| (VariableKind::Input(index), size))?,
        "output" => {
            tensor(scope.outputs).map(|(index, size)| (VariableKind::Output(index), size))?
        }
        "file" => constant(arguments, files)
            .map(|data| (VariableKind::File(data.clone()), data.len() as u64))?,
        "virtual" => (
            VariableKind::Virtual {
                offset: arguments.required("offset", number)?,
            },
            arguments.required("size", number)?,
        ),
        "tmp-buf" => (VariableKind::TmpBuf, arguments.required("size", number)?),
        "pointer" => (
            VariableKind::Pointer(arguments.required("to", |text| scope.variables.id(text))?),
            8,
        ),
        "remote" => {
            let (_, core) = Variable::remote_name(&name)
                .ok_or("a remote variable is named NAME{CORE}, as in SB{1}")?;
            let offset = arguments.optional("offset", number)?;
            (
                VariableKind::Remote { core, offset },
                arguments.optional("size", number)?.unwrap_or(0),
            )
        }
        "dge-table" => (VariableKind::DgeTable(arguments.required("list", ids)?), 0),
        "list" => (VariableKind::List(arguments.required("list", ids)?), 0),
        _ => {
            let kinds = "state-buffer, input, output, file, virtual, tmp-buf, pointer, remote, \
                 dge-table, list";
            return Err(format!(
                "there is no kind of variable {}; there are {kinds}",
                shown(&kind)
            ));
        }
    };
    Ok(Variable {
        id,
        name,
        size,
        kind,
    })
}

pub fn queue(arguments: &mut Arguments) -> Outcome<Queue> {
    let pair = |text: &str| match list(text, number)?[..] {
        [offset, size] => Ok((offset, size)),
        _ => Err("expected [offset,size]".to_owned()),
    };
    let flag = |text: &str| {
        if matches!(text, "0" | "1") {
            Ok(text == "1")
        } else {
            Err("expected 0 or 1".to_owned())
        }
    };
    let usual = Queue::new(
        name(arguments.word("the queue's name")?)?,
        "in",
        Engine::Sp,
        Vec::new(),
    );
    Ok(Queue {
        name: usual.name,
        kind: arguments.optional("type", name)?.unwrap_or(usual.kind),
        owner: arguments.optional("owner", engine)?.unwrap_or(usual.owner),
        num_queues: arguments
            .optional("num_queues", number)?
            .unwrap_or(usual.num_queues),
        semaphores: arguments
            .optional("semaphores", |text| list(text, semaphore))?
            .unwrap_or_default(),
        indirect: arguments.optional("indirect", flag)?.unwrap_or_default(),
        instances: arguments
            .optional("instances", |text| list(text, name))?
            .unwrap_or_default(),
        dge_scratch: arguments.optional("dge_scratch", pair)?,
    })
}

pub fn semaphore(text: &str) -> Outcome<u8> {
    number(text.strip_prefix(['s', 'S']).unwrap_or(text))
        .map_err(|_| "semaphores are s0 to s255".into())
}

pub fn descriptor(op: &str, arguments: &mut Arguments, variables: &Names) -> Outcome<Descriptor> {
    let op = match op {
        "transpose" => {
            let four = |text: &str| {
                list(text, number)?
                    .try_into()
                    .map_err(|_| "expected four sizes".to_owned())
            };
            DmaOp::Transpose {
                shape: arguments.required("shape", four)?,
                element_size: arguments.required("element_size", number)?,
            }
        }
        _ => DmaOp::from_name(op).ok_or_else(|| {
            let expected = "a DMA block holds copy, cast, add, fma, min, max and transpose";
            format!(
                "{} is not expected here: {expected}, and instructions follow an `engine` line",
                shown(op)
            )
        })?,
    };
    let sources = arguments.all("from", |text| {
        let (text, scale) = split_at(text, '*').unwrap_or((text, "1"));
        Ok(Source {
            access: access(text, variables)?,
            scale: float(scale)?,
        })
    })?;
    if sources.is_empty() {
        return Err("`from=` is missing".into());
    }
    Ok(Descriptor {
        op,
        sources: sources.into(),
        destination: arguments.required("to", |text| access(text, variables))?,
    })
}

/// `NAME(offset)[run,count:step,...]:TYPE`, where the offset may be `partition,offset` and the type
/// is optional.
fn access(text: &str, variables: &Names) -> Outcome<Access> {
    let parts = || {
        let (variable, rest) = split_at(text, '(')?;
        let (offset, rest) = rest.split_once(')')?;
        let (pattern, type_name) = rest.split_at(rest.find(']')? + 1);
        Some((
            variable,
            offset,
            pattern,
            if type_name.is_empty() {
                "uint8"
            } else {
                type_name.strip_prefix(':')?
            },
        ))
    };
    let (variable, offset, pattern, type_name) = parts().ok_or_else(|| {
        format!(
            "expected a form such as x(0)[512,128:2048], found {}",
            shown(text)
        )
    })?;
    let stride = u64::from(Memory::Sbuf.stride());
    let offset = match items(offset, number)?[..] {
        [offset] => offset,
        [partition @ ..128, offset] if offset < stride => partition * stride + offset,
        _ => {
            return Err(format!(
                "expected (offset), or (partition,offset) below (128,{stride:#x})"
            ));
        }
    };
    let loops = list(pattern, |item| {
        let (size, step) = split_at(item, ':').unwrap_or((item, "1"));
        Ok((number::<u64>(size)?, number::<i64>(step)?))
    })?;
    let (sizes, steps) = loops.into_iter().unzip();
    let variable = variables.find("variable", &name(variable)?)? as u32;
    Ok(Access {
        variable,
        dtype: dtype(type_name)?,
        offset,
        sizes,
        steps,
    })
}
