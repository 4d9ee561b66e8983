// A service whose threads each handle one large batch. They free nearly all of it, and then wait.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 8, BLOCKS = 1500, BLOCK_BYTES = 20000 };

static void *handle_batch(void *unused) {
    char *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) blocks[i] = memset(malloc(BLOCK_BYTES), 1, BLOCK_BYTES);
    // The last block is the batch's result. It keeps glibc from shrinking the arena below it.
    for (int i = 0; i < BLOCKS - 1; i++) free(blocks[i]);
    sleep(600);
    return blocks[BLOCKS - 1];
}

int main(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, handle_batch, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}
