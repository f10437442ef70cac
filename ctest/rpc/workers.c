/* Worker threads, and client handles that threads share. */
#include "../support/service.h"

#include <poll.h>
#include <pthread.h>
#include <rdmarpc.h>

#define CREW 8

enum { MEET = FIRST_FREE_PROCEDURE, IS_ALONE_ON_MAIN_THREAD };

static pthread_barrier_t meeting;
static SVCXPRT *_Atomic present[CREW];

/* MEET returns only when CREW calls are in their handlers at once, each with its own transport. */
static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static _Atomic int inside;
	u_int index;
	bool_t alone;

	if (request->rq_proc == MEET) {
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &index) && index < CREW);
		CHECK(svc_getrpccaller(xprt)->len == sizeof(struct sockaddr_in) && xprt->xp_netid);
		present[index] = xprt;
		pthread_barrier_wait(&meeting);
		for (u_int other = 0; other < CREW; other++)
			CHECK(other == index || present[other] != xprt);
		pthread_barrier_wait(&meeting);
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &index);
	} else if (request->rq_proc == IS_ALONE_ON_MAIN_THREAD) {
		alone = inside++ == 0 && gettid() == getpid();
		usleep(1000);
		inside--;
		svc_sendreply(xprt, XDRPROC(xdr_bool), &alone);
	} else {
		standard_dispatch(request, xprt);
	}
}

static void own_loop_with_workers(void)
{
	int count = CREW, bad = -1;

	CHECK(rpc_control(RDMARPC_SVC_THREADS_SET, &count) && !rpc_control(RDMARPC_SVC_THREADS_SET, &bad));
	CHECK(rpc_control(RDMARPC_SVC_THREADS_GET, &bad) && bad == CREW);
	for (;;) {
		struct pollfd fds[64];

		CHECK(svc_max_pollfd <= 64);
		memcpy(fds, svc_pollfd, svc_max_pollfd * sizeof *fds);
		svc_getreq_poll(fds, poll(fds, svc_max_pollfd, -1));
	}
}

struct caller {
	pthread_t thread;
	CLIENT *client;
	u_int index, longest;
};

static void *meet_and_echo(void *argument)
{
	struct caller *caller = argument;
	u_int answer = CREW;

	CHECK_CALL(caller->client, MEET, xdr_u_int, &caller->index, xdr_u_int, &answer);
	CHECK(answer == caller->index);
	for (u_int round = 0; round < 12; round++)
		check_echo(caller->client, caller->longest >> (round + caller->index) % 12, caller->index);
	return NULL;
}

static void *expect_turns(void *argument)
{
	struct caller *caller = argument;
	bool_t alone = FALSE;

	CHECK_CALL(caller->client, IS_ALONE_ON_MAIN_THREAD, xdr_void, NULL, xdr_bool, &alone);
	CHECK(alone);
	check_echo(caller->client, caller->longest, caller->index);
	return NULL;
}

/* Runs CREW threads on `shared`, or if that is NULL, each on a connection of its own. */
static void run_callers(struct service service, CLIENT *shared, u_int longest, void *(*work)(void *))
{
	struct caller callers[CREW];

	/* The server tells of its workers at a handle's second call. */
	if (shared)
		ping(shared);
	for (u_int index = 0; index < CREW; index++) {
		callers[index] = (struct caller){ 0, shared ? shared : connect_to(service), index, longest };
		CHECK(pthread_create(&callers[index].thread, NULL, work, &callers[index]) == 0);
	}
	for (u_int index = 0; index < CREW; index++) {
		CHECK(pthread_join(callers[index].thread, NULL) == 0);
		if (!shared)
			clnt_destroy(callers[index].client);
	}
	if (shared)
		clnt_destroy(shared);
}

/* An old librdmacm allows a server only a few. */
static void *ping_or_be_refused(void *argument)
{
	CLIENT *client = ((struct caller *)argument)->client;

	CHECK(CALL_WITHIN(patient, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) == RPC_SUCCESS ||
	      strstr(clnt_sperror(client, ""), "rsockets at once"));
	return NULL;
}

static void check_workers(struct service service)
{
	int rsockets = runs_on("rsocket");

	tally->runs = 0;
	run_callers(service, connect_to(service), 300001, meet_and_echo);
	run_callers(service, NULL, 300001, rsockets ? ping_or_be_refused : meet_and_echo);
	run_callers(service, udp_client_of(service), 2001, meet_and_echo);
	CHECK(tally->runs == (3u - rsockets) * CREW * 12 && rdmarpc_counter("failovers") == 0);
	stop_service(service);
}

int main(void)
{
	struct service service;

	CHECK(pthread_barrier_init(&meeting, NULL, CREW) == 0);
	/* Settings are read on first use, which in this process is still to come. */
	CHECK(setenv("RDMARPC_THREADS", "8", 1) == 0);
	service = start_service(dispatch, svc_run);
	CHECK(unsetenv("RDMARPC_THREADS") == 0);
	struct service own_loop = start_service(dispatch, own_loop_with_workers);
	struct service serial = start_service(dispatch, svc_run);

	check_workers(service);
	check_workers(own_loop);
	run_callers(serial, connect_to(serial), 300001, expect_turns);
	stop_service(serial);
	return 0;
}
