//! The shadow of a flat memory: a number for each byte, at first zero.
//!
//! A page keeps one number for as many bytes as its accesses have always taken together.

use super::entry;

/// A guess.
const PAGE_BITS: u32 = 15;
const PAGE: usize = 1 << PAGE_BITS;

#[derive(Default)]
pub struct Pages(Vec<Page>);

/// Without cells, all of it is zero.
#[derive(Default)]
struct Page {
    /// A cell stands for `1 << shift` bytes.
    shift: u32,
    cells: Box<[u32]>,
}

impl Page {
    #[cold]
    fn refine(&mut self, shift: u32) {
        let mut cells = vec![0; PAGE >> shift];
        if !self.cells.is_empty() {
            cells
                .chunks_mut(1 << (self.shift - shift))
                .zip(&self.cells)
                .for_each(|(finer, &cell)| finer.fill(cell));
        }
        *self = Page {
            shift,
            cells: cells.into(),
        };
    }
}

/// How many cells at the front are equal.
#[inline(always)]
fn streak(cells: &[u32]) -> usize {
    let first = cells[0];
    let same =
        |chunk: &&[u32; 16]| chunk.iter().fold(0, |differs, cell| differs | cell ^ first) == 0;
    let skipped = 16 * cells.as_chunks().0.iter().take_while(same).count();
    skipped
        + cells[skipped..]
            .iter()
            .take_while(|&&cell| cell == first)
            .count()
}

/// Calls `visit` with each page of a run, and the bytes of it.
#[inline(always)]
fn for_each_page(mut start: usize, len: usize, mut visit: impl FnMut(usize, usize, usize)) {
    let end = start + len;
    while start < end {
        let from = start % PAGE;
        let taken = (PAGE - start % PAGE).min(end - start);
        visit(start / PAGE, from, from + taken);
        start += taken;
    }
}

impl Pages {
    /// Calls `visit` with each stretch of one number: that number, its position and its length.
    #[inline]
    pub fn scan(&self, start: usize, len: usize, mut visit: impl FnMut(u32, usize, usize)) {
        for_each_page(start, len, |number, mut from, to| {
            let Some(Page { shift, cells }) =
                self.0.get(number).filter(|page| !page.cells.is_empty())
            else {
                return visit(0, number * PAGE + from, to - from);
            };
            while from < to {
                let rest = &cells[from >> shift..=(to - 1) >> shift];
                let end = to.min(((from >> shift) + streak(rest)) << shift);
                visit(rest[0], number * PAGE + from, end - from);
                from = end;
            }
        });
    }

    /// As [`Pages::scan`], and each stretch takes the number that `change` returns.
    #[inline]
    pub fn map(
        &mut self,
        start: usize,
        len: usize,
        mut change: impl FnMut(u32, usize, usize) -> u32,
    ) {
        for_each_page(start, len, |number, mut from, to| {
            let page = entry(&mut self.0, number);
            let needed = (from | to).trailing_zeros();
            if page.cells.is_empty() || page.shift > needed {
                page.refine(needed);
            }
            while from < to {
                let rest = &mut page.cells[from >> page.shift..to >> page.shift];
                let count = if rest.len() == 1 { 1 } else { streak(rest) };
                let new = change(rest[0], number * PAGE + from, count << page.shift);
                rest[..count].fill(new);
                from += count << page.shift;
            }
        });
    }
}
