/* Every C entry point of an allocator: calls that succeed, fail, nest and race.
 * With -DPREFIX, its functions have that prefix, and libc's allocator runs beside it. */
#include <malloc.h>
#include <stdint.h>

#include "truth.h"

#ifndef PREFIX
#define PREFIX
#endif
#define JOIN(prefix, name) prefix##name
#define EXPAND(prefix, name) JOIN(prefix, name)
#define F(name) EXPAND(PREFIX, name)

void *F(malloc)(size_t), *F(calloc)(size_t, size_t), *F(realloc)(void *, size_t), F(free)(void *);
void *F(memalign)(size_t, size_t), *F(valloc)(size_t), *F(pvalloc)(size_t);
int F(posix_memalign)(void **, size_t, size_t);

static volatile size_t too_much = SIZE_MAX / 2 - 4096;

SITE void by_malloc(void) {
    for (int i = 1; i <= 100; i++) {
        void *block = keep(F(malloc)(i));
        if (i % 2) F(free)(block);
    }
    F(free)(keep(NULL));
    keep(F(malloc)(3 << 20));
    HOLDS(2550 + (3 << 20));
}

SITE void by_calloc(void) {
    keep(F(calloc)(7, 33));
    F(free)(keep(F(calloc)(100, 100)));
    HOLDS(7 * 33);
}

SITE void *before_realloc(void) {
    HOLDS(0);
    return keep(F(malloc)(40));
}

SITE void by_realloc(void) {
    keep(F(realloc)(keep(F(realloc)(before_realloc(), 48)), 500000));
    keep(F(realloc)(keep(NULL), 321));
    keep(F(realloc)(keep(F(malloc)(9000)), 10));
    F(free)(keep(F(realloc)(keep(F(malloc)(64)), 0)));
    HOLDS(500000 + 321 + 10);
}

SITE void aligned(void) {
    void *block;
    CHECK(F(posix_memalign)(&block, 64, 1001) == 0);
    CHECK(F(posix_memalign)(&block, 8, 50) == 0);
    F(free)(block);
    keep(F(memalign)(8, 70));
    F(free)(keep(F(memalign)(4096, 5000)));
    keep(F(valloc)(300));
    HOLDS(1001 + 70 + 300);
}

SITE void *survives_failure(void) {
    HOLDS(123);
    return keep(F(malloc)(123));
}

SITE void failures(void) {
    void *old = survives_failure(), *block = old;
    CHECK(!keep(F(malloc)(too_much)) && !keep(F(calloc)(too_much, 16)) && !keep(F(realloc)(old, too_much)));
    CHECK(F(posix_memalign)(&block, 3, 100) != 0 && F(posix_memalign)(&block, 64, too_much) != 0);
    HOLDS(0);
}

/* These have no prefix. Some allocators leave them to libc, which may call back into them. */
SITE void by_libc(void) {
    keep(aligned_alloc(128, 256));
    free(keep(aligned_alloc(16, 32)));
    void *array = keep(reallocarray(keep(reallocarray(NULL, 3, 5)), 30, 50));
    /* The product overflows to exactly zero. */
    CHECK(!keep(reallocarray(array, (size_t)keep((void *)(1UL << 32)), 1UL << 32)));
    keep(strdup("seventeen bytes."));
    HOLDS(256 + 1500 + 17);
#ifdef GLIBC
    keep(F(pvalloc)(5000));
    HOLDS(5000);
#endif
}

#ifdef JEMALLOC
void *F(mallocx)(size_t, int), *F(rallocx)(void *, size_t, int), F(dallocx)(void *, int), F(sdallocx)(void *, size_t, int);
size_t F(xallocx)(void *, size_t, size_t, int);

SITE void extras(void) {
    keep(F(rallocx)(F(mallocx)(100, 0), 7000, 0));
    F(dallocx)(F(mallocx)(200, 6), 0);
    F(sdallocx)(F(mallocx)(300, 0), 300, 0);
    CHECK(F(xallocx)(F(mallocx)(50, 0), 60, 0, 0) >= 60);
    CHECK(F(xallocx)(F(mallocx)(20, 0), 100000, 0, 0) < 100000);
    HOLDS(7000 + 60 + 20);
}
#elif defined MIMALLOC
void *mi_zalloc(size_t), *mi_malloc_aligned(size_t, size_t), *mi_recalloc(void *, size_t, size_t);
void mi_free_size(void *, size_t);
char *mi_strdup(const char *), *mi_strndup(const char *, size_t);

SITE void extras(void) {
    keep(mi_recalloc(mi_zalloc(10), 20, 30));
    keep(mi_malloc_aligned(1000, 512));
    mi_free_size(mi_zalloc(80), 80);
    static char text[5001];
    memset(text, 'x', 5000);
    CHECK(mi_strdup(text) && mi_strdup("") && mi_strndup(text, 63) && mi_strndup("four", 99) && !mi_strdup(NULL));
    HOLDS(600 + 1000 + 5001 + 1 + 64 + 5);
}
#else
SITE void extras(void) {}
#endif

/* Blocks pass between threads, so one thread's realloc releases what another is given next. */
static void *shared[8];

SITE void *racing(void *thread) {
    unsigned seed = (uintptr_t)thread;
    for (int i = 0; i < 1500; i++) {
        void **slot = &shared[rand_r(&seed) % 8];
        void *block = F(realloc)(__atomic_exchange_n(slot, NULL, __ATOMIC_ACQ_REL), 2000 + rand_r(&seed) % 4 * 3000);
        F(free)(__atomic_exchange_n(slot, block, __ATOMIC_ACQ_REL));
    }
    keep(F(malloc)(1111));
    HOLDS(1111);
    return NULL;
}

int main(void) {
#ifdef GLIBC
    mallopt(M_ARENA_MAX, 1);
#endif
    /* Starting up, an allocator may allocate for itself. */
    F(free)(keep(F(malloc)(1)));
    ready();
    by_malloc(), by_calloc(), by_realloc(), aligned(), failures(), by_libc(), extras();
    on_threads(8, racing);
    for (int i = 0; i < 8; i++) F(free)(shared[i]);
    done();
}
