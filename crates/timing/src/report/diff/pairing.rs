//! Which line of one profile is which line of the other.
//!
//! An edit moves the lines below it, and the old text is gone by then, so numbers alone do not tell.
//! What a line calls for does: the lines of a file are aligned in order, as `diff` aligns text, with
//! equal operations counting for most and an equal number for the rest. No line is in two pairs.

use std::collections::BTreeMap;
use std::path::Path;

use super::Both;
use crate::report::sources::SourceLine;

/// The most pairs of lines that are compared: 16 MB of scores. Longer files, which only assembly
/// has, are paired by number.
const MOST_COMPARISONS: usize = 4 << 20;

type Pair<'a> = Both<Option<&'a SourceLine>>;
/// In the order of their numbers.
type Lines<'a> = Vec<(u32, &'a SourceLine)>;

/// An HLO instruction with no line is a file of its own.
fn by_file(lines: &[SourceLine]) -> BTreeMap<&str, Lines<'_>> {
    let mut files: BTreeMap<&str, Lines> = BTreeMap::new();
    for line in lines {
        let split = line.source.rsplit_once(':');
        let numbered = split.and_then(|(file, number)| Some((file, number.parse().ok()?)));
        let (file, number) = numbered.unwrap_or((&line.source, 0));
        files.entry(file).or_default().push((number, line));
    }
    for lines in files.values_mut() {
        lines.sort_by_key(|&(number, _)| number);
    }
    files
}

pub(super) fn pairs<'a>(before: &'a [SourceLine], after: &'a [SourceLine]) -> Vec<Pair<'a>> {
    let mut before = by_file(before);
    let mut after = by_file(after);
    let mut pairs = Vec::new();
    // Files are the same by path, or else by name, or else by being the only ones left.
    let keys: [fn(&str) -> &str; 3] = [|path| path, file_name, |_| ""];
    for (round, key) in keys.into_iter().enumerate() {
        let mut groups: BTreeMap<&str, [Vec<&str>; 2]> = BTreeMap::new();
        for (side, files) in [&before, &after].into_iter().enumerate() {
            let has_numbers = |lines: &Lines| lines[0].0 > 0;
            for (&path, _) in files.iter().filter(|it| round == 0 || has_numbers(it.1)) {
                groups.entry(key(path)).or_default()[side].push(path);
            }
        }
        for [old, new] in groups.into_values() {
            if let ([old], [new]) = (&old[..], &new[..]) {
                let old = before.remove(old).unwrap_or_default();
                let new = after.remove(new).unwrap_or_default();
                align(&old, &new, &mut pairs);
            }
        }
    }
    for lines in before.values() {
        align(lines, &[], &mut pairs);
    }
    for lines in after.values() {
        align(&[], lines, &mut pairs);
    }
    pairs
}

fn file_name(path: &str) -> &str {
    let name = Path::new(path).file_name();
    name.and_then(|name| name.to_str()).unwrap_or(path)
}

fn align<'a>(
    old: &[(u32, &'a SourceLine)],
    new: &[(u32, &'a SourceLine)],
    pairs: &mut Vec<Pair<'a>>,
) {
    let likeness = |i: usize, j: usize| {
        4 * u32::from(old[i].1.operations == new[j].1.operations) + u32::from(old[i].0 == new[j].0)
    };
    // `best[i][j]` is the most likeness that the lines from `i` and `j` on can have in all.
    let mut best = Vec::new();
    if old.len().saturating_mul(new.len()) <= MOST_COMPARISONS {
        best = vec![vec![0; new.len() + 1]; old.len() + 1];
        for i in (0..old.len()).rev() {
            for j in (0..new.len()).rev() {
                let paired = likeness(i, j) + best[i + 1][j + 1];
                best[i][j] = paired.max(best[i + 1][j]).max(best[i][j + 1]);
            }
        }
    }
    let mut i = 0;
    let mut j = 0;
    while i < old.len() || j < new.len() {
        let [takes_old, takes_new] = if i == old.len() || j == new.len() {
            [i < old.len(), j < new.len()]
        } else if best.is_empty() {
            [old[i].0 <= new[j].0, new[j].0 <= old[i].0]
        } else if likeness(i, j) > 0 && best[i][j] == likeness(i, j) + best[i + 1][j + 1] {
            [true, true]
        } else {
            let drops_old = best[i][j] == best[i + 1][j];
            [drops_old, !drops_old]
        };
        pairs.push(Both {
            before: takes_old.then(|| old[i].1),
            after: takes_new.then(|| new[j].1),
        });
        i += usize::from(takes_old);
        j += usize::from(takes_new);
    }
}
