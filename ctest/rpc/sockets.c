/* What a program does to a connection's socket takes effect, also while a link carries the calls. */
#include "../support/callers.h"
#include "../support/waiting.h"
#include "../support/wire.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>

enum { WHO = FIRST_OWN_PROCEDURE, WANT_SIGNALS, MOVE };
/* The library looks at the socket every 2 ms. */
enum { NOTICE_US = 3000 };

static int wants_signals, first_listener, second_listener;

static void telling_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	wants_signals |= request->rq_proc == WANT_SIGNALS;
	CHECK(request->rq_proc != MOVE || dup2(second_listener, first_listener ?: xprt->xp_fd) >= 0);
	if (request->rq_proc >= WHO)
		svc_sendreply(xprt, XDRPROC(xdr_int), &(int){ getpid() });
	else
		waiting_dispatch(request, xprt);
}

static int socket_of(CLIENT *client)
{
	int fd;

	CHECK(clnt_control(client, CLGET_FD, (char *)&fd));
	return fd;
}

static pid_t server_of(CLIENT *client)
{
	int pid = 0;

	CHECK_CALL(client, WHO, xdr_void, NULL, xdr_int, &pid);
	return pid;
}

static enum clnt_stat try_ping(CLIENT *client)
{
	return CALL_WITHIN(GENEROUS, client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
}

static void replace_socket(CLIENT *client, struct service with)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	CHECK(connect(fd, (struct sockaddr *)&with.address, sizeof with.address) == 0);
	CHECK(dup2(fd, socket_of(client)) >= 0 && close(fd) == 0);
}

/* A copy of the old socket stays open, so nothing but the descriptor shows the change. */
static void a_new_socket_leads_to_its_own_server(void)
{
	struct service services[] = { start_service(telling_dispatch, svc_run), start_service(telling_dispatch, svc_run) };
	CLIENT *client = link_to(services[0]);

	for (int round = 1; round <= 2; round++) {
		CHECK(dup(socket_of(client)) >= 0);
		replace_socket(client, services[round % 2]);
		usleep(NOTICE_US);
		CHECK(server_of(client) == services[round % 2].pid);
		CHECK(server_of(upgraded(client)) == services[round % 2].pid);
		check_echo(client, LONG, round);
	}
	clnt_destroy(client);
	stop_service(services[0]);
	stop_service(services[1]);
}

static void a_new_socket_revives_a_failed_handle_at_once(void)
{
	struct service first = start_service(telling_dispatch, svc_run), second = start_service(telling_dispatch, svc_run);
	CLIENT *client = link_to(first);

	stop_service(first);
	CHECK(try_ping(client) != RPC_SUCCESS && try_ping(client) != RPC_SUCCESS);
	replace_socket(client, second);
	CHECK(server_of(client) == second.pid);
	check_echo(upgraded(client), LONG, 1);
	clnt_destroy(client);
	stop_service(second);
}

static void shutdown_ends_a_busy_link(void)
{
	struct service own = start_service(telling_dispatch, svc_run);
	CLIENT *client = link_to(own);

	CHECK(shutdown(socket_of(client), SHUT_RDWR) == 0);
	EVENTUALLY(try_ping(client) != RPC_SUCCESS);
	clnt_destroy(client);
	stop_service(own);
}

static void a_send_timeout_ends_calls_to_a_frozen_server(void)
{
	struct blob blob = new_blob(LONG, 1);
	enum clnt_stat status;
	int sent = 0;

	begin_with(telling_dispatch, svc_run);
	CLIENT *client = link_to(service);
	CHECK(setsockopt(socket_of(client), SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){ 0, 200000 }, sizeof(struct timeval)) == 0);
	suspend_server();
	while ((status = CALL_WITHIN(at_once, client, PUT, xdr_blob, &blob, NULL, NULL)) == RPC_SUCCESS)
		CHECK(++sent < 1000);
	CHECK(status == RPC_CANTSEND);
	resume_server();
	free(blob.bytes);
	clnt_destroy(client);
	clnt_destroy(control);
	stop_service(service);
}

/* Once it wants signals, it sleeps only until a socket raises one. */
static void signal_driven_loop(void)
{
	sigset_t io;

	CHECK(sigemptyset(&io) == 0 && sigaddset(&io, SIGIO) == 0 && sigprocmask(SIG_BLOCK, &io, NULL) == 0);
	for (;;) {
		struct pollfd fds[svc_max_pollfd];

		memcpy(fds, svc_pollfd, sizeof fds);
		for (int i = 0; wants_signals && i < svc_max_pollfd; i++) {
			fcntl(fds[i].fd, F_SETOWN, getpid());
			fcntl(fds[i].fd, F_SETFL, fcntl(fds[i].fd, F_GETFL) | O_ASYNC);
		}
		int ready = poll(fds, svc_max_pollfd, wants_signals ? 0 : -1);
		if (ready > 0)
			svc_getreq_poll(fds, ready);
		else
			sigwaitinfo(&io, NULL);
	}
}

