/* A call waits only for what is ahead of it, and that wait does not count towards its timeout. */
#include "../support/callers.h"
#include "../support/waiting.h"

/* In microseconds. */
#define NAP (is_slow() ? 300000u : 100000u)
#define NAPS(count) ((struct timeval){ (count) * NAP / 1000000, (count) * NAP % 1000000 })

static void deferred_call_does_not_start_the_others_timeouts(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct echo *deferred = submit_echo(client, HOLD, SHORT);
	rdmarpc_call *calls[8];
	u_int nap = NAP, places[8];

	for (int i = 0; i < 8; i++)
		calls[i] = SUBMIT_WITHIN(NAPS(5), client, GATED, xdr_u_int, &nap, xdr_u_int, &places[i]);
	for (int i = 0; i < 8; i++)
		CHECK(rdmarpc_wait(calls[i]) == RPC_SUCCESS);
	CHECK(answer(0));
	finish_echo(deferred);
	finish_with(client);
	end();
}

static void late_reply_starts_the_next_timeout(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	u_int nap = 4 * NAP, place;

	CHECK(CALL_WITHIN(BRIEFLY, client, GATED, xdr_u_int, &nap, xdr_u_int, &place) == RPC_TIMEDOUT);
	CHECK(CALL_WITHIN(NAPS(7), client, GATED, xdr_u_int, &nap, xdr_u_int, &place) == RPC_SUCCESS && place == 1);
	finish_with(client);
	end();
}

static _Atomic int is_encoding;

/* On TCP the blob has left by the time of the pause. */
static bool_t xdr_blob_slowly(XDR *xdrs, struct blob *blob)
{
	bool_t encoded = xdr_blob(xdrs, blob);

	is_encoding = 1;
	usleep(8 * NAP);
	return encoded;
}

static void *echo_slowly(void *client)
{
	struct echo *echo = new_echo(client, ECHO, 6 * LONG);
	struct blob sent = new_blob(echo->len, echo->seed);

	check_outcome(echo, CALL_WITHIN(GENEROUS, echo->client, ECHO, xdr_blob_slowly, &sent, xdr_blob, &echo->result));
	free(sent.bytes);
	return NULL;
}

static void slow_encoder_times_no_other_call_out(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = overlapping(link_to(service));
	struct threads threads = { 0 };
	struct echo *echo = new_echo(client, ECHO, SHORT);

	add_threads(&threads, 1, echo_slowly, client);
	EVENTUALLY(is_encoding);
	check_outcome(echo, call_echo(echo, NAPS(4)));
	join_threads(&threads);
	finish_with(client);
	end();
}

static pthread_barrier_t senders_ready;
static _Atomic int senders_done;

/* Goes on until every thread has made its share. TCP's buffers would take too many to wait for. */
static void *send_one_way(void *client)
{
	u_int nap = 1000;

	pthread_barrier_wait(&senders_ready);
	for (int sent = 1; senders_done < 16; sent++) {
		CHECK(CALL_WITHIN(at_once, (CLIENT *)client, GATED, xdr_u_int, &nap, xdr_void, NULL) == RPC_TIMEDOUT);
		senders_done += sent == 10;
		if (sent > 10 && runs_on("tcp"))
			break;
		CHECK(sent < 200 || getenv("TEST_VALGRIND"));
	}
	return NULL;
}

static void one_way_calls_of_threads_take_turns(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct threads threads = { 0 };

	CHECK(pthread_barrier_init(&senders_ready, NULL, 16) == 0);
	add_threads(&threads, 16, send_one_way, client);
	join_threads(&threads);
	ping(client);
	finish_with(client);
	end();
}

enum { REPLY_THEN_WORK = FIRST_OWN_PROCEDURE, SERVE_OTHERS };

static void serve_until_the_gate_opens(void)
{
	while (server->gate_is_shut) {
		int count = svc_max_pollfd;
		struct pollfd fds[count];

		memcpy(fds, svc_pollfd, sizeof fds);
		int ready = poll(fds, count, 10);
		if (ready > 0)
			svc_getreq_poll(fds, ready);
	}
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct held_call call = { .xprt = xprt, .is_read = 1 };

	if (request->rq_proc < FIRST_OWN_PROCEDURE) {
		waiting_dispatch(request, xprt);
		return;
	}
	CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &call.blob));
	server->gated++;
	if (request->rq_proc == SERVE_OTHERS)
		serve_until_the_gate_opens();
	else
		EVENTUALLY(tally->flag);
	CHECK(answer_call(&call));
	server->silent++;
	EVENTUALLY(!server->gate_is_shut);
}

/* The client reads nothing for a while, and the handler goes on until it has all. */
static void long_reply_does_not_wait_for_its_handler(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = link_to(service);
	/* This teaches a link the size of the reply. */
	tally->flag = 1;
	check_echo_by(client, REPLY_THEN_WORK, VAST);
	ping(client);
	EVENTUALLY(server->silent == 1);
	tally->flag = 0;
	server->gate_is_shut = 1;
	struct echo *echo = submit_echo(client, REPLY_THEN_WORK, VAST);

	EVENTUALLY(is_pending(echo) && server->gated == 2);
	tally->flag = 1;
	usleep(5 * NAP);
	CHECK(workers || status_field(service.pid, "Threads:") == 1);
	finish_echo(echo);
	server->gate_is_shut = 0;
	finish_with(client);
	end();
}

static void datagram_handler_serves_others_in_its_own_loop(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *first = udp_client_of(service), *second = udp_client_of(service);
	server->gate_is_shut = 1;
	struct echo *outer = start_echo(first, SERVE_OTHERS, SHORT);

	EVENTUALLY(server->gated == 1);
	check_echo_by(second, ECHO, SHORT);
	server->gate_is_shut = 0;
	finish_echo(outer);
	clnt_destroy(first);
	clnt_destroy(second);
	end();
}

int main(void)
{
	return RUN_CASES(SERIAL_CASE(deferred_call_does_not_start_the_others_timeouts),
			 SERIAL_CASE(late_reply_starts_the_next_timeout), SERIAL_CASE(slow_encoder_times_no_other_call_out),
			 WORKER_CASE(one_way_calls_of_threads_take_turns), CASE(long_reply_does_not_wait_for_its_handler),
			 SERIAL_CASE(datagram_handler_serves_others_in_its_own_loop));
}
