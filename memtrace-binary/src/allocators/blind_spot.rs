//! Looks in a file for signs of memory that the probes will not see. The catalog always lags behind the
//! allocators, and a report must not claim to be exact when it has.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog;
use super::entry::Entry;
use super::inlined::Host;
use super::recognize::Allocator;
use crate::elf::{Elf, FunctionSymbol};

/// A notice names this many functions at most.
const MAX_NAMED: usize = 8;
/// A name with one of these words asks about blocks, or manages something other than a block.
const HARMLESS: &[&str] = &[
    "arena", "check", "conf", "deferred", "get", "good", "hook", "info", "message", "mode",
    "nallocx", "sallocx", "set", "stats", "subproc", "trim", "usable",
];

/// Why a file may hold memory that no probe sees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlindSpot {
    /// The file is a Go program whose heap profile cannot be found.
    Go,
    /// The allocator so named is linked in, and none of its functions has a name that memtrace knows.
    Unnamed(&'static str),
    /// An allocator exports these functions, which seem to allocate or free and are not in the catalog.
    UnknownFunctions(Vec<String>),
    /// These functions hold a copy of an allocator's code. Unless one `allocates`, they only free.
    Inlined { functions: Vec<String>, allocates: bool },
}

/// An allocator that left its mark in a file's constants, and is not among those `found` there.
pub(crate) fn unnamed_allocator(
    elf: &Elf<'_>,
    file_name: &str,
    functions: &[FunctionSymbol<'_>],
    found: &[&str],
) -> Option<BlindSpot> {
    // memtrace's own programs hold every allocator's marks, and none of their code.
    let constants = elf.section(".rodata").filter(|_| !file_name.starts_with("memtrace"))?;
    let is_marked = |text: &str| memchr::memmem::find(constants, text.as_bytes()).is_some();
    // From 3.13 on CPython has a mimalloc inside, which few builds use. What that maps is seen as mappings.
    let is_python = || functions.iter().any(|function| function.name == b"PyMem_RawMalloc");
    let mut missing = catalog::KNOWN.iter().filter(|row| !found.contains(&row.name));
    let row = missing.find(|row| {
        row.telltale.is_some_and(is_marked) && !(row.name == "mimalloc" && is_python())
    })?;
    Some(BlindSpot::Unnamed(row.name))
}

/// The allocation functions that the file so named exports, unless `is_seen` holds for their addresses.
pub(super) fn unknown_functions(
    file_name: &str,
    functions: &[FunctionSymbol<'_>],
    allocators: &[Allocator],
    mut is_seen: impl FnMut(u64) -> bool,
) -> Option<BlindSpot> {
    let exported = || {
        let exported = functions.iter().filter(|function| function.is_exported);
        exported
            .filter_map(|function| Some((str::from_utf8(function.name).ok()?, function.address)))
    };
    let mut unknown = BTreeSet::new();
    for allocator @ Allocator { prefix, .. } in allocators {
        let stems = || exported().filter_map(|(name, at)| Some((name.strip_prefix(prefix)?, at)));
        // A jemalloc that exports this exports all its internal functions, and those prove nothing.
        if stems().any(|(stem, _)| stem == "malloc_default") {
            continue;
        }
        // In a program or in libc, most functions without a prefix have nothing to do with the allocator.
        let are_all_its_own = !prefix.is_empty()
            || allocator.is_dedicated
            || !allocator.is_known && file_name.contains(".so");
        let suspects = stems().filter(|&(stem, address)| {
            (are_all_its_own || extends_a_standard_name(stem))
                && names_allocation(stem)
                && !is_seen(address)
        });
        unknown.extend(suspects.take(MAX_NAMED).map(|(stem, _)| format!("{prefix}{stem}")));
    }
    (!unknown.is_empty())
        .then(|| BlindSpot::UnknownFunctions(unknown.into_iter().take(MAX_NAMED).collect()))
}

/// The `hosts` of inlined code that no call of an entry point accounts for.
pub(super) fn unseen_hosts(hosts: BTreeMap<u64, Host>, entries: &[Entry]) -> Option<BlindSpot> {
    let is_seen = |address: &u64| {
        let mut bodies = entries.iter().map(|entry| &entry.body);
        bodies.any(|it| {
            it.call_targets.contains(address) || it.parts.iter().any(|part| part.contains(address))
        })
    };
    let unseen: Vec<Host> =
        hosts.into_iter().filter(|(at, _)| !is_seen(at)).map(|(_, host)| host).collect();
    let allocates = unseen.iter().any(|host| host.allocates);
    let functions: Vec<String> = unseen.into_iter().take(MAX_NAMED).map(|host| host.name).collect();
    (!functions.is_empty()).then_some(BlindSpot::Inlined { functions, allocates })
}

fn extends_a_standard_name(name: &str) -> bool {
    ["malloc_", "calloc_", "realloc_"].iter().any(|start| name.starts_with(start))
}

/// Whether a function's name, without its allocator's prefix, suggests that it allocates or frees.
fn names_allocation(stem: &str) -> bool {
    let words: Vec<&str> = stem.split('_').collect();
    let allocates = |word: &&str| {
        ["alloc", "allocn", "allocx", "allocate", "memalign", "free"]
            .iter()
            .any(|it| word.ends_with(it))
    };
    // Names that begin with an underscore are the implementation's own, or mangled.
    !stem.starts_with('_')
        && words.iter().any(allocates)
        && !words.iter().any(|word| HARMLESS.contains(word))
        && stem != "malloc_size"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_whether_its_function_may_allocate_or_free() {
        for name in
            ["malloc_with_usize", "ufree", "theap_zalloc_small", "smallocx_54eaed", "free_size"]
        {
            assert!(names_allocation(name), "{name}");
        }
        for name in
            ["malloc_usable_size", "malloc_size", "mallctl", "nallocx", "freeze", "__libc_free"]
        {
            assert!(!names_allocation(name), "{name}");
        }
    }
}
