//! Which allocators a file holds, and which probes watch them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use memtrace_common::probe::{Flags, Probe, Role};

use super::allocators::{self, Allocator, Signature};
use super::elf::{Elf, Function};
use super::x86_64::body::Explorer;
use super::x86_64::site;
use crate::kernel::Site;

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) allocators: Vec<&'static Allocator>,
    entry_points: Vec<EntryPoint>,
    /// The file holds nothing but an allocator.
    is_dedicated: bool,
}

struct EntryPoint {
    signature: Signature,
    site: Site,
    /// Where its result can be seen; `None` if it can also return from somewhere else.
    rets: Option<Vec<Site>>,
    code: Vec<Range<u64>>,
}

impl Plan {
    pub(super) fn new(
        elf: &Elf<'_>,
        name: &str,
        functions: &[Function<'_>],
        boundaries: &[u64],
    ) -> Self {
        let (allocators, mut signatures) = recognize(functions);
        if allocators.is_empty() {
            return Self::default();
        }
        let explorer = Explorer::new(elf, boundaries);
        // A function that only jumps to another like it is one more alias.
        let all = signatures.clone();
        signatures.retain(|&entry, signature| {
            explorer
                .forwards_to(entry)
                .is_none_or(|to| to == entry || all.get(&to) != Some(signature))
        });
        let is_known = allocators.iter().all(|allocator| !allocator.markers.is_empty());

        let entry_points = signatures.iter().filter_map(|(&entry, &signature)| {
            let body = explorer.body(entry);
            let Signature { role, pointer, size, count, .. } = signature;
            let choice = site::choose(
                elf.bytes_from(entry),
                entry,
                [pointer, size, count],
                &body.jump_targets,
            )?;
            let mut reached = body.jump_targets.union(&body.call_targets);
            let nests = reached.any(|to| all.get(to).is_some_and(|other| other.role != Role::FREE));
            let is_leaf = is_known && signature.is_plain() && !nests && !body.escapes;
            let flags =
                Flags::default().with(Flags::STEPPED, choice.is_stepped).with(Flags::LEAF, is_leaf);
            let mut probe = Probe::new(role, flags);
            [probe.pointer, probe.size, probe.count] = choice.arguments;
            let ret = |&address: &u64, flags, result| {
                let mut probe = Probe::new(Role::RET, flags);
                probe.pointer = result;
                Some(Site { offset: elf.file_offset(address)?, probe })
            };
            let rets = body.rets.iter().map(|address| ret(address, Flags::STEPPED, site::RESULT));
            let fills = body
                .fills
                .iter()
                .map(|address| ret(address, Flags::default(), site::FIRST_ARGUMENT));
            let rets = rets.chain(fills).collect::<Option<_>>();
            Some(EntryPoint {
                signature,
                site: Site { offset: elf.file_offset(choice.address)?, probe },
                rets: rets.filter(|_| !body.escapes),
                code: body.parts,
            })
        });
        let is_library = |allocator: &&Allocator| {
            allocator.library.is_some_and(|library| name.starts_with(library))
        };
        Self {
            entry_points: entry_points.collect(),
            is_dedicated: allocators.iter().any(is_library),
            allocators,
        }
    }

    /// The probes, those that end a call or a block's life before those that begin one.
    pub(crate) fn sites(&self, may_probe_returns: bool) -> Vec<Site> {
        let (mut sites, mut rets) = (Vec::new(), BTreeMap::new());
        for entry_point in &self.entry_points {
            let mut site = entry_point.site;
            // An exception cannot unwind through a return probe.
            if site.probe.role != Role::FREE
                && (entry_point.signature.may_throw || !may_probe_returns)
            {
                // One that escapes has handed the work to another file, whose probes will see it.
                let Some(own_rets) = &entry_point.rets else { continue };
                rets.extend(own_rets.iter().map(|&ret| (ret.offset, ret)));
                // Every such call must be noted, or its `ret` would end one that had thrown.
                site.probe.flags =
                    site.probe.flags.with(Flags::LEAF, false).with(Flags::ENDS_AT_RET, true);
            }
            sites.push(site);
        }
        sites.sort_by_key(|site| site.probe.role != Role::FREE);
        rets.into_values().chain(sites).collect()
    }

    /// Whether the code at `address`, in the function so named, is an allocator's own.
    pub(crate) fn owns(&self, address: u64, function: Option<&str>) -> bool {
        let mut internals = self.allocators.iter().flat_map(|allocator| allocator.internals);
        self.is_dedicated
            || self
                .entry_points
                .iter()
                .flat_map(|entry_point| &entry_point.code)
                .any(|code| code.contains(&address))
            || function.is_some_and(|name| internals.any(|prefix| name.starts_with(prefix)))
    }
}

/// The allocators among `functions`, and the signature at each of their addresses.
fn recognize(functions: &[Function<'_>]) -> (Vec<&'static Allocator>, BTreeMap<u64, Signature>) {
    let mut by_name: HashMap<&str, &Function<'_>> = HashMap::new();
    for function in functions {
        let kept = by_name.entry(function.name).or_insert(function);
        if function.is_global && !kept.is_global {
            *kept = function;
        }
    }
    let is_marked = |allocator: &&Allocator| {
        allocator.markers.iter().any(|marker| by_name.contains_key(marker))
    };
    let mut allocators: Vec<&'static Allocator> =
        allocators::KNOWN.iter().filter(is_marked).collect();
    let is_exported =
        |name| by_name.get(name).is_some_and(|function: &&Function<'_>| function.is_global);
    let claims_malloc =
        |allocator: &&Allocator| allocator.signatures().any(|(name, _)| name == "malloc");
    if is_exported("malloc") && is_exported("free") && !allocators.iter().any(claims_malloc) {
        allocators.push(&allocators::UNKNOWN);
    }

    let mut signatures: BTreeMap<u64, Signature> = BTreeMap::new();
    allocators.retain(|allocator| {
        let defined = allocator
            .signatures()
            .filter_map(|(name, signature)| Some((by_name.get(&*name)?.address, signature)));
        let defined: Vec<_> = defined.collect();
        let allocates = defined.iter().any(|(_, signature)| signature.role != Role::FREE);
        for (address, signature) in defined.into_iter().filter(|_| allocates) {
            // Aliases of one address get one probe, which must suit the most dangerous of them.
            signatures.entry(address).or_insert(signature).may_throw |= signature.may_throw;
        }
        allocates
    });
    (allocators, signatures)
}
