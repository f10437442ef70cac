/* rpcbench limit: what the machine can do with no RPC at all. */
#include "rpcbench.h"

#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { BLOCK = 1 << 20, TRIPS_IN_A_STEP = 64 };

static struct {
	_Alignas(128) atomic_uint call;
	_Alignas(128) atomic_uint reply;
} *lines;

static char *from, *to;

static void round_trips(bool warming_up)
{
	static unsigned sent;

	(void)warming_up;
	for (int i = 0; i < TRIPS_IN_A_STEP; i++) {
		atomic_store_explicit(&lines->call, ++sent, memory_order_release);
		while (atomic_load_explicit(&lines->reply, memory_order_acquire) != sent)
			;
	}
}

/* Two pollers on one core would measure the scheduler. */
static void take_core(int index)
{
	cpu_set_t cores;

	if (sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < 2)
		errx(1, "a polled round trip needs two cores");
	for (int core = 0; core < CPU_SETSIZE; core++)
		if (CPU_ISSET(core, &cores) && index-- != 0)
			CPU_CLR(core, &cores);
	if (sched_setaffinity(0, sizeof cores, &cores))
		err(1, "sched_setaffinity");
}

/* Two processes that each poll a cache line. */
static double round_trip_rate(void)
{
	pid_t child;

	lines = mmap(NULL, sizeof *lines, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (lines == MAP_FAILED || (child = fork()) < 0)
		err(1, "the echoing process");
	take_core(child > 0);
	if (child > 0)
		return rate_of(round_trips) * TRIPS_IN_A_STEP;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	for (unsigned next = 1;; next++) {
		while (atomic_load_explicit(&lines->call, memory_order_acquire) != next)
			;
		atomic_store_explicit(&lines->reply, next, memory_order_release);
	}
}

static void copy(bool warming_up)
{
	static uint32_t stamp;

	stamp_payload(from, BLOCK, ++stamp);
	memcpy(to, from, BLOCK);
	check_payload(to, BLOCK, stamp, warming_up);
}

static double copy_rate(void)
{
	if (!(from = aligned_alloc(4096, BLOCK)) || !(to = aligned_alloc(4096, BLOCK)))
		err(1, "two blocks");
	fill_payload(from, BLOCK);
	return rate_of(copy);
}

void run_limit(void)
{
	report("rate", is("work", "copy") ? copy_rate() : round_trip_rate());
	end_report();
}
