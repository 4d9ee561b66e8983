// Every form of new and delete, on several threads, and a failed new that must still be caught.
#include <cstdint>
#include <new>

#include "truth.h"

static const std::align_val_t wide{256};
static volatile size_t too_much = SIZE_MAX / 2 - 4096;

SITE void kept() {
    keep(operator new(10)), keep(operator new(20, std::nothrow));
    keep(operator new(256, wide)), keep(operator new(512, wide, std::nothrow));
    keep(operator new[](30)), keep(operator new[](400000, std::nothrow));
    keep(operator new[](768, wide)), keep(operator new[](1024, wide, std::nothrow));
    HOLDS(10 + 20 + 256 + 512 + 30 + 400000 + 768 + 1024);
}

SITE void deleted() {
    operator delete(keep(operator new(11)));
    operator delete(keep(operator new(12)), 12);
    operator delete(keep(operator new(13)), std::nothrow);
    operator delete(keep(operator new(256, wide)), wide);
    operator delete(keep(operator new(256, wide)), 256, wide);
    operator delete(keep(operator new(256, wide)), wide, std::nothrow);
    operator delete[](keep(operator new[](14)));
    operator delete[](keep(operator new[](15)), 15);
    operator delete[](keep(operator new[](16)), std::nothrow);
    operator delete[](keep(operator new[](256, wide)), wide);
    operator delete[](keep(operator new[](256, wide)), 256, wide);
    operator delete[](keep(operator new[](256, wide)), wide, std::nothrow);
    HOLDS(0);
}

SITE void after_throwing() {
    keep(operator new(99)), keep(malloc(88));
    HOLDS(99 + 88);
}

SITE bool throws() {
    try {
        keep(operator new(too_much));
    } catch (const std::bad_alloc &) {
        return true;
    }
    return false;
}

SITE void *work(void *) {
    for (int i = 0; i < 5; i++) {
        kept(), deleted();
// Built as C, mimalloc aborts where others throw.
#ifndef MIMALLOC
        CHECK(throws() && !keep(operator new(too_much, std::nothrow)));
#endif
        after_throwing();
    }
    return nullptr;
}

int main() {
    ready();
    on_threads(6, work);
    done();
}
