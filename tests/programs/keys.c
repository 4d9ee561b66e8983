// Gives each of its first pthread keys a value, in the main thread and in another, and tells where each
// thread's descriptor lies, and what its thread pointer is.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { KEYS = 40 };

static pthread_key_t keys[KEYS];
static uintptr_t threads;

static void *fill(void *unused) {
    threads++;
    for (int index = 0; index < KEYS; index++) {
        uintptr_t value = 1000 * threads + index;
        pthread_setspecific(keys[index], (void *)value);
        printf("value %lu %u %lu %lu\n", (unsigned long)pthread_self(), keys[index], value, (uintptr_t)__builtin_thread_pointer());
    }
    if (threads == 2) {
        puts("ready");
        fflush(stdout);
        exit(getchar() == EOF);
    }
    return unused;
}

int main(void) {
    pthread_t other;
    for (int index = 0; index < KEYS; index++) pthread_key_create(&keys[index], NULL);
    fill(NULL);
    pthread_create(&other, NULL, fill, NULL);
    return pause();
}
