/* What is kept for calls that are unread, unanswered or abandoned has a bound in bytes.
 * The limits leave room for stacks and for what malloc keeps; at native speed each load is well
 * beyond them. */
#include "../support/callers.h"
#include "../support/waiting.h"
#include "../support/wire.h"

#define MIB (1u << 20)
#define BULK_LEN (getenv("TEST_VALGRIND") ? MIB : 4 * MIB)

enum { BULK = FIRST_OWN_PROCEDURE, BULK_LATER, BULK_THEN_FORK, BULK_FROM_HELPER, PAUSED, MEDIUM };

/* Made before the server starts, so that all it gains is the library's. */
static struct blob bulk;

static void *send_bulk(void *xprt)
{
	/* Long enough for other workers to take calls meanwhile. */
	usleep(2000);
	svc_sendreply(xprt, XDRPROC(xdr_blob), &bulk);
	tally->counted++;
	return NULL;
}

static bool_t xdr_bulk_start(XDR *xdrs, u_int *len)
{
	return xdr_opaque(xdrs, bulk.bytes, *len);
}

/* Its record has begun to leave by the time that it waits for the gate. */
static bool_t xdr_paused(XDR *xdrs, u_int *len)
{
	bool_t encoded = xdr_bulk_start(xdrs, len);

	server->gated++;
	EVENTUALLY(!server->gate_is_shut);
	return encoded;
}

static bool_t xdr_announced_bulk(XDR *xdrs, struct blob *blob)
{
	server->gated++;
	return xdr_blob(xdrs, blob);
}

static void *send_announced_bulk(void *xprt)
{
	svc_sendreply(xprt, XDRPROC(xdr_announced_bulk), &bulk);
	return NULL;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == BULK_THEN_FORK || request->rq_proc == BULK_FROM_HELPER)
		CHECK(setsockopt(xprt->xp_fd, SOL_SOCKET, SO_SNDBUF, &(int){ 1 << 16 }, sizeof(int)) == 0);
	switch (request->rq_proc) {
	case BULK:
		send_bulk(xprt);
		break;
	case BULK_LATER:
		detach(send_bulk, xprt);
		break;
	case BULK_THEN_FORK:
		send_bulk(xprt);
		if (spawn() == 0) {
			VALGRIND_CLO_CHANGE("--leak-check=no");
			svc_destroy(xprt);
			server->forked++;
			_exit(0);
		}
		break;
	case BULK_FROM_HELPER:
		detach(send_announced_bulk, xprt);
		EVENTUALLY(server->gated > 0);
		break;
	case PAUSED:
		svc_sendreply(xprt, XDRPROC(xdr_paused), &(u_int){ 300000 });
		break;
	case MEDIUM:
		svc_sendreply(xprt, XDRPROC(xdr_bulk_start), &(u_int){ 48000 });
		tally->counted++;
		break;
	default:
		waiting_dispatch(request, xprt);
	}
}

/* A server is charged only for its own memory, as a link's shared memory is the client's. */
static double server_mib(void)
{
	return status_field(service.pid, "RssAnon:") / 1024.0;
}

static double client_mib(void)
{
	return status_field(getpid(), "VmRSS:") / 1024.0;
}

static double at_start;

static void begin_in(void (*loop)(void))
{
	bulk = new_blob(BULK_LEN, 1);
	begin_with(dispatch, loop);
	at_start = server_mib();
}

static void begin(void)
{
	begin_in(svc_run);
}

/* The most that the server has gained, by the time that it sends no more replies. It must go on
 * serving others. */
static double settled_growth(void)
{
	double most = 0;

	for (unsigned quiet = 0, sent = 0; quiet < 10; quiet++) {
		usleep(is_slow() ? 50000 : 15000);
		check_echo_by(control, ECHO, SHORT);
		if (sent != tally->counted) {
			sent = tally->counted;
			quiet = 0;
		}
		double growth = server_mib() - at_start;
		most = growth > most ? growth : most;
	}
	return most;
}

