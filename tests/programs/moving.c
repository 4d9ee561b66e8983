/* Changes a structure of live blocks as fast as it can, for ever: `moving STRUCTURE`.
 *
 *   queue     a singly linked queue, which gets a block at its tail and loses one at its head
 *   lru       a doubly linked list, in which a block moves to the front, or is replaced there
 *   replace   a table in which blocks are freed and replaced
 *   permute   a table whose entries are swapped
 *   stack     a long list, whose top is pushed and popped
 *   copy      a list whose only owner is a small block that keeps being replaced by a copy
 *   grow      a list that grows at its head, whose owner is in the heap too
 *   scratch   a table whose entries borrow a block for a moment, and always fill it in the same way
 *
 * The blocks of the structure have 88 bytes. It also loses 1000 blocks of 200 bytes, and nothing else. */
#include <stdint.h>

#include "truth.h"

enum { COUNT = 300000, SIZE = 88 };

struct node {
    struct node *volatile next, *volatile previous;
    long serial;
};

struct node *volatile head, *volatile tail, *volatile *table, *volatile owner;
static uint64_t seed = 1;

static size_t any(void) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (seed >> 33) % COUNT;
}

static struct node *fresh(struct node *next) {
    static long serial;
    struct node *node = memset(malloc(SIZE), 0, SIZE);
    node->next = next, node->serial = serial++;
    return node;
}

static void enqueue(void) {
    struct node *node = fresh(NULL);
    *(tail ? &tail->next : &head) = node, tail = node;
}

static void pop(void) {
    struct node *first = head;
    head = first->next, free(first);
}

static void to_front(struct node *node) {
    node->previous = NULL, node->next = head;
    *(head ? &head->previous : &tail) = node, head = node;
}

static void touch(void) {
    struct node *node = tail;
    for (size_t steps = any() % 8; steps--;) node = node->previous;
    *(node->next ? &node->next->previous : &tail) = node->previous, node->previous->next = node->next;
    if (any() % 2) free(node), node = fresh(NULL);
    to_front(node);
}

/* Each block has a size of its own, and so is in use half of the time, and in the thread's cache otherwise. */
static void borrow(void) {
    enum { BLOCKS = 6 };
    static size_t borrowers[BLOCKS];
    size_t which = any() % BLOCKS, *at = &borrowers[which];
    if (*at) free(table[*at]->next), table[*at]->next = NULL, *at = 0;
    else if (!(*at = any()) || table[*at]->next) *at = 0;
    else table[*at]->next = memset(malloc(256 + which * 128), 1, 256);
}

SITE static void lose(void) {
    for (int i = 0; i < 1000; i++) keep(memset(malloc(200), 0, 200));
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    const char *kind = arguments[1];
#define IS(name) !strcmp(kind, name)
    lose();
    if (IS("replace") || IS("permute") || IS("scratch")) table = calloc(COUNT, sizeof *table);
    if (IS("copy") || IS("grow")) owner = fresh(NULL);
    for (size_t i = 0; i < COUNT; i++) {
        if (IS("queue")) enqueue();
        if (IS("lru")) to_front(fresh(NULL));
        if (IS("stack")) head = fresh(head);
        if (table) table[i] = fresh(NULL);
        if (owner) owner->next = fresh(owner->next);
    }
    say("ready\n");
    if (IS("queue")) for (;;) enqueue(), pop();
    if (IS("lru")) for (;;) touch();
    if (IS("stack")) for (;;) head = fresh(head), pop();
    if (IS("grow")) for (size_t i = 0;; i++, usleep(20)) if (i < 10 * COUNT) owner->next = fresh(owner->next);
    if (IS("copy")) for (;;) {
        struct node *old = owner;
        owner = fresh(old->next), free(old);
    }
    if (IS("replace")) for (;;) {
        size_t at = any();
        free(table[at]), table[at] = fresh(NULL);
    }
    if (IS("scratch")) for (;;) borrow();
    CHECK(IS("permute"));
    for (;;) {
        size_t one = any(), other = any();
        struct node *kept = table[one];
        table[one] = table[other], table[other] = kept;
    }
}
