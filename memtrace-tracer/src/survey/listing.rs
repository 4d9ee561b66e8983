//! Keeps a list of like parts short, so that a survey stays small whatever the target has.

use std::collections::BTreeMap;

use memtrace_profile::survey::{Kind, Part};

const MAX_FILES: usize = 8;
const MAX_PROCESSES: usize = 64;
/// A name is cut to this many bytes.
const MAX_NAME_BYTES: usize = 256;

/// Makes one part of those that get the same name, and counts them.
fn merged(parts: impl IntoIterator<Item = Part>, name_of: impl Fn(&Part) -> String) -> Vec<Part> {
    let mut by_name: BTreeMap<String, Part> = BTreeMap::new();
    for mut part in parts {
        part.name = memtrace_binary::bounded_name(&name_of(&part), MAX_NAME_BYTES).into_owned();
        match by_name.get_mut(&part.name) {
            Some(sum) => {
                (sum.count, part.count) = (sum.count.or(Some(1)), part.count.or(Some(1)));
                sum.absorb(part);
            }
            None => _ = by_name.insert(part.name.clone(), part),
        }
    }
    by_name.into_values().collect()
}

/// Keeps the `kept` largest parts, and merges the others by the name that they get.
fn shortened(mut parts: Vec<Part>, kept: usize, name_of: impl Fn(&Part) -> String) -> Vec<Part> {
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes.max(part.size_bytes.unwrap_or(0))));
    if parts.len() > kept + 1 {
        let rest = merged(parts.split_off(kept), name_of);
        parts.extend(rest);
    }
    parts
}

/// A group of files or mappings. It lists the largest, and sums up the others by their directories.
pub(super) fn largest(kind: Kind, name: &str, parts: Vec<Part>) -> Part {
    let size_bytes = parts.iter().filter_map(|part| part.size_bytes).reduce(u64::saturating_add);
    let by_directory = |part: &Part| match part.name.rsplit_once('/') {
        Some((directory, _)) => format!("{directory}/*"),
        None => "others".to_owned(),
    };
    let parts = shortened(merged(parts, |part| part.name.clone()), MAX_FILES, by_directory);
    let parts = shortened(parts, 2 * MAX_FILES, |_| "the rest".to_owned());
    Part { size_bytes, ..Part::sum(kind, name, parts) }
}

/// Lists the largest processes, and sums up the others by their names.
pub(super) fn processes(parts: Vec<Part>) -> Vec<Part> {
    let parts = shortened(parts, MAX_PROCESSES, |part| part.name.clone());
    shortened(parts, 2 * MAX_PROCESSES, |_| Part::UNNAMED_PROCESSES.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_small_files_are_summed_by_their_directory() {
        let file =
            |index: u64| Part::new(Kind::SharedMemory, format!("/dev/shm/{index}"), 1000 + index);
        let group = largest(Kind::SharedMemory, "", (0..100).map(file).collect());
        assert_eq!((group.bytes, group.parts.len()), (104_950, MAX_FILES + 1));
        assert_eq!((&*group.parts[0].name, group.parts[0].count), ("/dev/shm/*", Some(92)));
    }
}
