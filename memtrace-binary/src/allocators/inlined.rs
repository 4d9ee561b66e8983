//! Finds the functions into which link-time optimization has copied jemalloc's fast paths. Redis is built
//! that way, and then never calls `je_malloc`. Each copy gives itself away by a call of the slow path.

use std::collections::BTreeMap;

use super::catalog::{self, INLINING_WRAPPERS};
use super::signature::Signature;
use crate::arch::branches::direct_branches_to;
use crate::demangle::plain_name;
use crate::elf::{Elf, FunctionSymbol};

/// How the name of each slow path ends, and whether that path allocates.
const SLOW_PATHS: [(&str, bool); 4] = [
    ("je_malloc_default", true),
    ("je_realloc_internal", true),
    ("je_free_default", false),
    ("je_sdallocx_default", false),
];

/// A function that calls a slow path.
pub(super) struct Host {
    pub(super) name: String,
    pub(super) allocates: bool,
    /// What the function does as a whole, if it is a wrapper that the catalog has.
    pub(super) signature: Option<Signature>,
}

/// The callers of slow paths, by address. The allocator's own entry points are among them.
pub(super) fn hosts(elf: &Elf<'_>, functions: &[FunctionSymbol<'_>]) -> BTreeMap<u64, Host> {
    let slow_path = |function: &FunctionSymbol<'_>| {
        let name = function.name.split(|&byte| byte == b'.').next()?;
        let (_, allocates) = SLOW_PATHS.iter().find(|(end, _)| name.ends_with(end.as_bytes()))?;
        Some((function.address, *allocates))
    };
    let slow_paths: BTreeMap<u64, bool> = functions.iter().filter_map(slow_path).collect();
    let mut hosts: BTreeMap<u64, Host> = BTreeMap::new();
    if slow_paths.is_empty() {
        return hosts;
    }
    let by_address: BTreeMap<u64, &[u8]> =
        functions.iter().map(|it| (it.address, it.name)).collect();
    for (site, target) in direct_branches_to(elf, |target| slow_paths.contains_key(&target)) {
        if let Some((&address, symbol)) = by_address.range(..=site).next_back() {
            let host =
                hosts.entry(address).or_insert_with(|| host(&String::from_utf8_lossy(symbol)));
            host.allocates |= slow_paths[&target];
        }
    }
    hosts
}

fn host(symbol: &str) -> Host {
    let name = plain_name(symbol);
    let known = catalog::each(&[INLINING_WRAPPERS]).find(|(known, _)| *known == name);
    // A function that the compiler has split or specialized may have lost arguments. One that frees still
    // needs its first.
    let is_whole = symbol.split('.').nth(1).is_none_or(|suffix| suffix == "lto_priv");
    let is_usable = |it: &Signature| is_whole || !it.role.allocates() && !symbol.ends_with(".cold");
    Host { name, allocates: false, signature: known.map(|(_, it)| it).filter(is_usable) }
}