static void check_spaced_calls(CLIENT *client)
{
	for (int i = 0; i < 20; i++) {
		usleep(5000);
		CHECK(try_ping(client) == RPC_SUCCESS);
	}
	CHECK(!strcmp(rdmarpc_clnt_transport(client), "tcp"));
}

static void a_signal_driven_server_misses_no_call(void)
{
	unsetenv("RDMARPC_TRANSPORT");
	wants_signals = 1;
	struct service own = start_service(telling_dispatch, signal_driven_loop);
	CLIENT *client = connect_to(own);

	check_spaced_calls(client);
	CHECK(strstr(rdmarpc_clnt_reason(client), "O_ASYNC"));
	clnt_destroy(client);
	stop_service(own);
}

static void one_that_comes_to_want_signals_misses_none_either(void)
{
	unsetenv("RDMARPC_TRANSPORT");
	struct service own = start_service(telling_dispatch, signal_driven_loop);
	CLIENT *client = upgraded(connect_to(own));
	int pid;

	CHECK_CALL(client, WANT_SIGNALS, xdr_void, NULL, xdr_int, &pid);
	check_spaced_calls(client);
	clnt_destroy(client);
	stop_service(own);
}

static void serve_listener(int listener)
{
	offer(first_listener = listener, telling_dispatch);
	svc_run();
}

static void svc_run_follows_a_new_listener(void)
{
	struct service moved;

	second_listener = listen_on_test_host(&moved.address);
	struct service own = start_own(serve_listener);
	CLIENT *client = link_to(own);

	CHECK_CALL(client, MOVE, xdr_void, NULL, xdr_int, &moved.pid);
	finish_with(link_to(moved));
	finish_with(client);
	stop_service(own);
}

static void it_does_so_while_a_link_keeps_it_awake(void)
{
	struct service moved;

	setenv("RDMARPC_POLL", "always", 1);
	second_listener = listen_on_test_host(&moved.address);
	struct service own = start_own(serve_listener);
	CLIENT *client = link_to(own), *late = connect_to(moved);
	rdmarpc_call *call = SUBMIT(late, NULLPROC, xdr_void, NULL, xdr_void, NULL);

	CHECK_CALL(client, MOVE, xdr_void, NULL, xdr_int, &moved.pid);
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS);
	clnt_destroy(late);
	finish_with(client);
	stop_service(own);
}

static void svc_run_follows_a_new_datagram_socket(void)
{
	struct service moved;

	second_listener = bound_socket(SOCK_DGRAM, &moved.address);
	struct service own = start_service(telling_dispatch, svc_run);
	CLIENT *before = udp_client_of(own), *after = udp_client_of(moved);

	CHECK(CALL_WITHIN(at_once, before, MOVE, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
	CHECK(server_of(after) == own.pid);
	clnt_destroy(before);
	clnt_destroy(after);
	stop_service(own);
}

/* The first call is never answered, and keeps the old socket watched. */
static void an_event_loop_follows_a_new_socket(void)
{
	begin_with(telling_dispatch, svc_run);
	CLIENT *client = overlapping(link_to(service));
	int fd = rdmarpc_clnt_fd(client);
	struct echo *held = submit_echo(client, HOLD, SHORT);

	EVENTUALLY(is_pending(held) && server->held == 1);
	replace_socket(client, service);
	usleep(NOTICE_US);
	u_int nap = 20000;
	rdmarpc_call *call = SUBMIT_WITHIN(GENEROUS, client, NAP, xdr_u_int, &nap, xdr_u_int, &nap);

	rdmarpc_cancel(held->call);
	free(held);
	while (rdmarpc_poll(call) == RPC_INPROGRESS)
		CHECK(is_readable(fd, GENEROUS.tv_sec * 500));
	clnt_destroy(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(a_new_socket_leads_to_its_own_server), CASE(a_new_socket_revives_a_failed_handle_at_once),
			 CASE(shutdown_ends_a_busy_link), CASE(a_send_timeout_ends_calls_to_a_frozen_server),
			 CASE(svc_run_follows_a_new_listener), CASE(it_does_so_while_a_link_keeps_it_awake),
			 SERIAL_CASE(svc_run_follows_a_new_datagram_socket),
			 CASE(an_event_loop_follows_a_new_socket), SERIAL_CASE(a_signal_driven_server_misses_no_call),
			 SERIAL_CASE(one_that_comes_to_want_signals_misses_none_either));
}
