/* Uses its allocator under threads, forks and a storm of signals until its input ends, and checks
 * every byte that it gets back. It exits with 0 only if nothing was amiss. */
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

#include "truth.h"

static volatile sig_atomic_t stopping;
static long period_us;

static void churn(unsigned seed) {
    unsigned char *blocks[16] = {0};
    size_t sizes[16] = {0};
    for (int i = 0; i < 600; i++) {
        int slot = rand_r(&seed) % 16;
        size_t size = 1 + rand_r(&seed) % 3000;
        if (blocks[slot]) CHECK(blocks[slot][0] == slot && blocks[slot][sizes[slot] - 1] == slot);
        if (i % 4) free(blocks[slot]);
        unsigned char *block = i % 4 == 0 ? realloc(blocks[slot], size) : i % 4 == 1 ? calloc(1, size) : i % 4 == 2 ? malloc(size) : aligned_alloc(64, size);
        CHECK(block && (i % 4 != 1 || block[size - 1] == 0) && (i % 4 != 3 || (size_t)block % 64 == 0));
        blocks[slot] = memset(block, slot, sizes[slot] = size);
    }
    for (int slot = 0; slot < 16; slot++) free(blocks[slot]);
}

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* It lingers, so that the interrupted code is often changed under it. */
static void on_timer(int signal) {
    for (volatile int i = signal; i < 2000; i++) {}
}

static void set_timer(void) { setitimer(ITIMER_REAL, &(struct itimerval){{0, period_us}, {0, period_us}}, NULL); }

/* A thousand signals a second, or where signals are slow, as many as take a twentieth of a core. */
static long affordable_period_us(void) {
    long begun = now_us();
    for (int i = 0; i < 20; i++) raise(SIGALRM);
    long period = now_us() - begun;
    return period < 1000 ? 1000 : period < 100000 ? period : 100000;
}

static void *brief(void *seed) { return churn((size_t)seed), NULL; }

static void *work(void *role) {
    for (unsigned round = 0; !stopping; round++) {
        int status;
        long begun = now_us();
        churn(round);
        if (role == (void *)1 && round % 8 == 0) on_threads(2, brief);
        /* Under emulation or direct probes, a fixed rest would leave no CPU for the tracer. */
        long rest = 5 * period_us + 20 * (now_us() - begun);
        for (long end = now_us() + (rest < 500000 ? rest : 500000); now_us() < end;) usleep(5 * period_us);
        if (role == (void *)2 && round % 32 == 0) {
            pid_t child = fork();
            if (child == 0) churn(round), usleep(round % 64 ? 0 : 50000), churn(round), _exit(0);
            CHECK(waitpid(child, &status, 0) == child && status == 0);
        }
    }
    return NULL;
}

static void *workers(void *unused) {
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    return on_threads(3, work), unused;
}

int main(void) {
    pthread_t thread;
    sigset_t timer, after;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL);
    period_us = affordable_period_us();
    sigemptyset(&timer), sigaddset(&timer, SIGALRM), sigprocmask(SIG_BLOCK, &timer, NULL);
    set_timer();
    pthread_create(&thread, NULL, workers, NULL);
    int poller = epoll_create1(0), interruptions = 0;
    struct epoll_event event = {.events = EPOLLIN};
    epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
    say("ready\n");
    /* This thread takes no signal, so only a stop could interrupt it. */
    while (epoll_wait(poller, &event, 1, -1) != 1) interruptions++;
    stopping = 1;
    pthread_join(thread, NULL);
    sigprocmask(SIG_BLOCK, NULL, &after);
    CHECK(sigismember(&after, SIGALRM) && !sigismember(&after, SIGTERM));
    truth("interruptions", interruptions);
    say("done\n");
}
