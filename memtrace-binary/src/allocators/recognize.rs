//! Which allocators a file holds, by the names of its functions.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::blind_spot::{BlindSpot, unnamed_allocator};
use super::catalog::{self, OPERATORS, Prefix, Row};
use super::declaration::{Declaration, check_roles};
use super::signature::Signature;
use crate::demangle::plain_name;
use crate::elf::{Elf, FunctionSymbol};

/// A file with more jemallocs than this has only so many probed. No real one comes near.
const MAX_PREFIXES: usize = 8;

#[derive(Clone)]
pub(super) struct AllocatorFunction {
    pub(super) signature: Signature,
    pub(super) name: String,
    /// For a `new` that is surely the allocator's own, the function that gives the same blocks and
    /// never throws.
    pub(super) substitute: Option<u64>,
}

/// An allocator as one file has it.
pub(super) struct Allocator {
    pub(super) name: &'static str,
    pub(super) prefix: String,
    /// How the names of its internal functions begin, if not with the prefix.
    pub(super) internals: &'static [&'static str],
    /// It has a row of its own in the catalog.
    pub(super) is_known: bool,
    /// The file holds nothing else.
    pub(super) is_dedicated: bool,
}

#[derive(Default)]
pub(super) struct Recognized {
    pub(super) allocators: Vec<Allocator>,
    /// Their entry points, by address.
    pub(super) entries: BTreeMap<u64, AllocatorFunction>,
    /// The declared functions that the file has, whether or not they are enough to be probed.
    pub(super) declared: Vec<String>,
}

/// The functions of a file, by name.
struct Names<'a>(HashMap<&'a [u8], &'a FunctionSymbol<'a>>);

impl<'a> Names<'a> {
    fn new(functions: &'a [FunctionSymbol<'a>]) -> Self {
        let mut by_name: HashMap<_, &FunctionSymbol<'_>> = HashMap::new();
        for function in functions {
            // Link-time optimization gives a static function this suffix, and changes nothing else.
            let name = function.name.trim_suffix(b".lto_priv.0");
            let kept = by_name.entry(name).or_insert(function);
            if function.is_global && !kept.is_global {
                *kept = function;
            }
        }
        Self(by_name)
    }

    fn address(&self, prefix: &str, name: &str) -> Option<u64> {
        Some(self.0.get(format!("{prefix}{name}").as_bytes())?.address)
    }

    fn is_global(&self, name: &str) -> bool {
        self.0.get(name.as_bytes()).is_some_and(|function| function.is_global)
    }

    /// The prefixes under which the file has a row's allocator.
    fn prefixes(&self, row: &Row) -> Vec<String> {
        let markers =
            |prefix: &str| row.markers.iter().flat_map(|it| self.address(prefix, it)).count();
        if let Prefix::Fixed(prefix) = row.prefix {
            return Vec::from_iter((markers(prefix) > 0).then(|| prefix.to_owned()));
        }
        // A linker may have left a program only the functions that it calls, so `malloc` marks the usual
        // prefixes too. Any other prefix takes two markers, since others imitate single functions.
        let is_usual = |prefix: &str| prefix.ends_with("je_") || prefix == "_rjem_";
        let candidates = self.0.keys().flat_map(|name| {
            let endings = row.markers.iter().chain(&["malloc"]);
            endings.filter_map(|ending| str::from_utf8(name.strip_suffix(ending.as_bytes())?).ok())
        });
        let mut prefixes: BTreeSet<&str> = candidates.collect();
        prefixes.retain(|prefix| is_usual(prefix) || markers(prefix) >= 2);
        prefixes.into_iter().take(MAX_PREFIXES).map(str::to_owned).collect()
    }

    /// Finds a function by its symbol, or by its C++ or Rust name if that has no overloads. A function
    /// in those languages may throw.
    fn declared(&self, name: &str, signature: Signature) -> Option<(u64, Signature)> {
        let Some((_, last)) = name.rsplit_once("::") else {
            let may_throw = name.starts_with("_Z") && signature.role.allocates();
            return Some((self.address("", name)?, Signature { may_throw, ..signature }));
        };
        let is_named = |function: &&&FunctionSymbol<'_>| {
            // A name with a dot is a piece that the compiler has split off.
            memchr::memmem::find(function.name, last.as_bytes()).is_some()
                && !function.name.contains(&b'.')
                && plain_name(&String::from_utf8_lossy(function.name)) == name
        };
        let addresses: BTreeSet<u64> =
            self.0.values().filter(is_named).map(|it| it.address).collect();
        let address = *addresses.first().filter(|_| addresses.len() == 1)?;
        Some((address, Signature { may_throw: signature.role.allocates(), ..signature }))
    }
}

