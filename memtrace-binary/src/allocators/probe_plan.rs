//! Which probes watch the allocators in a file.

use std::collections::BTreeMap;
use std::ops::Range;

use memtrace_common::address::ElfAddress;
use memtrace_common::probe::{Argument, Flags, Probe, Role, Site};
use memtrace_gate::x86_64::GatePlan;

use super::catalog::{Allocator, Signature};
use super::gate_plan::{GateObstacle, plan_gate};
use super::recognize::{AllocatorFunction, recognize};
use crate::arch::body::Explorer;
use crate::arch::site;
use crate::elf::{Elf, FunctionSymbol};

pub struct ProbePlan {
    allocators: Vec<&'static Allocator>,
    gate: Result<GatePlan, GateObstacle>,
    entry_points: Vec<EntryPoint>,
    /// The file holds nothing but an allocator.
    is_dedicated: bool,
}

struct EntryPoint {
    signature: Signature,
    site: Site,
    /// The kernel's `handler_chain` gives a call a return probe if any link on the instruction has one,
    /// even a link to another process. So a process that must have none is probed here instead.
    site_apart: Site,
    /// Where its result can be seen; `None` if it can also return from somewhere else.
    rets: Option<Vec<Site>>,
    code: Vec<Range<u64>>,
}

impl ProbePlan {
    pub(crate) fn new(
        elf: &Elf<'_>,
        name: &str,
        functions: &[FunctionSymbol<'_>],
        boundaries: &[u64],
    ) -> Self {
        let (allocators, mut entries) = recognize(name, functions);
        if allocators.is_empty() {
            let gate = Err(GateObstacle::NoAllocator);
            return Self { allocators, gate, entry_points: Vec::new(), is_dedicated: false };
        }
        let explorer = Explorer::new(elf, boundaries);
        // A function that only jumps to another like it is one more alias.
        let all = entries.clone();
        entries.retain(|&address, entry| {
            let target = explorer
                .forwards_to(address)
                .filter(|&to| to != address)
                .and_then(|to| all.get(&to));
            target.is_none_or(|target| target.signature != entry.signature)
        });
        let is_known = allocators.iter().all(|allocator| !allocator.markers.is_empty());
        let bodies: Vec<_> = entries
            .iter()
            .map(|(&address, entry)| (address, entry, explorer.body(address)))
            .collect();
        let allocates = |address: &u64| {
            all.get(address).is_some_and(|entry| entry.signature.role != Role::FREE)
        };

        let entry_points =
            bodies.iter().filter_map(|&(entry, &AllocatorFunction { signature, .. }, ref body)| {
                let Signature { role, pointer, size, count, .. } = signature;
                // This one only hands the call to `realloc`, and is counted there. Each probe less
                // shortens a detach, whose time in the kernel grows with the number of traced processes.
                if signature.is_reallocarray()
                    && (body.jump_targets.iter().any(|to| *to != entry && allocates(to))
                        || body.escapes)
                {
                    return None;
                }
                let choices = site::choose(
                    elf.bytes_from(entry),
                    entry,
                    [pointer, size, count],
                    &body.jump_targets,
                )?;
                let nests = body.jump_targets.union(&body.call_targets).any(allocates);
                let is_leaf = is_known && signature.is_plain() && !nests && !body.escapes;
                let [site, site_apart] = choices.map(|choice| {
                    let mut probe = Probe::new(role, Flags::empty());
                    probe.flags.set(Flags::STEPPED, choice.is_stepped);
                    probe.flags.set(Flags::LEAF, is_leaf);
                    [probe.pointer, probe.size, probe.count] = choice.arguments;
                    probe.pushed = choice.pushed;
                    Some(Site { offset: elf.file_offset(choice.address)?, probe })
                });
                let ret = |&address: &u64, flags, result| {
                    let mut probe = Probe::new(Role::RET, flags);
                    probe.pointer = result;
                    Some(Site { offset: elf.file_offset(address)?, probe })
                };
                let rets =
                    body.rets.iter().map(|address| ret(address, Flags::STEPPED, Argument::RESULT));
                let tail_calls = body
                    .memset_tail_calls
                    .iter()
                    .map(|address| ret(address, Flags::empty(), Argument::FIRST));
                let rets = rets.chain(tail_calls).collect::<Option<_>>();
                Some(EntryPoint {
                    signature,
                    site: site?,
                    site_apart: site_apart?,
                    rets: rets.filter(|_| !body.escapes),
                    code: body.parts.clone(),
                })
            });
        Self {
            entry_points: entry_points.collect(),
            gate: match is_known {
                true => plan_gate(elf, &explorer, &bodies, allocates),
                false => Err(GateObstacle::UnknownAllocator),
            },
            is_dedicated: allocators.iter().any(|allocator| allocator.is_library(name)),
            allocators,
        }
    }

    pub fn allocators(&self) -> &[&'static Allocator] {
        &self.allocators
    }

    pub fn gate(&self) -> Result<&GatePlan, GateObstacle> {
        self.gate.as_ref().map_err(|&obstacle| obstacle)
    }

    /// The probes, those that end a call or a block's life before those that begin one.
    pub fn sites(&self, may_probe_returns: bool) -> Vec<Site> {
        let (mut sites, mut rets) = (Vec::new(), BTreeMap::new());
        for entry_point in &self.entry_points {
            let mut site = entry_point.site;
            // An exception cannot unwind through a return probe.
            if site.probe.role != Role::FREE
                && (entry_point.signature.may_throw || !may_probe_returns)
            {
                // A function that escapes has handed the work to another file, whose probes will see it.
                let Some(own_rets) = &entry_point.rets else { continue };
                rets.extend(own_rets.iter().map(|&ret| (ret.offset, ret)));
                if !entry_point.signature.may_throw {
                    site = entry_point.site_apart;
                }
                // Every such call must be noted, or its `ret` would end one that had thrown.
                site.probe.flags = (site.probe.flags - Flags::LEAF) | Flags::ENDS_AT_RET;
            }
            sites.push(site);
        }
        sites.sort_by_key(|site| site.probe.role != Role::FREE);
        rets.into_values().chain(sites).collect()
    }

    /// Whether the code at `address`, in the function so named, is an allocator's own.
    pub fn owns(&self, ElfAddress(address): ElfAddress, function: Option<&str>) -> bool {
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
