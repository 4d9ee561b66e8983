/* Maps code in ways that make work for the tracer. The first argument chooses one, and the comment on
 * each function gives the other arguments. Every library is a build of plugin.c. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "arch.h"
#include "truth.h"

static char **arguments;
static int argument_count;

/* Ends a step. Returns false once the input has ended. */
static int has_next_step(void) {
    say("done\n");
    return read(0, &(char){0}, 1) == 1;
}

static void allocate_through(const char *path, size_t bytes) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library);
    void *(*allocate)(void *(*)(size_t), size_t) = dlsym(library, "plugin_allocate");
    allocate(malloc, bytes);
    CHECK(dlclose(library) == 0);
}

static void copy(const char *source, const char *destination) {
    int from = open(source, O_RDONLY), to = open(destination, O_WRONLY | O_CREAT | O_EXCL, 0700);
    CHECK(from >= 0 && to >= 0);
    while (sendfile(to, from, NULL, 1 << 30) > 0) {}
    close(from), close(to);
}

static const char *copy_path(long number) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/copy-%ld.so", arguments[0], number);
    return path;
}

/* `DIRECTORY LIBRARY COUNT [LIBRARY COUNT]...`: each step takes the next pair, or the last one again.
 * It deletes the copies of the step before, and then makes, uses and unloads COUNT new ones. */
SITE void churn(void) {
    long made = 0, deleted = 0;
    char **pair = arguments + 1;
    ready();
    do {
        while (deleted < made) unlink(copy_path(deleted++));
        for (int i = 0; i < atoi(pair[1]); i++, made++) {
            copy(pair[0], copy_path(made));
            allocate_through(copy_path(made), 100);
        }
        truth("in_copy", atoi(pair[1]) * 100);
        if (pair[2]) pair += 2;
    } while (has_next_step());
}

#define THREADS 4
static pthread_barrier_t together;

/* `LIBRARY FUNCTION [LIBRARY FUNCTION]...`: in each round, every thread takes one of the pairs.
 * dlopen holds a lock while it maps, so each thread also maps some code by itself, which takes none. */
SITE void *load_beside_others(void *thread) {
    size_t bytes = 1000 + (size_t)thread;
    for (long pair = (long)thread; pair < argument_count / 2; pair += THREADS) {
        pthread_barrier_wait(&together);
        CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
        allocate_through(arguments[2 * pair], bytes);
        truth(arguments[2 * pair + 1], bytes);
    }
    return NULL;
}

static void load_at_once(void) {
    CHECK(argument_count % (2 * THREADS) == 0);
    pthread_barrier_init(&together, NULL, THREADS);
    ready();
    on_threads(THREADS, load_beside_others);
    done();
}

/* `FILE...`: maps each file as code. After that it is too busy for direct probes, until it is killed. */
static void map_then_be_busy(void) {
    for (char **path = arguments; *path; path++)
        CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(*path, O_RDONLY), 0) != MAP_FAILED);
    ready();
    for (;;) free(keep(malloc(64)));
}

SITE void below_generated_code(long depth) {
    if (depth > 0) below_generated_code(depth - 1);
    else keep(malloc(100)), HOLDS(100);
}

/* `LIBRARY`: each step allocates on a new stack that passes through code in a memfd, as a JIT's does.
 * The figure of `opens` is how often anyone has opened the library since it was loaded. */
static void call_through_memfd(void) {
    int file = memfd_create("generated", 0), watcher = inotify_init1(IN_NONBLOCK);
    CHECK(write(file, (CALLING_CODE), sizeof(CALLING_CODE)) == sizeof(CALLING_CODE));
    void (*generated)(long, void (*)(long)) = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    CHECK(generated != MAP_FAILED && dlopen(arguments[0], RTLD_NOW));
    CHECK(inotify_add_watch(watcher, arguments[0], IN_OPEN) >= 0);
    ready();
    long depth = 0;
    do {
        size_t opens = 0;
        for (struct inotify_event event; read(watcher, &event, sizeof event) > 0;) opens++;
        truth("opens", opens);
        generated(depth++, below_generated_code);
    } while (has_next_step());
}

int main(int count, char **values) {
    const char *way = count > 1 ? values[1] : "";
    arguments = values + 2, argument_count = count - 2;
    if (!strcmp(way, "churn")) churn();
    else if (!strcmp(way, "at-once")) load_at_once();
    else if (!strcmp(way, "map")) map_then_be_busy();
    else if (!strcmp(way, "memfd")) call_through_memfd();
    else return 2;
}
