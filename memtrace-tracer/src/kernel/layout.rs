//! Reads the layout of the kernel's structures from its BTF.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use btf_rs::{Backend, Btf, Type};
use memtrace_binary::{memory_file, path_of};
use memtrace_common::kernel::{Offsets, SpaceOffsets};

use crate::target::arch::URETPROBE_FUNCTIONS;

const PATH: &str = "/sys/kernel/btf/vmlinux";

pub(super) struct Layout {
    pub(super) offsets: Offsets,
    /// This is `None` before Linux 6.14, where the tracepoints of an address space's lock spell out the
    /// path of a cgroup each time. That would slow other processes more than `sys_exit` does.
    pub(super) space: Option<SpaceOffsets>,
    pub(super) sys_exit_type: u32,
    pub(super) task_iterator_type: u32,
    /// Whether a return probe's trampoline makes a system call, as it does from Linux 6.11 on.
    pub(super) has_uretprobe_syscall: bool,
}

impl Layout {
    pub(super) fn read() -> Result<Self> {
        let btf = open().with_context(|| {
            format!("cannot read {PATH}. memtrace needs sysfs, and Linux 6.1 or later with CONFIG_DEBUG_INFO_BTF")
        })?;
        let id = |name: &str| btf.resolve_ids_by_name(name).ok()?.first().copied();
        let mut structures = HashMap::new();
        let mut offset = |path| offset(&btf, &mut structures, path);
        let offsets = Offsets::resolve(|path| {
            offset(path).with_context(|| {
                format!("this kernel has no {path}. memtrace needs Linux 6.1 or later with CONFIG_UPROBES")
            })
        })?;
        Ok(Self {
            offsets,
            space: offset("trace_event_raw_mmap_lock.memcg_id")
                .and_then(|_| SpaceOffsets::resolve(offset))
                .ok(),
            sys_exit_type: id("btf_trace_sys_exit").context("this kernel has no system call tracepoints. memtrace needs CONFIG_TRACEPOINTS and CONFIG_BPF_EVENTS")?,
            task_iterator_type: function_id(&btf, "bpf_iter_task").context("this kernel has no BPF iterators. memtrace needs Linux 6.1 or later")?,
            has_uretprobe_syscall: URETPROBE_FUNCTIONS.into_iter().any(|name| id(name).is_some()),
        })
    }
}

/// Maps the BTF, since parsing every type takes far longer than finding our few. Before Linux 6.16
/// only a copy of it can be mapped.
fn open() -> Result<Btf> {
    let mut copy = memory_file()?;
    io::copy(&mut File::open(PATH)?, &mut copy)?;
    Ok(Btf::from_file_with_backend(path_of(&copy), Backend::Mmap)?)
}

/// A structure may have the same name as the function.
fn function_id(btf: &Btf, name: &str) -> Option<u32> {
    let mut ids = btf.resolve_ids_by_name(name).ok()?.into_iter();
    ids.find(|&id| matches!(btf.resolve_type_by_id(id), Ok(Type::Func(_))))
}

/// The offset of `struct.field.subfield`. The search for a structure goes through all types, so those that
/// have been found are kept in `structures`.
fn offset(
    btf: &Btf,
    structures: &mut HashMap<&'static str, Type>,
    path: &'static str,
) -> Result<u32> {
    let mut names = path.split('.');
    let mut within = match structures.entry(names.next().unwrap_or_default()) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(new) => {
            let mut candidates = btf.resolve_types_by_name(new.key())?.into_iter();
            let found = candidates.find(|it| matches!(it, Type::Struct(_)));
            new.insert(found.context("no such structure")?).clone()
        }
    };
    let mut total = 0;
    for name in names {
        let (offset, member_type) = member(btf, &within, name).context("no such field")?;
        (total, within) = (total + offset, member_type);
    }
    Ok(total)
}

/// Looks inside anonymous members and through qualifiers, as C does.
fn member(btf: &Btf, within: &Type, name: &str) -> Option<(u32, Type)> {
    let (Type::Struct(composite) | Type::Union(composite)) = within else {
        return member(btf, &btf.resolve_chained_type(within.as_btf_type()?).ok()?, name);
    };
    composite.members.iter().find_map(|field| {
        let (offset, field_type) = (field.bit_offset() / 8, btf.resolve_chained_type(field).ok()?);
        match btf.resolve_name(field).unwrap_or_default().as_str() {
            "" => member(btf, &field_type, name).map(|(inner, found)| (offset + inner, found)),
            own => (own == name).then_some((offset, field_type)),
        }
    })
}
