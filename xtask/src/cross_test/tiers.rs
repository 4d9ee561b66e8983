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
pub(super) const UNITS: [&str; 4] =
    ["memtrace_binary", "memtrace_common", "memtrace_gate", "memtrace_tracer"];

/// `qemu-user` does not deliver a `SIGBUS` as the kernel would, and has no debug file for libc. The
/// others take long there, and ask nothing of a processor.
pub(super) const NOT_IN_USER_MODE: &[&str] =
    &["truncation::", "that_addr2line_finds", "family::", "govern::", "an_enormous_map"];

/// Those of `tests/tests/host` whose subject depends on the processor, and whose programs a guest has.
const OF_HOST: &[&str] = &[
    "anonymous_memory_with_no_known_owner",
    "a_cpp_class_is_named",
    "a_profile_that_is_off",
    "a_thread_state_is_found",
    "compatibility::a_recording",
    "each_group_has_its_verdict",
    "fibers::made_by_boost",
    "fibers::made_by_makecontext_in",
    "fibers::that_",
    "go::newest::malloc",
    "jemalloc_is_within",
    "on_each_allocator_that_lists",
    "nested_calls_are_sampled_once",
    "python::debian::",
    "python_objects_have_their_types",
    "the_hosts_glibc_equals",
];
/// Each release of Debian has its own Java. The tests of mimalloc are for version 2, which Debian 12 has.
const OF_BOOKWORM: &[&str] =
    &["every_function_of_mimalloc_2", "gperftools_and_musl_have", "jdk_17::cpu", "jdk_17::leaks"];
const OF_TRIXIE: &[&str] = &["jdk_25::cpu", "jdk_25::leaks"];

const TOO_SLOW: [&str; 2] = ["a_thousand_cycles", "two_hundred_kills"];

/// The arguments for each executable. With none, that of the host is not run.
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

/// `filters` choose among all of the kernel's tests, and among the names that are listed here of the others.
pub(super) fn choose(release: Release, is_short: bool, is_slow: bool, filters: &[String]) -> Tier {
    let of_release = match release {
        Release::Bookworm => OF_BOOKWORM,
        Release::Trixie => OF_TRIXIE,
    };
    let is_wanted = |name: &&str| filters.is_empty() || filters.iter().any(|it| name.contains(it));
    let of_host =
        [OF_HOST, of_release].concat().into_iter().filter(|it| !is_short && is_wanted(it));
    let mut of_kernel = filters.to_vec();
    if is_short && filters.is_empty() {
        of_kernel.extend(SHORT.iter().map(|&it| it.to_owned()));
    }
    // Of the slow tests, emulation has time only for those that were made for it.
    let skipped = if is_slow { &TOO_SLOW[..] } else { &["slow::"] };
    of_kernel.extend(skipped.iter().flat_map(|it| ["--skip", it].map(str::to_owned)));
    Tier { of_kernel, of_host: of_host.map(str::to_owned).collect() }
}
