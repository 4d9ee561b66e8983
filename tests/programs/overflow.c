/* Overflows the ring of events, or the maps of changes, while a test keeps the daemon stopped. The
 * first argument chooses what is lost. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#include "truth.h"

/* The ring takes 8 MiB, and has room for the events of about half as many calls as this. */
#define CALLS 200000

static void *map(long pages) {
    void *start = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

SITE void filling_the_ring(void) {
    for (int i = 0; i < CALLS / 2; i++) munmap(map(1), PAGE);
}

SITE void before_exec(void) { keep(malloc(100)), HOLDS(100); }

/* The first step allocates. The second fills the ring with events about code, adds a fork and an exit
 * for each child, and runs another program. */
static void exec_after_flood(int children, char **program) {
    int own_file = open("/proc/self/exe", O_RDONLY);
    before_exec();
    done();
    for (int i = 0; i < CALLS / 4; i++) {
        void *code = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, own_file, PAGE);
        CHECK(code != MAP_FAILED && munmap(code, PAGE) == 0);
    }
    for (volatile int i = 0; i < children; i++) {
        if (vfork() == 0) _exit(0);
        CHECK(wait(NULL) > 0);
    }
    execv(program[0], program);
}

SITE void mapping_pages(void) {
    for (int i = 0; i < CALLS; i++) map(1);
    HOLDS(CALLS * PAGE);
}

SITE void *kept_region(void) { return HOLDS(30 * PAGE), map(30); }
SITE void *released_region(void) { return map(50); }

/* The first step maps two regions. The second unmaps one of them once the ring is full. */
static void lose_an_unmap(void) {
    void *released = released_region();
    kept_region();
    done();
    filling_the_ring();
    CHECK(munmap(released, 50 * PAGE) == 0);
    truth("released_region", 0), truth("filling_the_ring", 0);
}

/* Each level has 50 call sites, so three levels make 125,000 short stacks. The maps of one tick's
 * changes have room for 102,400 stacks of one trace. */
#define FIVE(call) call, call, call, call, call
#define TEN(call) FIVE(call), FIVE(call)
#define BLOCK_BYTES 10
static void *blocks[50 * 50 * 50];
static long block_count;

static inline void remember(void *block) { blocks[block_count++] = block; }
SITE void inner_level(void) { FIVE(TEN(remember(malloc(BLOCK_BYTES)))); }
SITE void middle_level(void) { FIVE(TEN(inner_level())); }
/* It pauses five times, so that the daemon can empty the ring before the next stacks come. */
SITE void outer_level(void) { FIVE((TEN(middle_level()), done())); }

static long cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* After five steps that allocate, the sixth fills the maps with frees and then fills the ring. That
 * leaves no room for its other frees, nor for the CPU samples of half a second of spinning. The figure
 * of `last_step` is the CPU time of the whole step. */
SITE void last_step(void) {
    long begun = cpu_ns();
    while (block_count > 10000) free(blocks[--block_count]);
    filling_the_ring();
    while (block_count > 0) free(blocks[--block_count]);
    for (long end = cpu_ns() + 500000000; cpu_ns() < end;) {}
    HOLDS(cpu_ns() - begun);
    truth("outer_level", 0);
}

int main(int count, char **arguments) {
    const char *lost = count > 1 ? arguments[1] : "";
    ready();
    if (!strcmp(lost, "exec")) exec_after_flood(atoi(arguments[2]), arguments + 3);
    else if (!strcmp(lost, "maps")) mapping_pages();
    else if (!strcmp(lost, "unmap")) lose_an_unmap();
    else if (!strcmp(lost, "changes")) outer_level(), last_step();
    else return 2;
    done();
}
