//! Reads the names and sizes of PostgreSQL's memory contexts, which are its pools, from version 13 on.

use std::collections::{BTreeMap, HashSet};

use memtrace_profile::survey::Row;

use crate::survey::images::{Image, TOP_MEMORY_CONTEXT};
use crate::survey::pages::Pages;
use crate::target::Process;

const MAX_CONTEXTS: usize = 200_000;
const MAX_NAMES: usize = 1024;
const MAX_LISTED: usize = 16;

/// The largest contexts, summed by name. It is empty for any other program.
pub(in crate::survey) fn contexts(process: &Process, image: &Image, pages: &Pages) -> Vec<Row> {
    let Some(&top) = image.variables().get(TOP_MEMORY_CONTEXT) else { return Vec::new() };
    // For the address of each name, this has the number of its contexts and their bytes.
    let mut by_name: BTreeMap<u64, (u64, u64)> = BTreeMap::new();
    let (mut pending, mut seen) = (vec![(pages.word(top), 0)], HashSet::new());
    while let Some((context, expected_parent)) = pending.pop() {
        let [_, bytes, _, parent, first_child, _, next_sibling, name] = pages.words(context);
        if context == 0
            || parent != expected_parent
            || seen.len() >= MAX_CONTEXTS
            || !seen.insert(context)
        {
            continue;
        }
        pending.extend([(first_child, context), (next_sibling, parent)]);
        // Only a name that is part of the program's file is read, so nothing of its data can leave.
        if image.is_constant(name) && (by_name.len() < MAX_NAMES || by_name.contains_key(&name)) {
            let (count, sum) = by_name.entry(name).or_default();
            (*count, *sum) = (*count + 1, sum.saturating_add(bytes));
        }
    }
    let mut largest: Vec<_> = by_name.into_iter().collect();
    largest.sort_by_key(|&(_, (.., bytes))| std::cmp::Reverse(bytes));
    largest.truncate(MAX_LISTED);
    let Some(reader) = image.reader(process, pages) else { return Vec::new() };
    let row = |(name, (blocks, in_use_bytes))| {
        Some(Row { name: reader.string(name)?, blocks, in_use_bytes, ..Row::default() })
    };
    largest.into_iter().filter_map(row).collect()
}
