/* A batch that looks like a leak once its frees have been lost, beside a real leak.
 *
 * The first step lets both grow for 26 s. The second frees the batch while the tracer has no room for
 * that, if the test keeps the daemon stopped. In the third, both grow until the program is killed. */
#include <sys/mman.h>

#include "truth.h"

#define ROUNDS 260
/* A tick has room for the changes of 102,400 pairs of stack and age. These make 130,000. */
#define FILLER_STACKS 5000
#define FILLERS_PER_ROUND 500

static void *batch[ROUNDS], *fillers[ROUNDS * FILLERS_PER_ROUND];

static void *map_page(void) {
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

static void *branch(long path, int depth);
SITE void *left(long path, int depth) { return keep(branch(path, depth)); }
SITE void *right(long path, int depth) { return keep(branch(path, depth)); }

static void *branch(long path, int depth) {
    return depth == 0 ? malloc(8) : (path & 1 ? left : right)(path >> 1, depth - 1);
}

SITE void *add_to_batch(void) { return keep(malloc(100000)); }
SITE void leak_a_page(void) { map_page(); }

SITE void leak_blocks(void) {
    for (int i = 0; i < 100; i++) keep(malloc(50));
}

/* Every round comes from this one call, so that each function keeps its one stack. */
SITE void run(int round) {
    void *block = add_to_batch();
    leak_blocks(), leak_a_page();
    usleep(100000);
    if (round >= ROUNDS) return;
    batch[round] = block;
    for (int i = round * FILLERS_PER_ROUND; i < (round + 1) * FILLERS_PER_ROUND; i++)
        fillers[i] = branch(i % FILLER_STACKS, 13);
}

SITE void flush_unseen(int round) {
    if (round != ROUNDS) return;
    done();
    for (int i = 0; i < ROUNDS * FILLERS_PER_ROUND; i++) free(fillers[i]);
    /* The ring has room for the events of about half as many calls. */
    for (int i = 0; i < 100000; i++) munmap(map_page(), PAGE);
    for (int i = 0; i < ROUNDS; i++) free(batch[i]);
    done();
}

int main(void) {
    ready();
    for (int round = 0; round < 3000; round++) flush_unseen(round), run(round);
}
