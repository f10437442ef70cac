/* rpcbench client and rpcbench idle. Each client is a process with a handle of its own. */
#include "client.h"
#include "tally.h"

#include <err.h>
#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_THREADS = 1024 };

static struct tallies *shared;
static CLIENT *client;
static enum buffers buffers;
static struct block block;
static char *payload;
static unsigned window, threads;
static double pace;
static void *(*submit)(CLIENT *, rpcproc_t, xdrproc_t, void *, xdrproc_t, void *, struct timeval);
static enum clnt_stat (*finish)(void *);
static int (*place)(CLIENT *, const struct iovec *, int);

static void call(rpcproc_t procedure, void *encode, void *args, void *decode, void *results)
{
	if (clnt_call(client, procedure, (xdrproc_t)encode, args, (xdrproc_t)decode, results, patience))
		errx(1, "%s", clnt_sperror(client, "call"));
}

static void call_null(void)
{
	call(BENCH_NULL, xdr_void, NULL, xdr_void, NULL);
}

static void call_sleep(void)
{
	call(BENCH_SLEEP, xdr_void, NULL, xdr_void, NULL);
}

static void call_compute(void)
{
	call(BENCH_COMPUTE, xdr_void, NULL, xdr_void, NULL);
}

static void call_defer(void)
{
	call(BENCH_DEFER, xdr_void, NULL, xdr_void, NULL);
}

static void check_read(struct block *result, u_int stamp)
{
	if (result->length != block.size)
		errx(1, "%u bytes came, not %u", result->length, block.size);
	check_payload(result->data, block.size, stamp, block.check_every_byte);
	if (result->data != payload)
		clnt_freeres(client, (xdrproc_t)xdr_block, (char *)result);
}

static void read_by(rpcproc_t procedure)
{
	struct block result = { .data = buffers == REUSED || buffers == OWN ? payload : NULL };

	if (place)
		place(client, &(struct iovec){ payload, block.size }, 1);
	block.stamp += 65537;
	call(procedure, xdr_block, &block, xdr_block, &result);
	check_read(&result, procedure == BENCH_FILE || procedure == BENCH_PREAD ? file_block(block.stamp) : block.stamp);
}

static void call_read(void)
{
	read_by(BENCH_READ);
}

static void call_disk(void)
{
	read_by(BENCH_DISK);
}

static void call_file(void)
{
	read_by(BENCH_FILE);
}

static void call_pread(void)
{
	read_by(BENCH_PREAD);
}

static void call_write(void)
{
	block.stamp += 65537;
	block.data = payload;
	block.length = block.size;
	stamp_payload(payload, block.size, block.stamp);
	call(BENCH_WRITE, xdr_block, &block, xdr_void, NULL);
}

static void create_call_destroy(void)
{
	CLIENT *kept = client;

	client = open_client();
	call_null();
	clnt_destroy(client);
	client = kept;
}

static void *in_flight[MAX_WINDOW];
static struct block results[MAX_WINDOW];
static u_int stamps[MAX_WINDOW];
static rpcproc_t async_procedure;

static void finish_slot(unsigned slot)
{
	enum clnt_stat status = in_flight[slot] ? finish(in_flight[slot]) : RPC_SUCCESS;

	if (status)
		errx(1, "an asynchronous call failed: %s", clnt_sperrno(status));
	if (in_flight[slot] && async_procedure == BENCH_DISK)
		check_read(&results[slot], stamps[slot]);
}

/* Waits for the oldest call in flight, and submits another. */
static void call_async(void)
{
	static unsigned slot;
	xdrproc_t routine = async_procedure == BENCH_DISK ? (xdrproc_t)xdr_block : (xdrproc_t)xdr_void;

	finish_slot(slot);
	stamps[slot] = block.stamp += 65537;
	in_flight[slot] = submit(client, async_procedure, routine, &block, routine, &results[slot], patience);
	if (!in_flight[slot])
		errx(1, "%s", clnt_sperror(client, "rdmarpc_submit"));
	if (++slot == window)
		slot = 0;
}

static void (*chosen_work(void))(void)
{
	static const struct {
		const char *name;
		void (*step)(void);
	} works[] = {
		{ "null", call_null },   { "sleep", call_sleep }, { "read", call_read },
		{ "write", call_write }, { "async", call_async }, { "create", create_call_destroy },
		{ "compute", call_compute }, { "defer", call_defer }, { "disk", call_disk },
		{ "file", call_file },   { "pread", call_pread },
	};

	if (window)
		return call_async;
	for (size_t i = 0; i < sizeof works / sizeof *works; i++)
		if (is("work", works[i].name))
			return works[i].step;
	errx(2, "no such work: %s", text("work", NULL));
}

