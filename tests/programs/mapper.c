/* A server that does little but map memory, for `cargo xtask bench services`.
 *
 * It listens on loopback and prints "ready PORT". For each line that it receives, it maps, touches
 * and unmaps several regions, and answers "ok". Each connection has a thread of its own. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "truth.h"

enum { REGIONS = 6, SMALLEST = 16 << 10, DEPTH = 24 };

SITE static void map_regions(void) {
    char *regions[REGIONS];
    for (int i = 0; i < REGIONS; i++) {
        size_t size = SMALLEST << i;
        regions[i] = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(regions[i] != MAP_FAILED);
        regions[i][0] = regions[i][size - 1] = 1;
    }
    for (int i = 0; i < REGIONS; i++) CHECK(munmap(regions[i], SMALLEST << i) == 0);
}

/* The tracer walks the stack for each mapping, so the stack is as deep as a real server's. */
SITE static void descend(int depth) {
    if (depth == 0) map_regions();
    else descend(depth - 1);
}

SITE static void *serve(void *argument) {
    int connection = (long)argument;
    char input[256];
    ssize_t length;
    while ((length = read(connection, input, sizeof input)) > 0) {
        for (ssize_t i = 0; i < length; i++) {
            if (input[i] != '\n') continue;
            descend(DEPTH);
            send(connection, "ok\n", 3, MSG_NOSIGNAL);
        }
    }
    close(connection);
    return NULL;
}

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    /* Accepted connections inherit this option from the listener. */
    CHECK(setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    CHECK(bind(listener, (struct sockaddr *)&address, size) == 0);
    CHECK(listen(listener, SOMAXCONN) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)&address, &size) == 0);
    dprintf(1, "ready %d\n", ntohs(address.sin_port));
    for (;;) {
        pthread_t thread;
        long connection = accept(listener, NULL, NULL);
        CHECK(connection >= 0);
        CHECK(pthread_create(&thread, NULL, serve, (void *)connection) == 0);
        pthread_detach(thread);
    }
}
