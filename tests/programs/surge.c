/* A quiet service that becomes busy, and then quiet again: `surge heap|mappings BLOCKS`.
 *
 * Step 1 allocates BLOCKS blocks of a cache and as many of a table. Step 2 starts the load. Step 3 ends
 * it, and drops the cache. Each further step leaks. */
#include <sys/mman.h>
#include <time.h>

#include "truth.h"

static void *cache[100000];
static long blocks, dropped;
static volatile int is_calm;

SITE void *cached(long i) { return malloc(50 + i % 200); }
SITE void *in_table(void) { return malloc(100); }
SITE void *scratch(void) { return malloc(64); }
SITE void *leaked(void) { return malloc(10000); }

static void *map(void) { return mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
SITE void *mapped_briefly(void) { return map(); }
SITE void *mapped_for_good(void) { return map(); }
SITE void *mapped_later(void) { return map(); }

/* Sleeps 25 times as long as the work since the last rest took. So the start is quiet however dear a probe is. */
static int rest(void) {
    static clock_t rested;
    int result = usleep(rested ? 25 * (clock() - rested) : 0);
    rested = clock();
    return result;
}

/* It drops the cache bit by bit meanwhile, so that frees of old blocks fall on every moment. */
static void *churn_heap(void *unused) {
    for (long i = 0; !is_calm; i++) {
        free(keep(scratch()));
        if (i % 200 == 0 && dropped < blocks / 2) free(cache[dropped++]);
    }
    return unused;
}

static void *churn_mappings(void *unused) {
    long kept = 0;
    for (long i = 0; !is_calm; i++) {
        munmap(mapped_briefly(), PAGE);
        if (i % 4 == 0) keep(mapped_for_good()), kept += PAGE;
    }
    truth("mapped_for_good", kept);
    return unused;
}

int main(int count, char **arguments) {
    pthread_t thread;
    blocks = atol(arguments[count - 1]);
    ready();
    for (long i = 0; i < blocks; i++) cache[i] = cached(i), keep(in_table()), i % 50 || rest();
    truth("in_table", 100 * blocks);
    done();
    pthread_create(&thread, NULL, strcmp(arguments[1], "heap") ? churn_mappings : churn_heap, NULL);
    done();
    is_calm = 1;
    pthread_join(thread, NULL);
    while (dropped < blocks) free(cache[dropped++]);
    do {
        say("done\n");
        if (read(0, &(char){0}, 1) != 1) return 0;
        keep(leaked()), truth("leaked", 10000), keep(mapped_later());
    } while (1);
}
