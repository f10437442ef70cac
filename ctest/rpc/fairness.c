/* No call is held up or timed out by another's waiting, and connections are served in turn. */
#include "../support/callers.h"
#include "../support/waiting.h"
#include "../support/wire.h"

static void begin(void)
{
	begin_with(waiting_dispatch, svc_run);
}

static int overlaps(CLIENT *client)
{
	int overlap = -1;

	CHECK(clnt_control(client, RDMARPC_CLGET_OVERLAP, &overlap) && (overlap == 0 || overlap == 1));
	return overlap;
}

static void check_turns(CLIENT *client)
{
	u_int place = server->held;
	struct echo *first = start_echo(client, HOLD, SHORT);

	EVENTUALLY(server->held == place + 1);
	struct echo *second = start_echo(client, HOLD, SHORT);
	usleep(100000);
	ping(control);
	CHECK(server->held == place + 1 && answer(place));
	finish_echo(first);
	EVENTUALLY(server->held == place + 2);
	CHECK(answer(place + 1));
	finish_echo(second);
	CHECK(!overlaps(client));
	clnt_destroy(client);
}

static void calls_take_turns_without_consent(void)
{
	begin();
	check_turns(link_to(service));
	check_turns(connect_to(service));
	check_turns(udp_client_of(service));
	end();
}

static void check_overlap(CLIENT *client)
{
	u_int place = server->held;
	struct echo *first = start_echo(client, HOLD, SHORT);

	EVENTUALLY(server->held == place + 1);
	check_echo_by(client, ECHO, SHORT);
	CHECK(answer(place));
	finish_echo(first);
	CHECK(overlaps(client));
	clnt_destroy(client);
}

static void program_consents_to_overlap(void)
{
	begin();
	CLIENT *client = link_to(service);

	CHECK(!overlaps(client) && clnt_control(client, RDMARPC_CLSET_OVERLAP, &(int){ 1 }));
	check_overlap(client);
	check_overlap(overlapping(link_to(service)));
	CHECK(!overlaps(control));
	end();
}

static void setting_consents_to_overlap(void)
{
	CHECK(setenv("RDMARPC_OVERLAP", "always", 1) == 0);
	begin();
	check_overlap(link_to(service));
	end();
}

static void workers_consent_at_the_first_call(void)
{
	begin();
	CLIENT *fresh = connect_to(service), *udp = udp_client_of(service);

	ping(fresh);
	check_overlap(fresh);
	ping(udp);
	check_overlap(udp);
	check_overlap(link_to(service));
	end();
}

/* One nap is a small part of the timeout, and all of them together are longer. */
#define NAPS 28
#define NAP_LENGTH (is_slow() ? 150000 : 50000)
#define NAP_TIMEOUT ((struct timeval){ is_slow() ? 3 : 1, 0 })

static void *nap_once(void *client)
{
	u_int nap = NAP_LENGTH;

	CHECK(succeeded(client, CALL_WITHIN(NAP_TIMEOUT, (CLIENT *)client, NAP, xdr_u_int, &nap, xdr_u_int, &nap)));
	return NULL;
}

static void *nap_asynchronously(void *client)
{
	rdmarpc_call *calls[NAPS];
	u_int nap = NAP_LENGTH;

	for (int index = 0; index < NAPS; index++)
		calls[index] = SUBMIT_WITHIN(NAP_TIMEOUT, client, NAP, xdr_u_int, &nap, xdr_u_int, &nap);
	for (int index = NAPS; index-- > 0;)
		CHECK(succeeded(client, rdmarpc_wait(calls[index])));
	return NULL;
}

