//! Reads and changes the tables of functions through which CPython calls its allocator.
//!
//! A hook, such as tracemalloc's or that of `-X dev`, takes a table's place and keeps a copy of it, which it
//! may put back at any moment. The gate goes into the innermost copy. A stub there does just what its
//! function does, so the interpreter works whichever of the two it copies.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use memtrace_common::address::Address;
use memtrace_gate::{AllocatorTable, Redirect};

use super::installed::{Gate, open_memory};
use crate::target::Process;

const MAX_HOOKS: usize = 4;

/// The tables of the mem and the object domain, given the addresses of those and of the raw domain's before
/// them. `None` if all three lead to `malloc`. The functions must be those in the interpreter's own `code`.
pub(crate) fn object_tables(
    process: &Process,
    addresses: [Address; 3],
    code: &Range<Address>,
) -> Result<Option<[AllocatorTable; 2]>> {
    let memory = open_memory(process)?;
    let redirects: Vec<Redirect> =
        Gate::all_in(process)?.iter().flat_map(Gate::redirects).collect();
    let original = |found: Address| {
        redirects.iter().find(|it| it.stub == found).map_or(found, |it| it.original)
    };
    let [raw, mem, objects] = addresses.map(|address| {
        innermost(&memory, address)
            .map(|(_, functions)| AllocatorTable { address, functions: functions.map(original) })
    });
    let foreign = "it has an allocator or a hook that is not Python's own";
    let tables = [mem.context(foreign)?, objects.context(foreign)?];
    ensure!(tables.iter().flat_map(|table| &table.functions).all(|it| code.contains(it)), foreign);
    Ok(raw.is_none_or(|raw| raw.functions != tables[1].functions).then_some(tables))
}

/// The address of the first function in the table behind all hooks, and those functions.
fn innermost(memory: &File, mut table: Address) -> Option<(Address, [Address; 4])> {
    let read = |address: Address| {
        let mut words = [Address(0); 5];
        memory.read_exact_at(bytemuck::cast_slice_mut(&mut words), address.0).ok().map(|()| words)
    };
    for _ in 0..=MAX_HOOKS {
        // Only the interpreter's own allocators have no context. A hook's is its copy of the table, which
        // for the debug hooks comes after a letter.
        let [context, functions @ ..] = read(table)?;
        if context == Address(0) {
            return Some((table + 8, functions));
        }
        table = context + if (1..256).contains(&read(context)?[0].0) { 8 } else { 0 };
    }
    None
}

/// Where the pointer of a redirect lies now, and where it leads.
pub(super) fn pointer(memory: &File, redirect: &Redirect) -> Option<(Address, Address)> {
    let (first, functions) = innermost(memory, redirect.table)?;
    functions.get(redirect.index as usize).map(|&function| (first + 8 * redirect.index, function))
}

/// Has the pointer lead to `function`, if it leads to the redirect's original or to its stub.
///
/// The pointer is an aligned word, which the kernel copies in one store, so no thread meets half of it.
pub(super) fn point(memory: &File, redirect: &Redirect, function: Address) -> io::Result<()> {
    match pointer(memory, redirect) {
        Some((place, found)) if [redirect.original, redirect.stub].contains(&found) => {
            memory.write_all_at(&function.0.to_le_bytes(), place.0)
        }
        Some(_) | None => Err(io::Error::other("it has changed its allocator meanwhile")),
    }
}
