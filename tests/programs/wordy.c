/* 2,000 functions with names of 1,400 bytes each keep a block, so a profile of them takes 2.8 MB. */
#include "truth.h"

#define JOIN(a, b) a##b
#define TWICE(a) JOIN(a, a)
#define PASTE(a, b) JOIN(a, b)
#define NAME(number) PASTE(TWICE(TWICE(TWICE(TWICE(TWICE(TWICE(as_long_as_a_template_)))))), number)

#define TEN(each, n) each(n##0) each(n##1) each(n##2) each(n##3) each(n##4) \
    each(n##5) each(n##6) each(n##7) each(n##8) each(n##9)
#define HUNDRED(each, n) TEN(each, n##0) TEN(each, n##1) TEN(each, n##2) TEN(each, n##3) TEN(each, n##4) \
    TEN(each, n##5) TEN(each, n##6) TEN(each, n##7) TEN(each, n##8) TEN(each, n##9)
#define FIVE_HUNDRED(each, n) HUNDRED(each, n##0) HUNDRED(each, n##1) HUNDRED(each, n##2) \
    HUNDRED(each, n##3) HUNDRED(each, n##4)
#define ALL(each) FIVE_HUNDRED(each, 1) FIVE_HUNDRED(each, 2) FIVE_HUNDRED(each, 3) FIVE_HUNDRED(each, 4)

#define DEFINE(number) static SITE void NAME(number)(void) { keep(malloc(10)); }
#define CALL(number) NAME(number)();
ALL(DEFINE)

int main(void) {
    ready();
    ALL(CALL)
    HOLDS(2000 * 10);
    done();
}
