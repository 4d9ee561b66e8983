//! Which probes watch the allocators in a file.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use memtrace_common::address::ElfAddress;
use memtrace_common::probe::{Argument, Flags, Probe, Role, Site};
use memtrace_gate::GatePlan;

use super::blind_spot::{BlindSpot, unknown_functions, unseen_hosts};
use super::declaration::Declaration;
use super::entry::{Entry, explore};
use super::gate_plan::{GateObstacle, plan_gate};
use super::inlined;
use super::recognize::{AllocatorFunction, Recognized};
use super::signature::Signature;
use crate::arch::probe::RET_FLAGS;
use crate::code::body::{Body, Explorer};
use crate::code::site;
use crate::elf::{Elf, FunctionSymbol};

/// At most this many functions of each kind that a file can have without end are decoded. The others
/// count as unseen.
const MAX_EXPLORED: usize = 64;

pub struct ProbePlan {
    allocators: Vec<&'static str>,
    gate: Result<GatePlan, GateObstacle>,
    entry_points: Vec<EntryPoint>,
    /// How the names of the allocators' own functions begin.
    internals: Vec<String>,
    /// The file holds nothing but an allocator.
    is_dedicated: bool,
    blind_spot: Option<BlindSpot>,
    declared_functions: Vec<String>,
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

impl EntryPoint {
    /// `None` if the function has no code. An allocator that `is_known` does nothing behind our back.
    fn new(elf: &Elf<'_>, entry: &Entry, is_known: bool) -> Option<Self> {
        let (Entry { address, body, .. }, signature) = (entry, entry.function.signature);
        let Signature { role, pointer, size, count, is_in_heap, needs_mark, .. } = signature;
        let (code, wanted) = (elf.bytes_from(*address), [pointer, size, count]);
        let choices = site::choose(code, *address, wanted, is_in_heap, &body.jump_targets)?;
        let [site, site_apart] = choices.map(|choice| {
            let mut probe = Probe::new(role, Flags::empty());
            probe.flags.set(Flags::STEPPED, choice.is_stepped);
            probe.flags.set(Flags::LEAF, is_known && signature.is_plain() && !entry.nests());
            probe.flags.set(Flags::IN_HEAP, needs_mark);
            probe.flags.set(Flags::IN_WORDS, signature.is_in_words);
            [probe.pointer, probe.size, probe.count] = choice.arguments;
            probe.pushed = choice.pushed;
            Some(Site { offset: elf.file_offset(choice.address)?, probe })
        });
        let ret = |&address: &u64, flags, result| {
            let mut probe = Probe::new(Role::RET, flags);
            probe.pointer = result;
            Some(Site { offset: elf.file_offset(address)?, probe })
        };
        let rets = body.rets.iter().map(|address| ret(address, RET_FLAGS, Argument::RESULT));
        let tail_calls = body
            .memset_tail_calls
            .iter()
            .map(|address| ret(address, Flags::empty(), Argument::FIRST));
        let rets = rets.chain(tail_calls).collect::<Option<_>>().filter(|_| !body.escapes);
        Some(Self {
            signature,
            site: site?,
            site_apart: site_apart?,
            rets,
            code: body.parts.clone(),
        })
    }
}

impl ProbePlan {
    pub(crate) fn new(
        elf: &Elf<'_>,
        name: &str,
        functions: &[FunctionSymbol<'_>],
        boundaries: &[u64],
        declarations: &[Declaration],
    ) -> Self {
        let Recognized { allocators, entries: mut named, declared } =
            Recognized::new(name, functions, declarations);
        let internals = allocators.iter().flat_map(|allocator| {
            allocator.internals.iter().copied().chain([allocator.prefix.as_str()])
        });
        let mut plan = Self {
            allocators: allocators.iter().map(|allocator| allocator.name).collect(),
            gate: Err(GateObstacle::NoAllocator),
            entry_points: Vec::new(),
            internals: internals.filter(|start| !start.is_empty()).map(str::to_owned).collect(),
            is_dedicated: allocators.iter().any(|allocator| allocator.is_dedicated),
            blind_spot: None,
            declared_functions: declared,
        };
        if allocators.is_empty() {
            return plan;
        }
        let mut hosts = inlined::hosts(elf, functions);
        hosts.retain(|_, host| !plan.is_dedicated && !plan.is_internal(host.name.as_bytes()));
        for (&address, host) in
            hosts.iter().filter(|(_, host)| host.signature.is_some()).take(MAX_EXPLORED)
        {
            let wrapper = |signature| AllocatorFunction {
                signature,
                name: host.name.clone(),
                substitute: None,
            };
            named.extend(host.signature.map(|signature| (address, wrapper(signature))));
        }
        let explorer = Explorer::new(elf, boundaries);
        let internal = functions.iter().filter(|function| plan.is_internal(function.name));
        let internal: HashSet<u64> = internal.map(|function| function.address).collect();
        let entries = explore(&explorer, &named, |at| plan.is_dedicated || internal.contains(&at));
        let is_known = allocators.iter().all(|allocator| allocator.is_known);
        plan.entry_points =
            entries.iter().filter_map(|it| EntryPoint::new(elf, it, is_known)).collect();
        plan.gate = match is_known {
            true => plan_gate(elf, &explorer, &entries),
            false => Err(GateObstacle::UnknownAllocator),
        };
        // A function that calls an entry point is seen there.
        let mut allowance = 0..MAX_EXPLORED;
        let unknown = unknown_functions(name, functions, &allocators, |address| {
            let reaches_one = |body: Body| {
                body.call_targets.union(&body.jump_targets).any(|to| named.contains_key(to))
            };
            named.contains_key(&address)
                || allowance.next().is_some() && reaches_one(explorer.body(address))
        });
        plan.blind_spot = unknown.or_else(|| unseen_hosts(hosts, &entries));
        plan
    }

    /// The names of the allocators that the file holds.
    pub fn allocators(&self) -> &[&'static str] {
        &self.allocators
    }

    pub(crate) fn blind_spot(&self) -> Option<BlindSpot> {
        self.blind_spot.clone()
    }

    /// Those of the functions that the user has declared which the file has.
    pub fn declared_functions(&self) -> &[String] {
        &self.declared_functions
    }

    pub fn gate(&self) -> Result<&GatePlan, GateObstacle> {
        self.gate.as_ref().map_err(Clone::clone)
    }

    /// The probes, those that end a call or a block's life before those that begin one.
    pub fn sites(&self, may_probe_returns: bool) -> Vec<Site> {
        let (mut sites, mut rets) = (Vec::new(), BTreeMap::new());
        for entry_point in &self.entry_points {
            let mut site = entry_point.site;
            // An exception cannot unwind through a return probe.
            if site.probe.role.allocates()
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
        sites.sort_by_key(|site| site.probe.role.allocates());
        rets.into_values().chain(sites).collect()
    }

    /// Whether the code at `address`, in the function so named, is an allocator's own.
    pub fn owns(&self, ElfAddress(address): ElfAddress, function: Option<&str>) -> bool {
        let mut code = self.entry_points.iter().flat_map(|entry_point| &entry_point.code);
        self.is_dedicated
            || code.any(|code| code.contains(&address))
            || function.is_some_and(|name| self.is_internal(name.as_bytes()))
    }

    fn is_internal(&self, function: &[u8]) -> bool {
        self.internals.iter().any(|start| function.starts_with(start.as_bytes()))
    }
}
