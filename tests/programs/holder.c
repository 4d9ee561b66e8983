/* Holds memory of every kind that a cgroup is charged for: `holder DIRECTORY`. It mounts a tmpfs there, so
 * it needs a mount namespace of its own. Its one step deletes the largest file. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>

#include "truth.h"

static char filler[1 << 16];

static int filled(int file, const char *name, size_t mebibytes) {
    for (size_t i = 0; i < mebibytes * 16; i++) CHECK(write(file, filler, sizeof filler) == sizeof filler);
    truth(name, mebibytes << 20);
    return file;
}

/* Sends to itself on a loopback of its own, and reads nothing. */
static void fill_sockets(void) {
    CHECK(unshare(CLONE_NEWNET) == 0);
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(1), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(ioctl(listener, SIOCSIFFLAGS, &loopback) == 0);
    CHECK(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 64) == 0);
    for (int i = 0; i < 32; i++) {
        int client = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(connect(client, (struct sockaddr *)&address, sizeof address) == 0 && accept(listener, NULL, NULL) >= 0);
        CHECK(write(client, filler, sizeof filler / 2) == sizeof filler / 2);
    }
    truth("sockets", 32 * sizeof filler / 2);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && mount("none", arguments[1], "tmpfs", 0, NULL) == 0 && chdir(arguments[1]) == 0);
    close(filled(open("closed", O_WRONLY | O_CREAT, 0600), "closed", 32));
    filled(open("gone", O_WRONLY | O_CREAT, 0600), "deleted", 12), unlink("gone");
    filled(memfd_create("spill", 0), "memfd", 8);
    for (int i = 0, ends[2]; i < 12; i++) CHECK(pipe(ends) == 0 && write(ends[1], filler, sizeof filler) == sizeof filler);
    truth("pipes", 12 * sizeof filler);
    fill_sockets();
    for (int i = 0; i < 16 << 10; i++) keep(memset(malloc(1000), 1, 1000));
    truth("heap", 1000 << 14);
    ready(), unlink("closed"), done();
}
