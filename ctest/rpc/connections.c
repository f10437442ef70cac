/* The life of a server's connections: their contexts, their limits, and a drain. */
#include "../support/callers.h"
#include "../support/waiting.h"
#include "../support/wire.h"

#include <sys/ioctl.h>

enum {
	LOG_IN = FIRST_OWN_PROCEDURE, /* number -> 0 or an errno; the number becomes the context */
	WHO,			      /* -> the context's number, or 0 */
	WHO_LATER,		      /* the same from a thread, once the gate is open */
	WHO_SLOWLY,		      /* the same from the handler */
	HANG_UP,		      /* the handler destroys its transport */
	HANG_UP_IN_CHILD,	      /* its child does */
	DRAIN,			      /* milliseconds */
};

enum { SESSIONS = 8 };

/* A context is a place in here. */
static struct session {
	_Atomic unsigned closed, handlers;
} *sessions;

static void note_closed(void *context)
{
	struct session *session = context;

	CHECK(session->handlers == 0);
	session->closed++;
}

static u_int number_of(SVCXPRT *xprt)
{
	struct session *session = rdmarpc_svc_context(xprt);

	return session ? session - sessions : 0;
}

static void *tell_later(void *call)
{
	server->gated++;
	EVENTUALLY(!server->gate_is_shut);
	svc_sendreply(call, XDRPROC(xdr_u_int), &(u_int){ number_of(call) });
	rdmarpc_svc_release(call);
	server->forked++;
	return NULL;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	u_int number = number_of(xprt);
	int milliseconds;
	pid_t child;

	switch (request->rq_proc) {
	case LOG_IN:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &number));
		number = rdmarpc_svc_set_context(xprt, &sessions[number], note_closed) == 0 ? 0 : errno;
		break;
	case WHO:
		break;
	case WHO_LATER:
		return detach(tell_later, rdmarpc_svc_defer(xprt));
	case WHO_SLOWLY:
		sessions[number].handlers++;
		server->gated++;
		EVENTUALLY(!server->gate_is_shut);
		CHECK(number_of(xprt) == number && !sessions[number].closed);
		sessions[number].handlers--;
		break;
	case HANG_UP:
		svc_destroy(xprt);
		CHECK(number_of(xprt) == number && !sessions[number].closed);
		return;
	case HANG_UP_IN_CHILD:
		if ((child = spawn()) == 0) {
			VALGRIND_CLO_CHANGE("--leak-check=no");
			svc_destroy(xprt);
			_exit(0);
		}
		await_success(child);
		break;
	case DRAIN:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_int), &milliseconds));
		rdmarpc_svc_drain(milliseconds);
		break;
	default:
		return waiting_dispatch(request, xprt);
	}
	svc_sendreply(xprt, XDRPROC(xdr_u_int), &number);
}

static void begin_in(void (*loop)(void))
{
	sessions = shared_memory(SESSIONS * sizeof *sessions);
	begin_with(dispatch, loop);
}

static u_int ask(CLIENT *client, rpcproc_t procedure, u_int argument)
{
	u_int result;

	CHECK_CALL(client, procedure, xdr_u_int, &argument, xdr_u_int, &result);
	return result;
}

static CLIENT *log_in(u_int number)
{
	CLIENT *client = link_to(service);

	CHECK(ask(client, WHO, 0) == 0 && ask(client, LOG_IN, number) == 0);
	return client;
}

static int has_failed(CLIENT *client)
{
	enum clnt_stat status = CALL_WITHIN(patient, client, NULLPROC, xdr_void, NULL, xdr_void, NULL);

	return status == RPC_CANTRECV || status == RPC_CANTSEND;
}

static void check_closed_once(u_int number)
{
	EVENTUALLY(sessions[number].closed > 0);
	ping(control);
	CHECK(sessions[number].closed == 1);
}

static void check_contexts(void (*loop)(void))
{
	begin_in(loop);
	CLIENT *one = log_in(1), *two = log_in(7), *datagrams = udp_client_of(service);

	CHECK(ask(two, LOG_IN, 2) == 0 && ask(datagrams, LOG_IN, 3) == EINVAL && ask(datagrams, WHO, 0) == 0);
	CHECK(ask(one, WHO, 0) == 1 && ask(two, WHO, 0) == 2 && ask(one, WHO_LATER, 0) == 1);
	finish_with(one);
	check_closed_once(1);
	CHECK(ask(two, WHO, 0) == 2 && !sessions[2].closed);
	finish_with(two);
	check_closed_once(2);
	CHECK(!sessions[7].closed);
	clnt_destroy(datagrams);
	end();
}

static void each_connection_has_its_context(void)
{
	check_contexts(svc_run);
}

static void each_has_its_context_in_own_loop(void)
{
	check_contexts(own_loop);
}

