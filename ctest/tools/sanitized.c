/* A correct client and server with many threads, built with ThreadSanitizer.
 *
 *   sanitized [one-process | race-in-callers | race-in-handlers]
 *
 * The last two plant a race. Threads share nothing here but through the library, pthread_create and
 * relaxed atomics, because any other synchronisation would hide the library's lack of it. */
#include "../support/service.h"

#include <poll.h>
#include <pthread.h>
#include <rdmarpc.h>
#include <stdatomic.h>

enum { LATER = FIRST_FREE_PROCEDURE, IN_PLACE, SILENT, RACE, INCREMENT };

#define ROUNDS 24
#define LARGE 1500000u

static struct service service;
/* Only a call and its reply order the uses of this. */
static volatile long incremented;

/* Two threads meet without ordering each other, and then write the same word. */
static void planted_race(void)
{
	static _Atomic int arrived, written;
	static volatile long unguarded;
	int place = atomic_fetch_add_explicit(&arrived, 1, memory_order_relaxed);

	while (atomic_load_explicit(&arrived, memory_order_relaxed) < 2 ||
	       atomic_load_explicit(&written, memory_order_relaxed) < place)
		usleep(1000);
	unguarded++;
	atomic_fetch_add_explicit(&written, 1, memory_order_relaxed);
}

struct deferred {
	SVCXPRT *xprt;
	struct blob blob;
};

static void *answer(void *argument)
{
	struct deferred *call = argument;

	CHECK(svc_sendreply(call->xprt, XDRPROC(xdr_blob), &call->blob));
	xdr_free(XDRPROC(xdr_blob), &call->blob);
	free(call);
	return NULL;
}

static void defer(SVCXPRT *xprt)
{
	struct deferred *call = calloc(1, sizeof *call);
	pthread_t thread;

	call->xprt = xprt;
	CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &call->blob));
	CHECK(pthread_create(&thread, NULL, answer, call) == 0 && pthread_detach(thread) == 0);
}

static void echo(SVCXPRT *xprt, int in_place)
{
	struct blob blob = { 0 };

	CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &blob));
	struct blob result = in_place ? blob_in(rdma_buf_alloc(blob.len), blob.len, blob.seed) : blob;
	/* Some handlers are slow, so that calls move to other workers. */
	if (blob.seed % 8 == 0)
		usleep(3000);
	svc_sendreply(xprt, XDRPROC(xdr_blob), &result);
	if (in_place)
		rdma_buf_free(result.bytes);
	CHECK(svc_freeargs(xprt, XDRPROC(xdr_blob), &blob));
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	switch (request->rq_proc) {
	case ECHO:
	case IN_PLACE:
		echo(xprt, request->rq_proc == IN_PLACE);
		break;
	case LATER:
		defer(xprt);
		break;
	case SILENT:
		break;
	case INCREMENT:
		incremented++;
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		break;
	case RACE:
		planted_race();
		/* fall through */
	default:
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
	}
}

static u_int length_in(u_int round)
{
	return round % 12 == 5 ? LARGE : round % 3 == 2 ? 40000 : 100 + round;
}

static void check_result(CLIENT *client, struct blob *result, u_int len, u_int seed)
{
	CHECK(result->len == len && result->seed == seed && is_intact(result));
	CHECK(clnt_freeres(client, XDRPROC(xdr_blob), result));
}

static void call(CLIENT *client, rpcproc_t procedure, u_int len, u_int seed)
{
	struct blob sent = blob_in(procedure == IN_PLACE ? rdma_buf_alloc(len) : malloc(len), len, seed), result = { 0 };

	CHECK_CALL(client, procedure, xdr_blob, &sent, xdr_blob, &result);
	check_result(client, &result, len, seed);
	(procedure == IN_PLACE ? rdma_buf_free : free)(sent.bytes);
}

static rpcproc_t procedure_in(u_int round)
{
	return (rpcproc_t[]){ ECHO, LATER, IN_PLACE, ECHO, LATER }[round % 5];
}

static void *call_in_every_way(void *client)
{
	for (u_int round = 0; round < ROUNDS; round++)
		call(client, procedure_in(round), length_in(round), round);
	return NULL;
}

static void *call_by_datagram(void *client)
{
	for (u_int round = 0; round < ROUNDS; round++)
		call(client, procedure_in(round), 100 + 100 * round, round);
	return NULL;
}

static rdmarpc_call *submit(CLIENT *client, rpcproc_t procedure, u_int round, struct blob *result)
{
	struct blob sent = new_blob(length_in(round), round);
	rdmarpc_call *call =
		rdmarpc_submit(client, procedure, XDRPROC(xdr_blob), &sent, XDRPROC(xdr_blob), result, patient);

	CHECK(call != NULL);
	free(sent.bytes);
	return call;
}

static void *wait_for(void *call)
{
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS);
	return NULL;
}

static void poll_for(CLIENT *client, rdmarpc_call *call)
{
	enum clnt_stat status;

	/* Another thread's loop may take the event, so this one looks again by itself. */
	while ((status = rdmarpc_poll(call)) == RPC_INPROGRESS)
		poll(&(struct pollfd){ rdmarpc_clnt_fd(client), POLLIN, 0 }, 1, 10);
	CHECK(status == RPC_SUCCESS);
}

