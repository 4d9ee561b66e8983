//! The allocators that memtrace knows, as data. To add one, add a row.

use memtrace_common::probe::Role;

/// What a function does, and which of its arguments say how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) role: Role,
    pub(crate) pointer: Option<usize>,
    pub(crate) size: Option<usize>,
    pub(crate) count: Option<usize>,
    pub(crate) may_throw: bool,
    /// The function is a form of `new` whose second argument is an alignment.
    pub(crate) is_aligned: bool,
}

impl Signature {
    /// Whether it takes a size and nothing else of interest, as the functions that matter for speed do.
    pub(crate) fn is_plain(self) -> bool {
        self == MALLOC
    }

    pub(crate) fn is_reallocarray(self) -> bool {
        self == REALLOCARRAY
    }
}

const MALLOC: Signature = Signature {
    role: Role::ALLOCATE,
    pointer: None,
    size: Some(0),
    count: None,
    may_throw: false,
    is_aligned: false,
};
const CALLOC: Signature = Signature { size: Some(1), count: Some(0), ..MALLOC };
const MEMALIGN: Signature = Signature { size: Some(1), ..MALLOC };
const REALLOC: Signature = Signature { pointer: Some(0), size: Some(1), ..MALLOC };
const REALLOCARRAY: Signature = Signature { size: Some(2), count: Some(1), ..REALLOC };
const POSIX_MEMALIGN: Signature = Signature { role: Role::ALLOCATE_INTO, size: Some(2), ..REALLOC };
const XALLOCX: Signature = Signature { role: Role::RESIZE_IN_PLACE, count: Some(2), ..REALLOC };
const STRDUP: Signature = Signature { role: Role::DUPLICATE, size: None, ..MALLOC };
const STRNDUP: Signature = Signature { count: Some(1), ..STRDUP };
const FREE: Signature = Signature { role: Role::FREE, pointer: Some(0), size: None, ..MALLOC };
/// The nothrow forms count too: they run the `new_handler`, which may do anything.
const NEW: Signature = Signature { may_throw: true, ..MALLOC };
const NEW_ALIGNED: Signature = Signature { is_aligned: true, ..NEW };

/// Signatures, each with the names of its functions.
type Functions = &'static [(Signature, &'static str)];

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
const OPERATORS: Functions = &[
    (NEW, "_Znwm _ZnwmRKSt9nothrow_t _Znam _ZnamRKSt9nothrow_t"),
    (NEW_ALIGNED, "_ZnwmSt11align_val_t _ZnwmSt11align_val_tRKSt9nothrow_t"),
    (NEW_ALIGNED, "_ZnamSt11align_val_t _ZnamSt11align_val_tRKSt9nothrow_t"),
    (FREE, "_ZdlPv _ZdlPvRKSt9nothrow_t _ZdlPvSt11align_val_t _ZdlPvSt11align_val_tRKSt9nothrow_t"),
    (FREE, "_ZdaPv _ZdaPvRKSt9nothrow_t _ZdaPvSt11align_val_t _ZdaPvSt11align_val_tRKSt9nothrow_t"),
    (FREE, "_ZdlPvm _ZdlPvmSt11align_val_t _ZdaPvm _ZdaPvmSt11align_val_t"),
];

const JEMALLOC: Functions =
    &[(MALLOC, "mallocx"), (REALLOC, "rallocx"), (XALLOCX, "xallocx"), (FREE, "dallocx sdallocx")];

const TCMALLOC: Functions = &[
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

/// `mi_heap_*` is left out, because a heap is destroyed with no free of its blocks, which would then pass for leaks.
const MIMALLOC: Functions = &[
    (
        MALLOC,
        "zalloc malloc_small zalloc_small malloc_aligned malloc_aligned_at zalloc_aligned zalloc_aligned_at",
    ),
    (CALLOC, "mallocn calloc_aligned calloc_aligned_at"),
    (REALLOC, "rezalloc realloc_aligned realloc_aligned_at rezalloc_aligned rezalloc_aligned_at"),
    (REALLOCARRAY, "reallocn recalloc recalloc_aligned recalloc_aligned_at"),
    (STRDUP, "strdup"),
    (STRNDUP, "strndup"),
    (NEW, "new new_nothrow"),
    (NEW_ALIGNED, "new_aligned new_aligned_nothrow"),
    (FREE, "free_size free_aligned free_size_aligned"),
];

#[derive(Debug)]
pub struct Allocator {
    pub name: &'static str,
    /// A file that defines one of these functions holds this allocator.
    pub(super) markers: &'static [&'static str],
    /// Its functions, each group under a prefix. The first prefix is surely its own.
    pub(super) functions: &'static [(&'static str, Functions)],
    /// How the names of its internal functions begin.
    pub(super) internals: &'static [&'static str],
    /// How the name of a library begins that holds nothing else.
    pub(super) library: Option<&'static str>,
    /// A function that is linked in only together with its own `operator new`.
    pub(super) operator_marker: Option<&'static str>,
    /// A message of its own, which stripping leaves behind.
    telltale: Option<&'static str>,
}

