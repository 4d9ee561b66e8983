// A service that opens a session for each request. It forgets to close the sessions of requests that fail.

#include <chrono>
#include <deque>
#include <map>
#include <string>
#include <thread>
#include <vector>

std::map<long, std::vector<char>> sessions;
std::deque<std::string> recent;

void open_session(long id) {
    sessions[id].resize(4000);
}

// This is a cache and no leak, since it drops its oldest entries.
void log_request(long id) {
    recent.push_back(std::string(2000, 'a' + id % 26));
    if (recent.size() > 1000) recent.pop_front();
}

void handle(long id) {
    open_session(id);
    log_request(id);
    if (id % 4 == 0) return;  // The request has failed, and its session stays open.
    sessions.erase(id);
}

int main() {
    for (long id = 0; id < 300000; id++) {
        handle(id);
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
}
