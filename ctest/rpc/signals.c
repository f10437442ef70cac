/* Signals, several serving threads, and threads that are cancelled. */
#include "../support/cases.h"

#include <pthread.h>
#include <sys/time.h>

enum { RAISE = FIRST_FREE_PROCEDURE, MEET, GET_LATER };

static void on_signal(int number, void (*handler)(int))
{
	/* With no SA_RESTART. */
	CHECK(sigaction(number, &(struct sigaction){ .sa_handler = handler }, NULL) == 0);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	switch (request->rq_proc) {
	case RAISE:
		raise(SIGTERM);
		break;
	case MEET: /* Returns once two calls run at the same time. */
		tally->counted++;
		EVENTUALLY(tally->counted == 2);
		break;
	case GET_LATER:
		tally->counted++;
		EVENTUALLY(tally->flag);
		request->rq_proc = GET;
		/* fall through */
	default:
		standard_dispatch(request, xprt);
		return;
	}
	svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
}

static void unregister(int number)
{
	(void)number;
	svc_unreg(TEST_PROGRAM, TEST_VERSION);
	tally->flag = 1;
}

static void run_until_unregistered(void)
{
	on_signal(SIGTERM, unregister);
	svc_run();
}

static void unregistering_in_the_middle_of_a_handler(void)
{
	struct service service = start_service(dispatch, run_until_unregistered);
	CLIENT *client = link_to(service);

	CHECK_CALL(client, RAISE, xdr_void, NULL, xdr_void, NULL);
	CHECK(CALL_WITHIN(patient, client, 0, xdr_void, NULL, xdr_void, NULL) == RPC_PROGUNAVAIL);
	clnt_destroy(client);
	stop_service(service);
}

static void unregister_and_exit(int number)
{
	unregister(number);
	exit(0);
}

static void call_svc_exit(int number)
{
	(void)number;
	svc_exit();
}

static void (*terminate)(int);

static void run_until_terminated(void)
{
	on_signal(SIGTERM, terminate);
	svc_run();
}

/* The signal finds the server asleep, and then busy. */
static void terminated_by(void (*handler)(int))
{
	terminate = handler;
	for (int busy = 0; busy < 2; busy++) {
		struct service service = start_service(dispatch, run_until_terminated);
		CLIENT *client = link_to(service);

		if (!busy)
			usleep(10000);
		CHECK(kill(service.pid, SIGTERM) == 0);
		EVENTUALLY(CALL_WITHIN(patient, client, 0, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
		await_success(service.pid);
		clnt_destroy(client);
	}
}

static void exit_in_a_signal_handler(void)
{
	terminated_by(unregister_and_exit);
}

/* Only the servers poll all the time, so they start before this process has read its settings. */
static void exit_in_the_middle_of_a_poll(void)
{
	struct service services[4];

	terminate = unregister_and_exit;
	setenv("RDMARPC_POLL", "always", 1);
	for (int i = 0; i < 4; i++)
		services[i] = start_service(dispatch, run_until_terminated);
	unsetenv("RDMARPC_POLL");
	for (int i = 0; i < 4; i++) {
		CLIENT *client = link_to(services[i]);

		CHECK(kill(services[i].pid, SIGTERM) == 0);
		await_success(services[i].pid);
		clnt_destroy(client);
	}
}

static void svc_exit_in_a_signal_handler(void)
{
	terminated_by(call_svc_exit);
}

static volatile sig_atomic_t alarms;

static void count_alarm(int number)
{
	(void)number;
	alarms++;
}

static void start_alarms(void)
{
	struct timeval period = { 0, is_slow() ? 10000 : 500 };

	on_signal(SIGALRM, count_alarm);
	CHECK(setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL) == 0);
}

static void run_with_alarms(void)
{
	start_alarms();
	svc_run();
}

static void signals_do_not_fail_calls(void)
{
	struct service service = start_service(dispatch, run_with_alarms);

	start_alarms();
	CLIENT *client = link_to(service), *udp = udp_client_of(service);
	do {
		check_all_sizes(client);
		check_echo(udp, SHORT, 1);
	} while (alarms < 20);
	/* Nor do they put off a timeout. */
	CHECK(CALL_WITHIN(((struct timeval){ 0, 30000 }), client, COUNT, xdr_u_int, &(u_int){ 0 },
			  xdr_void, NULL) == RPC_TIMEDOUT);
	finish_with(client);
	clnt_destroy(udp);
	signal(SIGALRM, SIG_IGN);
	stop_service(service);
}

static void dead_server_raises_no_sigpipe(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct blob blob = new_blob(VAST, 1);

	signal(SIGPIPE, SIG_DFL);
	stop_service(service);
	for (int i = 0; i < 3; i++) {
		enum clnt_stat status = CALL_WITHIN(patient, client, PUT, xdr_blob, &blob, xdr_void, NULL);
		CHECK(status == RPC_CANTSEND || status == RPC_CANTRECV);
	}
	free(blob.bytes);
	clnt_destroy(client);
}

static void dead_client_raises_no_sigpipe(void)
{
	signal(SIGPIPE, SIG_DFL);
	struct service service = start_service(dispatch, svc_run), caller = { .pid = spawn() };

	if (caller.pid == 0)
		check_get_by(link_to(service), GET_LATER, VAST);
	EVENTUALLY(tally->counted);
	stop_service(caller);
	tally->flag = 1;
	finish_with(link_to(service));
	stop_service(service);
}

static pthread_t start_thread(void *(*run)(void *), void *argument)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, run, argument) == 0);
	return thread;
}

