/* What the client processes of rpcbench measure, and the report that is made of it. */
#ifndef BENCH_TALLY_H
#define BENCH_TALLY_H

#include "rpcbench.h"

#include <pthread.h>

enum { MAX_CLIENTS = 256, SAMPLES = 1 << 16 };

struct tally {
	double calls, seconds;
	double longest_wait; /* with threads= */
	double on_time;      /* calls, with pace= */
	struct usage before, after;
	size_t samples;
	float latency[SAMPLES]; /* the most recent */
};

/* Shared by the client processes. */
struct tallies {
	pthread_barrier_t barrier;
	struct usage server_before, server_after;
	struct tally tallies[MAX_CLIENTS];
};

struct workload {
	int clients;
	unsigned size, window, threads;
	double pace;
};

void report_tallies(const struct tallies *shared, struct workload work);

#endif