/* Returns the record's xid. */
static uint32_t skip_record(int fd, size_t expected)
{
	static char bytes[1 << 16];
	uint32_t mark, xid = 0;
	size_t total = 0;

	do {
		CHECK(recv(fd, &mark, 4, MSG_WAITALL) == 4);
		mark = ntohl(mark);
		for (size_t left = mark & ~LAST_FRAGMENT, len; left > 0; left -= len, total += len) {
			len = left < sizeof bytes ? left : sizeof bytes;
			CHECK(recv(fd, bytes, len, MSG_WAITALL) == (ssize_t)len);
			if (total == 0)
				memcpy(&xid, bytes, 4);
		}
	} while (!(mark & LAST_FRAGMENT));
	CHECK(total == expected);
	return ntohl(xid);
}

/* Once the client reads after all, it gets each reply once. */
static void leave_replies_unread(rpcproc_t procedure)
{
	uint32_t calls = is_slow() ? 16 : 48;
	uint64_t answered = 0;
	int fd = connected_socket(SOCK_STREAM, &service.address);

	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &GENEROUS, sizeof GENEROUS) == 0);
	for (uint32_t xid = 0; xid < calls; xid++)
		send_words(fd, WORDS(xid, CALL, 2, TEST_PROGRAM, TEST_VERSION, procedure, 0, 0, 0, 0));
	CHECK_AT_MOST(settled_growth(), 16 + 4 + 16);
	for (uint32_t count = 0; count < calls; count++)
		answered |= 1ull << skip_record(fd, 36 + BULK_LEN) % 64;
	CHECK(answered == (1ull << calls) - 1);
	close(fd);
	end();
}

static void unread_replies(void)
{
	begin();
	leave_replies_unread(BULK);
}

static void unread_replies_in_own_loop(void)
{
	begin_in(own_loop);
	leave_replies_unread(BULK);
}

static void unread_replies_of_many_workers(void)
{
	set_workers(24);
	begin();
	leave_replies_unread(BULK);
}

static void unread_replies_of_other_threads(void)
{
	begin();
	leave_replies_unread(BULK_LATER);
}

/* It sends until the server takes no more. */
static void client_that_only_sends(void)
{
	enum { LEN = 1 << 16 };
	static uint32_t record[14 + LEN / 4];
	uint32_t header[] = { LAST_FRAGMENT | (sizeof record - 4), 1, CALL, 2, TEST_PROGRAM, TEST_VERSION, ECHO,
			      0, 0, 0, 0, 0, LEN };
	size_t sent = 0;

	for (size_t index = 0; index < sizeof header / 4; index++)
		record[index] = htonl(header[index]);
	begin();
	struct pollfd client = { connected_socket(SOCK_STREAM, &service.address), POLLOUT, 0 };

	while (poll(&client, 1, is_slow() ? 1000 : 200) == 1) {
		size_t at = sent % sizeof record;
		ssize_t len = send(client.fd, (char *)record + at, sizeof record - at, MSG_DONTWAIT | MSG_NOSIGNAL);

		CHECK(len > 0 && (sent += len) < 256 * MIB);
	}
	CHECK_AT_MOST(settled_growth(), 16 + 24);
	close(client.fd);
	end();
}

/* A link keeps 32 MiB of them, and the rest go by TCP. */
static void replies_that_are_not_fetched(void)
{
	enum { CALLS = 32 };
	rdmarpc_call *calls[CALLS];

	begin();
	CLIENT *client = link_to(service);

	suspend_server();
	for (int index = 0; index < CALLS; index++)
		calls[index] = SUBMIT(client, BULK, xdr_void, NULL, xdr_void, NULL);
	CHECK(rdmarpc_poll(calls[0]) == RPC_INPROGRESS);
	resume_server();
	EVENTUALLY(tally->counted > 0);
	CHECK_AT_MOST(settled_growth(), (runs_on("tcp") ? 0 : 32 + 4) + 16 + 4 + 16);
	for (int index = 0; index < CALLS; index++)
		rdmarpc_cancel(calls[index]);
	clnt_destroy(client);
	end();
}

