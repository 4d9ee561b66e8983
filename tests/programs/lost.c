/* Loses some blocks and holds others, in each of the common ways: `lost [unusual | exit]`.
 *
 * It tells the number of blocks that it has lost, and of those that each holder has. With `unusual` it also holds
 * blocks in ways that valgrind does not see, and with `exit` it ends at once, for valgrind. With its one step it loses
 * and holds more, for a trace to record. */
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "arch.h"
#include "truth.h"

struct node {
    struct node *left, *right;
    char *payload;
};

struct node *registry[5000], *history;
char *inner[3000];
static __thread struct node *scratch;
uintptr_t tagged[1200];
static size_t lost;
static int has_parked;

__attribute__((always_inline)) static inline void *block(size_t size) {
    return keep(memset(malloc(size), 0, size));
}

static struct node *list(int length, size_t size) {
    struct node *head = NULL;
    while (length--) {
        struct node *node = block(size);
        node->left = head, head = node;
    }
    return head;
}

static struct node *tree(int depth) {
    struct node *node = block(88);
    if (depth > 1) node->left = tree(depth - 1), node->right = tree(depth - 1);
    return node;
}

SITE static void lose_plainly(int count) {
    for (int i = 0; i < count; i++) block(200), lost++;
}

/* The owners wait in the allocator's lists and caches, with their stale pointers. */
SITE static void lose_members(int count) {
    struct node *owners = list(count, 56);
    for (struct node *owner = owners; owner; owner = owner->left) owner->payload = block(300), lost++;
    for (struct node *next; owners; owners = next) next = owners->left, free(owners);
}

SITE static void lose_structures(void) {
    for (int i = 0; i < 500; i++) list(10, 120), lost += 10;
    for (int i = 0; i < 200; i++) tree(4), lost += 15;
    for (int i = 0; i < 1000; i++) {
        struct node *pair = list(2, 152);
        pair->left->left = pair, lost += 2;
    }
    list(4000, 184), lost += 4000;
    for (int i = 0; i < 5; i++) block(1 << 20), lost++;
}

SITE static void hold(int count) {
    while (count--) {
        struct node *node = block(424);
        node->left = history, history = node;
    }
}

static void *lose_and_end(void *unused) {
    list(2500, 216), lost += 2500;
    return unused;
}

static void *park(void *unused) {
    struct node *volatile local = list(700, 488);
    scratch = list(300, 488);
    __atomic_store_n(&has_parked, 1, __ATOMIC_SEQ_CST);
    while (pause()) keep(local), keep(scratch);
    return unused;
}

SITE static void hold_unusually(void) {
    for (int i = 0; i < 1200; i++) tagged[i] = (uintptr_t)block(616) | 0xabcdul << 48;
    int set = epoll_create1(0);
    for (int i = 0; i < 100; i++) {
        struct epoll_event event = {EPOLLIN, {.ptr = block(744)}};
        CHECK(epoll_ctl(set, EPOLL_CTL_ADD, eventfd(0, 0), &event) == 0);
    }
    truth("tagged", 1200), truth("epoll", 100);
}

int main(int count, char **arguments) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, park, NULL) == 0);
    while (!__atomic_load_n(&has_parked, __ATOMIC_SEQ_CST)) usleep(1000);
    CHECK(pthread_create(&thread, NULL, lose_and_end, NULL) == 0 && pthread_join(thread, NULL) == 0);
    lose_plainly(10000), lose_structures(), lose_members(3000);
    for (int i = 0; i < 5000; i++) registry[i] = block(40), registry[i]->payload = block(1000);
    for (int i = 0; i < 3000; i++) inner[i] = (char *)block(360) + 17;
    hold(2000);
    if (count > 1 && !strcmp(arguments[1], "unusual")) hold_unusually();
    truth("lost", lost), truth("registry", 10000), truth("inner", 3000), truth("history", 2000), truth("thread", 1000);
    if (count > 1 && !strcmp(arguments[1], "exit")) _exit(0);
    ready();
    lose_plainly(500), hold(500);
    done();
    _exit(0);
}

#ifdef ANY_GLIBC
/* As in census.c, this lets any glibc run the program. */
__asm__(".symver pthread_create, pthread_create@" OLDEST_GLIBC "\n"
        ".symver pthread_join, pthread_join@" OLDEST_GLIBC "\n"
        ".globl _start\n"
        BARE_START);
#endif
