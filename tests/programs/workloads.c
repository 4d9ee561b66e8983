/* Many processes for `leaks` to judge: `workloads SEED COUNT SECONDS`. In the even ones `subject` leaks,
 * and in the odd ones it only looks so. Each prints "workload PID KIND BYTES_LEAKED". */
#include <math.h>
#include <sys/wait.h>
#include <time.h>

#include "truth.h"

enum { STEPS_PER_SECOND = 10, SLOTS = 1 << 16 };

static int steps;
static size_t size, leaked;
static void *slots[SLOTS];
static int used;

static int between(int low, int high) { return low + lrand48() % (high - low + 1); }

SITE void *subject(void) { return keep(malloc(between(size / 2, size * 3 / 2))); }
SITE void *bystander(void) { return keep(malloc(size)); }

/* Every call of `subject` comes from here, so that all are one stack. */
SITE void fill(int count, int is_leak, int first, int ring) {
    for (int i = 0; i < count; i++) {
        void *block = subject();
        int slot = (first + i) % ring;
        if (is_leak) leaked += size;
        else free(slots[slot]), slots[slot] = block;
    }
}

/* What a step does: so many blocks are leaked, and so many go into a ring of slots. */
struct plan { int leak, count, first, ring; };

static int a, b;
#define KEEP(blocks) (struct plan){.count = (blocks), .first = used, .ring = SLOTS}
#define LEAK(blocks) (struct plan){.leak = (blocks), .ring = SLOTS}
#define KIND(name, first, second, work) \
    static struct plan name(int step) { if (!step) a = first, b = second; return work; }

static int flush(int is_due) {
    for (; is_due && used; used--) free(slots[used - 1]), slots[used - 1] = NULL;
    return 0;
}

KIND(slow, between(2, 5), 0, LEAK(step % a == 0))
KIND(bursty, between(30, 55), between(10, 40), LEAK(step % a == 10 ? between(b, 2 * b) : 0))
KIND(late, steps * between(40, 65) / 100, between(1, 4), LEAK(step > a ? b : 0))
KIND(under_churn, between(5, 50), between(10, 30), ((struct plan){step % 2, b, used, a * b}))
KIND(after_start, between(500, 2000), between(1, 3), LEAK(step ? b : a))

KIND(start_table, between(1, 25), between(50, 200), KEEP(step < a ? b : 0))
KIND(filled_cache, steps * between(20, 75) / 100, between(2, 8), KEEP(step < a ? b : 0))
KIND(saturating_cache, steps / between(3, 8), between(10, 30), KEEP(b * exp(-1.0 * step / a) + drand48()))
KIND(queue, steps * between(20, 80) / 100, between(2, 8), ((struct plan){0, b, used, a * b}))
KIND(random_eviction, between(200, 1500), between(4, 10), ((struct plan){0, b, lrand48() % a, a}))
KIND(batch, steps * between(15, 70) / 100, between(2, 8), (flush(step % a == 0), KEEP(b)))
KIND(one_step, steps * between(20, 95) / 100, between(100, 400), KEEP(step >= a && step < a + 5 ? b : 0))
KIND(only_churn, between(5, 40), between(5, 30), ((struct plan){0, b, used, a * b}))

#define NAMED(kind) {#kind, kind}
static const struct kind { const char *name; struct plan (*plan)(int); }
leaks[] = {NAMED(slow), NAMED(bursty), NAMED(late), NAMED(under_churn), NAMED(after_start)},
look_alikes[] = {NAMED(start_table), NAMED(filled_cache), NAMED(saturating_cache), NAMED(queue),
                 NAMED(random_eviction), NAMED(batch), NAMED(one_step), NAMED(only_churn)};

static void run(struct kind kind) {
    void *recent[16] = {0};
    struct timespec due;
    size = between(4000, 12000);
    clock_gettime(CLOCK_MONOTONIC, &due);
    for (int step = 0; step < steps; step++) {
        struct plan plan = kind.plan(step);
        for (volatile int is_leak = 0; is_leak < 2; is_leak++) fill(is_leak ? plan.leak : plan.count, is_leak, plan.first, plan.ring);
        used += plan.count;
        free(recent[step % 16]), recent[step % 16] = bystander();
        due.tv_nsec += 1000000000 / STEPS_PER_SECOND, due.tv_sec += due.tv_nsec / 1000000000, due.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
    dprintf(1, "workload %d %s %zu\n", getpid(), kind.name, leaked);
}

int main(int count, char **arguments) {
    CHECK(count == 4);
    steps = atoi(arguments[3]) * STEPS_PER_SECOND;
    for (int i = 0; i < atoi(arguments[2]); i++) {
        srand48(atol(arguments[1]) * 1000 + i);
        if (fork() == 0) run(i % 2 ? look_alikes[i / 2 % 8] : leaks[i / 2 % 5]), _exit(0);
    }
    while (wait(NULL) > 0) {}
}
