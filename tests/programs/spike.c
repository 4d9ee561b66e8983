/* Holds a little, and for an instant 200 MiB more, in each way that has a peak. */
#include <sys/mman.h>

#include "truth.h"

enum { BASE = 1 << 20, SPIKE = 200 << 20, BLOCKS = 100 };

static void *map(size_t bytes) { return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

SITE void base(void) { keep(malloc(BASE)), map(BASE); }

SITE void spike(void) {
    void *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) blocks[i] = keep(malloc(SPIKE / BLOCKS));
    for (int i = 0; i < BLOCKS; i++) free(blocks[i]);
    munmap(map(SPIKE), SPIKE);
}

int main(void) {
    ready();
    base(), spike();
    truth("inuse_space", BASE + SPIKE), truth("inuse_objects", 1 + BLOCKS), truth("mapped_space", BASE + SPIKE);
    done();
}