/* Each serving thread keeps 16 MiB of them. */
static void unread_arguments_of_unanswered_calls(void)
{
	begin();
	CLIENT *client = link_to(service);

	for (unsigned count = 1; count <= (is_slow() ? 48 : 160); count++) {
		struct echo *echo = submit_echo(client, SILENT, MIB);

		EVENTUALLY(is_pending(echo) && server->silent == count);
		cancel_echo(echo);
	}
	CHECK_AT_MOST(server_mib() - at_start, 16 * (workers ?: 1) + 20);
	finish_with(client);
	end();
}

/* A first flood fills whatever the server keeps, and a longer one then adds next to nothing. */
static void one_way_calls_without_end(void)
{
	u_int flood = is_slow() ? 500 : 50000;

	begin();
	CLIENT *client = overlapping(link_to(service));

	send_batched(client, SILENT, flood);
	ping(client);
	double server_before = server_mib(), client_before = client_mib();
	CHECK_AT_MOST(server_before - at_start, 48);
	send_batched(client, SILENT, 4 * flood);
	ping(client);
	EVENTUALLY(server->silent == 5 * flood);
	CHECK_AT_MOST(server_mib() - server_before, 16);
	CHECK_AT_MOST(client_mib() - client_before, 8);
	finish_with(client);
	end();
}

static void unanswered_calls_of_closed_connections(void)
{
	begin();
	for (u_int place = 0; place < (is_slow() ? 6 : 100); place++) {
		CLIENT *client = link_to(service);
		struct echo *echo = submit_echo(client, HOLD_UNREAD, MIB);

		EVENTUALLY(is_pending(echo) && server->held > place);
		cancel_echo(echo);
		clnt_destroy(client);
		EVENTUALLY(has_closed(place));
	}
	CHECK_AT_MOST(server_mib() - at_start, 16 * (workers ?: 1) + 20);
	end();
}

static void time_out(CLIENT *client, struct blob *blob)
{
	struct timeval timeout = { 0, 500 };

	CHECK(rdmarpc_wait(SUBMIT_WITHIN(timeout, client, PUT, xdr_blob, blob, xdr_void, NULL)) == RPC_TIMEDOUT);
}

static void cancel(CLIENT *client, struct blob *blob)
{
	rdmarpc_cancel(SUBMIT(client, PUT, xdr_blob, blob, xdr_void, NULL));
}

/* The handle works again when the server does. */
static void abandon_calls(void (*abandon)(CLIENT *, struct blob *), u_int count, u_int len)
{
	struct blob blob = new_blob(len, 1);

	begin();
	CLIENT *client = link_to(service);
	double before = client_mib();

	suspend_server();
	for (u_int index = 0; index < count; index++)
		abandon(client, &blob);
	CHECK_AT_MOST(client_mib() - before, (runs_on("tcp") ? 1 : 64) + 1 + 12);
	resume_server();
	CHECK_CALL(client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	check_echo_by(client, ECHO, LONG);
	free(blob.bytes);
	finish_with(client);
	end();
}

static void large_calls_time_out_at_a_stopped_server(void)
{
	abandon_calls(time_out, is_slow() ? 96 : 200, MIB);
}

static void large_calls_are_cancelled_at_a_stopped_server(void)
{
	abandon_calls(cancel, is_slow() ? 96 : 200, MIB);
}

static void small_calls_are_cancelled_at_a_stopped_server(void)
{
	abandon_calls(cancel, is_slow() ? 3000 : 300000, 400);
}

static void queued_calls_are_small(void)
{
	u_int count = is_slow() ? 2000 : 30000;
	rdmarpc_call **calls = malloc(count * sizeof *calls);
	u_int *places = malloc(count * sizeof *places);
	char *seen = calloc(count, 1);

	begin();
	CLIENT *client = overlapping(link_to(service));
	CHECK(rdmarpc_clnt_fd(client) >= 0);
	double before = client_mib();

	suspend_server();
	for (u_int index = 0; index < count; index++)
		calls[index] = SUBMIT(client, GATED, xdr_u_int, &(u_int){ 0 }, xdr_u_int, &places[index]);
	CHECK_AT_MOST(client_mib() - before, 1 + count * 768.0 / MIB);
	resume_server();
	for (u_int index = 0; index < count; index++) {
		CHECK(rdmarpc_wait(calls[index]) == RPC_SUCCESS);
		CHECK(places[index] < count && !seen[places[index]]++ && (workers || places[index] == index));
	}
	free(calls);
	free(places);
	free(seen);
	finish_with(client);
	end();
}

static int call_by_hand(rpcproc_t procedure)
{
	int fd = connected_socket(SOCK_STREAM, &service.address);

	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &GENEROUS, sizeof GENEROUS) == 0);
	send_words(fd, WORDS(0, CALL, 2, TEST_PROGRAM, TEST_VERSION, procedure, 0, 0, 0, 0));
	return fd;
}