static void *call_asynchronously(void *client)
{
	struct blob results[ROUNDS] = { 0 };
	rdmarpc_call *calls[ROUNDS];
	pthread_t thread;

	for (u_int round = 0; round < ROUNDS; round++)
		calls[round] = submit(client, procedure_in(round), round, &results[round]);
	for (u_int round = 0; round < ROUNDS; round++) {
		if (round % 4 == 0)
			CHECK(pthread_create(&thread, NULL, wait_for, calls[round]) == 0 && pthread_join(thread, NULL) == 0);
		else if (round % 4 == 1)
			poll_for(client, calls[round]);
		else
			wait_for(calls[round]);
		check_result(client, &results[round], length_in(round), round);
	}
	return NULL;
}

static void *abandon_calls(void *argument)
{
	CLIENT *client = argument;
	struct blob unused = { 0 };

	for (u_int round = 0; round < ROUNDS / 2; round++) {
		rdmarpc_cancel(submit(client, ECHO, round, &unused));
		CHECK(CALL_WITHIN(((struct timeval){ 0, 0 }), client, SILENT, xdr_void, NULL, NULL, NULL) == RPC_SUCCESS);
		/* A synchronous call that timed out for want of a credit would end the link. */
		CHECK(rdmarpc_wait(rdmarpc_submit(client, SILENT, XDRPROC(xdr_void), NULL, XDRPROC(xdr_void), NULL,
						  (struct timeval){ 0, 1000 })) == RPC_TIMEDOUT);
	}
	return NULL;
}

static void check_transport(CLIENT *client)
{
	CHECK(runs_on(rdmarpc_clnt_transport(client)) && rdmarpc_counter("failovers") == 0);
}

/* Some connections close with a call under way. */
static void *come_and_go(void *nothing)
{
	struct blob unused = { 0 };

	for (u_int round = 0; round < ROUNDS / 2; round++) {
		CLIENT *client = connect_to(service);

		call(client, procedure_in(round), length_in(round), round);
		check_transport(client);
		if (round % 2)
			rdmarpc_cancel(submit(client, ECHO, 8, &unused));
		clnt_destroy(client);
	}
	return nothing;
}

static void *race_in_callers(void *client)
{
	ping(client);
	planted_race();
	return NULL;
}

static void *race_in_handlers(void *nothing)
{
	CLIENT *client = connect_to(service);

	CHECK_CALL(client, RACE, xdr_void, NULL, xdr_void, NULL);
	clnt_destroy(client);
	return nothing;
}

static void *share_with_handlers(void *argument)
{
	CLIENT *client = argument;

	for (u_int round = 0; round < ROUNDS; round++) {
		incremented = round;
		CHECK_CALL(client, INCREMENT, xdr_void, NULL, xdr_void, NULL);
		CHECK(incremented == round + 1);
	}
	return NULL;
}

static void *serve(void *nothing)
{
	svc_run();
	return nothing;
}

static pthread_t serve_in_thread(void)
{
	struct sockaddr *address = (struct sockaddr *)&service.address;
	socklen_t len = sizeof service.address;
	int tcp = socket(AF_INET, SOCK_STREAM, 0), udp = socket(AF_INET, SOCK_DGRAM, 0);
	pthread_t thread;

	service.address.sin_family = AF_INET;
	CHECK(getenv("TEST_HOST") && inet_aton(getenv("TEST_HOST"), &service.address.sin_addr));
	CHECK(bind(tcp, address, len) == 0 && getsockname(tcp, address, &len) == 0);
	CHECK(listen(tcp, 64) == 0 && bind(udp, address, len) == 0);
	CHECK(svc_reg(svc_vc_create(tcp, 0, 0), TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
	CHECK(svc_reg(svc_dg_create(udp, 0, 0), TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
	CHECK(pthread_create(&thread, NULL, serve, NULL) == 0);
	return thread;
}

static pthread_t threads[32];
static int thread_count;

static void start(int count, void *(*work)(void *), CLIENT *client)
{
	while (count-- > 0)
		CHECK(pthread_create(&threads[thread_count++], NULL, work, client) == 0);
}

static void join_all(void)
{
	while (thread_count > 0)
		CHECK(pthread_join(threads[--thread_count], NULL) == 0);
}

int main(int argc, char **argv)
{
	int one_process = argc > 1 && !strcmp(argv[1], "one-process");
	pthread_t server;

	if (one_process)
		server = serve_in_thread();
	else
		service = start_service(dispatch, svc_run);
	CLIENT *plain = connect_to(service), *mixed = connect_to(service), *udp = udp_client_of(service);

	if (one_process) {
		start(1, share_with_handlers, plain);
		join_all();
	} else if (argc > 1) {
		int in_callers = !strcmp(argv[1], "race-in-callers");

		CHECK(in_callers || !strcmp(argv[1], "race-in-handlers"));
		start(2, in_callers ? race_in_callers : race_in_handlers, plain);
		join_all();
	}
	CHECK(rdmarpc_clnt_lend(mixed, 1) == 0);
	start(3, call_in_every_way, plain);
	start(2, call_in_every_way, mixed);
	start(2, call_asynchronously, mixed);
	start(1, abandon_calls, mixed);
	start(3, call_by_datagram, udp);
	start(2, come_and_go, NULL);
	join_all();
	check_transport(plain);
	check_transport(mixed);
	clnt_destroy(plain);
	clnt_destroy(mixed);
	clnt_destroy(udp);
	if (one_process) {
		svc_exit();
		CHECK(pthread_join(server, NULL) == 0);
	} else {
		stop_service(service);
	}
	return 0;
}
