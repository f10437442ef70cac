/* What a program keeps beyond a handler's return or a fork still works: handles, arguments, sockets. */
#include "../support/callers.h"
#include "../support/waiting.h"

enum {
	KEEP = FIRST_OWN_PROCEDURE, /* notes its own handle, and replies */
	UNREGISTER_KEPT,
	REGISTER_KEPT,
	DESTROY_KEPT,
	REPLACE_BUFFERS, /* u_int: whether to reply. Frees and replaces its handle's netid and caller's address */
	READ_IN_THREAD, /* blob; no reply. The handler returns while a thread is decoding it */
	READ_IN_CHILD,	/* likewise, before a child has begun to */
};

enum { ONE_WAY_CALLS = 4, ONE_WAY_LEN = 20000 };

static bool_t xdr_gated_blob(XDR *xdrs, struct blob *blob)
{
	server->gated++;
	EVENTUALLY(!server->gate_is_shut);
	return xdr_blob(xdrs, blob);
}

/* Each call's seed is a bit of its own. */
static void *read_and_tally(void *xprt)
{
	struct blob blob = { 0 };

	if (svc_getargs((SVCXPRT *)xprt, XDRPROC(xdr_gated_blob), &blob) && is_intact(&blob))
		tally->flag |= blob.seed;
	free(blob.bytes);
	tally->counted++;
	return NULL;
}

static void read_in_thread(SVCXPRT *xprt)
{
	unsigned before = server->gated;

	detach(read_and_tally, xprt);
	EVENTUALLY(server->gated > before);
}

static void read_in_child(SVCXPRT *xprt)
{
	signal(SIGCHLD, SIG_IGN);
	if (spawn() == 0) {
		/* What the other threads had is out of any child's reach. */
		VALGRIND_CLO_CHANGE("--leak-check=no");
		read_and_tally(xprt);
		_exit(0);
	}
}

/* With workers, also checks that none of the last 32 such calls has had the same handle. */
static u_int replace_buffers(SVCXPRT *xprt)
{
	static SVCXPRT *_Atomic recent[32];
	static _Atomic unsigned count;
	void *address = malloc(xprt->xp_rtaddr.maxlen);
	char *netid = strdup(xprt->xp_netid);
	u_int replies = 0;

	CHECK(!strcmp(netid, "tcp") && ((struct sockaddr *)xprt->xp_rtaddr.buf)->sa_family == AF_INET);
	memcpy(address, xprt->xp_rtaddr.buf, xprt->xp_rtaddr.len);
	free(xprt->xp_rtaddr.buf);
	free(xprt->xp_netid);
	xprt->xp_rtaddr.buf = address;
	xprt->xp_netid = netid;
	for (unsigned i = 0; i < 32 && workers; i++)
		CHECK(recent[i] != xprt);
	recent[count++ % 32] = xprt;
	CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &replies));
	tally->counted++;
	return replies;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static SVCXPRT *_Atomic kept;

	switch (request->rq_proc) {
	case KEEP:
		kept = xprt;
		break;
	case UNREGISTER_KEPT:
		xprt_unregister(kept);
		break;
	case REGISTER_KEPT:
		xprt_register(kept);
		break;
	case DESTROY_KEPT:
		svc_destroy(kept);
		break;
	case REPLACE_BUFFERS:
		if (!replace_buffers(xprt))
			return;
		break;
	case READ_IN_THREAD:
	case READ_IN_CHILD:
		(request->rq_proc == READ_IN_THREAD ? read_in_thread : read_in_child)(xprt);
		server->silent++;
		return;
	default:
		waiting_dispatch(request, xprt);
		return;
	}
	svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
}

static void ask(CLIENT *client, rpcproc_t procedure)
{
	CHECK_CALL(client, procedure, xdr_void, NULL, xdr_void, NULL);
}

/* The unanswered call gives the next a handle of its own even without workers. */
static CLIENT *client_with_kept_handle(void)
{
	CLIENT *client = link_to(service);

	let_time_out(client, SILENT, SHORT);
	ask(client, KEEP);
	ping(client);
	return client;
}

