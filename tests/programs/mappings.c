/* Anonymous memory that the program maps itself, beside some that its allocator does. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "truth.h"

#define WRITABLE (PROT_READ | PROT_WRITE)

static char *map(void *at, long pages, int protection) {
    char *start = mmap(at, pages * PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

SITE char *partly_unmapped(void) {
    char *start = map(NULL, 20, WRITABLE);
    munmap(start + 2 * PAGE, 3 * PAGE - 1);
    HOLDS((20 - 3 - 4) * PAGE);
    return start;
}

SITE void overlapping(char *start) { map(start + 4 * PAGE, 5, WRITABLE), HOLDS(5 * PAGE); }

SITE char *reserving(void) {
    HOLDS(0);
    return map(NULL, 1000, PROT_NONE);
}

SITE void committing(char *start) {
    mprotect(start, 10 * PAGE, WRITABLE);
    mprotect(start + 8 * PAGE, 2 * PAGE, PROT_NONE);
    HOLDS(8 * PAGE);
}

SITE char *before_remap(void) {
    HOLDS(0);
    return map(NULL, 2, WRITABLE);
}

SITE void remapping(char *start) {
    CHECK(mremap(start, 2 * PAGE, 300 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
    HOLDS(300 * PAGE);
}

SITE void by_raw_calls(void) {
    syscall(SYS_mmap, NULL, 7 * PAGE, WRITABLE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(syscall(SYS_mmap, NULL, 1L << 60, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == -1);
    long end = (syscall(SYS_brk, 0) + PAGE - 1) & -PAGE;
    syscall(SYS_brk, end + 9 * PAGE), syscall(SYS_brk, end + 6 * PAGE);
    HOLDS((7 + 6) * PAGE);
}

/* Each of these is merged with its neighbours, or lands elsewhere than the kernel first looked. */
SITE char *neighbouring(void) { return HOLDS(2 * PAGE), map(NULL, 5, WRITABLE); }

SITE void placed(char *start) {
    munmap(start + PAGE, 3 * PAGE);
    CHECK(mmap(start + PAGE + 1, PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == start + PAGE);
    CHECK(mremap(start + PAGE, PAGE, 3 * PAGE, 0) == start + PAGE);
    CHECK(mmap(start, PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) != start);
    for (int i = 0; i < 4; i++) munmap(map(NULL, 1024, WRITABLE), 1023 * PAGE);
    char *moved = mremap(map(NULL, 2, WRITABLE), 2 * PAGE, 2 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, 2, PROT_NONE));
    char *copy = mremap(moved, 2 * PAGE, 2 * PAGE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    CHECK(mremap(copy, 2 * PAGE, PAGE, 0) == copy);
    char *shared = mmap(NULL, 6 * PAGE, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(shared, 6 * PAGE, WRITABLE) == 0);
    HOLDS((3 + 1 + 4 + 2 + 1 + 6) * PAGE);
}

SITE void failing(char *held) {
    char *reserved = map(NULL, 1 << 20, PROT_NONE);
    CHECK(munmap(held + 1, PAGE) && munmap(held, 0) && munmap(held, 1L << 60));
    CHECK(mmap(held, PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED);
    CHECK(mremap(held, PAGE, 2 * PAGE, 0) == MAP_FAILED);
    CHECK(setrlimit(RLIMIT_DATA, &(struct rlimit){2L << 30, RLIM_INFINITY}) == 0);
    CHECK(mprotect(reserved, PAGE << 20, WRITABLE) && mprotect(reserved + PAGE, 3L << 30, WRITABLE));
    CHECK(mmap(NULL, 3L << 30, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED);
    CHECK(setrlimit(RLIMIT_DATA, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}) == 0);
    /* Where the kernel can seal memory, it refuses to unmap that. */
    if (syscall(462 /* mseal */, held, PAGE, 0) == 0) CHECK(munmap(held, PAGE));
    HOLDS(0);
}

SITE void not_its_own(void) {
    CHECK(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY), 0) != MAP_FAILED);
    for (int i = 0; i < 100; i++) keep(malloc(50000));
    keep(malloc(40 << 20)), keep(calloc(1, 40 << 20)), keep(aligned_alloc(PAGE, 40 << 20));
    keep(realloc(malloc(1 << 20), 80 << 20));
    HOLDS(0);
}

SITE void *racing(void *unused) {
    for (int i = 0; i < 500; i++) munmap(map(NULL, 3, WRITABLE), 3 * PAGE);
    map(NULL, 3, WRITABLE), HOLDS(3 * PAGE);
    return unused;
}

int main(void) {
    char *reserved_earlier = map(NULL, 50, PROT_NONE);
    ready();
    overlapping(partly_unmapped()), committing(reserving()), committing(reserved_earlier);
    char *held = neighbouring();
    placed(held), failing(held);
    remapping(before_remap()), not_its_own();
    on_threads(4, racing);
    by_raw_calls();
    done();
    _exit(0);
}
