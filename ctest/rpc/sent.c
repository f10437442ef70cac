/* What has been sent arrives, whether its sender then exits, destroys the handle or forks. time-limit: 120 */
#include "../support/callers.h"
#include "../support/waiting.h"
#include "../support/wire.h"

#include <fcntl.h>

/* NOTE has no reply: one to a client that has gone would reset the connection, and lose the later calls. */
enum { REPLY_AND_EXIT = FIRST_OWN_PROCEDURE, NOTE, REPLY_AND_END };

#define INSTANT ((struct timeval){ 0, 1000 })

enum ending { BY_DESTROY, BY_EXIT, BY_UNREGISTER, BY_DESTROY_AND_CLOSE };

static void reply_and_end(SVCXPRT *xprt)
{
	struct blob blob = new_blob(VAST, 1);
	int fd = xprt->xp_fd;
	u_int ending;

	CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &ending));
	CHECK(setsockopt(xprt->xp_fd, SOL_SOCKET, SO_SNDBUF, &(int){ 1 << 16 }, sizeof(int)) == 0);
	tally->flag = 1;
	CHECK(svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
	free(blob.bytes);
	if (ending == BY_EXIT)
		exit(0);
	if (ending == BY_UNREGISTER) {
		xprt_unregister(xprt);
		CHECK(shutdown(fd, SHUT_RDWR) == 0);
	}
	if (ending == BY_DESTROY_AND_CLOSE)
		xprt->xp_fd = -1;
	svc_destroy(xprt);
	CHECK(ending != BY_DESTROY_AND_CLOSE || close(fd) == 0);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct blob blob = { 0 };

	switch (request->rq_proc) {
	case REPLY_AND_EXIT:
		VALGRIND_CLO_CHANGE("--leak-check=no");
		blob = new_blob(VAST, 1);
		/* Small, so that no reply fits in the socket. */
		CHECK(setsockopt(xprt->xp_fd, SOL_SOCKET, SO_SNDBUF, &(int){ 1 << 16 }, sizeof(int)) == 0);
		_exit(!svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
	case REPLY_AND_END:
		return reply_and_end(xprt);
	case NOTE:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &blob) && is_intact(&blob));
		CHECK(blob.seed == tally->counted++ || workers);
		free(blob.bytes);
		return;
	default:
		waiting_dispatch(request, xprt);
	}
}

static void begin(void)
{
	begin_with(dispatch, svc_run);
}

static enum clnt_stat note(CLIENT *client, u_int len, u_int seed, struct timeval timeout)
{
	struct blob blob = new_blob(len, seed);
	enum clnt_stat status = CALL_WITHIN(timeout, client, NOTE, xdr_blob, &blob, xdr_void, NULL);

	free(blob.bytes);
	return status;
}

static void calls_that_time_out_all_run(void)
{
	begin();
	for (int exits = 0; exits < 2; exits++) {
		pid_t child = spawn();

		if (child == 0) {
			CLIENT *client = link_to(service);
			u_int last = tally->flag + 200;
			/* A named transport is waited for, and a call that times out meanwhile is not sent. */
			int is_named = getenv("RDMARPC_TRANSPORT") != NULL;

			/* A server that is stopped within its last reply would send that again. */
			await_rest(service.pid);
			CHECK(kill(service.pid, SIGSTOP) == 0);
			while (tally->flag < last && !(is_named && rdmarpc_counter("failovers") > 0))
				CHECK(note(client, SHORT, tally->flag++, INSTANT) == RPC_TIMEDOUT);
			if (!exits)
				clnt_destroy(client);
			VALGRIND_CLO_CHANGE("--leak-check=no");
			_exit(0);
		}
		await_success(child);
		resume_server();
		EVENTUALLY(tally->counted == tally->flag);
	}
	end();
}

static void *note_briefly(void *client)
{
	CHECK(note(client, 4000, 0, INSTANT) == RPC_TIMEDOUT);
	return NULL;
}

/* The window admits seven of these, and no reply opens it. */
static void datagrams_that_time_out_have_left(void)
{
	enum { CALLS = 12 };
	struct threads threads = { 0 };
	struct service silent;
	int fd = bound_socket(SOCK_DGRAM, &silent.address), count = 0;
	CLIENT *client = udp_client_of(silent);

	CHECK(clnt_control(client, RDMARPC_CLSET_OVERLAP, &(int){ 1 }));
	add_threads(&threads, CALLS, note_briefly, client);
	join_threads(&threads);
	while (count < CALLS && is_readable(fd, 1000))
		count += recv(fd, &(char){ 0 }, 1, 0) > 0;
	CHECK(count == CALLS);
	clnt_destroy(client);
	close(fd);
}

