/* Leaks with no input: `grow KIB_PER_SECOND SECONDS [busy | /FILE]`. With a file it appends to that, and leaks
 * nothing. It then stays as it is, until it is killed. */
#include <fcntl.h>
#include <time.h>

#include "truth.h"

SITE void leak_quietly(size_t bytes) { keep(memset(malloc(bytes), 1, bytes)); }
SITE void leak_busily(size_t bytes) { keep(memset(malloc(bytes), 1, bytes)); }

static void append(const char *path, size_t bytes) {
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    CHECK(file >= 0 && posix_fallocate(file, lseek(file, 0, SEEK_END), bytes) == 0);
    close(file);
}

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(int count, char **arguments) {
    size_t bytes = atol(arguments[1]) * 1024 / 10;
    int has_file = count > 3 && arguments[3][0] == '/', is_busy = count > 3 && !has_file;
    say("ready\n");
    for (long step = atof(arguments[2]) * 10; step > 0; step--) {
        if (has_file) append(arguments[3], bytes);
        else (is_busy ? leak_busily : leak_quietly)(bytes);
        for (long end = now_ms() + 50; is_busy && now_ms() < end;)
            for (int i = 0; i < 1000; i++) free(keep(malloc(64)));
        usleep(is_busy ? 50000 : 100000);
    }
    say("done\n");
    pause();
}
