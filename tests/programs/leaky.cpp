// The demonstration: a service with a cache that fills, buffers that come and go, and one leak.
#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "truth.h"

namespace http {
struct Request {
    std::string path;
    std::vector<char> body;
};

SITE Request parse(int number) { return {"/catalog/items/" + std::to_string(number % 400), std::vector<char>(4096)}; }
}  // namespace http

namespace catalog {
SITE const std::string &describe(const std::string &path) {
    static std::map<std::string, std::string> cache;
    return cache.try_emplace(path, 1500, '.').first->second;
}
}  // namespace catalog

namespace session {
SITE char *copy_token(const http::Request &request) { return static_cast<char *>(memcpy(malloc(3000), request.body.data(), 3000)); }

SITE bool authenticate(const http::Request &request, int number) {
    char *token = copy_token(request);
    // The leak: this return forgets the token.
    if (number % 3 == 0) return false;
    free(token);
    return true;
}
}  // namespace session

SITE void handle_request(int number) {
    auto request = http::parse(number);
    if (session::authenticate(request, number)) catalog::describe(request.path);
}

int main() {
    say("ready\n");
    // It ends by itself, in case nobody ends it.
    for (int number = 0; number < 100000; number++) {
        handle_request(number);
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
}
