// One allocation under an inlined method, for each way of finding names.
#include "truth.h"

namespace shop {
template <typename T> struct Shelf {
    __attribute__((always_inline)) T *stock(size_t count) {
        truth("line", __LINE__ + 1);
        return static_cast<T *>(keep(new T[count]));
    }
};

static SITE void restock(size_t count) { Shelf<int>().stock(count); }
}  // namespace shop

int main() {
    ready();
    shop::restock(250);
    done();
}
