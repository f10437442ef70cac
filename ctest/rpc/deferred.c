/* rdmarpc_svc_defer and rdmarpc_svc_release. */
#include "../support/callers.h"
#include "../support/cut.h"

enum {
	HOLD = FIRST_FREE_PROCEDURE, /* blob -> the same, when ANSWER says so; it is decoded only then */
	ANSWER,			     /* -> how many of the held calls could be answered, last first */
	DROP,			     /* releases them unanswered */
	LATER,			     /* blob -> the same, from another thread */
	FORKED,			     /* blob -> the same, from a child */
	MISUSE,			     /* -> RPC_PROCUNAVAIL */
	MOST_HELD = 100
};

static struct {
	_Atomic unsigned held, off_link;
} *server;
static SVCXPRT *held[MOST_HELD];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct service service;

static bool_t echo_back(SVCXPRT *call)
{
	struct blob blob = { 0 };
	bool_t sent = svc_getargs(call, XDRPROC(xdr_blob), &blob) && svc_sendreply(call, XDRPROC(xdr_blob), &blob);

	CHECK(!svc_sendreply(call, XDRPROC(xdr_blob), &blob));
	xdr_free(XDRPROC(xdr_blob), &blob);
	return sent;
}

static void *echo_and_release(void *call)
{
	CHECK(echo_back(call));
	rdmarpc_svc_release(call);
	return NULL;
}

static SVCXPRT *deferred(SVCXPRT *xprt)
{
	const char *transport = rdmarpc_svc_transport(xprt);
	SVCXPRT *call = rdmarpc_svc_defer(xprt);

	CHECK(call != NULL && call != xprt && call->xp_fd == xprt->xp_fd);
	CHECK(svc_getcaller(call)->sin6_port == svc_getcaller(xprt)->sin6_port);
	server->off_link += strcmp(transport, rdmarpc_svc_transport(call)) != 0;
	return call;
}

static u_int end_held(int answers)
{
	u_int sent = 0;

	pthread_mutex_lock(&lock);
	while (server->held > 0) {
		SVCXPRT *call = held[--server->held];

		sent += answers && echo_back(call);
		rdmarpc_svc_release(call);
	}
	pthread_mutex_unlock(&lock);
	return sent;
}

static void *defer_elsewhere(void *xprt)
{
	CHECK(rdmarpc_svc_defer(xprt) == NULL && errno == EINVAL);
	return NULL;
}

static void misuse(SVCXPRT *xprt)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, defer_elsewhere, xprt) == 0 && pthread_join(thread, NULL) == 0);
	defer_elsewhere(NULL);
	rdmarpc_svc_release(NULL);
	CHECK((errno = 0, rdmarpc_svc_release(xprt), errno == EINVAL));
	SVCXPRT *call = deferred(xprt);
	defer_elsewhere(xprt);
	defer_elsewhere(call);
	CHECK(!svc_sendreply(xprt, XDRPROC(xdr_void), NULL) && !svc_getargs(xprt, XDRPROC(xdr_void), NULL));
	svcerr_noproc(call);
	rdmarpc_svc_release(call);
	CHECK((errno = 0, rdmarpc_svc_release(call), errno == EINVAL));
	CHECK(!svc_sendreply(call, XDRPROC(xdr_void), NULL));
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	pthread_t thread;
	SVCXPRT *call;
	pid_t child;

	switch (request->rq_proc) {
	case HOLD:
		pthread_mutex_lock(&lock);
		held[server->held] = deferred(xprt);
		server->held++;
		pthread_mutex_unlock(&lock);
		break;
	case ANSWER:
	case DROP:
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ end_held(request->rq_proc == ANSWER) });
		break;
	case LATER:
		CHECK(pthread_create(&thread, NULL, echo_and_release, deferred(xprt)) == 0);
		CHECK(pthread_detach(thread) == 0);
		break;
	case FORKED:
		call = deferred(xprt);
		if ((child = fork()) == 0) {
			echo_and_release(call);
			/* What the other threads had is out of a child's reach, and no leak. */
			raise(SIGKILL);
		}
		CHECK(waitpid(child, NULL, 0) == child);
		rdmarpc_svc_release(call);
		break;
	case MISUSE:
		misuse(xprt);
		break;
	default:
		standard_dispatch(request, xprt);
	}
}

static CLIENT *begin(void)
{
	server = shared_memory(sizeof *server);
	service = start_service(dispatch, svc_run);
	return link_to(service);
}

static void end(CLIENT *client)
{
	finish_with(client);
	stop_service(service);
}

static u_int ask(CLIENT *client, rpcproc_t procedure)
{
	u_int sent;

	CHECK_CALL(client, procedure, xdr_void, NULL, xdr_u_int, &sent);
	return sent;
}