static void serve_standard_peers_too(void)
{
	/* The simulated device frees a killed server's port a moment later. */
	EVENTUALLY(svc_create(dispatch, TEST_PROGRAM, TEST_VERSION, "rdma") == 1);
	svc_run();
}

static CLIENT *log_in_as_standard_peer(u_int number)
{
	CLIENT *client = rdmarpc_clnt_create(getenv("TEST_HOST"), 20049, TEST_PROGRAM, TEST_VERSION, 1000);

	CHECK(client && ask(client, WHO, 0) == 0 && ask(client, LOG_IN, number) == 0);
	return client;
}

static void a_standard_peer_has_a_context_and_is_drained(void)
{
	begin_in(serve_standard_peers_too);
	CLIENT *one = log_in_as_standard_peer(1), *two = log_in_as_standard_peer(2);

	CHECK(ask(one, WHO, 0) == 1 && ask(two, WHO_LATER, 0) == 2);
	clnt_destroy(one);
	check_closed_once(1);
	CHECK(!sessions[2].closed && ask(two, DRAIN, -1) == 2);
	await_success(service.pid);
	CHECK(sessions[2].closed == 1 && has_failed(two));
	clnt_destroy(two);
}

static void the_server_is_told_for_any_cause(void)
{
	begin_in(svc_run);
	pid_t child = spawn();

	if (child == 0) {
		log_in(1);
		VALGRIND_CLO_CHANGE("--leak-check=no");
		raise(SIGKILL);
	}
	check_closed_once(1);
	CHECK(waitpid(child, NULL, 0) == child);

	CLIENT *client = log_in(2);

	CHECK(CALL_WITHIN(patient, client, HANG_UP, xdr_void, NULL, xdr_void, NULL) == RPC_CANTRECV);
	check_closed_once(2);
	clnt_destroy(client);

	int fd = connected_socket(SOCK_STREAM, &service.address);

	send_words(fd, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, LOG_IN, 0, 0, 0, 0, 3));
	CHECK(is_readable(fd, 60000));
	send_words(fd, WORDS(2, CALL));
	check_closed_once(3);
	close(fd);
	stop_service(service);
}

static void a_child_that_destroys_its_copy_ends_nothing(void)
{
	begin_in(svc_run);
	CLIENT *client = log_in(1);

	CHECK(ask(client, HANG_UP_IN_CHILD, 0) == 1 && ask(client, WHO, 0) == 1 && !sessions[1].closed);
	finish_with(client);
	check_closed_once(1);
	end();
}

static void the_last_handler_comes_first(void)
{
	u_int number;

	begin_in(svc_run);
	CLIENT *client = overlapping(log_in(1));

	server->gate_is_shut = 1;
	rdmarpc_call *call = SUBMIT(client, WHO_SLOWLY, xdr_void, NULL, xdr_u_int, &number);

	EVENTUALLY(rdmarpc_poll(call) == RPC_INPROGRESS && server->gated > 0);
	enum clnt_stat status = CALL_WITHIN(at_once, client, HANG_UP, xdr_void, NULL, xdr_void, NULL);

	/* A one-way call waits for the device, and the connection may end first. */
	CHECK(status == RPC_TIMEDOUT || (runs_on("rdma") && status == RPC_CANTRECV));
	usleep(200000);
	CHECK(!sessions[1].closed);
	server->gate_is_shut = 0;
	check_closed_once(1);
	rdmarpc_cancel(call);
	clnt_destroy(client);
	stop_service(service);
}