impl Recognized {
    /// The allocators in the file so named.
    pub(super) fn new(
        file_name: &str,
        functions: &[FunctionSymbol<'_>],
        declarations: &[Declaration],
    ) -> Self {
        let (names, mut found, mut has_malloc) = (Names::new(functions), Self::default(), false);
        for row in catalog::KNOWN {
            for prefix in names.prefixes(row) {
                has_malloc |= prefix.is_empty() || !row.bare.is_empty();
                found.add_row(row, prefix, file_name, &names);
            }
        }
        // Up to glibc 2.31 the loader exports a `malloc`, which it uses only until it has loaded libc.
        let is_loader = names.is_global("_dl_allocate_tls");
        if !has_malloc && !is_loader && names.is_global("malloc") && names.is_global("free") {
            found.add_row(&catalog::UNKNOWN, String::new(), file_name, &names);
        }
        declarations.iter().for_each(|declaration| found.add_declared(declaration, &names));
        found
    }

    fn add_row(&mut self, row: &Row, prefix: String, file_name: &str, names: &Names<'_>) {
        let is_dedicated = row.library.is_some_and(|library| file_name.starts_with(library));
        // A program may define an `operator new` of its own, beside an allocator that is linked in.
        let owns_operators =
            is_dedicated || row.operator_marker.is_some_and(|it| names.address("", it).is_some());
        let replaces_malloc = prefix.is_empty() || !row.bare.is_empty();
        let operators =
            &[OPERATORS][..usize::from(row.has_operators && (replaces_malloc || owns_operators))];
        let own = catalog::each(row.own).map(|function| (prefix.as_str(), function, true));
        let bare = catalog::each(row.bare).chain(catalog::each(operators));
        let bare = bare.map(|function| ("", function, owns_operators));
        let defined = own.chain(bare).filter_map(|(its_prefix, (name, signature), is_own)| {
            let mut substitutes =
                signature.substitutes().iter().filter(|_| is_own || !signature.may_throw);
            let substitute = substitutes.find_map(|substitute| names.address(&prefix, substitute));
            let function =
                AllocatorFunction { signature, name: format!("{its_prefix}{name}"), substitute };
            Some((names.address(its_prefix, name)?, function))
        });
        let defined: Vec<_> = defined.collect();
        if !defined.iter().any(|(_, function)| function.signature.role.allocates()) {
            return;
        }
        for (address, alias) in defined {
            // Aliases of one address get one probe, which must suit the most dangerous of them.
            let (may_throw, substitute) = (alias.signature.may_throw, alias.substitute);
            let entry = self.entries.entry(address).or_insert(alias);
            entry.signature.may_throw |= may_throw && !row.never_throws;
            entry.substitute = entry.substitute.or(substitute);
        }
        let (name, internals, is_known) = (row.name, row.internals, !row.markers.is_empty());
        self.allocators.push(Allocator { name, prefix, internals, is_known, is_dedicated });
    }

    fn add_declared(&mut self, declaration: &Declaration, names: &Names<'_>) {
        let defined = declaration.functions().filter_map(|(name, signature)| {
            let (address, signature) = names.declared(name, signature)?;
            Some((
                address,
                AllocatorFunction { signature, name: name.to_owned(), substitute: None },
            ))
        });
        let defined: Vec<_> = defined.collect();
        self.declared.extend(defined.iter().map(|(_, function)| function.name.clone()));
        if check_roles(defined.iter().map(|(_, function)| function.signature)).is_err() {
            return;
        }
        // The catalog knows better than the user which of its own functions may throw.
        defined.into_iter().for_each(|(address, it)| _ = self.entries.entry(address).or_insert(it));
        self.allocators.push(Allocator {
            name: "a declared allocator",
            prefix: String::new(),
            internals: &[],
            is_known: false,
            is_dedicated: false,
        });
    }
}

/// The allocators in the file so named, with one that has left only its mark there.
pub(crate) fn allocator_names(elf: &Elf<'_>, file_name: &str) -> Vec<&'static str> {
    let functions: Vec<_> = elf.functions().collect();
    let found = Recognized::new(file_name, &functions, &[]);
    let mut names: Vec<_> = found.allocators.iter().map(|allocator| allocator.name).collect();
    if let Some(BlindSpot::Unnamed(name)) = unnamed_allocator(elf, file_name, &functions, &names) {
        names.push(name);
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The name and the prefix of each allocator in a file with these functions.
    fn recognized(names: &str) -> Vec<String> {
        let symbol = |(name, address): (&'_ str, u64)| (name.to_owned(), address);
        let names: Vec<_> = names.split(' ').zip(1..).map(symbol).collect();
        let functions = names.iter().map(|(name, address)| FunctionSymbol {
            name: name.as_bytes(),
            address: *address,
            is_global: true,
            is_exported: true,
        });
        let found = Recognized::new("file", &functions.collect::<Vec<_>>(), &[]);
        found.allocators.iter().map(|it| format!("{}/{}", it.name, it.prefix)).collect()
    }

    #[test]
    fn each_allocator_is_told_from_those_that_look_like_it() {
        for (names, expected) in [
            ("malloc free mallocx sdallocx", &["jemalloc/"][..]),
            ("je_arrow_malloc je_arrow_mallocx je_arrow_dallocx", &["jemalloc/je_arrow_"]),
            ("duckdb_je_malloc _rjem_malloc", &["jemalloc/_rjem_", "jemalloc/duckdb_je_"]),
            ("checked_mallocx xmalloc", &[]),
            (
                "malloc free sdallocx TCMallocInternalMalloc",
                &["Google's tcmalloc/TCMallocInternal"],
            ),
            ("malloc free je_malloc", &["jemalloc/je_", "an unknown allocator/"]),
            ("malloc free _dl_allocate_tls", &[]),
        ] {
            assert_eq!(recognized(names), expected, "{names}");
        }
    }
}
