//! Windows: buffers that are memory of other buffers, at a place that the run decides.
//!
//! Accesses to a window are affine like any others, so only transfers ever hear of the place. A
//! window is reached between its `open` and its `close`, which count as accesses to it and to the
//! memory under it. That is all that a pass needs to keep the two in order. Meanwhile nothing else
//! writes that memory or the index, and nothing else reads memory that the window writes. A window
//! on memory that is never written needs no `close`.

use std::fmt::{self, Display, Formatter};

use opentrn_hlo::ElementType;

use super::{Access, Affine, NestBufferId};

#[derive(Clone, Debug, PartialEq)]
pub struct Opening {
    pub window: Access,
    pub place: Place,
    /// Whether steps write through the window.
    pub is_written: bool,
}

/// Where a window's first byte is. The accesses have no axes.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// `index * step` bytes past `start`. The index is an `s32` that keeps the window in the
    /// buffer.
    Displaced {
        start: Access,
        index: Access,
        step: u32,
    },
    /// One for each of the `rounds` of the outermost loop.
    ByRound(Vec<Access>),
}

impl Access {
    /// One byte of a buffer.
    pub fn byte(buffer: NestBufferId, offset: i64) -> Access {
        Access {
            buffer,
            element: ElementType::U8,
            at: Affine {
                offset,
                ..Affine::default()
            },
        }
    }
}

impl Opening {
    pub fn new(window: NestBufferId, place: Place, is_written: bool) -> Opening {
        Opening {
            window: Access::byte(window, 0),
            place,
            is_written,
        }
    }

    /// A byte of each buffer under the window.
    pub fn under(&self) -> &[Access] {
        match &self.place {
            Place::Displaced { start, .. } => std::slice::from_ref(start),
            Place::ByRound(starts) => starts,
        }
    }

    pub(super) fn for_each_access(&self, opens: bool, mut visit: impl FnMut(&Access, bool)) {
        if let (Place::Displaced { index, .. }, true) = (&self.place, opens) {
            visit(index, false);
        }
        self.under().iter().for_each(|start| visit(start, false));
        let written = self.under().iter().filter(|_| self.is_written);
        written.for_each(|start| visit(start, true));
        visit(&self.window, true);
    }

    pub(super) fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let (index, under) = match &mut self.place {
            Place::Displaced { start, index, .. } => (Some(index), std::slice::from_mut(start)),
            Place::ByRound(starts) => (None, &mut starts[..]),
        };
        index.into_iter().chain(under).chain([&mut self.window])
    }
}

impl Display for Opening {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mode = if self.is_written { "written " } else { "" };
        write!(f, "{mode}b{}", self.window.buffer)?;
        match &self.place {
            Place::Displaced { start, index, step } => {
                write!(f, " at {start} plus {index} times {step}")
            }
            Place::ByRound(starts) => {
                let starts = Vec::from_iter(starts.iter().map(Access::to_string));
                write!(f, " rounds [{}]", starts.join(", "))
            }
        }
    }
}
