// Allocates under a very deep stack, in a standard container, and in two functions whose names differ only after
// several KiB.

#include <cstdlib>
#include <vector>

#include "truth.h"

template <class First, class Second> struct PairWithAFairlyLongName {};
template <int Depth> struct Wide {
    using Type = PairWithAFairlyLongName<typename Wide<Depth - 1>::Type, typename Wide<Depth - 1>::Type>;
};
template <> struct Wide<0> {
    using Type = int;
};
using Filler = Wide<7>::Type;

void *volatile kept;

template <class Before, int Bytes, class After> struct Holder {
    __attribute__((noinline)) static void keep() { kept = malloc(Bytes); }
};

__attribute__((noinline)) void descend(int depth) {
    if (depth > 0) descend(depth - 1);
    else kept = malloc(1000);
    kept = kept;
}

int main() {
    Holder<Filler, 30000, Filler>::keep();
    Holder<Filler, 50000, Filler>::keep();
    descend(150);
    kept = new std::vector<char>(400000); truth("line", __LINE__);
}
