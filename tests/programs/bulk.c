/* Fills a large heap with blocks of 256 bytes, for a benchmark: `bulk SHAPE MEBIBYTES`.
 *
 *   lost     nothing points to any of them
 *   table    one table points to them all
 *   list     they are one list, in the order of their addresses
 *   tangle   they are one list in a random order, and each also points to some other block
 *
 * All but `lost` also lose a thousand blocks, so that a scan has to make its second pass. */
#include <stdint.h>

#include "truth.h"

enum { SIZE = 256 };

void **holder;
static uint64_t seed = 1;

static size_t below(size_t limit) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (seed >> 24) % limit;
}

static void **fresh(void) {
    return keep(memset(malloc(SIZE), 1, SIZE));
}

static void tangle(size_t count) {
    void ***all = malloc(count * sizeof *all);
    for (size_t i = 0; i < count; i++) {
        size_t other = below(i + 1);
        all[i] = all[other], all[other] = fresh();
    }
    for (size_t i = 0; i < count; i++) all[i][0] = holder, all[i][1] = all[below(count)], holder = all[i];
    free(all);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    const char *shape = arguments[1];
    size_t blocks = ((size_t)atoi(arguments[2]) << 20) / SIZE;
    for (size_t i = 0; i < (strcmp(shape, "lost") ? 1000 : blocks); i++) fresh();
    if (!strcmp(shape, "table")) {
        holder = malloc(blocks * sizeof *holder);
        for (size_t i = 0; i < blocks; i++) holder[i] = fresh();
    }
    for (size_t i = 0; !strcmp(shape, "list") && i < blocks; i++) {
        void **block = fresh();
        block[0] = holder, holder = block;
    }
    if (!strcmp(shape, "tangle")) tangle(blocks);
    ready();
    _exit(0);
}
