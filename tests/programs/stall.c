/* Preloaded into memtraced, this makes its disk hang. A write to the store says "stalled" and waits for
 * as long as the file named by STALL_WHILE exists. The disk then takes two more seconds to recover. */
#include <limits.h>
#include <sys/syscall.h>

#include "truth.h"

static int is_store(int descriptor) {
    char link[40], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "history.memtrace");
}

static int should_stall(void) { return access(getenv("STALL_WHILE"), F_OK) == 0; }

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    if (should_stall() && is_store(descriptor)) {
        say("stalled\n");
        while (should_stall()) usleep(10000);
        sleep(2);
    }
    return syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}
