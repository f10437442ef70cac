/* rdmarpc_clnt_notify and rdmarpc_clnt_redirect. */
#include "../support/restarts.h"

#include <poll.h>

enum { LOG_IN = FIRST_FREE_PROCEDURE, HANG /* as ECHO, but never answered by the first server */ };

/* What one handle's routine has heard, and what it does about it. */
struct listener {
	_Atomic int events[RDMARPC_RECONNECTED + 1];
	int (*act)(CLIENT *client, int event, int count);
};

/* A new server takes nothing from a client that has not logged in. */
static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static _Atomic int has_logged_in;

	if (request->rq_proc == LOG_IN) {
		has_logged_in = 1;
		request->rq_proc = NULLPROC;
	}
	CHECK(has_logged_in || restarts == 0);
	if (request->rq_proc == HANG) {
		tally->flag = 2;
		if (restarts == 0)
			return rdmarpc_svc_release(rdmarpc_svc_defer(xprt));
		request->rq_proc = ECHO;
	}
	standard_dispatch(request, xprt);
}

static enum clnt_stat log_in(CLIENT *client)
{
	return CALL_WITHIN(GENEROUS, client, LOG_IN, xdr_void, NULL, xdr_void, NULL);
}

static int notified(CLIENT *client, int event, void *context)
{
	struct listener *listener = context;
	_Atomic int *events = listener->events;

	/* A loss comes first, and once for each connection. */
	CHECK(events[RDMARPC_DISCONNECTED] - events[RDMARPC_RECONNECTED] == (event != RDMARPC_DISCONNECTED));
	return listener->act(client, event, ++events[event]);
}

static int just_log_in(CLIENT *client, int event, int count)
{
	(void)count;
	if (event == RDMARPC_RECONNECTED)
		CHECK(succeeded(client, log_in(client)));
	return 0;
}

static CLIENT *begin(struct listener *listener)
{
	start(0);
	CLIENT *client = link_to(service);

	CHECK(rdmarpc_clnt_notify(client, notified, listener) == 0);
	return client;
}

static CLIENT *second_handle;

