/* Every function of mimalloc 2 or 3 that allocates or frees: `mimalloc-api [ROUNDS | default-heap | request]`.
 * Each is a weak symbol, so one program serves for whichever version is preloaded or linked in. */
#include <wchar.h>

#include "truth.h"

#define WEAK(name) __attribute__((weak)) void *mi_##name()
WEAK(malloc); WEAK(free); WEAK(heap_new); WEAK(heap_destroy); WEAK(heap_delete); WEAK(heap_set_default); WEAK(heap_theap); WEAK(theap_set_default);

static char text[1000], path[] = "/proc";
static wchar_t wide[250];
static size_t usable;
static void *heap, *theap, *out;
static long rounds = 1;

#define N(number) ((size_t)number)
#define OLD mi_malloc(N(10))
#define OLD_IN_HEAP mi_heap_malloc(heap, N(10))
#define OLD_IN_THEAP mi_theap_malloc(theap, N(10))

/* Each row has a function, the bytes that one call of it keeps, and the arguments. */
#define ALLOCATING(F) \
    F(malloc, 1000, N(1000)) F(zalloc, 1000, N(1000)) F(malloc_small, 1000, N(1000)) F(zalloc_small, 1000, N(1000)) \
    F(calloc, 1000, N(10), N(100)) F(mallocn, 1000, N(10), N(100)) F(valloc, 1000, N(1000)) \
    F(memalign, 1000, N(64), N(1000)) F(aligned_alloc, 1024, N(64), N(1024)) F(posix_memalign, 1000, &out, N(64), N(1000)) \
    F(malloc_aligned, 1000, N(1000), N(256)) F(malloc_aligned_at, 1000, N(1000), N(256), N(8)) \
    F(zalloc_aligned, 1000, N(1000), N(256)) F(zalloc_aligned_at, 1000, N(1000), N(256), N(8)) \
    F(calloc_aligned, 1000, N(10), N(100), N(256)) F(calloc_aligned_at, 1000, N(10), N(100), N(256), N(8)) \
    F(realloc, 1000, OLD, N(1000)) F(reallocf, 1000, OLD, N(1000)) F(rezalloc, 1000, OLD, N(1000)) \
    F(reallocn, 1000, OLD, N(10), N(100)) F(recalloc, 1000, OLD, N(10), N(100)) F(reallocarray, 1000, OLD, N(10), N(100)) \
    F(reallocarr, 1000, (out = OLD, &out), N(10), N(100)) \
    F(realloc_aligned, 1000, OLD, N(1000), N(256)) F(realloc_aligned_at, 1000, OLD, N(1000), N(256), N(8)) \
    F(rezalloc_aligned, 1000, OLD, N(1000), N(256)) F(rezalloc_aligned_at, 1000, OLD, N(1000), N(256), N(8)) \
    F(recalloc_aligned, 1000, OLD, N(10), N(100), N(256)) F(recalloc_aligned_at, 1000, OLD, N(10), N(100), N(256), N(8)) \
    F(aligned_recalloc, 1000, OLD, N(10), N(100), N(256)) F(aligned_offset_recalloc, 1000, OLD, N(10), N(100), N(256), N(8)) \
    F(strdup, 1000, text) F(strndup, 501, text, N(500)) F(mbsdup, 1000, text) F(realpath, sizeof path, path, NULL) \
    F(dupenv_s, 1000, &out, &usable, "TEXT") \
    F(new, 1000, N(1000)) F(new_nothrow, 1000, N(1000)) F(new_n, 1000, N(10), N(100)) \
    F(new_aligned, 1000, N(1000), N(256)) F(new_aligned_nothrow, 1000, N(1000), N(256)) \
    F(new_realloc, 1000, OLD, N(1000)) F(new_reallocn, 1000, OLD, N(10), N(100)) \
    F(umalloc, 1000, N(1000), &usable) F(umalloc_small, 1000, N(1000), &usable) F(uzalloc_small, 1000, N(1000), &usable) \
    F(ucalloc, 1000, N(10), N(100), &usable) F(urealloc, 1000, OLD, N(1000), &usable, &usable) \
    F(umalloc_aligned, 1000, N(1000), N(256), &usable) F(uzalloc_aligned, 1000, N(1000), N(256), &usable) \
    F(wmalloc_small, 1000, N(125)) F(wzalloc_small, 1000, N(125)) \
    F(malloc_reserve, 1000, N(1000), N(4000)) F(zalloc_reserve, 1000, N(1000), N(4000)) \
    F(urealloc_aligned, 1000, OLD, N(1000), N(256), &usable, &usable) F(rezalloc_sized, 1000, OLD, N(10), N(1000)) \
    F(rezalloc_aligned_sized, 1000, OLD, N(10), N(1000), N(256)) F(rezalloc_aligned_at_sized, 1000, OLD, N(10), N(1000), N(256), N(8)) \
    F(recalloc_sized, 1000, OLD, N(1), N(100), N(10)) F(recalloc_aligned_sized, 1000, OLD, N(1), N(100), N(10), N(256)) \
    F(recalloc_aligned_at_sized, 1000, OLD, N(1), N(100), N(10), N(256), N(8))
