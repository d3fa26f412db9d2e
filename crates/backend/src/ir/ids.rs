//! A type for each kind of index, and a list that only its own kind can index.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

pub(crate) trait Id: Copy {
    fn new(index: usize) -> Self;
    fn index(self) -> usize;
}

macro_rules! ids {
    ($($(#[$doc:meta])* $visibility:vis struct $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(pub u32);

        impl $name {
            #[inline]
            pub const fn new(index: usize) -> $name {
                $name(index as u32)
            }

            #[inline]
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl $crate::ir::Id for $name {
            #[inline]
            fn new(index: usize) -> $name {
                $name::new(index)
            }

            #[inline]
            fn index(self) -> usize {
                $name::index(self)
            }
        }
    )*};
}
pub(crate) use ids;

ids! {
    /// A position in a kernel's `buffers`.
    pub struct BufferId;
    /// A position in a kernel's `statements`.
    pub struct StatementId;
    /// A position in a kernel's `origins`. The default is the unknown origin.
    pub struct OriginId;
    /// A position in a kernel's `labels`. The default is the empty label.
    pub struct LabelId;
    /// A position in a kernel's `inputs`.
    pub struct InputId;
    /// A position in a kernel's `outputs`.
    pub struct OutputId;
    /// Names memory that is the same in each core of a module.
    pub struct SharedId;
}

#[derive(Clone, Debug)]
pub(crate) struct IdVec<I, T>(Vec<T>, PhantomData<I>);

impl<I, T> Default for IdVec<I, T> {
    fn default() -> Self {
        IdVec(Vec::new(), PhantomData)
    }
}

impl<I: Id, T> IdVec<I, T> {
    pub fn filled(value: T, count: usize) -> Self
    where
        T: Clone,
    {
        IdVec(vec![value; count], PhantomData)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn next_id(&self) -> I {
        I::new(self.0.len())
    }

    pub fn push(&mut self, value: T) -> I {
        self.0.push(value);
        I::new(self.0.len() - 1)
    }

    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        self.0.get(id.index())
    }

    /// The entry, after the list has grown with defaults as far as it must.
    pub fn entry(&mut self, id: I) -> &mut T
    where
        T: Default,
    {
        if id.index() >= self.0.len() {
            self.0.resize_with(id.index() + 1, T::default);
        }
        &mut self.0[id.index()]
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (I, &T)> {
        let entries = self.0.iter().enumerate();
        entries.map(|(index, value)| (I::new(index), value))
    }
}

impl<I, T> FromIterator<T> for IdVec<I, T> {
    fn from_iter<Values: IntoIterator<Item = T>>(values: Values) -> Self {
        IdVec(Vec::from_iter(values), PhantomData)
    }
}

impl<I: Id, T> Index<I> for IdVec<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        &self.0[id.index()]
    }
}

impl<I: Id, T> IndexMut<I> for IdVec<I, T> {
    #[inline]
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.0[id.index()]
    }
}
