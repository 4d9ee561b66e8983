/* Runs on glibc 2.17, whose loader exports a `malloc` of its own. So it starts without libc's help. */
#include "arch.h"
#include "truth.h"

SITE void keep_blocks(void) {
    for (int i = 0; i < 100; i++) keep(malloc(1000));
    HOLDS(100 * 1000);
}

__asm__(".text; .globl _start; .type _start, %function\n" BARE_START ".size _start, . - _start");

int main(void) {
    free(keep(malloc(1)));
    ready(), keep_blocks(), done(), _exit(0);
}
