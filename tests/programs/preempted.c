/* Maps memory in ways that a tracer can miss: `preempted [unhooked]`.
 * By default one thread keeps waking up on the CPU where another maps from a deep stack without a pause. */
#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "truth.h"

enum { ROUNDS = 300, KEPT = 65536, LENT = 1 << 20 };
static volatile int is_over;

static void *map(size_t bytes, int flags) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
}

SITE void *churns(void *depth) {
    if (depth) return keep(churns((char *)depth - 1));
    while (!is_over) munmap(map(4096, 0), 4096);
    return HOLDS(0), NULL;
}

SITE void keeps(void) { map(KEPT, 0), HOLDS(KEPT); }
SITE void *gives_back(int flags) { return HOLDS(0), keep(map(LENT, flags)); }

static void race(void) {
    static void *lent[ROUNDS];
    pthread_t thread;
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0 && pthread_create(&thread, NULL, churns, (void *)100) == 0);
    for (int i = 0; i < ROUNDS; i++) usleep(300), keeps(), lent[i] = gives_back(0);
    for (int i = 0; i < ROUNDS; i++) usleep(300), munmap(lent[i], LENT);
    is_over = 1;
    pthread_join(thread, NULL);
}

/* `shmat` can replace a mapping, and no hook knows that call. */
static void unmap_unhooked(void) {
    int segment = shmget(IPC_PRIVATE, LENT, 0600);
    keeps();
    void *place = shmat(segment, gives_back(0), SHM_REMAP);
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0 && shmdt(place) == 0);
}

int main(int count, char **arguments) {
    ready();
    strcmp(arguments[count - 1], "unhooked") ? race() : unmap_unhooked();
    done();
}
