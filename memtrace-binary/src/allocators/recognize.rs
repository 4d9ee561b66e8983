//! Which allocators a file holds, by the names of its functions.

use std::collections::{BTreeMap, HashMap};

use memtrace_common::probe::Role;

use super::catalog::{self, Allocator, Signature};
use crate::elf::FunctionSymbol;

#[derive(Clone, Copy)]
pub(super) struct AllocatorFunction {
    pub(super) signature: Signature,
    pub(super) name: &'static str,
    /// For a `new` that is surely the allocator's own, the function that gives the same blocks and
    /// never throws.
    pub(super) substitute: Option<u64>,
}

/// The allocators in the file so named, and their entry points by address.
pub(super) fn recognize(
    file_name: &str,
    functions: &[FunctionSymbol<'_>],
) -> (Vec<&'static Allocator>, BTreeMap<u64, AllocatorFunction>) {
    let mut by_name: HashMap<&[u8], &FunctionSymbol<'_>> = HashMap::new();
    for function in functions {
        let kept = by_name.entry(function.name).or_insert(function);
        if function.is_global && !kept.is_global {
            *kept = function;
        }
    }
    let address_of =
        |prefix: &str, name: &str| Some(by_name.get(format!("{prefix}{name}").as_bytes())?.address);
    let is_marked = |allocator: &&Allocator| {
        allocator.markers.iter().any(|marker| by_name.contains_key(marker.as_bytes()))
    };
    let mut allocators: Vec<&'static Allocator> = catalog::KNOWN.iter().filter(is_marked).collect();
    let is_exported =
        |name: &str| by_name.get(name.as_bytes()).is_some_and(|function| function.is_global);
    let claims_malloc = |allocator: &&Allocator| {
        allocator.signatures().any(|(prefix, name, _)| (prefix, name) == ("", "malloc"))
    };
    if is_exported("malloc") && is_exported("free") && !allocators.iter().any(claims_malloc) {
        allocators.push(&catalog::UNKNOWN);
    }

    let mut entries: BTreeMap<u64, AllocatorFunction> = BTreeMap::new();
    allocators.retain(|allocator| {
        // A program may define an `operator new` of its own, beside an allocator that is linked in.
        let owns_operators = allocator.is_library(file_name)
            || allocator
                .operator_marker
                .is_some_and(|marker| by_name.contains_key(marker.as_bytes()));
        let own = |name| address_of(allocator.functions[0].0, name);
        let defined = allocator.signatures().filter_map(|(prefix, name, signature)| {
            let substitute = if signature.is_aligned {
                own("memalign").or(own("aligned_alloc"))
            } else {
                own("malloc")
            };
            let substitute =
                substitute.filter(|_| owns_operators || !prefix.is_empty() || !signature.may_throw);
            Some((address_of(prefix, name)?, AllocatorFunction { signature, name, substitute }))
        });
        let defined: Vec<_> = defined.collect();
        let allocates = defined.iter().any(|(_, entry)| entry.signature.role != Role::FREE);
        for (address, alias) in defined.into_iter().filter(|_| allocates) {
            // Aliases of one address get one probe, which must suit the most dangerous of them.
            let entry = entries.entry(address).or_insert(alias);
            entry.signature.may_throw |= alias.signature.may_throw;
            entry.substitute = entry.substitute.or(alias.substitute);
        }
        allocates
    });
    (allocators, entries)
}
