/* Cost follows the work. It is counted in sleeps and wake-ups, which a busy machine does not add to. */
#include "../support/callers.h"
#include "../support/waiting.h"

#include <sys/resource.h>

enum { WHICH_THREAD = FIRST_OWN_PROCEDURE, SLEEPS };

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == WHICH_THREAD)
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ gettid() });
	else if (request->rq_proc == SLEEPS)
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ rdmarpc_counter("sleeps") });
	else
		waiting_dispatch(request, xprt);
}

static u_int ask(rpcproc_t procedure)
{
	u_int number = 0;

	CHECK_CALL(control, procedure, xdr_void, NULL, xdr_u_int, &number);
	return number;
}

/* How often threads have blocked, those that have ended included. */
static double client_switches(void)
{
	struct rusage usage;

	CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
	return usage.ru_nvcsw;
}

static double server_switches(void)
{
	char path[64];
	double sum = 0;

	snprintf(path, sizeof path, "/proc/%d/task", service.pid);
	DIR *tasks = opendir(path);
	CHECK(tasks != NULL);
	for (struct dirent *task; (task = readdir(tasks));)
		if (task->d_name[0] != '.')
			sum += status_field(atoi(task->d_name), "voluntary_ctxt_switches:");
	closedir(tasks);
	return sum;
}

static pthread_barrier_t start;
static _Atomic int calls_left;

static void *ping_until_done(void *client)
{
	pthread_barrier_wait(&start);
	while (calls_left-- > 0)
		ping(client);
	return NULL;
}

static double switches_for_each_call(CLIENT *client, int thread_count)
{
	struct threads threads = { 0 };
	int calls = calls_left = is_slow() ? 400 : 4000;

	CHECK(pthread_barrier_init(&start, NULL, thread_count + 1) == 0);
	add_threads(&threads, thread_count, ping_until_done, client);
	double before = client_switches();
	pthread_barrier_wait(&start);
	join_threads(&threads);
	CHECK(pthread_barrier_destroy(&start) == 0);
	return (client_switches() - before) / calls;
}

/* A call may wait for its turn, for a lock and for its reply. */
static void share_among_threads(CLIENT *client)
{
	CHECK_AT_MOST(switches_for_each_call(client, 4), 5);
	CHECK_AT_MOST(switches_for_each_call(client, is_slow() ? 32 : 128), 5);
	clnt_destroy(client);
}

static void reply_wakes_only_its_caller(void)
{
	begin_with(dispatch, svc_run);
	share_among_threads(link_to(service));
	share_among_threads(overlapping(link_to(service)));
	end();
}

static void datagram_wakes_only_its_caller(void)
{
	begin_with(dispatch, svc_run);
	share_among_threads(udp_client_of(service));
	end();
}

static void waiting_threads_sleep_through_other_calls(void)
{
	enum { WAITERS = 24 };
	struct echo *waiters[WAITERS];

	begin_with(dispatch, svc_run);
	CLIENT *client = overlapping(link_to(service));

	for (int index = 0; index < WAITERS; index++)
		waiters[index] = start_echo(client, HOLD, SHORT);
	EVENTUALLY(server->held == WAITERS);
	CHECK_AT_MOST(switches_for_each_call(client, 1), 5);
	for (int place = 0; place < WAITERS; place++)
		CHECK(answer(place));
	for (int index = 0; index < WAITERS; index++)
		finish_echo(waiters[index]);
	finish_with(client);
	end();
}

/* Far longer than a sleep and a wake-up take. */
#define GAP (is_slow() ? 30000 : 1000)
#define SPACED_CALLS (is_slow() ? 30 : 300)

/* Polling pays during these, and the library must then learn that it no longer does. */
static void make_dense_calls(void)
{
	for (int i = 0; i < (is_slow() ? 50 : 2000); i++)
		ping(control);
}

/* A thread that was kept off its core finds the next message waiting, so some need no sleep. */
static void server_sleeps_between_spaced_calls(void)
{
	begin_with(dispatch, svc_run);
	make_dense_calls();
	double before = ask(SLEEPS), switches_before = server_switches();

	for (int i = 0; i < SPACED_CALLS; i++) {
		usleep(GAP);
		ping(control);
	}
	CHECK_AT_MOST(1 - (server_switches() - switches_before) / SPACED_CALLS, 0.5);
	CHECK_AT_MOST(1 - (ask(SLEEPS) - before) / SPACED_CALLS, 0.5);
	end();
}

static void client_sleeps_during_slow_calls(void)
{
	u_int nap = GAP;

	begin_with(dispatch, svc_run);
	make_dense_calls();
	double before = client_switches();

	for (int i = 0; i < SPACED_CALLS; i++)
		CHECK_CALL(control, NAP, xdr_u_int, &nap, xdr_u_int, &nap);
	CHECK_AT_MOST(1 - (client_switches() - before) / SPACED_CALLS, 0.5);
	end();
}

/* A handler that loses its core looks blocked, so a few calls may move. The server may sleep once
 * for each call, and a thread that watches for blocked handlers may wake each millisecond. */
static void quick_calls_stay_on_one_thread(void)
{
	double calls = is_slow() ? 200 : 4000, moves = 0;

	set_workers(8);
	begin_with(dispatch, svc_run);
	u_int last = ask(WHICH_THREAD);
	double before = server_switches(), began = seconds_now();

	for (int i = 0; i < calls; i++) {
		u_int thread = ask(WHICH_THREAD);

		moves += thread != last;
		last = thread;
	}
	double switches = server_switches() - before, ticks = 1000 * (seconds_now() - began);
	CHECK_AT_MOST(moves / calls, is_slow() ? 0.25 : 0.05);
	CHECK_AT_MOST((switches - ticks) / calls, 1.25);
	end();
}

static int stays_asleep(void)
{
	double before = server_switches(), used = cpu_seconds(service.pid);

	usleep(200000);
	return server_switches() == before && cpu_seconds(service.pid) == used;
}

static void idle_server_sleeps_though_it_holds_a_call(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct echo *waiter = start_echo(client, HOLD, SHORT);

	EVENTUALLY(server->held == 1);
	make_dense_calls();
	EVENTUALLY(stays_asleep());
	CHECK(answer(0));
	finish_echo(waiter);
	finish_with(client);
	end();
}

int main(void)
{
	return RUN_CASES(CASE(reply_wakes_only_its_caller), CASE(datagram_wakes_only_its_caller),
			 CASE(waiting_threads_sleep_through_other_calls), CASE(server_sleeps_between_spaced_calls),
			 CASE(client_sleeps_during_slow_calls), WORKER_CASE(quick_calls_stay_on_one_thread),
			 CASE(idle_server_sleeps_though_it_holds_a_call));
}