static void replies_behind_a_slow_encoder(void)
{
	begin();
	server->gate_is_shut = 1;
	int fd = call_by_hand(PAUSED);

	EVENTUALLY(server->gated > 0);
	for (uint32_t xid = 1; xid <= (is_slow() ? 100 : 1000); xid++)
		send_words(fd, WORDS(xid, CALL, 2, TEST_PROGRAM, TEST_VERSION, MEDIUM, 0, 0, 0, 0));
	CHECK_AT_MOST(settled_growth(), 16);
	server->gate_is_shut = 0;
	CHECK(skip_record(fd, 24 + 300000) == 0);
	for (int count = is_slow() ? 100 : 1000; count > 0; count--)
		skip_record(fd, 24 + 48000);
	close(fd);
	end();
}

/* Nothing but the next reply may follow the long one. */
static void read_bulk_late(rpcproc_t procedure, _Atomic unsigned *progress)
{
	int fd = call_by_hand(procedure);

	/* Another client's calls end the reply's wait. */
	EVENTUALLY((ping(control), *progress > 0));
	usleep(50000);
	skip_record(fd, 24 + xdr_sizeof(XDRPROC(xdr_blob), &bulk));
	send_words(fd, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, MEDIUM, 0, 0, 0, 0));
	CHECK(skip_record(fd, 24 + 48000) == 1);
	close(fd);
	end();
}

static void child_leaves_the_backlog_to_its_parent(void)
{
	/* While another worker is free, the reply holds nobody up. */
	if (workers)
		set_workers(1);
	begin();
	read_bulk_late(BULK_THEN_FORK, &server->forked);
}

static void helper_finishes_its_reply_in_own_loop(void)
{
	begin_in(own_loop);
	read_bulk_late(BULK_FROM_HELPER, &server->gated);
}

int main(void)
{
	return RUN_CASES(CASE(unread_replies), CASE(unread_replies_in_own_loop),
			 WORKER_CASE(unread_replies_of_many_workers), WORKER_CASE(unread_replies_of_other_threads),
			 CASE(client_that_only_sends), CASE(replies_that_are_not_fetched),
			 CASE(unread_arguments_of_unanswered_calls), CASE(one_way_calls_without_end),
			 CASE(unanswered_calls_of_closed_connections), CASE(large_calls_time_out_at_a_stopped_server),
			 CASE(large_calls_are_cancelled_at_a_stopped_server),
			 CASE(small_calls_are_cancelled_at_a_stopped_server), CASE(queued_calls_are_small),
			 WORKER_CASE(replies_behind_a_slow_encoder), CASE(child_leaves_the_backlog_to_its_parent),
			 SERIAL_CASE(helper_finishes_its_reply_in_own_loop));
}
