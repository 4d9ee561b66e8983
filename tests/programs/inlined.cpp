// One allocation under two inlined calls. The tests build it with its DWARF in each form. It is compiled
// twice, with and without -DMAIN, so that there are two units. Each function tells the line of its call.
#include "truth.h"

#define INLINED __attribute__((always_inline)) inline
#define HERE truth(__func__, __LINE__)

namespace depot {
void outer_step(size_t bytes);

#ifndef MAIN
INLINED void inner_step(size_t bytes) {
    HERE, keep(malloc(bytes));
}

struct Crate {
    INLINED static void middle_step(size_t bytes) {
        HERE, inner_step(bytes);
    }
};

SITE void outer_step(size_t bytes) {
    Crate crate;
    HERE, crate.middle_step(bytes);
}
#endif
}  // namespace depot

#ifdef MAIN
int main() {
    ready();
    HERE, depot::outer_step(1000);
    done();
}
#endif