static void *resume_later(void *unused)
{
	usleep(500000);
	resume_server();
	return unused;
}

static CLIENT *with_small_buffer(CLIENT *client, struct timeval patience)
{
	int fd;

	CHECK(clnt_control(client, CLGET_FD, (char *)&fd));
	CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){ 1 << 16 }, sizeof(int)) == 0);
	CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0);
	return client;
}

static void no_call_is_left_half_written_for_a_child(void)
{
	setenv("RDMARPC_TRANSPORT", "tcp", 1);
	begin();
	CLIENT *client = with_small_buffer(link_to(service), at_once);
	struct threads threads = { 0 };

	suspend_server();
	add_threads(&threads, 1, resume_later, NULL);
	CHECK(note(client, VAST, 0, INSTANT) == RPC_TIMEDOUT);
	join_threads(&threads);
	pid_t child = spawn();

	if (child == 0) {
		check_echo_by(client, ECHO, SHORT);
		VALGRIND_CLO_CHANGE("--leak-check=no");
		_exit(0);
	}
	await_success(child);
	check_echo_by(client, ECHO, SHORT);
	EVENTUALLY(tally->counted == 1);
	finish_with(client);
	end();
}

static void the_send_timeout_ends_a_wait_and_the_connection(void)
{
	setenv("RDMARPC_TRANSPORT", "tcp", 1);
	begin();
	for (int is_one_way = 0; is_one_way < 2; is_one_way++) {
		CLIENT *client = with_small_buffer(link_to(service), (struct timeval){ 0, 100000 });
		struct rpc_err error;

		suspend_server();
		CHECK(note(client, 4 * VAST, 0, is_one_way ? at_once : INSTANT) == RPC_CANTSEND);
		clnt_geterr(client, &error);
		CHECK(error.re_errno == EAGAIN);
		resume_server();
		CHECK(note(client, SHORT, 0, patient) == RPC_CANTSEND);
		clnt_destroy(client);
	}
	ping(control);
	CHECK(tally->counted == 0);
	end();
}

static void a_slow_client_gets_the_reply_of_a_handler_that_exits(void)
{
	for (int own = 0; own < 2; own++) {
		struct service service = start_service(dispatch, own ? own_loop : svc_run);
		CLIENT *client = link_to(service);
		struct blob blob = { 0 };
		rdmarpc_call *call = SUBMIT(client, REPLY_AND_EXIT, xdr_void, NULL, xdr_blob, &blob);

		usleep(is_slow() ? 1500000 : 600000);
		CHECK(rdmarpc_wait(call) == RPC_SUCCESS && blob.len == VAST && is_intact(&blob));
		await_success(service.pid);
		free(blob.bytes);
		clnt_destroy(client);
	}
}

/* Returns a call whose handler is about to reply, and then exits or destroys its transport. */
static rdmarpc_call *ask_for_the_end(CLIENT *client, u_int ending, struct blob *blob)
{
	rdmarpc_call *call = SUBMIT(client, REPLY_AND_END, xdr_u_int, &ending, xdr_blob, blob);

	EVENTUALLY(tally->flag);
	return call;
}

/* Another client's call has the rest of the reply queued. */
static void a_handler_that_exits_waits_for_a_client_that_pauses(void)
{
	setenv("RDMARPC_TRANSPORT", "tcp", 1);
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service), *other = link_to(service);
	struct blob blob = { 0 };
	rdmarpc_call *call = ask_for_the_end(client, BY_EXIT, &blob);

	CALL_WITHIN(INSTANT, other, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	usleep(2700000);
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS && blob.len == VAST && is_intact(&blob));
	free(blob.bytes);
	clnt_destroy(client);
	clnt_destroy(other);
	await_success(service.pid);
}

static void collect(CLIENT *client, rdmarpc_call *call, struct blob *blob)
{
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS && blob->len == VAST && is_intact(blob));
	free(blob->bytes);
	clnt_destroy(client);
	tally->flag = 0;
}

