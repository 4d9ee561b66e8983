//! An allocator's entry point, with all the code that a call of it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::recognize::AllocatorFunction;
use crate::code::body::{Body, Explorer};

/// No allocator's entry points lead to this many internal functions.
const MAX_HELPERS: usize = 1024;

pub(super) struct Entry {
    pub(super) address: u64,
    pub(super) function: AllocatorFunction,
    pub(super) body: Body,
    /// The call may go on in another function that allocates, which leaves no sign on the stack.
    pub(super) jumps_to_another: bool,
    /// It has no other way to return than through such a function.
    pub(super) always_jumps: bool,
    pub(super) calls_another: bool,
    /// It jumps to a function that resizes. One that jumps to `malloc` only for a null block does not.
    jumps_to_resize: bool,
    calls_resize: bool,
    /// The code of the internal functions through which it may call another.
    pub(super) helpers: Vec<Range<u64>>,
}

/// The entry points that need watching. `is_internal` tells whether a function is an allocator's own.
pub(super) fn explore(
    explorer: &Explorer<'_>,
    functions: &BTreeMap<u64, AllocatorFunction>,
    is_internal: impl Fn(u64) -> bool,
) -> Vec<Entry> {
    let allocates = |to: &u64| functions.get(to).is_some_and(|it| it.signature.role.allocates());
    let resizes = |to: &u64| functions.get(to).is_some_and(|it| it.signature.resizes());
    // A function that only jumps to another like it is one more alias.
    let is_alias = |address: u64, function: &AllocatorFunction| {
        let target = explorer.forwards_to(address).filter(|&to| to != address);
        target
            .and_then(|to| functions.get(&to))
            .is_some_and(|it| it.signature == function.signature)
    };
    let mut bodies: BTreeMap<u64, Body> = BTreeMap::new();
    let mut helpers_of = |body: &Body| {
        let (mut pending, mut seen) = (Vec::from_iter(body.call_targets.clone()), BTreeSet::new());
        let mut helpers = Vec::new();
        while let Some(address) = pending.pop().filter(|_| bodies.len() < MAX_HELPERS) {
            if !functions.contains_key(&address) && is_internal(address) && seen.insert(address) {
                let helper = bodies.entry(address).or_insert_with(|| explorer.body(address));
                pending.extend(&helper.call_targets);
                if helper.call_targets.union(&helper.jump_targets).any(allocates) {
                    helpers.extend(helper.parts.iter().cloned());
                }
            }
        }
        helpers
    };
    let distinct = functions.iter().filter(|&(&address, function)| !is_alias(address, function));
    let entries = distinct.map(|(&address, function)| {
        let (body, allocates_itself) = (explorer.body(address), allocates(&address));
        let others =
            Vec::from_iter(body.jump_targets.iter().filter(|&to| *to != address && allocates(to)));
        let their_rets = || others.iter().flat_map(|&&to| explorer.body(to).rets).collect();
        let jumps = allocates_itself && !others.is_empty();
        let always_jumps = jumps && body.rets.is_subset(&their_rets());
        // In mimalloc 3.7, a heap's `new` jumps to a theap's only at a thread's first use of that heap. A gate
        // could not wrap a call that throws, and may well give that one call two chances to be sampled.
        let jumps_only_at_first = function.signature.may_throw
            && function.signature.needs_mark
            && others.iter().all(|to| functions[to].signature.is_in_theap());
        Entry {
            address,
            function: function.clone(),
            jumps_to_another: always_jumps || jumps && !jumps_only_at_first,
            always_jumps,
            calls_another: body.call_targets.iter().any(allocates),
            jumps_to_resize: others.iter().copied().any(resizes),
            calls_resize: body.call_targets.iter().any(resizes),
            helpers: if allocates_itself { helpers_of(&body) } else { Vec::new() },
            body,
        }
    });
    entries.filter(|entry| !entry.only_passes_on()).collect()
}

impl Entry {
    /// Whether it hands each call to another function, perhaps in another file, and is counted there. Each
    /// probe less shortens a detach, whose time in the kernel grows with the number of traced processes.
    fn only_passes_on(&self) -> bool {
        let signature = self.function.signature;
        signature.is_reallocarray() && (self.jumps_to_resize || self.body.escapes)
            || signature.is_wrapper && (self.jumps_to_resize || self.calls_resize)
    }

    /// Whether a call of it may reach another function that allocates.
    pub(super) fn nests(&self) -> bool {
        self.jumps_to_another || self.calls_another || !self.helpers.is_empty() || self.body.escapes
    }
}
