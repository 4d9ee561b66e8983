/* Spends a known CPU time in each function, and reports it in nanoseconds: `spin [restless] SECONDS`.
 * A restless one switches between two threads as fast as it can until then. */
#include <fcntl.h>
#include <sched.h>
#include <semaphore.h>
#include <time.h>

#include "truth.h"

static double seconds;
static pthread_barrier_t start;

static long cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

#define SPINS(name, times, work)                            \
    SITE void *name(void *unused) {                         \
        long begun = cpu_ns();                              \
        while (cpu_ns() - begun < seconds * 1e9)            \
            for (int i = 0; i < times; i++) work;           \
        HOLDS(cpu_ns() - begun);                            \
        return unused;                                      \
    }

static char buffer[1 << 20];
static int zeros;
/* Through the PLT, which takes a good share of so short a call. */
SPINS(on_old_thread, 100000, keep((void *)(long)abs(i)))
SPINS(on_new_thread, 100, free(keep(malloc(64))))
SPINS(in_kernel, 1, CHECK(read(zeros, buffer, sizeof buffer) > 0))

static void *wait_then_spin(void *unused) {
    pthread_barrier_wait(&start);
    return on_old_thread(unused);
}

static volatile int is_restless;
static sem_t turns[2];
static cpu_set_t one_cpu;

/* Two threads on one CPU must switch to take turns. A short sleep would not do, since its timer may
 * expire before the thread has left its CPU. */
static void *take_turns(void *side) {
    CHECK(!sched_setaffinity(0, sizeof one_cpu, &one_cpu));
    for (;;) {
        sem_post(&turns[!side]);
        if (!is_restless) return NULL;
        sem_wait(&turns[!!side]);
    }
}

static void become_restless(void) {
    pthread_t thread;
    is_restless = 1;
    CPU_SET(sched_getcpu(), &one_cpu);
    for (int side = 0; side < 2; side++) sem_init(&turns[side], 0, 0);
    for (long side = 0; side < 2; side++) pthread_create(&thread, NULL, take_turns, (void *)side);
}

int main(int count, char **arguments) {
    pthread_t old;
    seconds = atof(arguments[count - 1]);
    zeros = open("/dev/zero", O_RDONLY);
    pthread_barrier_init(&start, NULL, 2);
    pthread_create(&old, NULL, wait_then_spin, NULL);
    if (!strcmp(arguments[1], "restless")) become_restless();
    ready();
    is_restless = 0;
    pthread_barrier_wait(&start);
    pthread_join(old, NULL);
    on_threads(1, on_new_thread), in_kernel(NULL);
    done();
}
