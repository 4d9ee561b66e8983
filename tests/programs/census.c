/* Leaves a heap in a known state: `census SHAPE MEBIBYTES [BLOCK_BYTES]`.
 *
 *   holes   small blocks, of which most are freed and some stay on every page
 *   peak    blocks that are all freed but for a few
 *   arenas  eight threads that take turns at such a peak
 *   mixed   all of those, with blocks in fastbins and large blocks
 *   full    blocks of one size, of which none is freed; full-of-pages makes them a page each
 *   fastbins     the smallest blocks, of which every other one is freed
 *   spoiled      blocks of which one in a thousand has had its header overwritten
 *   scattered    blocks that were allocated after a mapping had got in the way of `brk`
 *   growing      blocks that it goes on allocating after "ready", at about 20 MiB a second; growing-slowly is a
 *                hundredth of that
 *   own-mapping  no heap, but one mapping of the program's own, in huge pages if the kernel has them
 *
 * Before "ready" it tells the allocator's own figures. Its one step has the allocator give back what it can. */
#include <malloc.h>
#include <stdint.h>
#include <sys/mman.h>

#include "arch.h"
#include "truth.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#ifdef JEMALLOC
#include <jemalloc/jemalloc.h>
#endif
/* conda-forge builds a mimalloc that does not replace `malloc`. */
void *mi_malloc(size_t) __attribute__((weak));
int MallocExtension_GetNumericProperty(const char *, size_t *) __attribute__((weak));
void MallocExtension_ReleaseFreeMemory(void) __attribute__((weak));

enum { THREADS = 8 };

static size_t total, requested;
static uint32_t seed = 1;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int finished;

static size_t between(size_t low, size_t high) {
    seed = seed * 1664525 + 1013904223;
    return low + (seed >> 8) % (high - low + 1);
}

/* Fills `bytes` with blocks, and then frees all but one in `kept`. The blocks are linked through their first words. */
static void churn(size_t bytes, size_t smallest, size_t largest, size_t kept) {
    void **last = NULL;
    for (size_t used = 0; used < bytes;) {
        size_t size = between(smallest, largest);
        void **block = memset((mi_malloc ? mi_malloc : malloc)(size), 1, size);
        block[0] = last, block[1] = (void *)size, last = block, used += size;
    }
    for (size_t index = 0; last; index++) {
        void **block = last;
        last = block[0];
        if (index % kept) free(block);
        else requested += (size_t)block[1];
    }
}

static void *take_a_turn(void *bytes) {
    pthread_mutex_lock(&turn);
    churn((size_t)bytes, 2000, 30000, 1000);
    finished++;
    pthread_mutex_unlock(&turn);
    /* A thread that ended would leave its arena to the next. */
    while (pause()) {}
    return NULL;
}

static void arenas(size_t bytes) {
    pthread_t thread;
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&thread, NULL, take_a_turn, (void *)(bytes / THREADS)) == 0);
    while (__atomic_load_n(&finished, __ATOMIC_SEQ_CST) < THREADS) usleep(1000);
}

static void spoil(size_t bytes) {
    for (size_t i = 0; i < bytes / 208; i++) {
        size_t *block = keep(memset(malloc(200), 1, 200));
        if (i % 1000 == 500) block[-1] = between(0, 1 << 20) * 8 + 3;
    }
}

static void grow(size_t bytes, int pause) {
    for (size_t i = 0; i < bytes / 3008; i++) {
        keep(memset(malloc(3000), 1, 3000)), usleep(i < 1000 ? 0 : pause);
        if (i == 1000) say("ready\n");
    }
}

static void map(char *near, size_t bytes) {
    void *pages = mmap((void *)((size_t)near & ~4095ul), bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, bytes, MADV_HUGEPAGE), memset(pages, 1, bytes);
}

static void tell_figures(void) {
    size_t in_use = requested, free_bytes = 0;
#if defined GLIBC
    /* `mallinfo2` has the same sums, but glibc got it only in 2.33. */
    struct mallinfo info = mallinfo();
    in_use = (size_t)info.uordblks + info.hblkhd, free_bytes = info.fordblks;
#elif defined JEMALLOC
    size_t epoch = 1, size = sizeof epoch, active, dirty, muzzy, page;
    CHECK(!mallctl("epoch", NULL, NULL, &epoch, size) && !mallctl("stats.allocated", &in_use, &size, NULL, 0));
    CHECK(!mallctl("stats.active", &active, &size, NULL, 0) && !mallctl("stats.arenas.4096.pdirty", &dirty, &size, NULL, 0));
    CHECK(!mallctl("stats.arenas.4096.pmuzzy", &muzzy, &size, NULL, 0) && !mallctl("arenas.page", &page, &size, NULL, 0));
    free_bytes = active - in_use + (dirty + muzzy) * page;
#else
    const char *cached[] = {"tcmalloc.thread_cache_free_bytes", "tcmalloc.transfer_cache_free_bytes"};
    if (MallocExtension_GetNumericProperty) {
        CHECK(MallocExtension_GetNumericProperty("generic.current_allocated_bytes", &in_use));
        for (int i = 0; i < 2; i++) CHECK(MallocExtension_GetNumericProperty(cached[i], &free_bytes)), in_use += free_bytes;
        CHECK(MallocExtension_GetNumericProperty("tcmalloc.pageheap_free_bytes", &free_bytes));
    }
#endif
    truth("in_use", in_use), truth("free", free_bytes), truth("requested", requested);
}

static void give_back(void) {
#if defined GLIBC
    malloc_trim(0);
#elif defined JEMALLOC
    CHECK(!mallctl("arena.4096.purge", NULL, NULL, NULL, 0));
#else
    if (MallocExtension_ReleaseFreeMemory) MallocExtension_ReleaseFreeMemory();
#endif
}

int main(int count, char **arguments) {
    CHECK(count >= 3);
    total = (size_t)atoi(arguments[2]) << 20;
    const char *shape = arguments[1];
    if (!strcmp(shape, "holes")) churn(total, 130, 400, 6);
    if (!strcmp(shape, "peak")) churn(total, 2000, 30000, 100);
    if (!strcmp(shape, "arenas")) arenas(total);
    if (!strcmp(shape, "full")) churn(total, atoi(arguments[3]), atoi(arguments[3]), 1);
    if (!strcmp(shape, "fastbins")) churn(total, 24, 24, 2);
    if (!strcmp(shape, "full-of-pages")) churn(total, 4096, 4096, 1);
    if (!strcmp(shape, "spoiled")) spoil(total);
    if (!strcmp(shape, "scattered")) map((char *)sbrk(0) + 4096, 4096), churn(total, 4096, 4096, 1);
    if (!strcmp(shape, "growing")) grow(total, 100);
    if (!strcmp(shape, "growing-slowly")) grow(total, 15000);
    if (!strcmp(shape, "own-mapping")) map(NULL, total);
    if (!strcmp(shape, "mixed")) {
        churn(total / 8, 200000, 900000, 1);
        churn(total / 8, 130, 400, 6);
        arenas(total / 4);
        churn(total / 4, 2000, 30000, 100);
        churn(total / 2, 16, 100, 5000);
    }
    tell_figures(), ready(), give_back(), done();
    _exit(0);
}

#ifdef ANY_GLIBC
/* These are the oldest versions of the symbols, and `_start` needs nothing of libc's, so any glibc can run this. */
__asm__(".symver pthread_create, pthread_create@" OLDEST_GLIBC "\n"
        ".globl _start\n"
        BARE_START);
#endif
