/* Runs on glibc 2.17, whose loader exports a `malloc` of its own. So it starts without libc's help. */
#include "truth.h"

SITE void keep_blocks(void) {
    for (int i = 0; i < 100; i++) keep(malloc(1000));
    HOLDS(100 * 1000);
}

__attribute__((force_align_arg_pointer)) void _start(void) {
    __asm__(".cfi_undefined rip");
    free(keep(malloc(1)));
    ready(), keep_blocks(), done(), _exit(0);
}
