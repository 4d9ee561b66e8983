/* Many allocations: `volume MODE COUNT [THREADS or CHILDREN]`. */
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

#include "truth.h"

static long count;

/* Each holds as many bytes as the others, in blocks of its own size, among as many that it frees. */
#define FILLS(name, size, call)                                                      \
    SITE void name(void) {                                                           \
        for (long i = 0; i < count / size; i++) keep(call), free(keep(call));        \
        HOLDS(count / size * size);                                                  \
    }
FILLS(small_blocks, 200, malloc(200))
FILLS(zeroed_blocks, 1000, calloc(10, 100))
FILLS(nested_calls, 3000, realloc(keep(NULL), 3000))
FILLS(large_blocks, 100000, malloc(100000))

FILLS(of_16_bytes, 16, malloc(16))
FILLS(of_1_kib, 1024, calloc(1, 1024))
FILLS(of_64_kib, 65536, aligned_alloc(16, 65536))
FILLS(of_512_kib, 524288, realloc(keep(NULL), 524288))
SITE void of_16_mib(void) { keep(malloc(16 << 20)), HOLDS(16 << 20); }

/* The same work in many children, each of which is sampled with a seed of its own. */
static void seeds(int children) {
    for (int i = 0; i < children; i++, wait(NULL))
        if (fork() == 0) of_16_bytes(), of_1_kib(), of_64_kib(), of_512_kib(), of_16_mib(), _exit(0);
}

SITE void *short_lived(void) { return keep(malloc(500)); }
SITE void *leaked(void) { return keep(malloc(50)); }

/* Too busy for direct probes, until it is killed. */
static void busy(void) {
    static void *ring[1000];
    for (long i = 0;; i++) {
        free(ring[i % 1000]), ring[i % 1000] = short_lived();
        if (i % 1000 == 0) leaked();
    }
}

static void *idle(void *unused) { return pause(), unused; }

SITE void many_blocks(void) {
    for (long i = 0; i < count; i++) keep(malloc(100));
    HOLDS(count * 100);
}

/* Each bit of `path` chooses a function, so every path is a stack of its own. */
static void branch(long path, int depth);
SITE void left(long path, int depth) { branch(path, depth); }
SITE void right(long path, int depth) { branch(path, depth); }

static void branch(long path, int depth) {
    if (depth == 0) keep(malloc(10));
    else (path & 1 ? left : right)(path >> 1, depth - 1);
}

SITE void many_stacks(void) {
    for (long path = 0; path < count; path++) branch(path, 120), path % 64 || usleep(1000);
    HOLDS(count * 10);
}

SITE void *pairs(void *unused) {
    for (long i = 0; i < count; i++) free(keep(malloc(64)));
    return unused;
}

SITE void *system_calls(void *unused) {
    for (long i = 0; i < count; i++) syscall(SYS_getppid);
    return unused;
}

SITE void *mappings(void *unused) {
    for (long i = 0; i < count; i++) munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
    return unused;
}

SITE void *page_faults(void *unused) {
    char *pages = mmap(NULL, count * 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, count * 4096, MADV_NOHUGEPAGE);
    for (long i = 0; i < count; i++) (void)*(volatile char *)&pages[i * 4096];
    return munmap(pages, count * 4096), unused;
}

/* Reports picoseconds of CPU for each repetition. */
static void measure(void *(*work)(void *), int threads) {
    clock_t begun = clock();
    threads > 1 ? on_threads(threads, work) : (void)work(NULL);
    truth("picoseconds", (clock() - begun) * 1e6 / count / threads);
}

int main(int length, char **arguments) {
    const char *mode = arguments[1];
    count = atol(arguments[2]);
    int threads = length > 3 ? atoi(arguments[3]) : 1;
    if (!strcmp(mode, "idle"))
        for (int i = 1; i < threads; i++) pthread_create(&(pthread_t){0}, NULL, idle, NULL);
    ready();
    for (;;) {
        if (!strcmp(mode, "sizes")) small_blocks(), zeroed_blocks(), nested_calls(), large_blocks();
        if (!strcmp(mode, "blocks")) many_blocks();
        if (!strcmp(mode, "stacks")) many_stacks();
        if (!strcmp(mode, "seeds")) seeds(threads);
        if (!strcmp(mode, "busy")) busy();
        if (!strcmp(mode, "pairs")) measure(pairs, threads);
        if (!strcmp(mode, "system-calls")) measure(system_calls, threads);
        if (!strcmp(mode, "mappings")) measure(mappings, threads);
        if (!strcmp(mode, "page-faults")) measure(page_faults, threads);
        say("done\n");
        if (read(0, &(char){0}, 1) != 1) return 0;
    }
}