/* The client reads nothing until the other has been served. */
static void a_reply_outlasts_its_transport(void)
{
	setenv("RDMARPC_TRANSPORT", "tcp", 1);
	for (int own = 0; own < 2; own++) {
		struct service service = start_service(dispatch, own ? own_loop : svc_run);
		CLIENT *other = link_to(service), *client = link_to(service);
		struct blob blob = { 0 };
		rdmarpc_call *call = ask_for_the_end(client, own ? BY_DESTROY_AND_CLOSE : BY_DESTROY, &blob);

		ping(other);
		collect(client, call, &blob);
		finish_with(other);
		stop_service(service);
	}
}

static void a_reply_is_written_before_its_socket_is_handed_back(void)
{
	setenv("RDMARPC_TRANSPORT", "tcp", 1);
	struct service service = start_service(dispatch, svc_run);
	CLIENT *other = link_to(service), *client = link_to(service);
	struct blob blob = { 0 };
	rdmarpc_call *call = ask_for_the_end(client, BY_UNREGISTER, &blob);

	CALL_WITHIN(INSTANT, other, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	usleep(300000);
	collect(client, call, &blob);
	finish_with(other);
	stop_service(service);
}

static void exit_by_signal(int number)
{
	(void)number;
	VALGRIND_CLO_CHANGE("--leak-check=no");
	exit(0);
}

static void run_until_signal(void)
{
	signal(SIGUSR1, exit_by_signal);
	svc_run();
}

/* Either would otherwise wait 35 seconds. */
static void neither_other_clients_nor_a_signal_wait_that_long(void)
{
	setenv("RDMARPC_TRANSPORT", "tcp", 1);
	struct service service = start_service(dispatch, run_until_signal);
	CLIENT *stalled[2] = { link_to(service), link_to(service) }, *other = link_to(service);
	struct blob blobs[2] = { 0 };
	rdmarpc_call *calls[2] = { ask_for_the_end(stalled[0], BY_DESTROY, &blobs[0]) };
	double began = seconds_now();

	ping(other);
	tally->flag = 0;
	calls[1] = ask_for_the_end(stalled[1], BY_DESTROY, &blobs[1]);
	usleep(200000);
	CHECK(kill(service.pid, SIGUSR1) == 0);
	await_success(service.pid);
	CHECK_AT_MOST(seconds_now() - began, 30);
	for (int i = 0; i < 2; i++) {
		rdmarpc_cancel(calls[i]);
		clnt_destroy(stalled[i]);
	}
	clnt_destroy(other);
}

/* The client's empty socket raises the signal, so it comes within the server's next write of the reply. */
static void a_signal_may_exit_within_a_write(void)
{
	setenv("RDMARPC_TRANSPORT", "tcp", 1);
	struct service service = start_service(dispatch, run_until_signal);
	CLIENT *client = link_to(service);
	struct blob blob = { 0 };
	rdmarpc_call *call = ask_for_the_end(client, BY_DESTROY, &blob);
	char bytes[1 << 14];
	int fd;

	CHECK(clnt_control(client, CLGET_FD, (char *)&fd) && is_readable(fd, 60000));
	await_rest(service.pid);
	CHECK(kill(service.pid, SIGSTOP) == 0);
	while (is_readable(fd, 300))
		CHECK(recv(fd, bytes, sizeof bytes, 0) > 0);
	CHECK(fcntl(fd, F_SETOWN, service.pid) == 0 && fcntl(fd, F_SETSIG, SIGUSR1) == 0);
	CHECK(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_ASYNC) == 0);
	CHECK(kill(service.pid, SIGCONT) == 0);
	await_success(service.pid);
	CHECK(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) & ~O_ASYNC) == 0 && shutdown(fd, SHUT_RDWR) == 0);
	rdmarpc_cancel(call);
	clnt_destroy(client);
}

int main(void)
{
	return RUN_CASES(CASE(calls_that_time_out_all_run), SERIAL_CASE(no_call_is_left_half_written_for_a_child),
			 SERIAL_CASE(the_send_timeout_ends_a_wait_and_the_connection),
			 CASE(a_slow_client_gets_the_reply_of_a_handler_that_exits),
			 LONG_CASE(a_handler_that_exits_waits_for_a_client_that_pauses),
			 LONG_CASE(a_reply_outlasts_its_transport), LONG_CASE(a_reply_is_written_before_its_socket_is_handed_back),
			 SERIAL_CASE(datagrams_that_time_out_have_left), LONG_CASE(neither_other_clients_nor_a_signal_wait_that_long),
			 LONG_CASE(a_signal_may_exit_within_a_write));
}
