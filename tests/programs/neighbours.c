/* Two processes that one daemon traces: `neighbours unstoppable` has a thread that ptrace cannot stop,
 * and `neighbours mapping` would overflow the ring if the daemon waited for another process. */
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "truth.h"


static int child_runs[2], child_may_go[2];

/* A thread cannot stop while it waits in vfork. The child waits until its parent closes a pipe. */
static void *wait_in_vfork(void *unused) {
    char byte = 0;
    if (vfork() == 0) {
        close(child_may_go[1]);
        _exit(write(child_runs[1], &byte, 1) != 1 || read(child_may_go[0], &byte, 1) != 0);
    }
    return wait(NULL), unused;
}

SITE void after_vfork(void) { keep(malloc(700)), HOLDS(700); }

static void unstoppable(void) {
    pthread_t thread;
    CHECK(pipe(child_runs) == 0 && pipe(child_may_go) == 0);
    pthread_create(&thread, NULL, wait_in_vfork, NULL);
    CHECK(read(child_runs[0], &(char){0}, 1) == 1);
    ready();
    close(child_may_go[1]);
    pthread_join(thread, NULL);
    after_vfork();
}

static void *map_page(void) { return mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

/* Makes about 100 calls in each millisecond, from one line of input until the next. */
SITE void map_steadily(void) {
    long kept = 0;
    ready();
    say("mapping\n");
    for (; poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 1) == 0; kept++) {
        for (int i = 0; i < 60; i++) munmap(map_page(), PAGE);
        CHECK(map_page() != MAP_FAILED);
    }
    pause_at("");
    HOLDS(kept * PAGE);
}

int main(int count, char **arguments) {
    const char *role = count > 1 ? arguments[1] : "";
    if (!strcmp(role, "unstoppable")) unstoppable();
    else if (!strcmp(role, "mapping")) map_steadily();
    else return 2;
    done();
}