/* There are more calls than a connection has addresses for handles, and some are left unanswered. */
static void handlers_may_replace_the_buffers_of_their_handles(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (unsigned i = 0; i < 9000; i++) {
		u_int replies = i % 500 > 2;

		if (replies)
			CHECK_CALL(client, REPLACE_BUFFERS, xdr_u_int, &replies, xdr_void, NULL);
		else
			CHECK(CALL_WITHIN((struct timeval){ 0 }, client, REPLACE_BUFFERS, xdr_u_int, &replies, xdr_void,
					  NULL) == RPC_TIMEDOUT);
		EVENTUALLY(tally->counted == i + 1);
	}
	clnt_destroy(client);
	end();
}

static void an_answered_handle_destroys_its_connection(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = client_with_kept_handle();

	ask(control, DESTROY_KEPT);
	enum clnt_stat status = CALL_WITHIN(patient, client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	CHECK(status == RPC_CANTRECV || status == RPC_CANTSEND);
	clnt_destroy(client);
	end();
}

static void an_answered_handle_unregisters_and_registers(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = client_with_kept_handle();

	ask(control, UNREGISTER_KEPT);
	struct echo *echo = start_echo(client, ECHO, SHORT);
	usleep(100000);
	CHECK(tally->runs == 0);
	ask(control, REGISTER_KEPT);
	finish_echo(echo);
	finish_with(client);
	end();
}

/* The calls in between would take the memory of an earlier one, if the server had let it go. */
static void read_one_way_calls_late(rpcproc_t procedure)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = link_to(service);

	server->gate_is_shut = 1;
	for (u_int index = 0; index < ONE_WAY_CALLS; index++) {
		struct blob blob = new_blob(ONE_WAY_LEN, 1 << index);

		clnt_call(client, procedure, XDRPROC(xdr_blob), &blob, NULL, NULL, at_once);
		free(blob.bytes);
		ping(client);
		EVENTUALLY(server->silent > index);
		ping(client);
		check_put(client, ONE_WAY_LEN);
	}
	server->gate_is_shut = 0;
	EVENTUALLY(tally->counted == ONE_WAY_CALLS);
	CHECK(tally->flag == (1 << ONE_WAY_CALLS) - 1);
	finish_with(client);
	end();
}

static void a_thread_decodes_while_the_handler_returns(void)
{
	read_one_way_calls_late(READ_IN_THREAD);
}

static void a_child_decodes_after_the_handler_returns(void)
{
	read_one_way_calls_late(READ_IN_CHILD);
}

/* Serves until the test raises the flag, and leaves the rest to a child. */
static void serve_then_fork(void)
{
	while (!tally->flag) {
		fd_set ready = svc_fdset;

		if (select(FD_SETSIZE, &ready, NULL, NULL, &(struct timeval){ 0, 10000 }) > 0)
			svc_getreqset(&ready);
	}
	if (spawn() == 0) {
		VALGRIND_CLO_CHANGE("--leak-check=no");
		for (int fd = 0; fd <= svc_maxfd; fd++) {
			int type = 0;

			if (FD_ISSET(fd, &svc_fdset))
				getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof type });
			tally->counted += type == SOCK_DGRAM;
		}
		tally->flag = 2;
		_exit(0);
	}
	for (;;)
		pause();
}

static void a_child_finds_the_sockets_that_workers_had(void)
{
	service = start_service(standard_dispatch, serve_then_fork);
	CLIENT *client = udp_client_of(service);

	ping(client);
	tally->flag = 1;
	EVENTUALLY(tally->flag == 2);
	CHECK(tally->counted == 1);
	clnt_destroy(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(an_answered_handle_destroys_its_connection),
			 CASE(an_answered_handle_unregisters_and_registers),
			 CASE(handlers_may_replace_the_buffers_of_their_handles),
			 CASE(a_thread_decodes_while_the_handler_returns),
			 CASE(a_child_decodes_after_the_handler_returns),
			 WORKER_CASE(a_child_finds_the_sockets_that_workers_had));
}
