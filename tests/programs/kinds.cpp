// Fills its heap with C++ objects, with zlib streams that it has lost, and with a secret. It tells how many of each.

#include <zlib.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "truth.h"

namespace shop {
struct Entity {
    virtual ~Entity() = default;
};

// These two have one size.
struct Item : Entity {
    long figures[7] = {};
};
struct Coupon : Entity {
    long figures[7] = {};
};

template <typename T> struct Cart : Entity {
    std::unique_ptr<T> first = std::make_unique<T>(), second = std::make_unique<T>();
};

std::map<long, std::unique_ptr<Entity>> carts;
std::vector<std::unique_ptr<Entity>> coupons;
}  // namespace shop

std::vector<std::string> passwords;

SITE static void lose_a_stream() {
    auto *stream = new z_stream();
    CHECK(deflateInit2(stream, 6, Z_DEFLATED, 11, 4, Z_DEFAULT_STRATEGY) == Z_OK);
    unsigned char input[] = "some text, and some more text", output[100];
    stream->next_in = input, stream->avail_in = sizeof input, stream->next_out = output, stream->avail_out = sizeof output;
    CHECK(deflate(stream, Z_SYNC_FLUSH) == Z_OK);
}

int main() {
    for (int i = 0; i < 3000; i++) lose_a_stream();
    for (long id = 0; id < 20000; id++) shop::carts[id] = std::make_unique<shop::Cart<shop::Item>>();
    for (int i = 0; i < 7000; i++) shop::coupons.push_back(std::make_unique<shop::Coupon>());
    for (int i = 0; i < 5000; i++) passwords.push_back(std::string("swordfish") + std::string(200, 'x'));
    truth("streams", 3000), truth("shop::Cart<shop::Item>", 20000), truth("shop::Item", 40000), truth("shop::Coupon", 7000);
    ready();
    _exit(0);
}
