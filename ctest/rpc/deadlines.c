/* rdmarpc_clnt_deadline and RDMARPC_CLSET_QUEUE_LIMIT, and that rdmarpc_submit never waits.
 * The server is stopped meanwhile, so a call that waited for it would never return. */
#include "../support/callers.h"

static struct service service;

static CLIENT *begin(void)
{
	service = start_service(standard_dispatch, svc_run);
	return link_to(service);
}

/* Calls that have been given up may have cost it its link. */
static void end(CLIENT *client)
{
	resume(service);
	check_echo_by(client, ECHO, LONG);
	clnt_destroy(client);
	stop_service(service);
}

static double set_deadline(CLIENT *client, double seconds)
{
	struct timespec at;

	CHECK(clock_gettime(CLOCK_MONOTONIC, &at) == 0);
	double time = at.tv_sec + at.tv_nsec / 1e9 + seconds;

	at = (struct timespec){ time, (time - (time_t)time) * 1e9 };
	CHECK(rdmarpc_clnt_deadline(client, &at) == 0);
	return time;
}

static void check_deadline(CLIENT *client, u_int len)
{
	struct echo *echo = new_echo(client, ECHO, len);
	double deadline = set_deadline(client, 0.02);

	CHECK(call_echo(echo, patient) == RPC_TIMEDOUT && seconds_now() > deadline - 0.001);
	free(echo);
}