#define IN_HEAP(F) \
    F(heap_malloc_reserve, 1000, heap, N(1000), N(4000)) F(heap_zalloc_reserve, 1000, heap, N(1000), N(4000)) \
    F(heap_rezalloc_sized, 1000, heap, OLD_IN_HEAP, N(10), N(1000)) \
    F(heap_rezalloc_aligned_sized, 1000, heap, OLD_IN_HEAP, N(10), N(1000), N(256)) \
    F(heap_rezalloc_aligned_at_sized, 1000, heap, OLD_IN_HEAP, N(10), N(1000), N(256), N(8)) \
    F(heap_recalloc_sized, 1000, heap, OLD_IN_HEAP, N(1), N(100), N(10)) \
    F(heap_recalloc_aligned_sized, 1000, heap, OLD_IN_HEAP, N(1), N(100), N(10), N(256)) \
    F(heap_malloc, 1000, heap, N(1000)) F(heap_zalloc, 1000, heap, N(1000)) \
    F(heap_malloc_small, 1000, heap, N(1000)) F(heap_zalloc_small, 1000, heap, N(1000)) \
    F(heap_calloc, 1000, heap, N(10), N(100)) F(heap_mallocn, 1000, heap, N(10), N(100)) \
    F(heap_malloc_aligned, 1000, heap, N(1000), N(256)) F(heap_malloc_aligned_at, 1000, heap, N(1000), N(256), N(8)) \
    F(heap_zalloc_aligned, 1000, heap, N(1000), N(256)) F(heap_zalloc_aligned_at, 1000, heap, N(1000), N(256), N(8)) \
    F(heap_calloc_aligned, 1000, heap, N(10), N(100), N(256)) F(heap_calloc_aligned_at, 1000, heap, N(10), N(100), N(256), N(8)) \
    F(heap_realloc, 1000, heap, OLD_IN_HEAP, N(1000)) F(heap_reallocf, 1000, heap, OLD_IN_HEAP, N(1000)) \
    F(heap_rezalloc, 1000, heap, OLD_IN_HEAP, N(1000)) F(heap_reallocn, 1000, heap, OLD_IN_HEAP, N(10), N(100)) \
    F(heap_recalloc, 1000, heap, OLD_IN_HEAP, N(10), N(100)) \
    F(heap_realloc_aligned, 1000, heap, OLD_IN_HEAP, N(1000), N(256)) F(heap_realloc_aligned_at, 1000, heap, OLD_IN_HEAP, N(1000), N(256), N(8)) \
    F(heap_rezalloc_aligned, 1000, heap, OLD_IN_HEAP, N(1000), N(256)) F(heap_rezalloc_aligned_at, 1000, heap, OLD_IN_HEAP, N(1000), N(256), N(8)) \
    F(heap_recalloc_aligned, 1000, heap, OLD_IN_HEAP, N(10), N(100), N(256)) \
    F(heap_recalloc_aligned_at, 1000, heap, OLD_IN_HEAP, N(10), N(100), N(256), N(8)) \
    F(heap_strdup, 1000, heap, text) F(heap_strndup, 501, heap, text, N(500)) F(heap_realpath, sizeof path, heap, path, NULL) \
    F(heap_alloc_new, 1000, heap, N(1000)) F(heap_alloc_new_n, 1000, heap, N(10), N(100))