/* Each handle has a server of its own, so that they can all wait at the same time. */
static void waiting_in_line_uses_up_no_timeout(void)
{
	struct service services[4];
	struct threads threads = { 0 };

	for (int index = 0; index < 4; index++)
		services[index] = start_service(standard_dispatch, svc_run);
	CLIENT *clients[] = { link_to(services[0]), udp_client_of(services[1]), overlapping(link_to(services[2])),
			      link_to(services[3]) };
	for (int index = 0; index < 3; index++)
		add_threads(&threads, NAPS, nap_once, clients[index]);
	nap_asynchronously(clients[3]);
	join_threads(&threads);
	CHECK(tally->runs == 4 * NAPS + 1);
	for (int index = 0; index < 4; index++) {
		clnt_destroy(clients[index]);
		stop_service(services[index]);
	}
}

static _Atomic int is_over;
static _Atomic unsigned pings;

static void *keep_busy(void *client)
{
	for (; !is_over; pings++)
		ping(client);
	return NULL;
}

static void start_busy_threads(struct threads *threads, CLIENT *client)
{
	add_threads(threads, 3, keep_busy, client);
	EVENTUALLY(pings > 20);
}

static void stop_busy_threads(struct threads *threads)
{
	is_over = 1;
	join_threads(threads);
}

/* Neither a longer wait before it nor replies to later calls put a timeout off. */
static void timeout_comes_whatever_other_threads_do(void)
{
	struct threads threads = { 0 };

	begin();
	CLIENT *client = overlapping(link_to(service));
	struct echo *waiter = start_echo(client, HOLD, SHORT);

	EVENTUALLY(server->held == 1);
	let_time_out(client, SILENT, SHORT);
	start_busy_threads(&threads, client);
	let_time_out(client, SILENT, SHORT);
	stop_busy_threads(&threads);
	CHECK(answer(0));
	finish_echo(waiter);
	finish_with(client);
	end();
}

static void late_replies_are_read_on_a_busy_link(void)
{
	struct threads threads = { 0 };

	/* A thread that never sleeps has no other occasion to look at the socket. */
	if (!is_slow())
		CHECK(setenv("RDMARPC_POLL", "always", 0) == 0);
	begin();
	CLIENT *client = overlapping(link_to(service));

	start_busy_threads(&threads, client);
	for (int round = 0; round < (is_slow() ? 2 : 6); round++) {
		check_echo_by(client, LATER, round % 2 ? LONG : SHORT);
		check_echo_by(client, FORKED, round % 2 ? LONG : SHORT);
	}
	stop_busy_threads(&threads);
	finish_with(client);
	end();
}

/* The descriptor must speak well before the call's timeout would make it. */
static enum clnt_stat loop_until_finished(CLIENT *client, rdmarpc_call *call)
{
	enum clnt_stat status;

	do
		CHECK(is_readable(rdmarpc_clnt_fd(client), GENEROUS.tv_sec * 500));
	while ((status = rdmarpc_poll(call)) == RPC_INPROGRESS);
	return status;
}

static void run_event_loop(CLIENT *client)
{
	for (int round = 0; round < (is_slow() ? 12 : 100); round++) {
		struct echo *echo = submit_echo(client, round % 2 ? LATER : ECHO, SHORT);

		check_outcome(echo, loop_until_finished(client, echo->call));
	}
	rdmarpc_call *call = SUBMIT_WITHIN(BRIEFLY, client, SILENT, xdr_void, NULL, xdr_void, NULL);
	CHECK(loop_until_finished(client, call) == RPC_TIMEDOUT);
}

static void loop_beside_threads(CLIENT *client)
{
	struct threads threads = { 0 };
	struct echo *waiter = start_echo(overlapping(client), HOLD, SHORT);

	EVENTUALLY(server->held == 1);
	run_event_loop(client);
	CHECK(answer(0));
	finish_echo(waiter);
	start_busy_threads(&threads, client);
	run_event_loop(client);
	stop_busy_threads(&threads);
	clnt_destroy(client);
}

static void descriptor_tells_of_replies_that_other_threads_read(void)
{
	begin();
	loop_beside_threads(link_to(service));
	end();
}

static void descriptor_tells_of_datagrams_that_other_threads_read(void)
{
	begin();
	loop_beside_threads(udp_client_of(service));
	end();
}

