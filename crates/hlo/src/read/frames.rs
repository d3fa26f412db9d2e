//! The user's line in an instruction's stack of Python frames.

use std::iter::successors;

use super::messages::StackFrameIndex;

/// Far above the 10 that JAX keeps by default. It also ends a stack that is a cycle.
const MOST_FRAMES: usize = 256;

/// The tables count from 1.
fn entry<T>(table: &[T], id: u32) -> Option<&T> {
    table.get((id as usize).wrapping_sub(1))
}

fn is_installed(file: &str) -> bool {
    file.contains("/site-packages/") || file.contains("/dist-packages/")
}

impl StackFrameIndex {
    /// The innermost frame that is in no installed library, or else the innermost.
    pub fn users_line(&self, innermost: u32) -> Option<(&str, u32)> {
        let first = entry(&self.frames, innermost);
        let frames = successors(first, |frame| entry(&self.frames, frame.parent_id));
        let mut lines = frames.take(MOST_FRAMES).map_while(|frame| {
            let location = entry(&self.locations, frame.location_id)?;
            let file = entry(&self.file_names, location.file_name_id)?;
            Some((file.as_str(), location.line))
        });
        let innermost = lines.clone().next();
        lines.find(|(file, _)| !is_installed(file)).or(innermost)
    }
}
