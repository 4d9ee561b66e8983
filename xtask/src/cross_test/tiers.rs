//! Which tests run in which guest of the other processor.

use super::userland::Release;
use crate::arch::Arch;
use crate::vm::Kernel;

/// The short tier covers both kinds of probe, the unwinder, mappings, CPU samples, and the borrowing of threads.
const SHORT: &[&str] =
    &["heap_glibc", "through_glibc", "beside_an_exact_heap", "cpu::", "cycles_of_attach"];
/// These are the programs that it needs.
pub(super) const SHORT_PROGRAMS: &[&str] = &[
    "heap-glibc",
    "heap-glibc-static",
    "mappings-glibc",
    "registers",
    "spin-glibc",
    "stacks-glibc",
    "storm-glibc",
    "storm-jemalloc",
    "storm-musl",
];
/// These crates have code for each processor, or depend on the size of a page.
const SHORT_UNITS: [&str; 4] =
    ["memtrace_binary", "memtrace_common", "memtrace_gate", "memtrace_tracer"];

/// Those of `tests/tests/host` whose subject depends on the processor, and whose programs a guest has.
const OF_HOST: &[&str] = &[
    "anonymous_memory_with_no_known_owner",
    "a_cpp_class_is_named",
    "a_profile_that_is_off",
    "a_thread_state_is_found",
    "compatibility::a_recording",
    "each_group_has_its_verdict",
    "every_function_of_mimalloc_2",
    "fibers::",
    "go::newest::malloc",
    "gperftools_and_musl_have",
    "jemalloc_is_within",
    "lost_blocks_are_the_programs_own",
    "nested_calls_are_sampled_once",
    "python::debian::",
    "python_objects_have_their_types",
    "the_hosts_glibc_equals",
];
/// Each release of Debian has its own Java and its own Python.
const OF_BOOKWORM: &[&str] = &["jdk_17::leaks", "jdk_17::cpu"];
const OF_TRIXIE: &[&str] = &["jdk_25::leaks", "jdk_25::cpu"];

/// The arguments for each executable.
pub(super) struct Tier {
    pub(super) of_kernel: Vec<String>,
    pub(super) of_host: Vec<String>,
}

pub(super) fn kernels(arch: Arch, is_short: bool) -> Vec<String> {
    let large_pages = (arch == Arch::Arm64 && !is_short).then_some("7-16k");
    ["6.1", "7"].into_iter().chain(large_pages).map(str::to_owned).collect()
}

pub(super) fn releases(kernel: &Kernel, is_short: bool) -> &'static [Release] {
    match (is_short, kernel.is_oldest()) {
        (true, true) => &[Release::Bookworm],
        (true, false) => &[Release::Trixie],
        (false, _) => &[Release::Bookworm, Release::Trixie],
    }
}

pub(super) fn has_unit_tests(target: &str, is_short: bool) -> bool {
    SHORT_UNITS.contains(&target) || !is_short && target.starts_with("memtrace")
}

/// `filters` take the place of the lists.
pub(super) fn choose(
    _kernel: &Kernel,
    release: Release,
    is_short: bool,
    is_slow: bool,
    filters: &[String],
) -> Tier {
    let arguments = |listed: &[&[&str]]| {
        let listed = listed.concat().into_iter().filter(|_| filters.is_empty());
        let skipped = ["--skip", "slow::"].into_iter().filter(|_| !is_slow);
        listed.chain(skipped).map(str::to_owned).chain(filters.iter().cloned()).collect()
    };
    let of_release = match release {
        Release::Bookworm => OF_BOOKWORM,
        Release::Trixie => OF_TRIXIE,
    };
    match is_short {
        true => Tier { of_kernel: arguments(&[SHORT]), of_host: arguments(&[&["--skip", "::"]]) },
        false => Tier { of_kernel: arguments(&[]), of_host: arguments(&[OF_HOST, of_release]) },
    }
}