static void *run_service(void *unused)
{
	svc_run();
	return unused;
}

static void run_on_three_threads(void)
{
	on_signal(SIGTERM, call_svc_exit);
	pthread_t first = start_thread(run_service, NULL), second = start_thread(run_service, NULL);
	svc_run();
	CHECK(pthread_join(first, NULL) == 0 && pthread_join(second, NULL) == 0);
}

static void *meet_and_echo(void *client)
{
	CHECK_CALL((CLIENT *)client, MEET, xdr_void, NULL, xdr_void, NULL);
	for (u_int i = 0; i < (is_slow() ? 20 : 200); i++)
		check_echo(client, i % 10 * 3000, i);
	finish_with(client);
	return NULL;
}

static void several_threads_in_svc_run(void)
{
	struct service service = start_service(dispatch, run_on_three_threads);
	CLIENT *first = link_to(service), *second = link_to(service);
	pthread_t thread = start_thread(meet_and_echo, first);

	meet_and_echo(second);
	CHECK(pthread_join(thread, NULL) == 0 && tally->runs == (is_slow() ? 40 : 400));
	CHECK(kill(service.pid, SIGTERM) == 0);
	await_success(service.pid);
}

static void cancel(pthread_t thread)
{
	void *result;

	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
	CHECK(result == PTHREAD_CANCELED);
}

/* Each time that the test asks, cancels the thread that serves and starts another. */
static void run_and_cancel(void)
{
	for (;;) {
		pthread_t thread = start_thread(run_service, NULL);

		EVENTUALLY(tally->flag);
		cancel(thread);
		tally->flag = 0;
	}
}

static void cancelled_in_svc_run(void)
{
	struct service service = start_service(dispatch, run_and_cancel);
	CLIENT *client = link_to(service);

	for (int busy = 0; busy < 2; busy++) {
		tally->flag = 1;
		EVENTUALLY(busy ? ping(client) : (void)0, !tally->flag);
		check_echo(client, LONG, busy);
	}
	finish_with(client);
	stop_service(service);
}

static _Atomic int cleanups;

static void count_cleanup(void *unused)
{
	(void)unused;
	cleanups++;
}

static void *create_for_ever(void *unused)
{
	pthread_cleanup_push(count_cleanup, NULL);
	for (;;) {
		CLIENT *client = clnt_create(getenv("TEST_HOST"), TEST_PROGRAM, TEST_VERSION, "tcp");

		CHECK(client != NULL);
		clnt_destroy(client);
		tally->flag++;
	}
	pthread_cleanup_pop(0);
	return unused;
}

static void cancelled_in_clnt_create(void)
{
	struct service service = start_service(dispatch, svc_run);

	CHECK(pmap_set(TEST_PROGRAM, TEST_VERSION, IPPROTO_TCP, ntohs(service.address.sin_port)));
	for (int round = 1; round <= 3; round++) {
		tally->flag = 0;
		pthread_t thread = start_thread(create_for_ever, NULL);
		EVENTUALLY(tally->flag);
		cancel(thread);
		CHECK(cleanups == round);
	}
	finish_with(upgraded(clnt_create(getenv("TEST_HOST"), TEST_PROGRAM, TEST_VERSION, "tcp")));
	CHECK(pmap_unset(TEST_PROGRAM, TEST_VERSION));
	stop_service(service);
}

static void *get_later(void *client)
{
	check_get_by(client, GET_LATER, LONG);
	return NULL;
}

static void cancelled_in_clnt_call(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);
	pthread_t thread = start_thread(get_later, client);

	EVENTUALLY(tally->counted);
	cancel(thread);
	tally->flag = 1;
	check_echo(client, LONG, 1);
	finish_with(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(unregistering_in_the_middle_of_a_handler), CASE(exit_in_a_signal_handler),
			 CASE(svc_exit_in_a_signal_handler), CASE(signals_do_not_fail_calls),
			 CASE(dead_server_raises_no_sigpipe), CASE(dead_client_raises_no_sigpipe),
			 CASE(several_threads_in_svc_run), CASE(cancelled_in_svc_run),
			 CASE(cancelled_in_clnt_create), CASE(cancelled_in_clnt_call),
			 SERIAL_CASE(exit_in_the_middle_of_a_poll));
}
