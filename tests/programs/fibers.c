/* Fibers that all allocate at one place: `fibers KIND`. Above each one's first frame lies something
 * different, so a walk that goes on past the entry makes a stack of its own for each. */
#include <stdint.h>
#include <ucontext.h>

#include "arch.h"
#include "truth.h"

enum { FIBERS = 40, WORDS = 8192 };
static uintptr_t stacks[FIBERS][WORDS] __attribute__((aligned(16)));
static ucontext_t scheduler[FIBERS];
static int current;

SITE void on_fiber(void) { keep(malloc(700)), HOLDS(700); }
SITE void fiber_main(void) { on_fiber(); }

static void by_makecontext(uintptr_t *top) {
    ucontext_t fiber;
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = stacks[current], .ss_size = (top - stacks[current]) * 8};
    fiber.uc_link = &scheduler[current];
    makecontext(&fiber, fiber_main, 0);
    swapcontext(&scheduler[current], &fiber);
}

/* Boost.Context's own interface, under its C++ classes. */
typedef struct { void *context, *data; } transfer_t;
void *make_fcontext(void *top, size_t size, void (*entry)(transfer_t));
transfer_t jump_fcontext(void *to, void *data);

SITE void boost_main(transfer_t from) { fiber_main(), jump_fcontext(from.context, NULL); }

static void by_boost(uintptr_t *top) {
    jump_fcontext(make_fcontext(top, (top - stacks[current]) * 8, boost_main), NULL);
}

/* Libraries that switch stacks by themselves do so in one of the next two ways. */
SITE __attribute__((noreturn, aligned(64))) void fiber_exit(void) {
    setcontext(&scheduler[current]);
    abort();
}

SITE void called_main(void) { fiber_main(), setcontext(&scheduler[current]); }

void trampoline(void);
__asm__(".pushsection .text.trampoline, \"ax\"\n"
        ".type trampoline, %function\n"
        "trampoline: .cfi_startproc; " CALL_AND_STAY "; .cfi_endproc\n"
        ".size trampoline, . - trampoline\n"
        ".popsection");

SITE void jump(uintptr_t *stack, void (*to)(void), void (*argument)(void), void (*caller)(void)) {
    volatile int is_back = 0;
    getcontext(&scheduler[current]);
    if (is_back++) return;
    switch_stack(stack, to, argument, caller);
}

static void by_return_address(uintptr_t *top) { jump(top, fiber_main, NULL, fiber_exit); }

static void by_trampoline(uintptr_t *top) { jump(top, trampoline, called_main, NULL); }

int main(int count, char **arguments) {
    CHECK(count == 2);
    ready();
    for (current = 0; current < FIBERS; current++) {
        uintptr_t *top = stacks[current] + WORDS - 16;
        for (int word = 0; word < WORDS; word++) stacks[current][word] = (uintptr_t)top;
        if (!strcmp(arguments[1], "makecontext")) by_makecontext(top);
        if (!strcmp(arguments[1], "boost")) by_boost(top);
        if (!strcmp(arguments[1], "return-address")) by_return_address(top);
        if (!strcmp(arguments[1], "trampoline")) by_trampoline(top);
    }
    done();
}
