/* rdmarpc_watch and rdmarpc_completed. */
#include "../support/callers.h"
#include "../support/cut.h"
#include "../support/waiting.h"

#include <sys/epoll.h>

static struct echo *watched(struct echo *echo)
{
	rdmarpc_watch(echo->call, echo);
	return echo;
}

/* Sleeps until some calls have finished. */
static size_t await_some(CLIENT *client, struct echo **echoes, size_t most)
{
	size_t count;

	while ((count = rdmarpc_completed(client, (void **)echoes, most)) == 0)
		CHECK(poll(&(struct pollfd){ rdmarpc_clnt_fd(client), POLLIN, 0 }, 1, 1000 * GENEROUS.tv_sec) == 1);
	CHECK(count <= most);
	return count;
}

static struct echo *await_one(CLIENT *client)
{
	struct echo *echo;

	await_some(client, &echo, 1);
	return echo;
}

static void collect(CLIENT *client, size_t count)
{
	struct echo *echoes[50];

	for (size_t found; count > 0; count -= found) {
		CHECK((found = await_some(client, echoes, 50)) <= count);
		for (size_t i = 0; i < found; i++)
			check_outcome(echoes[i], rdmarpc_poll(echoes[i]->call));
	}
	CHECK(rdmarpc_completed(client, (void **)echoes, 50) == 0);
}

static void each_is_reported_once(void)
{
	size_t count = is_slow() ? 300 : 10000;

	begin_with(waiting_dispatch, svc_run);
	CLIENT *clients[] = { link_to(service), udp_client_of(service) };
	for (int which = 0; which < 2; which++, count /= 10) {
		for (size_t i = 0; i < count; i++)
			watched(submit_echo(clients[which], ECHO, i % 200));
		collect(clients[which], count);
		clnt_destroy(clients[which]);
	}
	end();
}

static void in_the_order_of_their_ends(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct echo *echoes[4], *late = new_echo(client, SILENT, 0), *none;

	for (u_int i = 0; i < 4; i++) {
		echoes[i] = watched(submit_echo(client, HOLD, SHORT));
		EVENTUALLY(rdmarpc_completed(client, (void **)&none, 1) == 0 && server->held == i + 1);
	}
	late->call = SUBMIT_WITHIN(BRIEFLY, client, SILENT, xdr_void, NULL, xdr_void, NULL);
	watched(late);
	CHECK(await_one(client) == late);
	/* An earlier call's reply would give it more time, had it not been reported. */
	CHECK(answer(2));
	finish_echo(echoes[2]);
	CHECK(rdmarpc_poll(late->call) == RPC_TIMEDOUT);
	free(late);
	cancel_echo(echoes[0]);
	CHECK(answer(0) && answer(3) && await_one(client) == echoes[3]);
	finish_echo(echoes[3]);
	CHECK(answer(1));
	collect(client, 1);
	CHECK(rdmarpc_completed(client, NULL, 1) == 0 && rdmarpc_completed(NULL, (void **)&none, 1) == 0);
	finish_with(client);
	end();
}

static void handles_on_one_socket(void)
{
	int fd;

	begin_with(waiting_dispatch, svc_run);
	CHECK(clnt_control(control, CLGET_FD, &fd));
	CLIENT *other = clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0);
	struct echo *first = submit_echo(control, ECHO, SHORT), *second = watched(submit_echo(other, ECHO, LONG));

	CHECK(await_one(other) == second);
	finish_echo(second);
	/* It has most likely had its reply. */
	watched(first);
	collect(other, 0);
	collect(control, 1);
	clnt_destroy(other);
	end();
}

static void *collect_hundred(void *client)
{
	collect(client, 100);
	return NULL;
}

static void beside_other_threads(void)
{
	struct threads threads = { 0 };

	begin_with(waiting_dispatch, svc_run);
	add_threads(&threads, 1, collect_hundred, control);
	for (int i = 0; i < 100; i++) {
		watched(submit_echo(control, ECHO, SHORT));
		check_echo(control, SHORT, i);
	}
	join_threads(&threads);
	end();
}

static void the_link_and_then_the_server_fail(void)
{
	service = start_service(standard_dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (int i = 0; i < 20; i++)
		watched(submit_echo(client, ECHO, SHORT));
	if (runs_on("rdma") || !strcmp(rdmarpc_clnt_transport(client), "shm"))
		cut_link(rdmarpc_clnt_transport(client));
	collect(client, 20);
	struct echo *echo = new_echo(upgraded(client), NAP, 0);
	echo->call = SUBMIT(client, NAP, xdr_u_int, &(u_int){ 50000000 }, xdr_void, NULL);
	watched(echo);
	stop_service(service);
	CHECK(await_one(client) == echo);
	enum clnt_stat status = rdmarpc_poll(echo->call);
	CHECK(status == RPC_CANTRECV || status == RPC_CANTSEND);
	free(echo);
	clnt_destroy(client);
}

/* It takes one look for each event, so every reply needs an edge of its own. */
static void an_edge_triggered_loop_gets_every_reply(void)
{
	enum { MOST = 8 };
	int set = epoll_create1(0), left = is_slow() ? 200 : 20000, in_flight = 0;
	struct echo *echoes[MOST];

	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	CHECK(epoll_ctl(set, EPOLL_CTL_ADD, rdmarpc_clnt_fd(client), &(struct epoll_event){ .events = EPOLLIN | EPOLLET }) == 0);
	while (left + in_flight > 0) {
		for (int wanted = 1 + left / 50 % MOST; left > 0 && in_flight < wanted; left--, in_flight++)
			watched(submit_echo(client, ECHO, left % 100));
		CHECK(epoll_wait(set, &(struct epoll_event){ 0 }, 1, 1000 * GENEROUS.tv_sec) == 1);
		size_t found = rdmarpc_completed(client, (void **)echoes, MOST);
		for (size_t i = 0; i < found; i++, in_flight--)
			finish_echo(echoes[i]);
	}
	clnt_destroy(client);
	close(set);
	end();
}

/* After quick replies the descriptor may be readable only so that the loop polls. That must end. */
static void a_loop_sleeps_once_replies_are_slow(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct pollfd readable = { rdmarpc_clnt_fd(client), POLLIN, 0 };
	struct echo *echo, *none;
	int wakes = 0;

	for (int i = 0; i < (is_slow() ? 20 : 5000); i++) {
		watched(submit_echo(client, ECHO, 0));
		collect(client, 1);
	}
	CHECK(poll(&readable, 1, 0) == 0);
	echo = watched(submit_echo(client, HOLD, SHORT));
	EVENTUALLY(rdmarpc_completed(client, (void **)&none, 1) == 0 && server->held == 1);
	while (poll(&readable, 1, 100) == 1)
		CHECK(rdmarpc_completed(client, (void **)&none, 1) == 0 && ++wakes <= 10);
	CHECK(answer(0) && await_one(client) == echo);
	finish_echo(echo);
	CHECK(poll(&readable, 1, 0) == 0);
	clnt_destroy(client);
	end();
}

int main(void)
{
	return RUN_CASES(CASE(each_is_reported_once), CASE(in_the_order_of_their_ends), CASE(handles_on_one_socket),
			 CASE(beside_other_threads), CASE(the_link_and_then_the_server_fail),
			 CASE(an_edge_triggered_loop_gets_every_reply), CASE(a_loop_sleeps_once_replies_are_slow));
}
