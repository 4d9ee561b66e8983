/* Leaks with no input: `grow KIB_PER_SECOND SECONDS [busy]`. It then stays as it is, until it is killed. */
#include <time.h>

#include "truth.h"

SITE void leak_quietly(size_t bytes) { keep(memset(malloc(bytes), 1, bytes)); }
SITE void leak_busily(size_t bytes) { keep(memset(malloc(bytes), 1, bytes)); }

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(int count, char **arguments) {
    size_t bytes = atol(arguments[1]) * 1024 / 10;
    int is_busy = count > 3;
    say("ready\n");
    for (long step = atof(arguments[2]) * 10; step > 0; step--) {
        (is_busy ? leak_busily : leak_quietly)(bytes);
        for (long end = now_ms() + 50; is_busy && now_ms() < end;)
            for (int i = 0; i < 1000; i++) free(keep(malloc(64)));
        usleep(is_busy ? 50000 : 100000);
    }
    say("done\n");
    pause();
}
