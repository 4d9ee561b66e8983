//! The allocators that memtrace knows, as data. To add one, add a row.

use super::signature::{
    CALLOC, DELETE_HEAP, DESTROY_HEAP, FREE, MALLOC, MALLOC_WORDS, MEMALIGN, NEW, NEW_ALIGNED,
    POSIX_MEMALIGN, REALLOC, REALLOC_SIZED, REALLOCARR, REALLOCARRAY, REALLOCF, REALPATH,
    RECALLOC_SIZED, SHARE_HEAP, STRDUP, STRNDUP, Signature, XALLOCX,
};

/// Signatures, each with the names of its functions.
pub(super) type Functions = &'static [(Signature, &'static str)];

const STANDARD: Functions = &[
    (MALLOC, "malloc valloc pvalloc"),
    (CALLOC, "calloc"),
    (MEMALIGN, "memalign aligned_alloc"),
    (POSIX_MEMALIGN, "posix_memalign"),
    (REALLOC, "realloc"),
    (REALLOCARRAY, "reallocarray"),
    (FREE, "free cfree free_sized free_aligned_sized"),
];

/// The operators of libstdc++ and libc++ call `malloc`, and need no probes. An allocator's own
/// operators bypass it.
pub(super) const OPERATORS: Functions = &[
    (NEW, "_Znwm _ZnwmRKSt9nothrow_t _Znam _ZnamRKSt9nothrow_t"),
    (NEW_ALIGNED, "_ZnwmSt11align_val_t _ZnwmSt11align_val_tRKSt9nothrow_t"),
    (NEW_ALIGNED, "_ZnamSt11align_val_t _ZnamSt11align_val_tRKSt9nothrow_t"),
    (FREE, "_ZdlPv _ZdlPvRKSt9nothrow_t _ZdlPvSt11align_val_t _ZdlPvSt11align_val_tRKSt9nothrow_t"),
    (FREE, "_ZdaPv _ZdaPvRKSt9nothrow_t _ZdaPvSt11align_val_t _ZdaPvSt11align_val_tRKSt9nothrow_t"),
    (FREE, "_ZdlPvm _ZdlPvmSt11align_val_t _ZdaPvm _ZdaPvmSt11align_val_t"),
];

const JEMALLOC: Functions = &[
    (MALLOC, "mallocx"),
    (REALLOC, "rallocx"),
    (XALLOCX, "xallocx"),
    // Some builds give the last two of these their prefix twice.
    (FREE, "dallocx sdallocx je_free_sized je_free_aligned_sized"),
    // Redis 8 adds these to the jemalloc that it bundles.
    (MALLOC, "malloc_with_usize"),
    (CALLOC, "calloc_with_usize calloc_internal"),
    (REALLOC, "realloc_with_usize"),
    (FREE, "free_with_usize"),
];

/// Redis's wrappers, which are probed only where they hold a copy of jemalloc's fast path.
pub(super) const INLINING_WRAPPERS: Functions = &[
    (MALLOC, "zmalloc zmalloc_usable ztrymalloc ztrymalloc_usable ztrymalloc_usable_internal"),
    (
        REALLOC,
        "zrealloc zrealloc_usable ztryrealloc ztryrealloc_usable ztryrealloc_usable_internal",
    ),
    (FREE, "zfree zfree_usable zfree_with_size"),
];

const GPERFTOOLS: Functions = &[
    (MALLOC, "malloc_skip_new_handler"),
    (NEW, "new new_nothrow newarray newarray_nothrow"),
    (NEW_ALIGNED, "new_aligned new_aligned_nothrow newarray_aligned newarray_aligned_nothrow"),
    (
        FREE,
        "delete delete_nothrow delete_sized delete_aligned delete_aligned_nothrow delete_sized_aligned",
    ),
    (FREE, "deletearray deletearray_nothrow deletearray_sized deletearray_aligned"),
    (FREE, "deletearray_aligned_nothrow deletearray_sized_aligned"),
];

/// Google's tcmalloc ends the process where others would throw. Each of its other operators is an alias
/// of one of these.
const GOOGLE_TCMALLOC: Functions = &[
    (MALLOC, "Malloc Valloc Pvalloc AllocAtLeast SizeReturningNew SizeReturningNewAligned"),
    (MALLOC, "New NewNothrow NewAligned NewAlignedNothrow"),
    (CALLOC, "Calloc"),
    (MEMALIGN, "Memalign AlignedAlloc AlignedAllocAtLeast"),
    (POSIX_MEMALIGN, "PosixMemalign"),
    (REALLOC, "Realloc"),
    (REALLOCARRAY, "ReallocArray"),
    (FREE, "Free FreeSized FreeAlignedSized Sdallocx Delete DeleteSized DeleteSizedAligned"),
];

