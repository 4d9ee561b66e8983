//! Tells an allocator's own frames by their names, which also works where its binary is not at hand.

use memtrace_profile::record::Location;

const LIBRARIES: [&str; 2] = ["libjemalloc", "libtcmalloc"];
/// A build of jemalloc or tcmalloc may put one of these before its functions' names.
const PREFIXES: [&str; 5] = ["", "je_", "_rjem_", "_rjem_je_", "tc_"];
/// `malloc` jumps to `malloc_default`, and so leaves no frame of its own under that.
const ENTRY_POINTS: [&str; 12] = [
    "malloc",
    "malloc_default",
    "calloc",
    "realloc",
    "memalign",
    "posix_memalign",
    "aligned_alloc",
    "valloc",
    "mallocx",
    "rallocx",
    "xallocx",
    "prof_backtrace",
];
/// Functions whose names begin like this are an allocator's, or only pass a request on to it.
const BEGINNINGS: [&str; 4] = ["operator new", "tc_new", "tcmalloc::", "newImpl<"];
/// Rust's functions that pass a request on to its global allocator begin like this.
const RUST_BEGINNINGS: [&str; 4] = ["__rust_", "__rustc::__r", "__rdl_", "__rg_"];

pub(super) fn is_known(location: &Location) -> bool {
    LIBRARIES.iter().any(|library| location.library.starts_with(library))
        || location.functions.first().is_some_and(|function| is_allocators(&function.name))
}

fn is_allocators(name: &str) -> bool {
    let begins = |beginnings: &[&str]| beginnings.iter().any(|it| name.starts_with(it));
    let mut bare_names = PREFIXES.iter().filter_map(|prefix| name.strip_prefix(prefix));
    bare_names.any(|bare| ENTRY_POINTS.contains(&bare))
        || begins(&BEGINNINGS)
        || begins(&RUST_BEGINNINGS) && name.contains("alloc")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_own_wrapper_is_not_taken_for_the_allocator() {
        for name in ["malloc", "_rjem_je_malloc_default", "operator new[]", "__rust_alloc_zeroed"] {
            assert!(is_allocators(name), "{name}");
        }
        for name in ["xmalloc", "zmalloc", "malloc_pool", "Pool::malloc", "__rust_try", "main"] {
            assert!(!is_allocators(name), "{name}");
        }
    }
}
