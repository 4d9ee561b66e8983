/* Threads that check that their registers never change: `registers running|sleeping`. Whichever of them memtrace
 * borrows must come back as it was, even if memtrace dies meanwhile. It exits with 0 only if all did. */
#include <sys/auxv.h>
#include <sys/epoll.h>
#include <time.h>

#include "truth.h"

static volatile int stopping;

#if defined(__aarch64__)
/* A system call discards all but the lowest 16 bytes of each register of SVE, and all of its predicates. */
static void hold_scalable(void) {
    long is_same;
    __asm__ volatile(".arch_extension sve; index z7.b, 1, 1; ptrue p3.b\n"
                     "1: ldr w9, [%1]; cbz w9, 1b\n"
                     "index z6.b, 1, 1; ptrue p1.b; cmpeq p2.b, p3/z, z6.b, z7.b; eors p2.b, p1/z, p2.b, p1.b; cset %0, eq"
                     : "=r"(is_same) : "r"(&stopping) : "x9", "v6", "v7", "cc", "memory");
    CHECK(is_same);
}
#endif

/* Keeps many integers, some floating-point numbers and the flags in use, and makes no system call. */
static void *run(void *unused) {
#if defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_SVE) return hold_scalable(), unused;
#endif
    unsigned long a = 0, b = 0, c = 0, d = 0, e = 0, f = 0, g = 0, h = 0;
    for (double sum = 0; !stopping; sum += 1) {
        __asm__ volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e), "+r"(f), "+r"(g), "+r"(h));
        CHECK(sum == a && b == 2 * a && c == 3 * a && d == 4 * a && e == 5 * a && f == 6 * a && g == 7 * a && h == 8 * a);
        a += 1, b += 2, c += 3, d += 4, e += 5, f += 6, g += 7, h += 8;
    }
    return unused;
}

static double now(void) {
    struct timespec time;
    return clock_gettime(CLOCK_MONOTONIC, &time), time.tv_sec + time.tv_nsec / 1e9;
}

/* No sleep may fail or end early. */
static void *sleep_in_full(void *unused) {
    while (!stopping) {
        double begun = now();
        CHECK(nanosleep(&(struct timespec){1, 0}, NULL) == 0 && now() - begun >= 1);
    }
    return unused;
}

int main(int count, char **arguments) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, strcmp(arguments[count - 1], "running") ? sleep_in_full : run, NULL) == 0);
    /* The timeout keeps this thread from being borrowed. */
    int poller = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
    say("ready\n");
    CHECK(epoll_wait(poller, &event, 1, 3600 * 1000) == 1);
    stopping = 1;
    pthread_join(thread, NULL);
    say("done\n");
}
