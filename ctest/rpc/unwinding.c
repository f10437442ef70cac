/* A handler may be left by a C++ exception or by pthread_exit, and serving can go on. */
#include "../support/callers.h"

#include <poll.h>

enum { LEAVE = FIRST_FREE_PROCEDURE, REPLY_AND_LEAVE };
enum { ROUNDS = 20, NUMBER = 42 };

void throw_number(int number);
int catch_number(void (*body)(void));

static void (*loop)(void), (*leave)(void);

static void leaving_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == REPLY_AND_LEAVE)
		svcerr_systemerr(xprt);
	else if (request->rq_proc != LEAVE)
		return standard_dispatch(request, xprt);
	leave();
}

/* The server counts each time that a handler has been left as expected. */
static void check_with(void (*outer_loop)(void))
{
	struct service service = start_service(leaving_dispatch, outer_loop);
	CLIENT *clients[] = { link_to(service), udp_client_of(service) };

	for (u_int round = 0; round < 2 * ROUNDS; round++) {
		CLIENT *client = clients[round % 2];

		CHECK(CALL_WITHIN(patient, client, REPLY_AND_LEAVE, xdr_void, NULL, xdr_void, NULL) == RPC_SYSTEMERROR);
		CHECK(CALL_WITHIN(at_once, client, LEAVE, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
		check_echo(client, SHORT, round);
	}
	EVENTUALLY(tally->counted == 4 * ROUNDS);
	clnt_destroy(clients[1]);
	finish_with(clients[0]);
	stop_service(service);
}

static void check_in_both_loops(void (*outer_loop)(void))
{
	loop = svc_run;
	check_with(outer_loop);
	loop = own_loop;
	check_with(outer_loop);
}

static void throw(void)
{
	throw_number(NUMBER);
}

static void catching_loop(void)
{
	while (catch_number(loop) == NUMBER)
		tally->counted++;
}

static void exceptions_reach_the_caller_of_the_loop(void)
{
	leave = throw;
	check_in_both_loops(catching_loop);
}

static void end_thread(void)
{
	pthread_exit((void *)NUMBER);
}

static void count(void *unused)
{
	(void)unused;
	tally->counted++;
}

static void *run_loop(void *unused)
{
	pthread_cleanup_push(count, NULL);
	loop();
	pthread_cleanup_pop(0);
	return unused;
}

static void loop_on_new_threads(void)
{
	pthread_t thread;
	void *result;

	do
		CHECK(pthread_create(&thread, NULL, run_loop, NULL) == 0 && pthread_join(thread, &result) == 0);
	while (result == (void *)NUMBER);
}

static void pthread_exit_ends_the_thread_of_the_loop(void)
{
	leave = end_thread;
	check_in_both_loops(loop_on_new_threads);
}

static void clean_up_and_end_thread(void)
{
	pthread_cleanup_push(count, NULL);
	end_thread();
	pthread_cleanup_pop(0);
}

static void pthread_exit_on_a_worker_ends_only_the_handler(void)
{
	leave = clean_up_and_end_thread;
	check_with(svc_run);
}

int main(void)
{
	return RUN_CASES(SERIAL_CASE(exceptions_reach_the_caller_of_the_loop),
			 SERIAL_CASE(pthread_exit_ends_the_thread_of_the_loop),
			 WORKER_CASE(pthread_exit_on_a_worker_ends_only_the_handler));
}
