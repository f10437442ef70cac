/* Preloaded under callgrind by bench/instructions, to make a call's instructions the same in each run.
 *
 * In the copy of the library that is counted, the instruction by which a polling loop pauses is a
 * trap. There a side waits until the other has paused too, so each wait is one look that finds nothing
 * and one that succeeds. The clock moves only at these turns, so work that is done by the clock takes
 * the share that it has at full speed. */
#include "turns.h"

#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum {
	SECOND = 1000000000,
	/* A million calls a second. */
	TURN_NS = 500,
	/* Before the turns begin, a thread that polls soon sleeps. */
	FREE_PAUSE_NS = 10000,
	/* In real time. The other side may sleep instead of polling. */
	PATIENCE_NS = 100000000,
};

/* In the file that BENCH_TURNS names. */
static struct {
	_Atomic uint64_t nanoseconds;
	_Atomic unsigned sides;
	/* The side that paused last. */
	_Atomic unsigned waiting;
} *shared;

static _Atomic unsigned side;
static __thread bool takes_turns;
static struct turns turns;
static bool has_rust_clock;
static _Atomic int pausing_threads;

static void take_turn(void)
{
	shared->nanoseconds += TURN_NS;
	shared->waiting = side;
	turns.taken++;
	syscall(SYS_futex, &shared->waiting, FUTEX_WAKE, 1);
	while (shared->waiting == side) {
		if (syscall(SYS_futex, &shared->waiting, FUTEX_WAIT, side, &(struct timespec){ .tv_nsec = PATIENCE_NS }) &&
		    errno == ETIMEDOUT) {
			turns.missed++;
			break;
		}
	}
}

static void on_pause(int signal)
{
	CALLGRIND_TOGGLE_COLLECT;
	int saved = errno;

	(void)signal;
	pausing_threads++;
	if (shared->sides < 2) {
		shared->nanoseconds += FREE_PAUSE_NS;
		sched_yield();
	} else if (takes_turns) {
		take_turn();
	} else {
		usleep(1000);
	}
	pausing_threads--;
	errno = saved;
	CALLGRIND_TOGGLE_COLLECT;
}

__attribute__((constructor)) static void attach(void)
{
	const char *path = getenv("BENCH_TURNS") ?: "";
	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

	if (fd < 0 || ftruncate(fd, sizeof *shared) ||
	    (shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
		err(1, "BENCH_TURNS is '%s'", path);
	close(fd);
	signal(SIGTRAP, on_pause);
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
	if (!shared || (clock != CLOCK_MONOTONIC && clock != CLOCK_MONOTONIC_COARSE))
		return syscall(SYS_clock_gettime, clock, time);
	uint64_t now = SECOND + shared->nanoseconds;
	*time = (struct timespec){ now / SECOND, now % SECOND };
	return 0;
}

/* Valgrind puts this in place of *clock_gettime_via_syscall* in librdmarpc*: rustix goes around libc. */
int I_REPLACE_SONAME_FNNAME_ZZ(librdmarpcZa, ZaclockZugettimeZuviaZusyscallZa)(clockid_t clock, struct timespec *time)
{
	has_rust_clock = true;
	return clock_gettime(clock, time) ? -errno : 0;
}

/* Callgrind fails an assertion if it starts or stops while another thread is in a signal handler. Such a
 * thread goes to sleep once the clock has moved on. */
static void await_other_threads(void)
{
	while (pausing_threads > 0) {
		shared->nanoseconds += FREE_PAUSE_NS;
		usleep(500);
	}
}

struct turns turns_advance(enum stage stage)
{
	struct turns so_far = turns;

	turns = (struct turns){ 0 };
	switch (stage) {
	case TAKE_TURNS:
		if (dlsym(RTLD_DEFAULT, "rdmarpc_counter") && !has_rust_clock)
			errx(1, "the library reads the clock in a way that bench/turns.c does not know");
		takes_turns = true;
		side = ++shared->sides;
		break;
	case COUNT:
		await_other_threads();
		CALLGRIND_START_INSTRUMENTATION;
		break;
	case STOP:
		await_other_threads();
		CALLGRIND_STOP_INSTRUMENTATION;
		shared->sides = 0;
	}
	return so_far;
}