static void a_deferred_call_does_not_keep_the_context(void)
{
	begin_in(svc_run);
	CLIENT *client = log_in(1);

	server->gate_is_shut = 1;
	CHECK(CALL_WITHIN(at_once, client, WHO_LATER, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
	EVENTUALLY(server->gated > 0);
	clnt_destroy(client);
	check_closed_once(1);
	server->gate_is_shut = 0;
	EVENTUALLY(server->forked > 0);
	end();
}

static int is_refused(void)
{
	int fd = connected_socket(SOCK_STREAM, &service.address);
	char byte;

	send_words(fd, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, NULLPROC, 0, 0, 0, 0));
	ssize_t len = read(fd, &byte, 1);

	close(fd);
	return len <= 0;
}

static void connections_beyond_the_limit_are_closed(void)
{
	int limit;

	CHECK(setenv("RDMARPC_MAX_CONNECTIONS", " 2\r", 1) == 0);
	CHECK(rpc_control(RDMARPC_SVC_MAX_CONNECTIONS_GET, &limit) && limit == 2);
	CHECK(!rpc_control(RDMARPC_SVC_MAX_CONNECTIONS_SET, &(int){ -1 }));
	begin_in(svc_run);
	CLIENT *client = log_in(1);

	CHECK(is_refused() && is_refused());
	finish_with(client);
	check_closed_once(1);
	CHECK(!is_refused());
	end();
}

static void check_idle_timeout(void (*loop)(void))
{
	int seconds = is_slow() && !getenv("TEST_FABRIC") ? 3 : 1, set;
	u_int number;

	CHECK(rpc_control(RDMARPC_SVC_IDLE_TIMEOUT_SET, &seconds));
	CHECK(rpc_control(RDMARPC_SVC_IDLE_TIMEOUT_GET, &set) && set == seconds);
	begin_in(loop);
	CLIENT *waiting = log_in(1);

	server->gate_is_shut = 1;
	rdmarpc_call *call = SUBMIT(waiting, WHO_LATER, xdr_void, NULL, xdr_u_int, &number);

	EVENTUALLY(rdmarpc_poll(call) == RPC_INPROGRESS && server->gated > 0);
	ping(control);
	double began = seconds_now();
	CLIENT *idle = log_in(2);
	int half = connected_socket(SOCK_STREAM, &service.address);

	CHECK(write(half, "\x80\0\0\x40\0\0", 6) == 6);
	EVENTUALLY((ping(control), sessions[2].closed && is_readable(half, 0)));
	CHECK(seconds_now() - began >= seconds && has_failed(idle) && !sessions[1].closed);
	server->gate_is_shut = 0;
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS && number == 1);
	clnt_destroy(idle);
	clnt_destroy(waiting);
	close(half);
	stop_service(service);
}

static void idle_connections_are_closed(void)
{
	check_idle_timeout(svc_run);
}

static void idle_ones_are_closed_in_own_loop(void)
{
	check_idle_timeout(own_loop);
}

/* Its reply is longer than the socket holds. */
static int ask_without_reading(u_int len)
{
	int fd = connected_socket(SOCK_STREAM, &service.address);

	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){ 1 << 16 }, sizeof(int)) == 0);
	send_words(fd, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, GET, 0, 0, 0, 0, len));
	CHECK(is_readable(fd, 60000));
	return fd;
}

static void a_slow_reader_is_not_idle(void)
{
	static char bytes[1 << 15];
	u_int len = 8 << 20, got = 0;
	int seconds = is_slow() && !getenv("TEST_FABRIC") ? 3 : 1;

	CHECK(rpc_control(RDMARPC_SVC_IDLE_TIMEOUT_SET, &seconds));
	begin_in(svc_run);
	int fd = ask_without_reading(len);

	for (double until = seconds_now() + 2 * seconds; got < len;) {
		ssize_t some = read(fd, bytes, sizeof bytes);

		CHECK(some > 0);
		got += some;
		if (seconds_now() < until) {
			ping(control);
			usleep(80000);
		}
	}
	close(fd);
	stop_service(service);
}

static void drain_briefly(int number)
{
	(void)number;
	rdmarpc_svc_drain(200);
}

static void run_until_drained_briefly(void)
{
	signal(SIGTERM, drain_briefly);
	svc_run();
}

/* The server would wait 35 seconds. */
static void a_client_that_reads_nothing_does_not_outlast_a_drain(void)
{
	begin_in(run_until_drained_briefly);
	int fd = ask_without_reading(8 << 20);
	double began = seconds_now();

	CHECK(kill(service.pid, SIGTERM) == 0);
	await_success(service.pid);
	CHECK_AT_MOST(seconds_now() - began, 25);
	close(fd);
}

static void nor_does_it_if_the_budget_is_short(void)
{
	CHECK(setenv("RDMARPC_MEMORY", "2M", 1) == 0);
	a_client_that_reads_nothing_does_not_outlast_a_drain();
}

static void drain_by_signal(int number)
{
	(void)number;
	rdmarpc_svc_drain(-1);
}

static void run_until_drained(void)
{
	signal(SIGTERM, drain_by_signal);
	svc_run();
}

static void loop_until_drained(void)
{
	while (svc_pollfd) {
		int count = svc_max_pollfd;
		struct pollfd fds[count];

		memcpy(fds, svc_pollfd, sizeof fds);
		svc_getreq_poll(fds, poll(fds, count, -1));
	}
}

static int is_running(void)
{
	return waitpid(service.pid, NULL, WNOHANG) == 0;
}

