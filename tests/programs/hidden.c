/* Fills a heap through `fetch`, which is jemalloc's `mallocx` under another name: `hidden BLOCKS`. */
#include "truth.h"

void *fetch(size_t, int), *je_malloc(size_t), je_dallocx(void *, int);

SITE void unseen(long blocks) {
    for (long i = 0; i < blocks; i++) memset(fetch(16384, 0), 1, 16384), je_dallocx(fetch(50, 0), 0);
    HOLDS(blocks * 16384);
}

int main(int count, char **arguments) {
    je_dallocx(keep(je_malloc(1)), 0);
    ready();
    unseen(atol(arguments[count - 1]));
    done();
}