static struct usage server_usage(void)
{
	struct usage usage;

	call(BENCH_USAGE, xdr_void, NULL, xdr_usage, &usage);
	return usage;
}

/* Asking is itself a call, which is to be left out of the counts that follow. */
static struct usage server_baseline(void)
{
	struct usage first = server_usage(), second = server_usage();

	for (int i = 0; i < COUNTER_COUNT; i++)
		second.counters[i] += second.counters[i] - first.counters[i];
	return second;
}

/* Returns how many calls to make for each that is timed: the clock would slow the quickest. */
static int warm_up(void (*step)(void), double seconds)
{
	double start = now();
	long calls = 0;

	block.check_every_byte = true;
	while (calls < 3 || now() - start < seconds / 2)
		step(), calls++;
	block.check_every_byte = false;
	for (start = now(), calls = 0; calls < 1 || now() - start < seconds / 2; calls++)
		step();
	return (now() - start) / calls < 20e-6 ? 17 : 1;
}

static void begin_sample(struct tally *tally)
{
	pthread_barrier_wait(&shared->barrier);
	if (tally == shared->tallies)
		shared->server_before = server_baseline();
	pthread_barrier_wait(&shared->barrier);
	tally->before = own_usage();
}

static void sample_flat_out(struct tally *tally, void (*step)(void), double seconds)
{
	int stride = warm_up(step, seconds / 3);
	double start, time;

	begin_sample(tally);
	start = now();
	do {
		double before;

		for (int i = 1; i < stride; i++)
			step();
		before = now();
		step();
		time = now();
		tally->latency[tally->samples++ % SAMPLES] = time - before;
		tally->calls += stride;
	} while (time - start < seconds);
	tally->seconds = time - start;
}

/*
 * Calls are due at fixed times, so the timer's delay does not add up. One that is a whole period
 * late moves the schedule, because catching up would be a burst.
 */
static void keep_pace(struct tally *tally, void (*step)(void), double seconds)
{
	double period = 1 / pace, start = now(), due = start, previous = start, began;

	tally->calls = tally->on_time = tally->samples = 0;
	do {
		due += period;
		if (now() < due)
			sleep_until(due);
		began = now();
		step();
		tally->latency[tally->samples++ % SAMPLES] = now() - began;
		tally->calls++;
		tally->on_time += began - previous > 0.75 * period && began - previous < 1.25 * period;
		previous = began;
		if (began - due > period)
			due = began;
	} while (began - start < seconds);
	tally->seconds = began - start;
}

static void sample_paced(struct tally *tally, void (*step)(void), double seconds)
{
	/* The default of 50 µs is a whole period at 20,000 calls a second. */
	if (prctl(PR_SET_TIMERSLACK, 1))
		err(1, "timer slack");
	/* Polling adapts to the traffic, so the warm-up has the same pace. */
	keep_pace(tally, step, seconds / 3);
	begin_sample(tally);
	keep_pace(tally, step, seconds);
}

struct caller {
	pthread_t thread;
	CLIENT *client;
	double calls, longest_wait;
};

/* Threads call from the warm-up on, and count what falls between these times. */
static _Atomic double sample_start = INFINITY, sample_end = INFINITY;

/* A wait lasts from one reply to the next, so a thread that starves reports it with its last. */
static void *keep_calling(void *argument)
{
	struct caller *caller = argument;
	double calls = 0, longest = 0, previous = 0, time, start;

	do {
		if (clnt_call(caller->client, BENCH_NULL, (xdrproc_t)xdr_void, NULL, (xdrproc_t)xdr_void,
			      NULL, patience))
			errx(1, "%s", clnt_sperror(caller->client, "call"));
		time = now();
		if (time > (start = sample_start)) {
			longest = MAX(longest, time - MAX(previous, start));
			calls += time <= sample_end;
		}
		previous = time;
	} while (time <= sample_end);
	caller->calls = calls;
	caller->longest_wait = longest;
	return NULL;
}

static pthread_barrier_t all_started;

static void *start_calling(void *caller)
{
	pthread_barrier_wait(&all_started);
	return keep_calling(caller);
}