#define IN_THEAP(F) \
    F(theap_malloc, 1000, theap, N(1000)) F(theap_zalloc, 1000, theap, N(1000)) F(theap_calloc, 1000, theap, N(10), N(100)) \
    F(theap_malloc_small, 1000, theap, N(1000)) F(theap_zalloc_small, 1000, theap, N(1000)) \
    F(theap_malloc_aligned, 1000, theap, N(1000), N(256)) F(theap_zalloc_aligned, 1000, theap, N(1000), N(256)) \
    F(theap_wmalloc_small, 1000, theap, N(125)) F(theap_wzalloc_small, 1000, theap, N(125)) \
    F(theap_realloc, 1000, theap, OLD_IN_THEAP, N(1000)) F(theap_realloc_aligned, 1000, theap, OLD_IN_THEAP, N(1000), N(256)) \
    F(theap_rezalloc_sized, 1000, theap, OLD_IN_THEAP, N(10), N(1000)) \
    F(theap_rezalloc_aligned_sized, 1000, theap, OLD_IN_THEAP, N(10), N(1000), N(256)) \
    F(theap_alloc_new, 1000, theap, N(1000)) F(theap_alloc_new_nothrow, 1000, theap, N(1000)) \
    F(theap_alloc_new_n, 1000, theap, N(10), N(100))
#define FREEING(F) \
    F(free, 0, OLD) F(cfree, 0, OLD) F(free_small, 0, OLD) F(ufree, 0, OLD, &usable) F(free_size, 0, OLD, N(10)) \
    F(free_aligned, 0, OLD, N(8)) F(free_size_aligned, 0, OLD, N(10), N(8)) F(free_sized_aligned, 0, OLD, N(10), N(8)) \
    F(free_small_nonnull, 0, OLD) F(free_small_local, 0, OLD) F(free_small_local_nonnull, 0, OLD)

#define DEFINE(name, bytes, ...) \
    WEAK(name); \
    SITE void by_##name(int is_kept) { \
        for (long i = 0; mi_##name && i < rounds; i++) keep(mi_##name(__VA_ARGS__)); \
        HOLDS(mi_##name && is_kept ? rounds * (bytes) : 0); \
    }
WEAK(heap_malloc); WEAK(wcsdup);
ALLOCATING(DEFINE) IN_HEAP(DEFINE) IN_THEAP(DEFINE) FREEING(DEFINE)
#define KEPT(name, ...) by_##name(1);
#define DESTROYED(name, ...) by_##name(0);

SITE void into_buffer(void) { CHECK(mi_realpath(path, (char[4096]){0})), HOLDS(0); }

/* Some versions count a wide character as two bytes, so only the block's life is checked. */
SITE void by_wcsdup(void) { mi_free(mi_wcsdup(wide)), HOLDS(0); }

SITE void through_default_heap(void) {
    heap = mi_heap_new();
    void *old = mi_heap_theap ? mi_theap_set_default(mi_heap_theap(heap)) : mi_heap_set_default(heap);
    keep(mi_malloc(N(1000)));
    mi_heap_theap ? mi_theap_set_default(old) : mi_heap_set_default(old);
    mi_heap_destroy(heap);
}

SITE void in_one_request(void) {
    heap = mi_heap_new();
    for (int i = 0; i < 100; i++) keep(mi_heap_malloc(heap, N(1 << 20)));
    mi_heap_destroy(heap);
}

int main(int count, char **arguments) {
    memset(text, 'x', sizeof text - 1), wmemset(wide, L'x', 249), setenv("TEXT", text, 1);
    mi_free(mi_malloc(N(1)));
    ready();
    if (count > 1 && !strcmp(arguments[1], "default-heap")) return through_default_heap(), done(), 0;
    if (count > 1 && !strcmp(arguments[1], "request")) return in_one_request(), done(), 0;
    if (count > 1) rounds = atol(arguments[1]);
    ALLOCATING(KEPT) FREEING(KEPT) into_buffer(), by_wcsdup();
    /* Each heap is likely to get the address of the one before. The first hands its blocks on. */
    heap = mi_heap_new(); IN_HEAP(KEPT) mi_heap_delete(heap);
    heap = mi_heap_new(); IN_HEAP(DESTROYED) mi_heap_destroy(heap);
    void *kept = heap = mi_heap_new(); IN_HEAP(KEPT)
    /* No later block takes the address of one of these, which would hide a free that was missed. */
    heap = mi_heap_new(); IN_HEAP(DESTROYED) mi_heap_destroy(heap);
    if (mi_heap_theap) { theap = mi_heap_theap(kept); IN_THEAP(KEPT) }
    done();
}
