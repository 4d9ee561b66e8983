//! Finds a place for a gate, and makes sure that the process can afford one.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::Address;
use memtrace_gate::REACH;
use memtrace_gate::layout::TOTAL_BYTES;
use memtrace_profile::units::bytes;
use procfs_core::FromRead;
use procfs_core::process::{Limit, LimitValue, Limits};

use crate::model::Mapping;
use crate::target::{Cgroup, Process};

/// This address lies above any `vm.mmap_min_addr` in use.
const LOWEST_ADDRESS: Address = Address(1 << 20);
/// A gate must leave the process more than it takes.
const WANTED_BYTES: u64 = 4 << 20;
const WANTED_MAPPINGS: usize = 32;
/// The kernel keeps a stack this far from the mapping below it, as `stack_guard_gap`.
const STACK_GUARD: u64 = 1 << 20;
/// A stack with no limit is left this much room.
const UNLIMITED_STACK: u64 = 64 << 30;

/// Fails unless the process has room for a gate, and for `more` bytes of address space.
pub(super) fn check(process: &Process, more: u64) -> Result<()> {
    let ensure_room = |what: &str, left: Option<u64>, wanted: u64| {
        ensure!(
            left.is_none_or(|left| left >= wanted),
            "it is within {} of {what}, and a gate takes {}",
            bytes(wanted),
            bytes(TOTAL_BYTES)
        );
        Ok(())
    };
    ensure_room("its cgroup's memory limit", Cgroup::of(process).headroom(process), WANTED_BYTES)?;
    let (limits, status) = (Limits::from_file(process.path("limits"))?, process.status()?);
    let left = |limit, used| Some(soft(limit)?.saturating_sub(status.bytes(used)?));
    ensure_room("its RLIMIT_AS", left(limits.max_address_space, "VmSize"), WANTED_BYTES + more)?;
    ensure_room("its RLIMIT_DATA", left(limits.max_data_size, "VmData"), WANTED_BYTES)?;
    let most: usize = fs::read_to_string("/proc/sys/vm/max_map_count")?.trim().parse()?;
    ensure!(
        process.mappings()?.len() + WANTED_MAPPINGS <= most,
        "it has nearly as many mappings as vm.max_map_count allows"
    );
    Ok(())
}

fn soft(limit: Limit) -> Option<u64> {
    match limit.soft_limit {
        LimitValue::Value(bytes) => Some(bytes),
        LimitValue::Unlimited => None,
    }
}

/// A free address from which a gate and all of `code` can reach each other. Once the process has been
/// seen to take such an address first, it `is_contested`.
pub(super) fn vacancy(
    process: &Process,
    code: &Range<Address>,
    is_contested: bool,
) -> Result<Address> {
    let stack = soft(Limits::from_file(process.path("limits"))?.max_stack_size);
    choose(&process.mappings()?, code, stack.unwrap_or(UNLIMITED_STACK), is_contested).with_context(
        || format!("there is no free address within {} of its allocator", bytes(REACH)),
    )
}

/// Chooses the nearest gap, and one below the code before any above it; or if addresses are contested, the
/// highest gap.
///
/// The gate goes at the top of a gap, since a `brk` heap grows at the bottom. But under the stack it
/// goes at the bottom. That place is near the libraries that a process starts with, and stays free
/// however much the process maps, since the kernel hands out addresses from there downward.
fn choose(
    mappings: &[Mapping],
    code: &Range<Address>,
    stack_limit: u64,
    is_contested: bool,
) -> Option<Address> {
    let floors =
        std::iter::once(LOWEST_ADDRESS).chain(mappings.iter().map(|mapping| mapping.range.end));
    let places = floors.zip(mappings).filter_map(|(floor, above)| {
        let top = above.range.start.0.checked_sub(TOTAL_BYTES).filter(|&top| floor.0 <= top)?;
        if above.path.as_os_str() != "[stack]" {
            return Some(Address(top));
        }
        let lowest = above.range.end.0.saturating_sub(stack_limit).min(above.range.start.0);
        (floor.0 + TOTAL_BYTES + STACK_GUARD <= lowest).then_some(floor)
    });
    let is_near =
        |place: &Address| (*place + TOTAL_BYTES).max(code.end) - code.start.min(*place) < REACH;
    let near = places.filter(is_near);
    match is_contested {
        true => near.max(),
        false => near.min_by_key(|&place| (place > code.start, place.0.abs_diff(code.start.0))),
    }
}

#[cfg(test)]
mod tests {
    use memtrace_common::address::FileOffset;

    use super::*;

    const MIB: u64 = 1 << 20;
    const LIBC: u64 = 0x7f00_0000_0000;

    /// The place beside a libc with `below` bytes mapped under it, and a stack that ends 128 MiB above it.
    fn place(below: u64, stack_limit: u64) -> Option<u64> {
        let mapping = |start: u64, end: u64, path: &str| Mapping {
            range: Address(start)..Address(end),
            is_accessible: true,
            is_executable: false,
            is_writable: true,
            offset: FileOffset(0),
            inode: 0,
            path: path.into(),
        };
        let mappings = [
            mapping(LIBC - below, LIBC, ""),
            mapping(LIBC, LIBC + 2 * MIB, "libc.so.6"),
            mapping(LIBC + 129 * MIB, LIBC + 130 * MIB, "[stack]"),
        ];
        choose(&mappings, &mappings[1].range, stack_limit, false).map(|place| place.0)
    }

    #[test]
    fn a_gate_goes_below_its_library_or_else_above_it_but_never_where_the_stack_may_grow() {
        let far = REACH / 4 * 3;
        assert_eq!(place(far, 8 * MIB), Some(LIBC - far - TOTAL_BYTES));
        assert_eq!(place(50 << 30, 8 * MIB), Some(LIBC + 2 * MIB));
        assert_eq!(place(50 << 30, 127 * MIB), None);
    }
}