const GOOGLE_OPERATORS: Functions = &[
    (MALLOC, "_Znwm12__hot_cold_t _ZnwmRKSt9nothrow_t12__hot_cold_t"),
    (MALLOC, "_Znam12__hot_cold_t _ZnamRKSt9nothrow_t12__hot_cold_t"),
    (MALLOC, "_ZnwmSt11align_val_t12__hot_cold_t _ZnwmSt11align_val_tRKSt9nothrow_t12__hot_cold_t"),
    (MALLOC, "_ZnamSt11align_val_t12__hot_cold_t _ZnamSt11align_val_tRKSt9nothrow_t12__hot_cold_t"),
    (MALLOC, "__size_returning_new __size_returning_new_hot_cold"),
    (MALLOC, "__size_returning_new_aligned __size_returning_new_aligned_hot_cold"),
    (MALLOC, "tcmalloc_size_returning_operator_new tcmalloc_size_returning_operator_new_nothrow"),
    (MALLOC, "tcmalloc_size_returning_operator_new_aligned"),
    (MALLOC, "tcmalloc_size_returning_operator_new_aligned_nothrow"),
    (MALLOC, "tcmalloc_size_returning_operator_new_hot_cold"),
    (MALLOC, "tcmalloc_size_returning_operator_new_hot_cold_nothrow"),
    (MALLOC, "tcmalloc_size_returning_operator_new_aligned_hot_cold"),
    (MALLOC, "tcmalloc_size_returning_operator_new_aligned_hot_cold_nothrow"),
];

/// The functions that are missing here, such as `mi_wcsdup`, call one that is listed.
const MIMALLOC: Functions = &[
    (MALLOC, "zalloc malloc_small zalloc_small umalloc umalloc_small uzalloc uzalloc_small"),
    (MALLOC, "malloc_aligned malloc_aligned_at zalloc_aligned zalloc_aligned_at"),
    (MALLOC, "umalloc_aligned uzalloc_aligned malloc_reserve zalloc_reserve"),
    (MALLOC_WORDS, "wmalloc_small wzalloc_small"),
    (CALLOC, "mallocn ucalloc calloc_aligned calloc_aligned_at"),
    (REALLOC, "urealloc urealloc_aligned realloc_aligned realloc_aligned_at"),
    (REALLOC, "rezalloc rezalloc_aligned rezalloc_aligned_at"),
    (REALLOC_SIZED, "rezalloc_sized rezalloc_aligned_sized rezalloc_aligned_at_sized"),
    (RECALLOC_SIZED, "recalloc_sized recalloc_aligned_sized recalloc_aligned_at_sized"),
    (REALLOCF, "reallocf"),
    (REALLOCARR, "reallocarr"),
    (REALLOCARRAY, "reallocn recalloc recalloc_aligned recalloc_aligned_at"),
    (REALLOCARRAY, "aligned_recalloc aligned_offset_recalloc"),
    (STRDUP, "strdup mbsdup"),
    (STRNDUP, "strndup"),
    (REALPATH, "realpath"),
    (NEW, "new new_nothrow"),
    (NEW_ALIGNED, "new_aligned new_aligned_nothrow"),
    (CALLOC.throwing(), "new_n"),
    (REALLOC.throwing(), "new_realloc"),
    (REALLOCARRAY.throwing(), "new_reallocn"),
    (FREE, "ufree free_small free_size free_aligned free_size_aligned free_sized_aligned"),
    (FREE, "free_small_nonnull free_small_local free_small_local_nonnull"),
];

const MIMALLOC_HEAPS: Functions = &[
    (MALLOC.in_heap(), "heap_malloc heap_malloc_small heap_malloc_aligned heap_malloc_aligned_at"),
    (MALLOC.in_heap(), "heap_zalloc heap_zalloc_small heap_zalloc_aligned heap_zalloc_aligned_at"),
    (MALLOC.in_heap(), "heap_malloc_reserve heap_zalloc_reserve"),
    (CALLOC.in_heap(), "heap_mallocn heap_calloc heap_calloc_aligned heap_calloc_aligned_at"),
    (REALLOC.in_heap(), "heap_realloc heap_reallocf heap_realloc_aligned heap_realloc_aligned_at"),
    (REALLOC.in_heap(), "heap_rezalloc heap_rezalloc_aligned heap_rezalloc_aligned_at"),
    (REALLOC_SIZED.in_heap(), "heap_rezalloc_sized heap_rezalloc_aligned_sized"),
    (REALLOC_SIZED.in_heap(), "heap_rezalloc_aligned_at_sized"),
    // The form with `_at` has a seventh argument, which a gate would not pass on.
    (RECALLOC_SIZED.in_heap(), "heap_recalloc_sized heap_recalloc_aligned_sized"),
    (REALLOCARRAY.in_heap(), "heap_reallocn heap_recalloc"),
    (REALLOCARRAY.in_heap(), "heap_recalloc_aligned heap_recalloc_aligned_at"),
    (STRDUP.in_heap(), "heap_strdup"),
    (STRNDUP.in_heap(), "heap_strndup"),
    (REALPATH.in_heap(), "heap_realpath"),
    (NEW.in_heap(), "heap_alloc_new"),
    (CALLOC.throwing().in_heap(), "heap_alloc_new_n"),
    (DESTROY_HEAP, "heap_destroy"),
    (DELETE_HEAP, "heap_delete"),
    (SHARE_HEAP, "heap_set_default heap_theap heap_get_theap"),
    (MALLOC.in_theap(), "theap_malloc theap_malloc_small theap_malloc_aligned"),
    (MALLOC.in_theap(), "theap_umalloc theap_zalloc theap_zalloc_small theap_zalloc_aligned"),
    (MALLOC_WORDS.in_theap(), "theap_wmalloc_small theap_wzalloc_small"),
    (CALLOC.in_theap(), "theap_calloc"),
    (REALLOC.in_theap(), "theap_realloc theap_realloc_aligned"),
    (REALLOC_SIZED.in_theap(), "theap_rezalloc_sized theap_rezalloc_aligned_sized"),
    (NEW.in_theap(), "theap_alloc_new theap_alloc_new_nothrow"),
    (CALLOC.throwing().in_theap(), "theap_alloc_new_n"),
];