/// This row stands for any other file that exports `malloc` and `free`.
pub(super) const UNKNOWN: Allocator = Allocator {
    name: "an unknown allocator",
    markers: &[],
    functions: &[("", STANDARD)],
    internals: &[],
    library: None,
    operator_marker: None,
    telltale: None,
};

const PLAIN_JEMALLOC: Allocator = Allocator {
    name: "jemalloc",
    markers: &["mallocx", "sdallocx"],
    functions: &[("", STANDARD), ("", JEMALLOC), ("", OPERATORS)],
    internals: &["je_", "_rjem_"],
    library: Some("libjemalloc"),
    operator_marker: Some("_ZL9handleOOMmb"),
    telltale: Some("<jemalloc>: Error in "),
};

pub(super) const KNOWN: &[Allocator] = &[
    Allocator { name: "glibc", markers: &["gnu_get_libc_version", "_int_malloc"], ..UNKNOWN },
    Allocator {
        name: "musl",
        markers: &["__dls3", "__libc_malloc_impl", "__simple_malloc"],
        ..UNKNOWN
    },
    PLAIN_JEMALLOC,
    Allocator {
        markers: &["je_malloc", "je_mallocx"],
        functions: &[("je_", STANDARD), ("je_", JEMALLOC), ("", OPERATORS)],
        ..PLAIN_JEMALLOC
    },
    Allocator {
        markers: &["_rjem_malloc", "_rjem_mallocx"],
        functions: &[("_rjem_", STANDARD), ("_rjem_", JEMALLOC)],
        ..PLAIN_JEMALLOC
    },
    Allocator {
        name: "tcmalloc",
        markers: &["tc_malloc"],
        functions: &[("tc_", STANDARD), ("", STANDARD), ("tc_", TCMALLOC), ("", OPERATORS)],
        internals: &["tcmalloc::", "TCMalloc_"],
        library: Some("libtcmalloc"),
        operator_marker: None,
        telltale: Some("tcmalloc: large alloc "),
    },
    Allocator {
        name: "mimalloc",
        markers: &["mi_malloc", "mi_malloc_aligned"],
        functions: &[("mi_", STANDARD), ("", STANDARD), ("mi_", MIMALLOC), ("", OPERATORS)],
        internals: &["mi_", "_mi_"],
        library: Some("libmimalloc"),
        operator_marker: None,
        telltale: Some("mimalloc: error: "),
    },
];

impl Allocator {
    pub(super) fn is_library(&self, file_name: &str) -> bool {
        self.library.is_some_and(|library| file_name.starts_with(library))
    }

    /// Each function's prefix, name and signature.
    pub(super) fn signatures(
        &self,
    ) -> impl Iterator<Item = (&'static str, &'static str, Signature)> {
        self.functions.iter().flat_map(|&(prefix, functions)| {
            functions.iter().flat_map(move |&(signature, names)| {
                names.split(' ').map(move |name| (prefix, name, signature))
            })
        })
    }
}

/// An allocator that left its mark in a file's constants, and is not among those `found` there.
pub(crate) fn stripped_allocator(constants: &[u8], found: &[&Allocator]) -> Option<&'static str> {
    let is_marked = |text: &str| memchr::memmem::find(constants, text.as_bytes()).is_some();
    let mut missing =
        KNOWN.iter().filter(|known| found.iter().all(|found| found.name != known.name));
    missing.find(|known| known.telltale.is_some_and(is_marked)).map(|known| known.name)
}