static void hold_many(CLIENT *client, struct echo **echoes, u_int count, u_int len)
{
	for (u_int i = 0; i < count; i++)
		echoes[i] = submit_echo(client, HOLD, len);
	EVENTUALLY(is_pending(echoes[count - 1]) && server->held == count);
}

static void replies_take_the_link(void)
{
	CLIENT *client = begin();
	struct echo *echoes[12];

	FOR_EACH_SIZE(len)
		for (int i = 0; i < 3; i++)
			check_echo_by(client, LATER, len);
	hold_many(client, echoes, 12, LONG / 4);
	CHECK(ask(client, ANSWER) == 12);
	for (int i = 0; i < 12; i++)
		finish_echo(echoes[i]);
	CHECK(server->off_link == 0);
	end(client);
}

/* The call that frees them must get through, although they outnumber the credits. */
static void more_calls_than_credits(void)
{
	CLIENT *client = begin();
	struct echo *echoes[100];

	hold_many(client, echoes, 100, 9000);
	CHECK(ask(client, ANSWER) == 100);
	for (int i = 0; i < 100; i++)
		finish_echo(echoes[i]);
	end(client);
}

static void timeouts(void)
{
	CLIENT *client = begin();

	for (int round = 0; round < 2; round++) {
		for (u_int count = 1; count <= 6; count++) {
			let_time_out(client, HOLD, round ? LONG : SHORT);
			EVENTUALLY((ping(client), server->held == count));
		}
		CHECK(ask(client, round ? ANSWER : DROP) == (round ? 6 : 0));
		check_echo_by(client, LATER, LONG);
	}
	end(client);
}

static void the_link_fails(void)
{
	CLIENT *client = begin();
	struct echo *echoes[3];

	hold_many(client, echoes, 3, LONG);
	if (runs_on("rdma") || !strcmp(rdmarpc_clnt_transport(client), "shm"))
		cut_link(rdmarpc_clnt_transport(client));
	CHECK(ask(upgraded(client), ANSWER) == 3);
	for (int i = 0; i < 3; i++)
		finish_echo(echoes[i]);
	clnt_destroy(client);
	stop_service(service);
}

static void the_connection_goes(void)
{
	CLIENT *client = begin(), *other = link_to(service);
	struct echo *echo;

	hold_many(other, &echo, 1, LONG);
	int before = open_descriptors(service.pid);
	cancel_echo(echo);
	clnt_destroy(other);
	EVENTUALLY(open_descriptors(service.pid) < before);
	/* The link may go a moment before the connection. */
	usleep(is_slow() ? 500000 : 100000);
	CHECK(ask(client, ANSWER) == 0);
	end(client);
}

static void a_child_answers(void)
{
	CLIENT *client = begin();

	check_echo_by(client, FORKED, SHORT);
	check_echo_by(client, FORKED, LONG);
	end(client);
}

static void misuse_and_datagrams(void)
{
	CLIENT *client = begin(), *datagrams[2] = { udp_client_of(service), udp_client_of(service) };
	struct echo *echoes[2];

	for (int i = 0; i < 2; i++) {
		CHECK(CALL_WITHIN(GENEROUS, i ? datagrams[0] : client, MISUSE, xdr_void, NULL, xdr_void, NULL) == RPC_PROCUNAVAIL);
		echoes[i] = submit_echo(datagrams[i], HOLD, SHORT + i);
	}
	EVENTUALLY(server->held == 2);
	CHECK(ask(client, ANSWER) == 2);
	for (int i = 0; i < 2; i++) {
		finish_echo(echoes[i]);
		clnt_destroy(datagrams[i]);
	}
	end(client);
}

static void the_server_consents_to_overlap(void)
{
	CHECK(rpc_control(RDMARPC_SVC_OVERLAP_SET, &(int){ 1 }));
	CLIENT *client = begin(), *datagram = udp_client_of(service);

	ping(datagram);
	for (int turn = 0; turn < 2; turn++) {
		struct echo *echoes[4];

		for (int i = 0; i < 4; i++)
			echoes[i] = start_echo(turn ? datagram : client, HOLD, SHORT);
		EVENTUALLY(server->held == 4);
		CHECK(ask(client, ANSWER) == 4);
		for (int i = 0; i < 4; i++)
			finish_echo(echoes[i]);
	}
	clnt_destroy(datagram);
	end(client);
}

int main(void)
{
	/* For ctest/adapters: a server that holds all of a client's calls has no reply to grant more in. */
	setenv("TEST_GRANTS_ON_STREAM", "1", 1);
	return RUN_CASES(CASE(replies_take_the_link), CASE(more_calls_than_credits), CASE(timeouts),
			 CASE(the_link_fails), CASE(the_connection_goes), CASE(a_child_answers),
			 CASE(misuse_and_datagrams), CASE(the_server_consents_to_overlap));
}
