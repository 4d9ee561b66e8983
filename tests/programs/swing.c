/* Memory that never stands still and never grows: every second or two, it holds another 0.5 to 2 MiB. */
#include <sys/mman.h>

#include "truth.h"

int main(void) {
    srand(getpid());
    for (;;) {
        size_t bytes = (1 + rand() % 4) << 19;
        void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        CHECK(pages != MAP_FAILED);
        usleep(1000000 + rand() % 1000000);
        munmap(pages, bytes);
    }
}
