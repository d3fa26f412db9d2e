//! The fields of operations that name buffers.

use std::iter::once;
use std::ops::Deref;

use super::{BufferId, Dim, Region, Scalar, View, ViewRef};

pub(super) trait Operand {
    fn views(&self) -> impl Iterator<Item = ViewRef<'_>>;
    fn buffers_mut(&mut self) -> impl Iterator<Item = &mut BufferId>;
}

impl<D: Deref<Target = [Dim]>> Operand for View<D> {
    #[inline]
    fn views(&self) -> impl Iterator<Item = ViewRef<'_>> {
        once(self.borrowed())
    }

    fn buffers_mut(&mut self) -> impl Iterator<Item = &mut BufferId> {
        once(&mut self.buffer)
    }
}

impl Operand for Scalar {
    #[inline]
    fn views(&self) -> impl Iterator<Item = ViewRef<'_>> {
        if let Scalar::Column(column) = self {
            Some(column.with_dims(&[][..]))
        } else {
            None
        }
        .into_iter()
    }

    fn buffers_mut(&mut self) -> impl Iterator<Item = &mut BufferId> {
        if let Scalar::Column(column) = self {
            Some(&mut column.buffer)
        } else {
            None
        }
        .into_iter()
    }
}

macro_rules! collections {
    ($($type:ty),*) => {$(
        impl Operand for $type {
            #[inline]
            fn views(&self) -> impl Iterator<Item = ViewRef<'_>> {
                self.iter().map(|view| view.borrowed())
            }

            fn buffers_mut(&mut self) -> impl Iterator<Item = &mut BufferId> {
                self.iter_mut().map(|view| &mut view.buffer)
            }
        }
    )*};
}

collections!(Option<View>, Option<Box<View>>, Vec<Region>);
