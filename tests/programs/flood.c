/* Floods the tracer in one way, and at its second step begins to leak: `flood blocks|stacks|threads|forks COUNT`. */
#include <sys/wait.h>

#include "truth.h"

static long count;
static pthread_barrier_t all_born;

static void branch(long path, int depth);
SITE void left(long path, int depth) { branch(path, depth); }
SITE void right(long path, int depth) { branch(path, depth); }

static void branch(long path, int depth) {
    if (depth == 0) keep(malloc(10));
    else (path & 1 ? left : right)(path >> 1, depth - 1);
}

SITE void *on_a_thread(void *unused) {
    keep(malloc(100));
    pthread_barrier_wait(&all_born);
    return pause(), unused;
}

SITE void flood(const char *mode) {
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 65536);
    pthread_barrier_init(&all_born, NULL, count + 1);
    for (long i = 0; i < count; i++) {
        if (!strcmp(mode, "blocks")) keep(malloc(10));
        if (!strcmp(mode, "stacks")) branch(i, 20);
        if (!strcmp(mode, "threads")) CHECK(pthread_create(&(pthread_t){0}, &small, on_a_thread, NULL) == 0);
        if (!strcmp(mode, "forks") && fork() == 0) usleep(i % 50 ? 0 : 100000), free(keep(malloc(10))), _exit(0);
        if (!strcmp(mode, "forks") && i >= 50) wait(NULL);
    }
    if (!strcmp(mode, "threads")) pthread_barrier_wait(&all_born), truth("on_a_thread", count * 100);
    while (wait(NULL) > 0) {}
    if (!strcmp(mode, "blocks") || !strcmp(mode, "stacks")) HOLDS(count * 10);
}

SITE void late_leak(void) {
    for (int i = 0; i < 500; i++) keep(malloc(4 << 20));
    HOLDS(500L << 22);
}

int main(int length, char **arguments) {
    count = atol(arguments[length - 1]);
    ready();
    flood(arguments[1]);
    done();
    late_leak();
    done();
}
