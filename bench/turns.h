/* What bench/turns.c offers the program that it is preloaded in. */
#ifndef BENCH_TURNS_H
#define BENCH_TURNS_H

#include <stdbool.h>

enum stage { TAKE_TURNS, COUNT, STOP };

struct turns {
	/* A turn is missed if the other side did not give it back. */
	unsigned taken, missed;
};

/* Both sides go through the stages in order, each on the thread that has the calls. Returns the turns
 * of the stage that ends. */
struct turns turns_advance(enum stage stage);

#endif
