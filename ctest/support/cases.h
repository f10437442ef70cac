/* Runs each case of a test in a process of its own, once for each way to set the library up. */
#ifndef CTEST_CASES_H
#define CTEST_CASES_H

#include "service.h"
#include "usage.h"

#include <poll.h>
#include <rdmarpc.h>

struct test_case {
	const char *name;
	void (*run)(void);
	int suits_workers, needs_workers, is_long;
};

#define CASE(function) { #function, function, 1, 0, 0 }
/* For a case that needs handlers to run in order, or on the thread that serves. */
#define SERIAL_CASE(function) { #function, function, 0, 0, 0 }
/* For a case that has workers in every setup. */
#define WORKER_CASE(function) { #function, function, 1, 1, 0 }
/* For a case that takes seconds: it runs only plainly and with workers. */
#define LONG_CASE(function) { #function, function, 1, 0, 1 }
#define RUN_CASES(...)                                                                             \
	run_cases((struct test_case[]){ __VA_ARGS__, { NULL, NULL, 0, 0, 0 } })

enum setup { PLAIN, WORKERS, SLEEPING, AUTOMATIC, SETUPS };
static const char *const setup_names[] = { "plain", "workers", "RDMARPC_POLL=never", "auto" };
static enum setup setup;
static int workers;

/* Inline in one Send, in a chunk, and more than a socket's buffers hold. */
#define SHORT 100u
#define LONG 100000u
#define VAST (is_slow() ? 600000u : 12000000u)

#define FOR_EACH_SIZE(len) for (u_int len = SHORT; len; len = len == SHORT ? LONG : len == LONG ? VAST : 0)

static inline int is_slow(void)
{
	return runs_on("rdma") || runs_on("rsocket") || getenv("TEST_VALGRIND");
}

/* For servers that are started from now on. */
static inline void set_workers(int count)
{
	workers = count;
	CHECK(rpc_control(RDMARPC_SVC_THREADS_SET, &count));
}

/* The library reads its settings once, so the caller must not have used it yet. */
static inline void run_in_setup(const struct test_case *test)
{
	if (setup == SLEEPING)
		setenv("RDMARPC_POLL", "never", 1);
	if (setup == AUTOMATIC)
		unsetenv("RDMARPC_TRANSPORT");
	if (setup == WORKERS || test->needs_workers)
		set_workers(3);
	test->run();
}

/* On one host `auto` ends in shm, so it is run with that. The lab takes the setups in turn, which
 * the simulated device need not, and valgrind has time for one on each transport. TEST_CASE and
 * TEST_SETUP pick one of each by name. */
static inline int is_wanted(const struct test_case *test, unsigned index)
{
	const char *only = getenv("TEST_CASE"), *only_setup = getenv("TEST_SETUP");

	if ((only && strcmp(only, test->name)) || (setup == WORKERS && !test->suits_workers))
		return 0;
	if (only_setup)
		return !strcmp(only_setup, setup_names[setup]);
	if (getenv("TEST_VALGRIND"))
		return setup == (runs_on("tcp") && test->suits_workers ? WORKERS : PLAIN);
	if (is_slow() && !only && !getenv("TEST_FABRIC"))
		return setup == (test->suits_workers ? index % 3 : index % 2 * SLEEPING);
	if (setup == PLAIN)
		return !test->needs_workers;
	if (test->is_long)
		return setup == WORKERS;
	return setup != AUTOMATIC || runs_on("shm");
}

static inline int run_cases(const struct test_case *cases)
{
	int runs = 0, failures = 0, status;

	for (const struct test_case *test = cases; test->name; test++) {
		for (setup = PLAIN; setup < SETUPS; setup++) {
			if (!is_wanted(test, test - cases))
				continue;
			runs++;
			pid_t child = fork();
			if (child == 0) {
				run_in_setup(test);
				exit(0);
			}
			CHECK(child > 0 && waitpid(child, &status, 0) == child);
			if (status != 0) {
				fprintf(stderr, "%s (%s): status %#x\n", test->name, setup_names[setup], status);
				failures++;
			}
		}
	}
	CHECK(runs > 0 || getenv("TEST_CASE"));
	return failures != 0;
}

/* Valgrind adds memory and context switches of its own, so there a figure is only shown. */
#define CHECK_AT_MOST(figure, limit) check_at_most(__FILE__, __LINE__, #figure, figure, limit)

static inline void check_at_most(const char *file, int line, const char *name, double figure, double limit)
{
	int is_judged = !getenv("TEST_VALGRIND");

	fprintf(stderr, "%s:%d: %s is %.2f, of at most %.2f%s\n", file, line, name, figure, limit,
		is_judged ? "" : " (not judged under valgrind)");
	if (is_judged && figure > limit)
		check_failed(file, line, name);
}

/* Forks a child that dies with its parent. */
static inline pid_t spawn(void)
{
	pid_t child = fork();

	CHECK(child >= 0);
	if (child == 0)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return child;
}

/* Zeroes that later children share. */
static inline void *shared_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static inline void share_tally(void)
{
	tally = shared_memory(sizeof *tally);
}

static inline int listen_on_test_host(struct sockaddr_in *address)
{
	socklen_t len = sizeof *address;
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	*address = (struct sockaddr_in){ .sin_family = AF_INET };
	CHECK(inet_aton(getenv("TEST_HOST"), &address->sin_addr));
	CHECK(bind(fd, (struct sockaddr *)address, len) == 0 && listen(fd, 128) == 0);
	CHECK(getsockname(fd, (struct sockaddr *)address, &len) == 0);
	return fd;
}

/* Forks a server that makes its own transport of a listening socket. */
static inline struct service start_own(void (*serve)(int listener))
{
	struct service service;
	int listener = listen_on_test_host(&service.address);

	share_tally();
	if ((service.pid = spawn()) == 0) {
		serve(listener);
		exit(0);
	}
	close(listener);
	return service;
}

static inline SVCXPRT *offer(int listener, dispatch_t dispatch)
{
	SVCXPRT *xprt = svc_vc_create(listener, 0, 0);

	CHECK(xprt && svc_reg(xprt, TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
	return xprt;
}

/* An event loop of the program's own. */
static inline void own_loop(void)
{
	for (;;) {
		int count = svc_max_pollfd;
		struct pollfd fds[count];

		memcpy(fds, svc_pollfd, sizeof fds);
		int ready = poll(fds, count, -1);
		CHECK(ready > 0 || errno == EINTR);
		if (ready > 0)
			svc_getreq_poll(fds, ready);
	}
}

static inline int is_upgraded(CLIENT *client)
{
	ping(client);
	return !strcmp(rdmarpc_clnt_transport(client), getenv("RDMARPC_TRANSPORT") ?: "shm");
}

/* Returns `client` once its calls take the transport under test. */
static inline CLIENT *upgraded(CLIENT *client)
{
	CHECK(client != NULL);
	EVENTUALLY(is_upgraded(client));
	return client;
}

static inline CLIENT *link_to(struct service service)
{
	return upgraded(connect_to(service));
}

/* Destroys a handle that must still work, on the transport under test and with no fail-over. */
static inline void finish_with(CLIENT *client)
{
	CHECK(is_upgraded(client) && rdmarpc_counter("failovers") == 0);
	clnt_destroy(client);
}

static inline void check_all_sizes(CLIENT *client)
{
	FOR_EACH_SIZE(len)
		check_echo(client, len, len);
}

static const struct timeval at_once = { 0, 0 };

#endif