/// What the names of an allocator's own functions begin with.
#[derive(Clone, Copy)]
pub(super) enum Prefix {
    Fixed(&'static str),
    /// Whoever builds it chooses, so the prefix is whatever stands before its markers.
    Chosen,
}

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) name: &'static str,
    pub(super) prefix: Prefix,
    /// A file that defines one of these functions, under the prefix, holds this allocator.
    pub(super) markers: &'static [&'static str],
    /// Its functions under the prefix.
    pub(super) own: &'static [Functions],
    /// The functions that it may define without the prefix.
    pub(super) bare: &'static [Functions],
    /// Whether it may define `operator new` and `operator delete`.
    pub(super) has_operators: bool,
    /// A function that is linked in only together with those operators.
    pub(super) operator_marker: Option<&'static str>,
    pub(super) never_throws: bool,
    /// How the names of its internal functions begin, if not with the prefix.
    pub(super) internals: &'static [&'static str],
    /// How the name of a library begins that holds nothing else.
    pub(super) library: Option<&'static str>,
    /// A message of its own, which stripping leaves behind.
    pub(super) telltale: Option<&'static str>,
}

const PLAIN: Row = Row {
    name: "",
    prefix: Prefix::Fixed(""),
    markers: &[],
    own: &[STANDARD],
    bare: &[],
    has_operators: false,
    operator_marker: None,
    never_throws: false,
    internals: &[],
    library: None,
    telltale: None,
};

/// This row stands for any other file that exports `malloc` and `free`.
pub(super) const UNKNOWN: Row = Row { name: "an unknown allocator", has_operators: true, ..PLAIN };

pub(super) const KNOWN: &[Row] = &[
    Row {
        name: "Google's tcmalloc",
        prefix: Prefix::Fixed("TCMallocInternal"),
        markers: &["Malloc"],
        own: &[GOOGLE_TCMALLOC],
        bare: &[STANDARD, GOOGLE_OPERATORS],
        has_operators: true,
        never_throws: true,
        internals: &["tcmalloc::"],
        ..PLAIN
    },
    Row {
        name: "jemalloc",
        prefix: Prefix::Chosen,
        markers: &["mallocx", "rallocx", "dallocx", "sdallocx", "mallctl"],
        own: &[STANDARD, JEMALLOC],
        has_operators: true,
        operator_marker: Some("_ZL9handleOOMmb"),
        internals: &["je_"],
        library: Some("libjemalloc"),
        telltale: Some("<jemalloc>: Error in "),
        ..PLAIN
    },
    Row {
        name: "tcmalloc",
        prefix: Prefix::Fixed("tc_"),
        markers: &["malloc"],
        own: &[STANDARD, GPERFTOOLS],
        bare: &[STANDARD],
        has_operators: true,
        internals: &["tcmalloc::", "TCMalloc_"],
        library: Some("libtcmalloc"),
        telltale: Some("tcmalloc: large alloc "),
        ..PLAIN
    },
    Row {
        name: "mimalloc",
        prefix: Prefix::Fixed("mi_"),
        markers: &["malloc", "malloc_aligned"],
        own: &[STANDARD, MIMALLOC, MIMALLOC_HEAPS],
        bare: &[STANDARD, &[(REALLOCF, "reallocf"), (FREE, "vfree")]],
        has_operators: true,
        internals: &["_mi_"],
        library: Some("libmimalloc"),
        telltale: Some("mimalloc: error: "),
        ..PLAIN
    },
    Row { name: "glibc", markers: &["gnu_get_libc_version", "_int_malloc"], ..PLAIN },
    Row { name: "musl", markers: &["__dls3", "__libc_malloc_impl", "__simple_malloc"], ..PLAIN },
];

/// Each function's name and signature.
pub(super) fn each(lists: &[Functions]) -> impl Iterator<Item = (&'static str, Signature)> {
    let groups = lists.iter().copied().flatten();
    groups.flat_map(|&(signature, names)| names.split(' ').map(move |name| (name, signature)))
}
