/* The events of a process's life. The first argument chooses one. */
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "truth.h"

#define LEAKS(name) \
    SITE void name(size_t bytes) { keep(malloc(bytes)), HOLDS(bytes); }
LEAKS(in_parent) LEAKS(in_child) LEAKS(after_exec) LEAKS(in_worker) LEAKS(in_survivor) LEAKS(under_filter)

static char **arguments;

static void reap(void) {
    for (int status; wait(&status) > 0;) CHECK(status == 0);
}

/* Children of every kind, none of which lives for more than an instant. */
static void descendants(void) {
    char *again[] = {arguments[0], "executed", NULL};
    in_parent(100);
    for (int i = 0; i < 3; i++) {
        if (fork() == 0) {
            in_child(200);
            if (i == 1) execv(again[0], again);
            if (i == 2) CHECK(unshare(CLONE_NEWPID | CLONE_NEWNS) == 0);
            if (i == 2 && fork() == 0) in_child(400), _exit(0);
            reap(), _exit(0);
        }
    }
    if (vfork() == 0) execv(again[0], again), _exit(1);
    reap();
}

/* Two children, one after the other, with one pid. Only for a PID namespace of our own. The pid is
   asked for by number, because the tracer's new threads take the next free ones at any moment. */
static void reuse_pid(void) {
    pid_t pid = 1000;
    struct clone_args child = {.exit_signal = SIGCHLD, .set_tid = (size_t)&pid, .set_tid_size = 1};
    for (int i = 0; i < 2; i++) {
        long forked = syscall(SYS_clone3, &child, sizeof child);
        if (forked == 0) (i ? in_worker : in_child)(50 + i), _exit(0);
        CHECK(forked == pid), reap();
    }
}

/* Two workers are there from the start, and two more come later. */
static void prefork(void) {
    int work[2], finished[2];
    char byte = 0;
    CHECK(pipe(work) == 0 && pipe(finished) == 0);
    for (int i = 0; i < 4; i++) {
        if (i == 2) ready();
        if (fork() == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            CHECK(read(work[0], &byte, 1) == 1);
            in_worker(1000 + i);
            CHECK(write(finished[1], &byte, 1) == 1);
            pause();
        }
    }
    done();
    CHECK(write(work[1], "1234", 4) == 4);
    for (int i = 0; i < 4; i++) CHECK(read(finished[0], &byte, 1) == 1);
    done();
}

/* Forks twice. Only the grandchild stays, and it speaks once its parent is gone. */
static void daemonize(void) {
    ready();
    if (fork()) _exit(0);
    pid_t middle = getpid();
    if (fork()) _exit(0);
    while (getppid() == middle) usleep(1000);
    dprintf(1, "orphan %d\n", getpid());
    done();
    in_child(900);
    done();
}

/* Each library is used at once and unloaded, so that the next takes its addresses. */
SITE void load_plugins(void) {
    ready();
    for (int round = 0; round < 10; round++) {
        for (char **name = arguments + 2; *name; name += 2) {
            void *library = dlopen(name[0], RTLD_NOW);
            void *(*allocate)(void *(*)(size_t), size_t) = dlsym(library, "plugin_allocate");
            for (int i = 0; i < 10; i++) allocate(malloc, strlen(name[1]));
            truth(name[1], 10 * strlen(name[1]));
            dlclose(library);
        }
    }
    done();
}

SITE void by_late_allocator(void *library) {
    void *(*allocate)(size_t) = dlsym(library, "mi_malloc");
    keep(allocate(4321)), HOLDS(4321);
}

static void *survive(void *main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    done();
    in_survivor(700);
    done();
    exit(0);
}

static void main_thread_leaves(void) {
    pthread_t thread;
    ready();
    in_parent(600);
    pthread_create(&thread, NULL, survive, (void *)pthread_self());
    pthread_exit(NULL);
}

#define WORKERS 3
static pthread_t leavers[1 + WORKERS];
static void *slots[8];
static long swaps;

SITE void swap_block(void) {
    long turn = __atomic_fetch_add(&swaps, 1, __ATOMIC_RELAXED);
    free(__atomic_exchange_n(&slots[turn % 8], malloc(100), __ATOMIC_ACQ_REL));
}

/* Each worker is busy until the thread before it has left, and for a while after that. The last one
 * frees all that remains. The figure of `swaps` is the number of blocks that were allocated. */
static void *work_then_leave(void *number) {
    pthread_t *own = &leavers[(long)number];
    while (pthread_tryjoin_np(own[-1], NULL) != 0) swap_block();
    for (int i = 0; i < 2000; i++) swap_block();
    if ((long)number < WORKERS) return NULL;
    for (int i = 0; i < 8; i++) free(slots[i]);
    truth("swap_block", 0), truth("swaps", swaps);
    done();
    exit(0);
}

static void threads_leave_in_turn(void) {
    ready();
    leavers[0] = pthread_self();
    for (long i = 1; i <= WORKERS; i++) CHECK(pthread_create(&leavers[i], NULL, work_then_leave, (void *)i) == 0);
    pthread_exit(NULL);
}

static sem_t call_begun;
static void **locked_page;

/* The allocator faults as it stores its result, and this handler keeps it in the call meanwhile. */
static void outlast_main_thread(int signal) {
    (void)signal;
    sem_post(&call_begun);
    pthread_join(leavers[0], NULL);
    mprotect(locked_page, sizeof *locked_page, PROT_READ | PROT_WRITE);
}

SITE void *in_long_call(void *unused) {
    CHECK(posix_memalign(locked_page, 64, 900) == 0), HOLDS(900);
    in_survivor(700);
    done();
    exit(0);
    return unused;
}

static void main_thread_leaves_during_a_call(void) {
    locked_page = mmap(NULL, sizeof *locked_page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sem_init(&call_begun, 0, 0), signal(SIGSEGV, outlast_main_thread);
    ready();
    leavers[0] = pthread_self();
    CHECK(pthread_create(&leavers[1], NULL, in_long_call, NULL) == 0);
    while (sem_wait(&call_begun) != 0) continue;
    pthread_exit(NULL);
}

#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

static void sandboxed(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(read), ALLOW(write), ALLOW(brk), ALLOW(exit_group),
        ALLOW(restart_syscall), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
    };
    free(keep(malloc(1)));
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter}) == 0);
    ready();
    for (int i = 0; i < 10; i++) under_filter(800);
    done();
}

int main(int count, char **values) {
    const char *event = count > 1 ? values[1] : "";
    arguments = values;
    if (!strcmp(event, "descendants")) descendants();
    else if (!strcmp(event, "executed")) after_exec(300);
    else if (!strcmp(event, "reuse-pid")) reuse_pid();
    else if (!strcmp(event, "prefork")) prefork();
    else if (!strcmp(event, "daemonize")) daemonize();
    else if (!strcmp(event, "plugins")) load_plugins();
    else if (!strcmp(event, "late-allocator")) by_late_allocator(dlopen("libmimalloc.so.2", RTLD_NOW) ?: dlopen("libmimalloc.so.3", RTLD_NOW));
    else if (!strcmp(event, "main-thread-leaves")) main_thread_leaves();
    else if (!strcmp(event, "leaves-during-call")) main_thread_leaves_during_a_call();
    else if (!strcmp(event, "threads-leave")) threads_leave_in_turn();
    else if (!strcmp(event, "sandboxed")) sandboxed();
    else if (!strcmp(event, "exec")) ready(), in_parent(100), execl(values[2], values[2], NULL);
    else return 2;
}
