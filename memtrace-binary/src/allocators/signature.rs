//! The shapes that an allocator's functions have.

use memtrace_common::probe::Role;

/// What a function does, and which of its arguments say how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature {
    pub(super) role: Role,
    pub(super) pointer: Option<usize>,
    pub(super) size: Option<usize>,
    pub(super) count: Option<usize>,
    /// The size is a number of words, of eight bytes each.
    pub(super) is_in_words: bool,
    pub(super) may_throw: bool,
    /// The function is a form of `new` whose second argument is an alignment.
    pub(super) is_aligned: bool,
    /// The first argument is a private heap, and the others follow it.
    pub(super) is_in_heap: bool,
    /// That heap can be destroyed, so the block must be marked with it.
    pub(super) needs_mark: bool,
    /// The function does more on failure than `realloc` does, so it is better seen by the calls that it makes.
    pub(super) is_wrapper: bool,
}

pub(super) const MALLOC: Signature = Signature {
    role: Role::ALLOCATE,
    pointer: None,
    size: Some(0),
    count: None,
    is_in_words: false,
    may_throw: false,
    is_aligned: false,
    is_in_heap: false,
    needs_mark: false,
    is_wrapper: false,
};
pub(super) const MALLOC_WORDS: Signature = Signature { is_in_words: true, ..MALLOC };
pub(super) const CALLOC: Signature = Signature { size: Some(1), count: Some(0), ..MALLOC };
pub(super) const MEMALIGN: Signature = Signature { size: Some(1), ..MALLOC };
pub(super) const REALLOC: Signature = Signature { pointer: Some(0), size: Some(1), ..MALLOC };
pub(super) const REALLOCF: Signature = Signature { is_wrapper: true, ..REALLOC };
pub(super) const REALLOCARRAY: Signature = Signature { size: Some(2), count: Some(1), ..REALLOC };
/// These two are told the old size, or the old count, before the new one.
pub(super) const REALLOC_SIZED: Signature = Signature { size: Some(2), ..REALLOC };
pub(super) const RECALLOC_SIZED: Signature = Signature { size: Some(3), count: Some(2), ..REALLOC };
/// NetBSD's `reallocarr` stores its result. The block that it replaces is seen when it is freed.
pub(super) const REALLOCARR: Signature =
    Signature { count: Some(1), is_wrapper: true, ..POSIX_MEMALIGN };
pub(super) const POSIX_MEMALIGN: Signature =
    Signature { role: Role::ALLOCATE_INTO, size: Some(2), ..REALLOC };
pub(super) const XALLOCX: Signature =
    Signature { role: Role::RESIZE_IN_PLACE, count: Some(2), ..REALLOC };
pub(super) const STRDUP: Signature = Signature { role: Role::DUPLICATE, size: None, ..MALLOC };
pub(super) const STRNDUP: Signature = Signature { count: Some(1), ..STRDUP };
pub(super) const REALPATH: Signature = Signature { role: Role::RESOLVE, ..STRNDUP };
pub(super) const FREE: Signature =
    Signature { role: Role::FREE, pointer: Some(0), size: None, ..MALLOC };
pub(super) const DESTROY_HEAP: Signature = Signature { role: Role::DESTROY_HEAP, ..FREE };
pub(super) const DELETE_HEAP: Signature = Signature { role: Role::DELETE_HEAP, ..FREE };
pub(super) const SHARE_HEAP: Signature = Signature { role: Role::SHARE_HEAP, ..FREE };
/// The nothrow forms count too: they run the `new_handler`, which may do anything.
pub(super) const NEW: Signature = MALLOC.throwing();
pub(super) const NEW_ALIGNED: Signature = Signature { is_aligned: true, ..NEW };

impl Signature {
    pub(super) const fn throwing(self) -> Self {
        Self { may_throw: true, is_wrapper: self.pointer.is_some(), ..self }
    }

    /// The same function with a private heap before its other arguments.
    pub(super) const fn in_heap(self) -> Self {
        const fn next(position: Option<usize>) -> Option<usize> {
            if let Some(position) = position { Some(position + 1) } else { None }
        }
        let (pointer, size, count) = (next(self.pointer), next(self.size), next(self.count));
        Self { pointer, size, count, is_in_heap: true, needs_mark: true, ..self }
    }

    /// The same with a theap, which is one thread's part of a heap and is never destroyed by itself.
    ///
    /// A heap's function may end by jumping to a theap's. If their probes were alike, that would look
    /// like a new call, and the block would lose the heap's mark.
    pub(super) const fn in_theap(self) -> Self {
        Self { needs_mark: false, ..self.in_heap() }
    }

    pub(super) fn is_in_theap(self) -> bool {
        self.is_in_heap && !self.needs_mark
    }

    /// Whether it takes a size and nothing else of interest, as the functions that matter for speed do.
    pub(super) fn is_plain(self) -> bool {
        self == MALLOC || self == MALLOC_WORDS
    }

    /// Whether it takes a block, and returns the one that replaces it.
    pub(super) fn resizes(self) -> bool {
        self.role == Role::ALLOCATE && self.pointer.is_some()
    }

    pub(super) fn is_reallocarray(self) -> bool {
        self == REALLOCARRAY
    }

    /// For a function that throws, the names of those that give the same blocks and never throw.
    pub(super) fn substitutes(self) -> &'static [&'static str] {
        match (self.is_in_heap, self.count) {
            (_, None) if self.pointer.is_some() => &["realloc"],
            (_, Some(_)) if self.pointer.is_some() => &["reallocn"],
            _ if self.is_aligned => &["memalign", "aligned_alloc"],
            (true, None) if self.is_in_theap() => &["theap_malloc"],
            (true, Some(_)) if self.is_in_theap() => &["theap_calloc"],
            (false, None) => &["malloc"],
            (false, Some(_)) => &["mallocn"],
            (true, None) => &["heap_malloc"],
            (true, Some(_)) => &["heap_mallocn"],
        }
    }
}
