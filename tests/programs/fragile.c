/* Programs that tracing could easily kill or find no room in: `fragile MODE`. Each keeps 100 blocks in the end. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "arch.h"
#include "truth.h"

enum { WRITABLE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };
extern char _init[], _fini[];

SITE void keep_blocks(void) {
    for (int i = 0; i < 100; i++) keep(malloc(1000));
    HOLDS(100 * 1000);
}

static void *sleep_for_ever(void *unused) { return pause(), unused; }

static char *text(void) { return (char *)((uintptr_t)_init / PAGE * PAGE); }
static size_t text_bytes(void) { return (_fini - text()) / PAGE * PAGE + PAGE; }
static char *copy_of_text(void) { return memcpy(mmap(NULL, text_bytes(), WRITABLE, PRIVATE, -1, 0), text(), text_bytes()); }

/* Huge-page loaders move their code in one of these two ways. */
static void move_text(void) {
    char *copy = copy_of_text();
    CHECK(mprotect(copy, text_bytes(), PROT_READ | PROT_EXEC) == 0);
    CHECK(mremap(copy, text_bytes(), text_bytes(), MREMAP_MAYMOVE | MREMAP_FIXED, text()) == text());
}

static void refill_text(void) {
    /* The text is gone for a while, so the steps run from the copy, and call libc by address. */
    char *start = text(), *copy = copy_of_text();
    size_t bytes = text_bytes();
    __typeof__(mmap) *map = keep(mmap);
    __typeof__(memcpy) *fill = keep(memcpy);
    __typeof__(mprotect) *protect = keep(mprotect);
    CHECK(mprotect(copy, bytes, PROT_READ | PROT_EXEC) == 0);
    JUMP_BY(copy - start);
    map(start, bytes, WRITABLE, PRIVATE | MAP_FIXED, -1, 0), fill(start, copy, bytes), protect(start, bytes, PROT_READ | PROT_EXEC);
    JUMP_BY(start - copy);
}

static volatile long handled;
/* Each size has a list of its own in glibc's thread cache, so this cannot disturb the call that it interrupts. */
static void allocate_in_handler(int signal) { free(keep(malloc(500 + signal))), handled++; }

static void use_signal_stack(char *stack, size_t bytes) {
    allocate_in_handler(SIGALRM), free(keep(malloc(50)));
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = bytes}, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = allocate_in_handler, .sa_flags = SA_ONSTACK | SA_RESTART}, NULL);
}

static void allocate_under_signals(void) {
    for (handled = 0; handled < 200;) {
        long before = handled;
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 500}}, NULL);
        while (handled == before) free(keep(malloc(50)));
    }
}

SITE void *keep_many(void *unused) {
    for (int i = 0; i < 20000; i++) keep(malloc(100));
    HOLDS(20000 * 100);
    return unused;
}

/* Each thread sets up a signal stack above its own, as Rust's do, and is then nearly always in a call. */
static char *high_stack;
static void *keep_many_beside_signal_stack(void *unused) {
    sigaltstack(&(stack_t){.ss_sp = high_stack, .ss_size = 1 << 14}, NULL);
    return keep(keep_many(unused));
}

/* Waits for input on a stack that has only a few bytes left above some memory that must not change. */
static void wait_on_full_stack(void) {
    static _Alignas(16) char memory[8192];
    say("ready\n");
    read_on_stack(memory + sizeof memory / 2, &(char){0});
    for (size_t i = 0; i < sizeof memory; i++) CHECK(memory[i] == 0);
}

/* Fills every gap that the kernel would hand out near the libraries, and 64 GiB below them. */
static void crowd_address_space(void) {
    char *lowest = mmap(NULL, 64L << 30, PROT_NONE, PRIVATE | MAP_NORESERVE, -1, 0);
    while ((char *)mmap(NULL, PAGE, PROT_NONE, PRIVATE, -1, 0) > lowest) {}
}

static void limit_address_space(void) {
    long pages = 0;
    FILE *figures = fopen("/proc/self/statm", "r");
    CHECK(fscanf(figures, "%ld", &pages) == 1 && fclose(figures) == 0);
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){pages * PAGE + (2 << 20), RLIM_INFINITY}) == 0);
}

static void use_up_mappings(void) {
    void *last[8];
    for (long i = 0; (last[i % 8] = mmap(NULL, PAGE, i % 2 ? PROT_READ : PROT_NONE, PRIVATE, -1, 0)) != MAP_FAILED; i++) {}
    for (int i = 0; i < 8; i++) munmap(last[i], PAGE);
}

static void forbid_mremap(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mremap, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &(struct sock_fprog){4, steps}) == 0);
}

/* Waits for input in a call that no stop would leave alone. */
static void wait_with_timeout(const char *line) {
    int poller = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
    say(line);
    CHECK(epoll_wait(poller, &event, 1, 3600 * 1000) == 1 && read(0, &(char){0}, 1) == 1);
}

int main(int count, char **arguments) {
    char signal_stack[1 << 16];
#define IS(mode) (!strcmp(arguments[count - 1], mode))
    free(keep(malloc(200000))), free(keep(malloc(120000)));
    if (IS("crowded") || IS("locked") || IS("seccomp") || IS("moved-early")) pthread_create(&(pthread_t){0}, NULL, sleep_for_ever, NULL);
    if (IS("moved-early")) move_text();
    if (IS("crowded")) crowd_address_space();
    if (IS("locked")) CHECK(mlockall(MCL_CURRENT) == 0);
    if (IS("seccomp")) forbid_mremap();
    if (IS("address-limit")) limit_address_space();
    if (IS("mapping-limit")) use_up_mappings();
    if (IS("signal-stack")) use_signal_stack(signal_stack, sizeof signal_stack);
    if (IS("full-stack")) wait_on_full_stack();
    else if (IS("timed-wait")) wait_with_timeout("ready\n");
    else ready();
    if (IS("moved-text")) move_text();
    if (IS("refilled-text")) refill_text();
    if (IS("moved-late")) move_text(), done();
    if (IS("signal-stack")) allocate_under_signals();
    if (IS("late-signal-stacks")) high_stack = signal_stack, on_threads(4, keep_many_beside_signal_stack);
    keep_blocks();
    done();
    if (IS("timed-wait")) wait_with_timeout("done\n"), done();
}
