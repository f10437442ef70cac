/* The virtual clocks, and the model of a NIC. TEST_CLOCK chooses:
 *
 * timed    A host's clock runs while its own code does, at the speed measured, and stands while the
 *          simulator works. A host that waits moves on to its next completion. It is for two hosts
 *          that poll, each with one busy thread.
 * stepped  For counting instructions: once that has begun, a wait is one empty poll, and one that blocks.
 * (unset)  All work completes at once. */
#include "fabric.h"

#include <time.h>
#include <unistd.h>

/* [1] D. Potter, "Implementation and Analysis of RDMA Communication in a Real-Time Co-Simulation
 *     Framework", master's thesis, RWTH Aachen, tables/mtu_performance.tex: the medians of
 *     ib_send_lat on 100 Gb/s InfiniBand, one way, with an MTU of 4096. They are 0.83 µs for 32 bytes
 *     inline, 1.61 µs for 1 KiB, 2.28 µs for 4 KiB and 4.57 µs for 32 KiB.
 * [2] UCX's estimates: src/uct/ib/base/ib_iface.c, SEND_OVERHEAD, and ib_md.c, MEM_REG_OVERHEAD and
 *     MEM_REG_GROWTH. */
#define NS_PER_BYTE (8 / 100.0)
#define DOORBELL 40 /* [2] */
#define LATENCY (830 - DOORBELL) /* [1] */
/* [1]: a payload that is not inline is fetched, and its first packet is whole before it leaves. */
#define FETCH_PER_BYTE ((2280 - 1610) / (4096 - 1024.0) - NS_PER_BYTE)
#define FETCH (1610 - 830 - 1024 * (FETCH_PER_BYTE + NS_PER_BYTE))
#define REGISTRATION 16000 /* [2] */
#define REGISTRATION_PER_BYTE 0.06 /* [2] */
/* No published figure was found. A bind or an invalidation is assumed to wait for earlier work, and
 * then to take as long as a fetch. */
#define BIND FETCH
/* A packet of InfiniBand, with its local route and base transport headers and two checksums. */
#define MTU 4096
#define HEADERS (8 + 12 + 4 + 2)

/* A host waits once this many polls in a row have found nothing. A shorter time than this between
 * two of them is part of the wait, and a longer one is work. */
#define WAITING 8
#define LEAST_WORK 20e3
/* How long another host may hold up a wait, in real time. It may be outside the library. */
#define PATIENCE 5e6

enum timing timing;
bool is_counting;
static __thread double started;
static double reading_cost;

static double real_time(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec % 1000000 * 1e9 + time.tv_nsec;
}

void choose_timing(void)
{
	const char *name = getenv("TEST_CLOCK") ?: "";
	enum { READINGS = 1000 };

	timing = !strcmp(name, "timed") ? TIMED : !strcmp(name, "stepped") ? STEPPED : UNTIMED;
	if (*name && timing == UNTIMED)
		fatal("TEST_CLOCK is '%s', and not timed or stepped", name);
	reading_cost = 1e9;
	for (int round = 0; round < 10; round++) {
		double first = real_time(), last = first;

		for (int i = 0; i < READINGS; i++)
			last = real_time();
		reading_cost = MIN(reading_cost, (last - first) / READINGS);
	}
}

void start_clock(void)
{
	static __thread pid_t thread;

	if (timing == TIMED && self->pid == (thread = thread ?: gettid()))
		started = real_time();
}

static void work(double nanoseconds)
{
	if (timing == TIMED)
		self->clock += nanoseconds, self->usage.busy_ns += nanoseconds;
}

void stop_clock(bool to_poll)
{
	double taken = started && self ? real_time() - started - reading_cost : 0;

	if (taken > 0 && !self->is_asleep && (!to_poll || !self->empty_polls || taken > LEAST_WORK))
		work(taken);
}

/* Whether another host could yet cause a completion before `due`. */
static bool could_precede(instant due)
{
	for (const struct host *host = fabric->hosts; host < fabric->hosts + fabric->host_count; host++)
		if (host != self && !host->is_asleep && host->empty_polls < WAITING && host->clock + LATENCY < due)
			return true;
	return false;
}

/* Whether a poll is to get the first completion of the queue. */
bool is_due(const struct completions *queue)
{
	const struct entry *first = queue->list.first;
	static double held_since;

	if (timing == STEPPED && is_counting && !self->is_asleep) {
		for (double start = real_time(); self->empty_polls && !self->pending && real_time() - start < 10 * PATIENCE;)
			pause_briefly();
		return self->empty_polls && queue->list.first;
	}
	if (!first || first->due <= self->clock)
		return first;
	if (!self->is_asleep) {
		if (self->empty_polls <= WAITING)
			held_since = real_time();
		if (self->empty_polls < WAITING || (could_precede(first->due) && real_time() - held_since < PATIENCE))
			return false;
	}
	self->clock = first->due;
	return true;
}

void charge_doorbell(void)
{
	self->usage.doorbells++;
	work(DOORBELL);
}

void charge_registration(size_t len)
{
	self->usage.registrations++;
	work(REGISTRATION + REGISTRATION_PER_BYTE * len);
}

static double fetch(size_t len)
{
	return FETCH + MIN(len, MTU) * FETCH_PER_BYTE;
}

/* Returns when the last byte has left. A single packet goes between those of longer messages. */
static instant transmit(struct host *from, instant start, size_t len)
{
	double duration = (len + HEADERS * howmany(len ?: 1, MTU)) * NS_PER_BYTE;

	if (len <= MTU)
		return start + duration;
	return from->link_free = MAX(start, from->link_free) + duration;
}

/* Returns when a request completes, and tells when it takes effect at the peer. */
instant schedule(struct pair *pair, const struct ibv_send_wr *request, size_t len, instant *arrival)
{
	bool is_fetched = len && !(request->send_flags & IBV_SEND_INLINE) && request->opcode != IBV_WR_RDMA_READ;
	instant start = MAX(self->clock + is_fetched * fetch(len), pair->next_start), done;

	if (timing != TIMED || !pair->peer)
		return *arrival = 0;
	switch (request->opcode) {
	case IBV_WR_BIND_MW:
	case IBV_WR_LOCAL_INV:
		done = pair->next_start = MAX(start, pair->all_done) + BIND;
		break;
	case IBV_WR_RDMA_READ:
		done = transmit(pair->peer->host, start + LATENCY + fetch(len), len) + LATENCY;
		break;
	default:
		pair->next_start = transmit(self, start, len);
		*arrival = pair->next_start + LATENCY;
		done = *arrival + LATENCY;
	}
	return pair->all_done = MAX(pair->all_done, done);
}
