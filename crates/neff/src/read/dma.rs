//! Static DMA blocks. A key that we do not know could change the result, so it is refused.

use std::borrow::Cow;
use std::collections::HashMap;

use smallvec::{SmallVec, smallvec};

use super::dtype;
use crate::error::{ensure, invalid, unsupported};
use crate::schema::{Block, Desc, OtherKeys, Text};
use crate::{Access, DType, Descriptor, DmaBlock, DmaOp, Error, Queue, Source, Variable};

/// Keys that only say when or where the hardware does the work.
const HINTS: [&str; 3] = ["comment", "priority_class", "section_start_desc"];

/// The names that a core's blocks may use.
pub(super) struct Names<'a> {
    variables: HashMap<&'a str, u32>,
    queues: &'a [Queue],
}

fn refuse_unknown(keys: &OtherKeys) -> Result<(), Error> {
    match keys
        .keys()
        .find(|key| !key.starts_with('#') && !HINTS.contains(&key.as_str()))
    {
        Some(key) => Err(unsupported!("the key {key:?}")),
        None => Ok(()),
    }
}

impl<'a> Names<'a> {
    pub fn new(variables: &'a [Variable], queues: &'a [Queue]) -> Names<'a> {
        Names {
            variables: variables
                .iter()
                .map(|variable| (variable.name.as_str(), variable.id))
                .collect(),
            queues,
        }
    }

    pub fn block(&self, block: Block) -> Result<DmaBlock, Error> {
        let id = block.id;
        let queue = block
            .instance_name
            .or(block.queue)
            .ok_or_else(|| invalid!("DMA block {id} has no queue"))?
            .0;
        let within = |error: Error| error.within(format_args!("DMA block {id} of {queue:?}"));
        refuse_unknown(&block.other).map_err(within)?;
        let semaphore = block.semaphore.or_else(|| {
            let semaphores = &self
                .queues
                .iter()
                .find(|known| known.names().any(|name| name == queue))?
                .semaphores;
            semaphores
                .get((id as usize).checked_rem(semaphores.len())?)
                .copied()
        });
        let semaphore =
            semaphore.ok_or_else(|| within(unsupported!("a transfer with no semaphore")))?;
        let mut descriptors = SmallVec::with_capacity(block.desc.len());
        for desc in block.desc {
            descriptors.push(self.descriptor(desc).map_err(within)?);
        }
        let label = block
            .comment
            .map(|text| text.0.into_owned())
            .unwrap_or_default();
        let function_start = block.function_start.map(|name| name.0.into_owned());
        Ok(DmaBlock {
            queue: queue.into_owned(),
            id,
            semaphore,
            label,
            function_start,
            descriptors,
        })
    }

    fn descriptor(&self, mut desc: Desc) -> Result<Descriptor, Error> {
        let op = operation(&desc)?;
        let destination = self.access(
            desc.to.take(),
            desc.to_dtype.take(),
            desc.to_off,
            desc.to_sizes.take(),
            desc.to_steps.take(),
        )?;
        let sources = match desc.from_arr.take() {
            None => smallvec![self.source(desc)?],
            Some(sources) => {
                refuse_unknown(&desc.other)?;
                if desc.from.is_some() || desc.scale.is_some_and(|scale| scale != 1.0) {
                    return Err(unsupported!("`from` or `scale` beside `from_arr`"));
                }
                sources
                    .into_iter()
                    .map(|source| self.source(source))
                    .collect::<Result<_, _>>()?
            }
        };
        Ok(Descriptor {
            op,
            sources,
            destination,
        })
    }

    fn source(&self, desc: Desc) -> Result<Source, Error> {
        refuse_unknown(&desc.other)?;
        ensure!(
            desc.from_arr.is_none() && desc.to.is_none(),
            "a source has its own sources or destination"
        );
        if let Some(Text(name)) = desc.scale_dtype.filter(|name| name.0 != "float32") {
            return Err(unsupported!("a scale of type {name:?}"));
        }
        let access = self.access(
            desc.from,
            desc.from_dtype,
            desc.from_off,
            desc.from_sizes,
            desc.from_steps,
        )?;
        Ok(Source {
            access,
            scale: desc.scale.unwrap_or(1.0),
        })
    }

    fn access(
        &self,
        name: Option<Text>,
        type_name: Option<Text>,
        offset: Option<u64>,
        sizes: Option<Cow<[u64]>>,
        steps: Option<Cow<[i64]>>,
    ) -> Result<Access, Error> {
        let (Some(Text(name)), Some(sizes), Some(steps)) = (name, sizes, steps) else {
            return Err(invalid!(
                "a descriptor lacks a variable, its sizes or its steps"
            ));
        };
        let variable = *self
            .variables
            .get(&*name)
            .ok_or_else(|| invalid!("variable {name:?} is not declared"))?;
        let dtype = type_name.map_or(Ok(DType::U8), |name| dtype(&name.0))?;
        Ok(Access {
            variable,
            dtype,
            offset: offset.unwrap_or(0),
            sizes: SmallVec::from_slice(&sizes),
            steps: SmallVec::from_slice(&steps),
        })
    }
}

fn operation(desc: &Desc) -> Result<DmaOp, Error> {
    let name = desc.op.as_ref().map_or("copy", |name| &name.0);
    let Some(Text(order)) = &desc.transpose_op else {
        ensure!(
            desc.transpose_shape.is_none(),
            "a descriptor has a `transpose_shape` but no `transpose_op`"
        );
        return DmaOp::from_name(name).ok_or_else(|| unsupported!("the DMA operation {name:?}"));
    };
    if order != "WZXY" || !matches!(name, "copy" | "transpose") {
        return Err(unsupported!(
            "the DMA operation {name:?} with the transposition {order:?}"
        ));
    }
    let shape = desc
        .transpose_shape
        .as_deref()
        .and_then(|shape| shape.try_into().ok());
    let (shape, element_size) = shape.zip(desc.transpose_element_size).ok_or_else(|| {
        invalid!("a transposition needs a shape of four sizes and an element size")
    })?;
    Ok(DmaOp::Transpose {
        shape,
        element_size,
    })
}
