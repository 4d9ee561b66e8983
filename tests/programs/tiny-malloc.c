/* The smallest file that passes for a known allocator: a seed for the fuzzer. */
#include <stddef.h>

static char arena[4096], *next = arena;
int mallctl(void) { return 0; }
__attribute__((noipa)) void *mallocx(size_t size, int flags) { return (next += size + flags) - size; }
void *malloc(size_t size) { return size ? mallocx(size, 0) : NULL; }
void *realloc(void *block, size_t size) { return block && !size ? NULL : malloc(size); }
void free(void *block) { next = block == next - 16 ? block : next; }