/* Calls wait in a handler, behind it, and in a thread, and a long reply is on its way. */
static void check_drain(int by_signal)
{
	enum { CALLS = 3 };
	struct blob blob = { 0 };
	u_int places[CALLS], number;
	rdmarpc_call *calls[CALLS];

	begin_in(by_signal ? run_until_drained : loop_until_drained);
	CLIENT *idle = log_in(1), *deferred = log_in(2), *busy = overlapping(log_in(3));

	server->gate_is_shut = 1;
	rdmarpc_call *later = SUBMIT(deferred, WHO_LATER, xdr_void, NULL, xdr_u_int, &number);

	EVENTUALLY(rdmarpc_poll(later) == RPC_INPROGRESS && server->gated > 0);
	suspend_server();
	for (int index = 0; index < CALLS - 1; index++)
		calls[index] = SUBMIT(busy, NAP, xdr_u_int, &(u_int){ 30000 }, xdr_u_int, &places[index]);
	calls[CALLS - 1] = SUBMIT(busy, GET, xdr_u_int, &(u_int){ VAST }, xdr_blob, &blob);
	CHECK(rdmarpc_poll(calls[0]) == RPC_INPROGRESS);
	usleep(is_slow() ? 200000 : 20000);
	CHECK(!by_signal || kill(service.pid, SIGTERM) == 0);
	resume_server();
	if (!by_signal)
		ask(control, DRAIN, -1);
	for (int index = 0; index < CALLS; index++)
		CHECK(rdmarpc_wait(calls[index]) == RPC_SUCCESS);
	CHECK(blob.len == VAST && is_intact(&blob));
	EVENTUALLY(sessions[1].closed && sessions[3].closed);
	CHECK(has_failed(idle) && !sessions[2].closed && is_running());

	int late = connected_socket(SOCK_STREAM, &service.address);

	send_words(late, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, LOG_IN, 0, 0, 0, 0, 4));
	CHECK(!is_readable(late, 50));
	server->gate_is_shut = 0;
	CHECK(rdmarpc_wait(later) == RPC_SUCCESS && number == 2);
	await_success(service.pid);
	CHECK(sessions[1].closed == 1 && sessions[2].closed == 1 && sessions[3].closed == 1 && !sessions[4].closed);
	free(blob.bytes);
	close(late);
	clnt_destroy(idle);
	clnt_destroy(deferred);
	clnt_destroy(busy);
}

/* A second copy on TCP would hold the drain up, if the client had the first and so did not read. */
static void a_drain_leaves_a_reply_on_its_link(void)
{
	struct blob blob = { 0 };
	int fd, unread;

	begin_in(run_until_drained);
	CLIENT *client = overlapping(log_in(1));
	unsigned runs = tally->runs;
	rdmarpc_call *call = SUBMIT(client, GET, xdr_u_int, &(u_int){ LONG }, xdr_blob, &blob);

	EVENTUALLY(tally->runs > runs);
	ask(control, DRAIN, -1);
	usleep(100000);
	CHECK(clnt_control(client, CLGET_FD, (char *)&fd) && ioctl(fd, FIONREAD, &unread) == 0);
	CHECK(runs_on("tcp") || unread < 1000);
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS && is_intact(&blob));
	await_success(service.pid);
	free(blob.bytes);
	clnt_destroy(client);
}

static void a_drain_finishes_what_the_server_has(void)
{
	check_drain(1);
}

static void a_drain_ends_own_loop(void)
{
	check_drain(0);
}

static void a_drain_ends_with_busy_clients_and_at_its_timeout(void)
{
	begin_in(svc_run);
	CLIENT *stuck = log_in(1), *busy = log_in(2);

	server->gate_is_shut = 1;
	CHECK(CALL_WITHIN(at_once, stuck, WHO_LATER, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
	EVENTUALLY(server->gated > 0);
	ask(control, DRAIN, 300);
	EVENTUALLY(has_failed(busy));
	await_success(service.pid);
	CHECK(sessions[1].closed == 1 && sessions[2].closed == 1 && has_failed(stuck));
	clnt_destroy(stuck);
	clnt_destroy(busy);
}

int main(void)
{
	CHECK(rdmarpc_svc_set_context(NULL, NULL, NULL) == -1 && errno == EINVAL && !rdmarpc_svc_context(NULL));
	return RUN_CASES(CASE(each_connection_has_its_context), CASE(each_has_its_context_in_own_loop),
			 CASE(the_server_is_told_for_any_cause), SERIAL_CASE(a_child_that_destroys_its_copy_ends_nothing),
			 WORKER_CASE(the_last_handler_comes_first), CASE(a_deferred_call_does_not_keep_the_context),
			 CASE(connections_beyond_the_limit_are_closed), LONG_CASE(idle_connections_are_closed),
			 LONG_CASE(idle_ones_are_closed_in_own_loop), CASE(a_drain_finishes_what_the_server_has),
			 CASE(a_drain_ends_own_loop), CASE(a_drain_ends_with_busy_clients_and_at_its_timeout),
			 LONG_CASE(a_slow_reader_is_not_idle), LONG_CASE(a_client_that_reads_nothing_does_not_outlast_a_drain),
			 LONG_CASE(nor_does_it_if_the_budget_is_short), CASE(a_drain_leaves_a_reply_on_its_link)) |
	       (runs_on("rdma") ? RUN_CASES(CASE(a_standard_peer_has_a_context_and_is_drained)) : 0);
}
