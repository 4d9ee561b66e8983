/* Anonymous memory that the program maps itself, beside some that its allocator does. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "truth.h"

#define PAGE 4096L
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
    remapping(before_remap()), not_its_own();
    on_threads(4, racing);
    by_raw_calls();
    done();
    _exit(0);
}
