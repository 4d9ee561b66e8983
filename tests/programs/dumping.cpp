/* Has its allocator write heap dumps: one after each of three rounds, into the directory that it is given.
 *
 *     dumping-jemalloc DIRECTORY
 *     dumping-tcmalloc DIRECTORY profile|sample|growth
 *
 * `grows` gains the same amount in each round. `spikes` holds its memory only in the second round. */
#include <string>

#include "truth.h"

#ifdef JEMALLOC
#include <jemalloc/jemalloc.h>
#else
#include <gperftools/heap-profiler.h>
#include <gperftools/malloc_extension.h>
#endif

/* Each size is a size class of both allocators, since jemalloc counts what a block takes. */
enum { ROUNDS = 3, BLOCK = 4096, GROWN = 2000, SPIKE = 6000, SMALL = 64, STEADY = 50000 };

static void *spike[SPIKE];

static inline __attribute__((always_inline)) void *inlined_step() { return keep(malloc(BLOCK)); }

SITE static void grows() {
    for (int i = 0; i < GROWN; i++) inlined_step();
}

SITE static void stays() {
    for (int i = 0; i < STEADY; i++) keep(new char[SMALL]);
}

SITE static void spikes() {
    for (void *&block : spike) block = keep(calloc(1, BLOCK));
}

#ifdef JEMALLOC
static void begin(char **) {}
/* jemalloc names the file itself, after the `prof_prefix` in MALLOC_CONF. */
static void dump(char **, int) { CHECK(mallctl("prof.dump", NULL, NULL, NULL, 0) == 0); }
#else
static void begin(char **arguments) {
    if (strcmp(arguments[2], "profile") == 0) HeapProfilerStart((std::string(arguments[1]) + "/run").c_str());
}

static void dump(char **arguments, int round) {
    if (IsHeapProfilerRunning()) return HeapProfilerDump("round");
    std::string text, path = std::string(arguments[1]) + "/run." + std::to_string(round) + ".heap";
    if (strcmp(arguments[2], "growth") == 0) MallocExtension::instance()->GetHeapGrowthStacks(&text);
    else MallocExtension::instance()->GetHeapSample(&text);
    FILE *file = fopen(path.c_str(), "w");
    CHECK(file && fputs(text.c_str(), file) >= 0 && fclose(file) == 0);
}
#endif

int main(int, char **arguments) {
    begin(arguments);
    stays();
    for (int round = 1; round <= ROUNDS; round++) {
        grows();
        if (round == 2) spikes();
        if (round == 3) for (void *block : spike) free(block);
        dump(arguments, round);
    }
    truth("grows", ROUNDS * GROWN * BLOCK);
    truth("stays", STEADY * SMALL);
    /* gperftools would write one more dump in an exit handler. */
    _exit(0);
}