static void earlier_answers_do_not_extend_it(void)
{
	enum { NAPS = 1000 };
	static rdmarpc_call *naps[NAPS];
	CLIENT *client = begin();

	for (int i = 0; i < NAPS; i++)
		naps[i] = SUBMIT(client, NAP, xdr_u_int, &(u_int){ 20000 }, xdr_void, NULL);
	/* A timeout of that length would start again at each of their answers. */
	set_deadline(client, 0.1);
	CHECK(CALL_WITHIN(patient, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT && tally->runs < NAPS);
	for (int i = 0; i < NAPS; i++)
		rdmarpc_cancel(naps[i]);
	CHECK(kill(service.pid, SIGKILL) == 0 && waitpid(service.pid, NULL, 0) == service.pid);
	clnt_destroy(client);
}

static void it_holds_for_one_call_of_one_handle(void)
{
	CLIENT *client = begin(), *other = udp_client_of(service);

	set_deadline(client, -1);
	set_deadline(other, 60);
	ping(other);
	CHECK(CALL_WITHIN(patient, client, NAP, xdr_u_int, &(u_int){ 0 }, xdr_void, NULL) == RPC_TIMEDOUT);
	ping(client);
	CHECK(tally->runs == 0);
	set_deadline(client, -1);
	CHECK(!rdmarpc_submit(client, NULLPROC, XDRPROC(xdr_void), NULL, XDRPROC(xdr_void), NULL, patient));
	set_deadline(client, -1);
	CHECK(rdmarpc_clnt_deadline(client, NULL) == 0);
	ping(client);
	CHECK(rdmarpc_clnt_deadline(client, &(struct timespec){ 1, 1000000000 }) == -1 && errno == EINVAL);
	/* It takes the place of a shorter timeout too. */
	set_deadline(client, 60);
	CHECK(CALL_WITHIN(BRIEFLY, client, NAP, xdr_u_int, &(u_int){ 50000 }, xdr_void, NULL) == RPC_SUCCESS);
	suspend(service);
	check_deadline(other, SHORT);
	set_deadline(client, 0.05);
	rdmarpc_call *call = rdmarpc_submit(client, NULLPROC, XDRPROC(xdr_void), NULL, XDRPROC(xdr_void), NULL, patient);

	CHECK(!call || rdmarpc_wait(call) == RPC_TIMEDOUT);
	clnt_destroy(other);
	end(client);
}

static bool_t xdr_noting_turn(XDR *xdrs, void *unused)
{
	(void)xdrs, (void)unused;
	tally->flag = 1;
	return TRUE;
}

static void *ping_with_turn(void *client)
{
	CHECK_CALL((CLIENT *)client, NULLPROC, xdr_noting_turn, NULL, xdr_void, NULL);
	return NULL;
}

static void it_ends_every_wait(void)
{
	CLIENT *client = begin(), *young = connect_to(service);
	struct threads threads = { 0 };

	suspend(service);
	/* For the transport that is named. */
	check_deadline(young, SHORT);
	/* For the turn. */
	add_threads(&threads, 1, ping_with_turn, client);
	EVENTUALLY(tally->flag);
	check_deadline(client, SHORT);
	resume(service);
	join_threads(&threads);
	/* For room on the link, and in the socket. */
	suspend(service);
	for (int i = 0; i < 3; i++)
		check_deadline(client, VAST);
	clnt_destroy(young);
	end(client);
}

static void check_queue_limit(CLIENT *client)
{
	enum { LIMIT = 70 };
	struct echo *echoes[LIMIT];

	CHECK(clnt_control(client, RDMARPC_CLSET_QUEUE_LIMIT, &(u_int){ LIMIT }));
	suspend(service);
	for (int i = 0; i < LIMIT; i++)
		echoes[i] = submit_echo(client, ECHO, SHORT);
	for (int round = 0; round < 2; round++) {
		CHECK(!rdmarpc_submit(client, NULLPROC, XDRPROC(xdr_void), NULL, XDRPROC(xdr_void), NULL, patient));
		CHECK(errno_of(client) == EAGAIN);
		cancel_echo(echoes[LIMIT - 1]);
		echoes[LIMIT - 1] = submit_echo(client, ECHO, SHORT);
	}
	resume(service);
	ping(client);
	for (int i = 0; i < LIMIT; i++) {
		finish_echo(echoes[i]);
		finish_echo(submit_echo(client, ECHO, SHORT));
	}
}

static void a_full_queue_refuses(void)
{
	CLIENT *client = begin(), *datagrams = udp_client_of(service);

	check_queue_limit(client);
	check_queue_limit(datagrams);
	clnt_destroy(datagrams);
	end(client);
}

static void *send_one_way(void *client)
{
	struct blob blob = new_blob(VAST, 1);

	tally->flag = 1;
	CHECK(CALL_WITHIN(at_once, (CLIENT *)client, NULLPROC, xdr_blob, &blob, xdr_void, NULL) == RPC_TIMEDOUT);
	free(blob.bytes);
	return NULL;
}

/* The handle has made no call yet, and another thread waits for the server. */
static void submit_waits_for_nothing(void)
{
	service = start_service(standard_dispatch, svc_run);
	suspend(service);
	CLIENT *client = connect_to(service);
	struct threads threads = { 0 };
	struct echo *echoes[3];
	int count = 0;

	add_threads(&threads, !runs_on("rsocket"), send_one_way, client);
	EVENTUALLY(tally->flag || runs_on("rsocket"));
	usleep(50000);
	FOR_EACH_SIZE(len)
		CHECK(is_pending(echoes[count++] = submit_echo(client, ECHO, len)));
	resume(service);
	while (count > 0)
		finish_echo(echoes[--count]);
	join_threads(&threads);
	CHECK(!getenv("RDMARPC_TRANSPORT") || runs_on(rdmarpc_clnt_transport(client)));
	end(client);
}

static void serve_tcp_only(int listener)
{
	CHECK(setenv("RDMARPC_TRANSPORT", "tcp", 1) == 0);
	offer(listener, standard_dispatch);
	svc_run();
}

static void a_call_that_waits_for_a_named_transport_takes_no_other(void)
{
	service = start_own(serve_tcp_only);
	suspend(service);
	CLIENT *client = connect_to(service);
	struct echo *echo = submit_echo(client, ECHO, LONG);

	resume(service);
	if (!getenv("RDMARPC_TRANSPORT") || runs_on("tcp")) {
		finish_echo(echo);
	} else {
		CHECK(rdmarpc_wait(echo->call) == RPC_CANTSEND && errno_of(client) == EPROTONOSUPPORT && tally->runs == 0);
		free(echo);
	}
	clnt_destroy(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(SERIAL_CASE(earlier_answers_do_not_extend_it), CASE(it_holds_for_one_call_of_one_handle),
			 CASE(it_ends_every_wait), CASE(a_full_queue_refuses), CASE(submit_waits_for_nothing),
			 SERIAL_CASE(a_call_that_waits_for_a_named_transport_takes_no_other));
}
