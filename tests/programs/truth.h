/* How a traced program tells a test what it holds.
 *
 * It prints "ready" and waits for a line. It then works, prints "truth FUNCTION BYTES" for each
 * function that the test should check, prints "done", and waits again. With no input, as under
 * `memtrace record`, it does not wait. Nothing here allocates. */
#pragma once

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PAGE ((long)getpagesize())

/* A function that keeps its name and its frame. */
#define SITE __attribute__((noipa))

static inline void say(const char *line) {
    if (write(1, line, strlen(line)) < 0) _exit(99);
}

static inline void pause_at(const char *line) {
    char byte;
    say(line);
    while (read(0, &byte, 1) == 1 && byte != '\n') {}
}

static inline void ready(void) { pause_at("ready\n"); }
static inline void done(void) { pause_at("done\n"); }

/* Several lines for one function add up. */
static inline void truth(const char *function, size_t bytes) {
    char line[200];
    snprintf(line, sizeof line, "truth %s %zu\n", function, bytes);
    say(line);
}

#define HOLDS(bytes) truth(__func__, bytes)
#define CHECK(condition) ((condition) ? (void)0 : (say("failed: " #condition "\n"), _exit(98)))

/* Keeps the compiler from removing an allocation. */
static inline void *keep(void *block) {
    __asm__ volatile("" : "+r"(block) : : "memory");
    return block;
}

static inline void on_threads(int count, void *(*work)(void *)) {
    pthread_t threads[64];
    for (long i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}
