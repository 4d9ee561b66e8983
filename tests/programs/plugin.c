/* A library, built twice with different names for its inner function. */
#include "truth.h"

SITE void *NAME(void *(*callback)(size_t), size_t bytes) {
    char frame[sizeof __func__ * 16];
    keep(frame);
    return keep(callback(bytes));
}

void *plugin_allocate(void *(*callback)(size_t), size_t bytes) { return keep(NAME(callback, bytes)); }
