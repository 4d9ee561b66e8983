// One process for each way to grow: `growing leaking|steady SECONDS DIRECTORY KIND...`. A steady twin does
// the same work, and keeps it bounded. Files are made in DIRECTORY. Each process is named for its kind, and
// ends by printing "truth KIND BYTES", with how much it has grown.
#include <apr_pools.h>
#include <fcntl.h>
#include <google/protobuf/arena.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "truth.h"

constexpr int STEPS_PER_SECOND = 10;
constexpr size_t PIECE = 64 << 10;

static bool leaks;
static std::string directory;
static size_t grown;
static char filler[PIECE];

static void *touched(void *block, size_t bytes) { return keep(memset(block, 1, bytes)); }

SITE void heap(int) {
    void *block = touched(malloc(PIECE), PIECE);
    leaks ? void(grown += PIECE) : free(block);
}

struct Event { char text[128]; };

SITE void vector(int step) {
    static std::vector<Event> events;
    if (!leaks && step % 10 == 0) events.clear();
    for (int i = 0; i < 500; i++) events.push_back({{1}});
    grown = leaks ? events.size() * sizeof(Event) : 0;
}

// The table is open, like Rust's HashMap: one block, which is replaced when it is half full.
SITE void table(int step) {
    static size_t used, capacity;
    static Event *slots;
    used = 500 * (leaks ? step + 1 : std::min(step + 1, 10));
    if (2 * used <= capacity) return;
    capacity = std::max<size_t>(2 * capacity, 1024);
    Event *larger = static_cast<Event *>(touched(malloc(capacity * sizeof(Event)), capacity * sizeof(Event)));
    free(slots), slots = larger, grown = leaks ? capacity * sizeof(Event) : 0;
}

// Every block is freed in its turn, but more come than go.
SITE void backlog(int) {
    static std::deque<void *> queue;
    for (int i = 0; i < 4; i++) queue.push_back(touched(malloc(PIECE), PIECE));
    for (int i = 0; i < (leaks ? 3 : 4); i++) free(queue.front()), queue.pop_front();
    grown = queue.size() * PIECE;
}

SITE void mapping(int) {
    void *pages = touched(mmap(nullptr, PIECE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), PIECE);
    leaks ? void(grown += PIECE) : void(munmap(pages, PIECE));
}

static void *use_stack(void *) {
    char scratch[4096];
    return touched(scratch, sizeof scratch), nullptr;
}

SITE void threads(int) {
    pthread_t thread;
    CHECK(pthread_create(&thread, nullptr, use_stack, nullptr) == 0);
    leaks ? void(grown++) : void(pthread_join(thread, nullptr));
}

static void append(int file, int step) {
    CHECK(pwrite(file, filler, PIECE, leaks ? step * PIECE : 0) == PIECE);
    grown += leaks ? PIECE : 0;
}

static int create(const char *name) { return open((directory + "/" + name).c_str(), O_RDWR | O_CREAT, 0600); }

SITE void file(int step) {
    static int spill = create(leaks ? "spill" : "steady");
    append(spill, step);
}

// No file stays open, so only the cgroup's charge and a look at the directory can tell.
SITE void closed_files(int step) {
    int part = create(("part-" + std::to_string(leaks ? step : 0)).c_str());
    append(part, 0), close(part);
}

SITE void memfd(int step) {
    static int spill = memfd_create("spill", 0);
    append(spill, step);
}

SITE void pipes(int) {
    int ends[2];
    CHECK(pipe(ends) == 0 && write(ends[1], filler, PIECE) == PIECE);
    close(ends[1]), leaks ? void(grown += PIECE) : void(close(ends[0]));
}

// Each thread has its burst once, and then keeps one small block, which it replaces. Nothing leaks.
static void *burst(void *) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    void *blocks[40];
    pthread_mutex_lock(&turn);
    for (auto &block : blocks) block = touched(malloc(50000), 50000);
    void *last = keep(malloc(2000));
    for (auto block : blocks) free(block);
    pthread_mutex_unlock(&turn);
    return last;
}

static void *await_turns(void *descriptor) {
    void *last = nullptr;
    for (char byte; read((intptr_t)descriptor, &byte, 1) == 1;) {
        void *next = burst(nullptr);
        free(last), last = next;
    }
    return nullptr;
}

SITE void arenas(int step) {
    constexpr int THREADS = 64;
    static int turns[THREADS];
    for (int i = 0; step == 0 && i < THREADS; i++) {
        int ends[2];
        pthread_t thread;
        CHECK(pipe(ends) == 0 && pthread_create(&thread, nullptr, await_turns, (void *)(intptr_t)ends[0]) == 0);
        turns[i] = ends[1];
    }
    if (step % 10) return;
    CHECK(write(turns[leaks ? step / 10 % THREADS : 0], "", 1) == 1);
    grown += leaks ? 40 * 50000 : 0;
}

SITE void workers(int step) {
    if (step % 10) return;
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        prctl(PR_SET_NAME, "worker"), prctl(PR_SET_PDEATHSIG, SIGKILL);
        touched(malloc(16 * PIECE), 16 * PIECE);
        while (leaks && getppid() == parent) pause();
        _exit(0);
    }
    leaks ? void(grown += 16 * PIECE) : void(waitpid(child, nullptr, 0));
}

SITE void apr(int step) {
    static apr_pool_t *pool;
    if (step == 0) apr_initialize(), apr_pool_create(&pool, nullptr);
    for (int i = 0; i < 64; i++) touched(apr_palloc(pool, 1024), 1024);
    leaks ? void(grown += PIECE) : apr_pool_clear(pool);
}

SITE void protobuf(int) {
    static google::protobuf::Arena arena;
    for (int i = 0; i < 64; i++) touched(google::protobuf::Arena::CreateArray<char>(&arena, 1024), 1024);
    leaks ? void(grown += PIECE) : void(arena.Reset());
}

#define KIND(name) {#name, name}
static const std::map<std::string, void (*)(int)> kinds = {
    KIND(heap), KIND(vector), KIND(table), KIND(backlog), KIND(mapping), KIND(threads), KIND(file),
    KIND(closed_files), KIND(memfd), KIND(pipes), KIND(arenas), KIND(workers), KIND(apr), KIND(protobuf),
};

static void run(const char *kind, int seconds) {
    timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    for (int step = 0; step < seconds * STEPS_PER_SECOND; step++) {
        kinds.at(kind)(step);
        due.tv_nsec += 1000000000 / STEPS_PER_SECOND, due.tv_sec += due.tv_nsec / 1000000000, due.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, nullptr);
    }
    truth(kind, grown);
    _exit(0);
}

int main(int count, char **arguments) {
    CHECK(count >= 5);
    leaks = !strcmp(arguments[1], "leaking"), directory = arguments[3];
    for (int i = 4; i < count; i++) {
        // A child has the name that its parent had at the fork. A single kind runs in this process.
        prctl(PR_SET_NAME, arguments[i]);
        if (count == 5) ready();
        if (count == 5 || fork() == 0) run(arguments[i], atoi(arguments[2]));
    }
    while (wait(nullptr) > 0) {}
}