/* More than any link has credits for, and than a connection may have running on workers. */
#define CROWD 140

static void deferred_calls_hold_up_no_other(void)
{
	struct echo *echoes[CROWD];

	begin();
	CLIENT *client = link_to(service);

	for (int index = 0; index < CROWD; index++)
		echoes[index] = submit_echo(client, HOLD, SHORT);
	check_echo_by(client, ECHO, LONG);
	EVENTUALLY(is_pending(echoes[0]) && server->held == CROWD);
	for (int place = CROWD; place-- > 0;)
		CHECK(answer(place));
	for (int index = 0; index < CROWD; index++)
		finish_echo(echoes[index]);
	finish_with(client);
	end();
}

static void calls_that_are_never_answered_hold_up_no_other(void)
{
	begin();
	CLIENT *client = link_to(service);

	for (int index = 0; index < CROWD; index++)
		CHECK(CALL_WITHIN(at_once, client, SILENT, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
	check_echo_by(client, ECHO, LONG);
	EVENTUALLY(server->silent == CROWD);
	for (unsigned count = CROWD + 1; count <= 2 * CROWD; count++) {
		struct echo *echo = submit_echo(client, SILENT, SHORT);

		EVENTUALLY(is_pending(echo) && server->silent == count);
		cancel_echo(echo);
	}
	check_echo_by(client, ECHO, LONG);
	finish_with(client);
	end();
}

/* The others call while the server is stuck at the start of one connection's long queue. */
static void serve_in_turn(void (*loop)(void))
{
	enum { QUEUED = 30, OTHERS = 2 };
	rdmarpc_call *calls[QUEUED + OTHERS];
	u_int places[QUEUED + OTHERS], nap = is_slow() ? 50000 : 10000;
	uint32_t reply[8];

	begin_with(waiting_dispatch, loop);
	CLIENT *greedy = link_to(service), *others[OTHERS] = { link_to(service), udp_client_of(service) };

	server->gate_is_shut = 1;
	suspend_server();
	for (int index = 0; index < QUEUED; index++)
		calls[index] = SUBMIT(greedy, GATED, xdr_u_int, &nap, xdr_u_int, &places[index]);
	CHECK(rdmarpc_poll(calls[0]) == RPC_INPROGRESS);
	resume_server();
	EVENTUALLY(server->gated > 0);
	for (int index = QUEUED; index < QUEUED + OTHERS; index++) {
		calls[index] = SUBMIT(others[index - QUEUED], GATED, xdr_u_int, &nap, xdr_u_int, &places[index]);
		CHECK(rdmarpc_poll(calls[index]) == RPC_INPROGRESS);
	}
	int newcomer = connected_socket(SOCK_STREAM, &service.address);
	send_words(newcomer, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, GATED, 0, 0, 0, 0, nap));
	server->gate_is_shut = 0;

	for (int index = 0; index < QUEUED + OTHERS; index++)
		CHECK(rdmarpc_wait(calls[index]) == RPC_SUCCESS);
	CHECK(recv(newcomer, reply, sizeof reply, MSG_WAITALL) == sizeof reply);
	u_int of_link = places[QUEUED], of_udp = places[QUEUED + 1], of_newcomer = ntohl(reply[7]);
	fprintf(stderr, "served after %u, %u and %u calls\n", of_link, of_udp, of_newcomer);
	CHECK(of_link < QUEUED * 2 / 3 && of_udp < QUEUED * 2 / 3 && of_newcomer < QUEUED * 2 / 3);
	close(newcomer);
	clnt_destroy(others[1]);
	finish_with(others[0]);
	finish_with(greedy);
	end();
}

static void connections_are_served_in_turn(void)
{
	serve_in_turn(svc_run);
}

static void own_loop_serves_connections_in_turn(void)
{
	serve_in_turn(own_loop);
}

/* Blocks all workers but one. A call that arrives together with the blocked ones must get through,
 * as must those of every connection, whichever thread it shares. */
static void block_workers(CLIENT *blocked, CLIENT **clients, int count)
{
	rdmarpc_call *calls[workers - 1];
	unsigned before = server->gated;

	server->gate_is_shut = 1;
	suspend_server();
	for (int index = 0; index < workers - 1; index++)
		calls[index] = SUBMIT(blocked, GATED, xdr_u_int, &(u_int){ 0 }, xdr_void, NULL);
	struct echo *behind = submit_echo(blocked, ECHO, SHORT);
	resume_server();
	finish_echo(behind);
	EVENTUALLY(server->gated == before + workers - 1);
	for (int index = 0; index < count; index++)
		check_echo_by(clients[index], index % 2 ? LATER : ECHO, SHORT);
	finish_with(link_to(service));
	server->gate_is_shut = 0;
	for (int index = 0; index < workers - 1; index++)
		CHECK(rdmarpc_wait(calls[index]) == RPC_SUCCESS);
}

static void block_handlers(void (*loop)(void), int by_udp)
{
	enum { CLIENTS = 5 };
	CLIENT *clients[CLIENTS];

	begin_with(waiting_dispatch, loop);
	for (int index = 0; index < CLIENTS; index++)
		clients[index] = index == 1 ? udp_client_of(service) : link_to(service);
	CLIENT *blocked = clients[by_udp];

	/* The procedure is new, then known to block, then known to be quick. */
	block_workers(blocked, clients, CLIENTS);
	block_workers(blocked, clients, CLIENTS);
	for (int i = 0; i < (is_slow() ? 50 : 2000); i++)
		CHECK_CALL(blocked, GATED, xdr_u_int, &(u_int){ 0 }, xdr_void, NULL);
	block_workers(blocked, clients, CLIENTS);
	for (int index = 0; index < CLIENTS; index++)
		clnt_destroy(clients[index]);
	end();
}

static void blocked_handlers_hold_up_no_other(void)
{
	block_handlers(svc_run, 0);
}

static void blocked_datagram_handlers_hold_up_no_other(void)
{
	block_handlers(svc_run, 1);
}

static void blocked_handlers_hold_up_no_other_in_own_loop(void)
{
	block_handlers(own_loop, 0);
}

/* After a pause, whatever watches for blocked handlers has gone to sleep too. */
static void blocked_one_way_call_holds_up_no_other(void)
{
	begin();
	CLIENT *client = link_to(service);

	usleep(200000);
	server->gate_is_shut = 1;
	CHECK(CALL_WITHIN(at_once, client, GATED, xdr_u_int, &(u_int){ 0 }, xdr_void, NULL) == RPC_TIMEDOUT);
	EVENTUALLY(server->gated == 1);
	check_echo_by(client, ECHO, LONG);
	server->gate_is_shut = 0;
	finish_with(client);
	end();
}

int main(void)
{
	return RUN_CASES(SERIAL_CASE(calls_take_turns_without_consent), SERIAL_CASE(program_consents_to_overlap),
			 SERIAL_CASE(setting_consents_to_overlap), WORKER_CASE(workers_consent_at_the_first_call),
			 SERIAL_CASE(waiting_in_line_uses_up_no_timeout), CASE(timeout_comes_whatever_other_threads_do),
			 CASE(late_replies_are_read_on_a_busy_link),
			 CASE(descriptor_tells_of_replies_that_other_threads_read),
			 WORKER_CASE(descriptor_tells_of_datagrams_that_other_threads_read),
			 CASE(deferred_calls_hold_up_no_other), CASE(calls_that_are_never_answered_hold_up_no_other),
			 CASE(connections_are_served_in_turn), CASE(own_loop_serves_connections_in_turn),
			 WORKER_CASE(blocked_handlers_hold_up_no_other),
			 WORKER_CASE(blocked_datagram_handlers_hold_up_no_other),
			 WORKER_CASE(blocked_handlers_hold_up_no_other_in_own_loop),
			 WORKER_CASE(blocked_one_way_call_holds_up_no_other));
}
