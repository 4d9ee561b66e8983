// A service that has had a busy week, and is quiet now. It has lost the pixels of the pages that failed, and has
// kept every job in a list that nobody reads.

#include <unistd.h>

#include <list>
#include <memory>

struct Task {
    virtual ~Task() = default;
};

struct RenderJob : Task {
    char settings[400] = {};
};

std::list<std::unique_ptr<Task>> finished;

bool draw(char *pixels, int page) {
    pixels[0] = 1;
    return page % 4 != 0;
}

void render(int page) {
    char *pixels = new char[8000]();
    finished.push_back(std::make_unique<RenderJob>());
    if (!draw(pixels, page)) return;  // The page has failed, and its pixels are never freed.
    delete[] pixels;
}

int main() {
    for (int page = 0; page < 100000; page++) render(page);
    for (int second = 0; second < 600; second++) sleep(1), render(second);
}