static void sample_threads(struct tally *tally, double seconds)
{
	static struct caller callers[MAX_THREADS];
	CLIENT *contended = client;
	double start;

	/* The question about the server's usage must not queue behind the threads. */
	client = open_client();
	pthread_barrier_init(&all_started, NULL, threads + 1);
	for (struct caller *caller = callers; caller < callers + threads; caller++) {
		caller->client = contended;
		if ((errno = pthread_create(&caller->thread, NULL, start_calling, caller)))
			err(1, "pthread_create");
	}
	pthread_barrier_wait(&all_started);
	sleep_until(now() + seconds / 3);
	begin_sample(tally);
	sample_start = start = now();
	sample_end = start + seconds;
	for (struct caller *caller = callers; caller < callers + threads; caller++) {
		pthread_join(caller->thread, NULL);
		tally->calls += caller->calls;
		tally->longest_wait = MAX(tally->longest_wait, caller->longest_wait);
	}
	tally->seconds = seconds;
	clnt_destroy(client);
	client = contended;
}

static void measure(int index)
{
	struct tally *tally = &shared->tallies[index];
	void (*step)(void) = chosen_work();
	double seconds = number("seconds", "1");

	client = open_client();
	await_transport(client);
	if (buffers == ZEROCOPY)
		((int (*)(CLIENT *, int))extension("rdmarpc_clnt_lend"))(client, 1);
	if (buffers == OWN)
		place = extension("rdmarpc_clnt_place");
	payload = new_payload(block.size);
	block.stamp = getpid() << 16;
	if (threads)
		sample_threads(tally, seconds);
	else if (pace)
		sample_paced(tally, step, seconds);
	else
		sample_flat_out(tally, step, seconds);
	tally->after = own_usage();
	for (unsigned slot = 0; slot < window; slot++)
		finish_slot(slot);
	pthread_barrier_wait(&shared->barrier);
	if (index == 0)
		shared->server_after = server_usage();
	await_transport(client);
	clnt_destroy(client);
}

void run_client(void)
{
	int clients = number("clients", "1"), status;
	pthread_barrierattr_t between_processes;

	block.size = number("size", "0");
	buffers = chosen_buffers();
	window = number("window", is("work", "async") ? "32" : "0");
	threads = number("threads", "0");
	pace = number("pace", "0");
	if (!!window + !!threads + !!pace > 1)
		errx(2, "window=, threads= and pace= exclude each other");
	if (threads && (threads > MAX_THREADS || !is("work", "null")))
		errx(2, "threads= is up to %d, and for work=null", MAX_THREADS);
	if (window || is("work", "async")) {
		if (is("work", "compute"))
			async_procedure = BENCH_COMPUTE;
		else if (is("work", "disk"))
			async_procedure = BENCH_DISK;
		else if (!is("work", "async"))
			errx(2, "window= is for work=async, work=compute and work=disk");
		submit = extension("rdmarpc_submit");
		finish = extension("rdmarpc_wait");
	}
	if (clients < 1 || clients > MAX_CLIENTS || window > MAX_WINDOW || (submit && !window))
		errx(2, "clients= is from 1 to %d, and window= from 1 to %d", MAX_CLIENTS, MAX_WINDOW);
	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (shared == MAP_FAILED)
		err(1, "mmap");
	pthread_barrierattr_init(&between_processes);
	pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&shared->barrier, &between_processes, clients);

	for (int index = 0; index < clients; index++) {
		if (fork_child() == 0) {
			measure(index);
			exit(0);
		}
	}
	while (wait(&status) > 0)
		if (status)
			errx(1, "a client failed (wait status %#x)", status);
	report_tallies(shared, (struct workload){ clients, block.size, window, threads, pace });
}

/* Reports what the connections cost the server, then holds them until standard input ends. */
void run_idle(void)
{
	/* Long enough for the cost of asking not to show. */
	double seconds = MAX(number("seconds", "1"), 1), start;
	struct usage before, after;

	for (int left = number("connections", NULL); left > 0; left--) {
		client = open_client();
		await_transport(client);
		call_null();
	}
	usleep(100000);
	before = server_usage();
	start = now();
	usleep(seconds * 1e6);
	after = server_usage();
	report("idle_cpu_percent", (after.cpu_seconds - before.cpu_seconds) / (now() - start) * 100);
	report("idle_server_mib", after.resident_bytes / (1 << 20));
	end_report();
	while (getchar() != EOF)
		;
}
