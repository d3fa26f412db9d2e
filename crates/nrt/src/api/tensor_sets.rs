//! Tensors by name.

use crate::export::export;
use crate::handles::Handle;
use crate::pointers::{Out, Text};
use crate::status::Status;
use crate::tensor::{Tensor, TensorSet};
use crate::{lock, session};

export!(
    fn nrt_allocate_tensor_set(set: Out<Handle<TensorSet>>) -> Status {
        session::check()?;
        Handle::create(TensorSet::default(), set)
    }

    fn nrt_destroy_tensor_set(set: Out<Handle<TensorSet>>) {
        Handle::remove_at(set).map(drop)
    }

    fn nrt_add_tensor_to_tensor_set(
        set: Handle<TensorSet>,
        name: Text,
        tensor: Handle<Tensor>,
    ) -> Status {
        let set = set.get()?;
        tensor.get()?;
        lock(&set.0).insert(name.get()?.into_owned(), tensor);
        Ok(())
    }

    fn nrt_get_tensor_from_tensor_set(
        set: Handle<TensorSet>,
        name: Text,
        tensor: Out<Handle<Tensor>>,
    ) -> Status {
        let set = set.get()?;
        let name = name.get()?;
        let found = lock(&set.0).get(&*name).copied();
        tensor.set(found.ok_or_else(|| {
            Status::Failure.because(format_args!("the set has no tensor {name:?}"))
        })?)
    }
);
