// An allocator that nobody knows, with its arguments in unusual places. It never reuses memory.
#include <sys/mman.h>

#include <new>

#include "truth.h"

static char *next;

static void *carve(size_t bytes) { return bytes > 1 << 20 ? nullptr : (next += bytes + 16) - bytes; }

extern "C" {
SITE void *pool_get(int, size_t bytes) { return carve(bytes); }
SITE void *pool_array(int, int, int, int, size_t count, size_t bytes) { return carve(count * bytes); }
SITE void *pool_grow(size_t bytes, int, void *) { return carve(bytes); }
SITE int pool_into(size_t bytes, void **block) { return !(*block = carve(bytes)); }
SITE void pool_put(int, void *block) { keep(block); }
}

struct Arena {
    SITE void *take(size_t bytes) {
        if (void *block = carve(bytes)) return block;
        throw std::bad_alloc();
    }
    SITE void give(void *block) { keep(block); }
};

extern "C" SITE void from_c(void) {
    void *block;
    keep(pool_get(7, 1000)), pool_put(7, pool_get(7, 5000));
    keep(pool_array(1, 2, 3, 4, 20, 30));
    keep(pool_grow(70000, 7, pool_get(7, 10)));
    CHECK(pool_into(400, &block) == 0 && pool_into(1 << 30, &block) != 0);
    HOLDS(1000 + 600 + 70000 + 400);
}

extern "C" SITE void from_cpp(void) {
    Arena arena;
    try {
        arena.take(1 << 30);
    } catch (std::bad_alloc &) {
        keep(arena.take(123)), arena.give(arena.take(456));
    }
    HOLDS(123);
}

extern "C" SITE void from_malloc(void) { keep(malloc(99)), HOLDS(99); }

int main() {
    next = (char *)mmap(nullptr, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ready();
    from_c(), from_cpp(), from_malloc();
    done();
}