static int reclaim(CLIENT *client, int event, int count)
{
	if (event != RDMARPC_RECONNECTED) {
		CHECK(log_in(client) == RPC_CANTSEND);
		return 0;
	}
	/* The other calls have time to overtake this one, if they can. */
	usleep(30000);
	just_log_in(second_handle, event, count);
	check_echo_by(upgraded(client), ECHO, LONG);
	finish_echo(submit_echo(client, ECHO, SHORT));
	CHECK(CALL_WITHIN(at_once, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
	ping(client);
	CHECK(tally->counted == 0 && tally->flag == 1);
	return 0;
}

static int do_nothing(CLIENT *client, int event, int count)
{
	(void)client, (void)event, (void)count;
	return 0;
}

static void *count_one_way(void *client)
{
	CHECK(CALL_WITHIN(at_once, (CLIENT *)client, COUNT, xdr_u_int, &(u_int){ 0 }, xdr_void, NULL) == RPC_TIMEDOUT);
	return NULL;
}

static void the_routines_calls_go_first(void)
{
	struct listener first = { .act = reclaim }, second = { .act = do_nothing };
	CLIENT *client = begin(&first);
	struct threads threads = { 0 };
	int fd;

	CHECK(clnt_control(client, CLGET_FD, &fd) && clnt_control(client, RDMARPC_CLSET_IDEMPOTENT, &(rpcproc_t){ HANG }));
	second_handle = clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0);
	CHECK(second_handle && rdmarpc_clnt_notify(second_handle, notified, &second) == 0);
	CHECK(clnt_control(client, RDMARPC_CLSET_QUEUE_LIMIT, &(u_int){ 2 }));
	struct echo *resent = submit_echo(client, HANG, LONG);

	EVENTUALLY(is_pending(resent) && tally->flag == 2);
	restart(0);
	EVENTUALLY(is_pending(resent) && first.events[RDMARPC_DISCONNECTED]);
	struct echo *held[] = { submit_echo(client, ECHO, SHORT), start_echo(client, ECHO, VAST), start_echo(second_handle, ECHO, SHORT) };

	add_threads(&threads, 1, count_one_way, client);
	finish_echo(resent);
	for (int i = 0; i < 3; i++)
		finish_echo(held[i]);
	join_threads(&threads);
	EVENTUALLY(tally->counted == 1);
	CHECK(first.events[RDMARPC_RECONNECTED] == 1 && second.events[RDMARPC_RECONNECTED] == 1);
	clnt_destroy(second_handle);
	end_unchecked(upgraded(client));
}

/* An event loop's turn, with no call in flight. */
static int run_loop(CLIENT *client)
{
	struct pollfd ready = { rdmarpc_clnt_fd(client), POLLIN, 0 };
	void *context;

	CHECK(poll(&ready, 1, 10) >= 0 && (!ready.revents || rdmarpc_completed(client, &context, 1) == 0));
	return 1;
}

static void an_idle_event_loop_reconnects(void)
{
	struct listener listener = { .act = just_log_in };
	CLIENT *client = begin(&listener);

	for (int round = 1; round <= 2; round++) {
		stop_service(service);
		listener.events[RDMARPC_UNREACHABLE] = 0;
		EVENTUALLY(run_loop(client) && listener.events[RDMARPC_UNREACHABLE] >= 2);
		restarts++;
		start(0);
		EVENTUALLY(run_loop(client) && listener.events[RDMARPC_RECONNECTED] == round);
		check_echo_by(upgraded(client), ECHO, SHORT);
	}
	CHECK(rdmarpc_clnt_notify(client, NULL, NULL) == 0);
	stop_service(service);
	restarts = 0;
	start(0);
	check_echo_by(client, ECHO, SHORT);
	CHECK(listener.events[RDMARPC_DISCONNECTED] == 2);
	end_unchecked(client);
}

static int go_elsewhere(CLIENT *client, int event, int count)
{
	if (event == RDMARPC_UNREACHABLE && count == 1)
		CHECK(rdmarpc_clnt_redirect(client, getenv("TEST_HOST"), ntohs(service.address.sin_port)) == 0);
	if (event == RDMARPC_DISCONNECTED && count == 2)
		CHECK(rdmarpc_clnt_redirect(client, getenv("TEST_HOST"), 0) == 0);
	return just_log_in(client, event, count);
}

static void another_address_can_be_named(void)
{
	struct listener listener = { .act = go_elsewhere };
	CLIENT *client = begin(&listener), *datagrams = udp_client_of(service);
	struct sockaddr_in reached;
	struct service first = service;

	close(listen_on_test_host(&service.address));
	restarts++;
	start(0);
	stop_service(first);
	check_echo_by(client, ECHO, LONG);
	CHECK(clnt_control(upgraded(client), CLGET_SERVER_ADDR, &reached) && reached.sin_port == service.address.sin_port);

	uses_rpcbind = 1;
	restart(0);
	check_echo_by(client, ECHO, LONG);
	CHECK(listener.events[RDMARPC_UNREACHABLE] == 1 && listener.events[RDMARPC_RECONNECTED] == 2);

	CHECK(rdmarpc_clnt_notify(datagrams, notified, NULL) == -1 && errno == EINVAL);
	CHECK(rdmarpc_clnt_redirect(datagrams, NULL, 0) == -1 && errno == EINVAL);
	CHECK(rdmarpc_clnt_redirect(datagrams, getenv("TEST_HOST"), 0) == 0);
	check_echo_by(datagrams, ECHO, SHORT);
	clnt_destroy(datagrams);
	end_unchecked(client);
}

static _Atomic int may_go_on, has_returned;

static int refuse_lose_and_accept(CLIENT *client, int event, int count)
{
	if (event != RDMARPC_RECONNECTED || count > 2)
		return just_log_in(client, event, count);
	if (count == 1)
		return -1;
	EVENTUALLY(may_go_on);
	CHECK(log_in(client) != RPC_SUCCESS);
	return 0;
}

static void calls_wait_for_a_connection_that_is_prepared(void)
{
	struct listener listener = { .act = refuse_lose_and_accept };
	CLIENT *client = begin(&listener);

	restart(0);
	struct echo *held = submit_echo(client, ECHO, LONG), *hasty = new_echo(client, ECHO, SHORT);

	EVENTUALLY(is_pending(held) && listener.events[RDMARPC_RECONNECTED] == 2);
	CHECK(call_echo(hasty, BRIEFLY) == RPC_CANTSEND && errno_of(client) == EINPROGRESS);
	free(hasty);
	restart(0);
	may_go_on = 1;
	finish_echo(held);
	CHECK(listener.events[RDMARPC_RECONNECTED] == 3 && tally->runs == 1);
	end_unchecked(client);
}

static void a_child_is_told_on_its_own(void)
{
	struct listener listener = { .act = just_log_in };
	CLIENT *client = begin(&listener);

	restart(0);
	pid_t child = spawn();

	check_echo_by(client, ECHO, LONG);
	CHECK(listener.events[RDMARPC_RECONNECTED] == 1);
	if (child == 0) {
		clnt_destroy(client);
		exit(0);
	}
	await_success(child);
	end_unchecked(upgraded(client));
}

static int linger(CLIENT *client, int event, int count)
{
	if (event == RDMARPC_RECONNECTED) {
		EVENTUALLY(may_go_on);
		usleep(30000);
		just_log_in(client, event, count);
		has_returned = 1;
	}
	return 0;
}

static void the_handle_outlasts_its_routine(void)
{
	struct listener listener = { .act = linger };
	CLIENT *client = begin(&listener);

	restart(0);
	EVENTUALLY(run_loop(client) && listener.events[RDMARPC_RECONNECTED]);
	may_go_on = 1;
	end_unchecked(client);
	CHECK(has_returned);
}

static void polling_threads_notice_the_routines_end(void)
{
	CHECK(setenv("RDMARPC_POLL", "always", 1) == 0);
	struct listener listener = { .act = just_log_in };
	CLIENT *client = begin(&listener);

	restart(0);
	check_echo_by(client, ECHO, SHORT);
	end_unchecked(client);
}

int main(void)
{
	return RUN_CASES(CASE(the_routines_calls_go_first), CASE(an_idle_event_loop_reconnects), CASE(another_address_can_be_named),
			 CASE(calls_wait_for_a_connection_that_is_prepared), CASE(a_child_is_told_on_its_own),
			 SERIAL_CASE(the_handle_outlasts_its_routine), SERIAL_CASE(polling_threads_notice_the_routines_end));
}
