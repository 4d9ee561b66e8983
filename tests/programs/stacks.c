/* Allocations under every kind of frame that an unwinder must cross. */
#include <alloca.h>
#include <signal.h>

#include "truth.h"

void *plugin_allocate(void *(*callback)(size_t), size_t bytes);

SITE void *leaf(size_t bytes) { return keep(malloc(bytes)); }

SITE void with_alloca(size_t bytes) {
    keep(alloca(bytes * 100));
    leaf(bytes);
}

/* Over-aligned and of variable size, so that its frame address is an expression. */
SITE void realigned(size_t bytes) {
    _Alignas(128) char wide[128], variable[bytes];
    keep(wide), keep(variable);
    with_alloca(bytes);
}

SITE void handler(int signal) { leaf(signal * 0 + 13); }
SITE void interrupted(void) { raise(SIGUSR1); }

SITE int compare(const void *a, const void *b) {
    leaf(14);
    return a < b;
}

SITE void sorting(void) {
    int pair[2] = {0};
    qsort(pair, 2, sizeof *pair, compare);
}

SITE void recurse(int depth, size_t bytes) {
    if (depth > 1) recurse(depth - 1, bytes);
    else leaf(bytes);
}

SITE void *on_thread(void *unused) {
    leaf(18);
    return unused;
}

int main(void) {
    static char other_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    ready();
    with_alloca(11), realigned(12), interrupted(), sorting(), plugin_allocate(leaf, 15);
    recurse(245, 16), recurse(300, 17);
    on_threads(1, on_thread);
    done();
}
