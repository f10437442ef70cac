/* Client handles against a server that is played by hand: requests, bytes, errors and timeouts. */
#include "wire.h"

#include <fcntl.h>
#include <time.h>

#define ACCEPTED xid, REPLY, MSG_ACCEPTED, AUTH_NONE, 0

static const struct timeval at_once = { 0, 0 }, barely = { 0, 2000 }, briefly = { 0, 50000 }, a_while = { 3, 0 };

/* The handle, its socket, and the server's end. */
static CLIENT *client;
static int own, server;
static struct sockaddr_in address;

/* The xid of the next call. */
static uint32_t xid;

/* On a stream libtirpc sends another xid than was set, so a call finds out which. */
static void fix_xid(uint32_t wanted)
{
	uint32_t words[16], last;

	CHECK(clnt_control(client, CLSET_XID, &wanted));
	CHECK(CALL_WITHIN(is_stream(server) ? at_once : barely, client, 0, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
	CHECK(is_readable(server, 1000) && recv(server, words, sizeof words, 0) >= 40);
	xid = ntohl(words[is_stream(server)]);
	CHECK(clnt_control(client, CLGET_XID, &last) && last == xid && (is_stream(server) || xid == wanted));
	CHECK(clnt_control(client, CLSET_XID, &wanted));
}

static void open_pair(int type)
{
	struct netbuf where = { sizeof address, sizeof address, &address };
	struct sockaddr_in caller;

	server = bound_socket(type, &address);
	if (type == SOCK_STREAM) {
		int listener = server;

		own = socket(AF_INET, SOCK_STREAM, 0);
		client = clnt_vc_create(own, &where, TEST_PROGRAM, TEST_VERSION, 0, 0);
		server = accept(listener, NULL, NULL);
		close(listener);
	} else {
		own = bound_socket(type, &caller);
		client = clnt_dg_create(own, &where, TEST_PROGRAM, TEST_VERSION, 0, 0);
		CHECK(connect(server, (struct sockaddr *)&caller, sizeof caller) == 0);
	}
	CHECK(client != NULL);
	fix_xid(0x1000);
}

static void close_pair(void)
{
	clnt_destroy(client);
	CHECK(close(own) == 0);
	close(server);
}

static void show_error(const char *label, enum clnt_stat status)
{
	struct rpc_err error;

	clnt_geterr(client, &error);
	printf("%s; returned %d, kept %d\n", clnt_sperror(client, label), status, error.re_status);
}

static void call(const char *label, struct timeval timeout)
{
	u_int result = 0;

	show_error(label, CALL_WITHIN(timeout, client, 7, xdr_u_int, &(u_int){ 0xabc }, xdr_u_int, &result));
	printf("  result %u\n", result);
}

static void show_time(const char *label, u_int request)
{
	struct timeval time = { 77, 77 };
	bool_t known = clnt_control(client, request, &time);

	printf("%s: %d %ld.%06ld\n", label, known, (long)time.tv_sec, (long)time.tv_usec);
}

static void show_word(const char *label, u_int request)
{
	uint32_t word = 77;
	bool_t known = clnt_control(client, request, &word);

	printf("%s: %d %x\n", label, known, word);
}

/* libtirpc takes no shorter address. */
static bool_t move_to(struct sockaddr_in target)
{
	struct sockaddr_storage storage = { 0 };
	struct netbuf where = { sizeof storage, sizeof storage, memcpy(&storage, &target, sizeof target) };

	return clnt_control(client, CLSET_SVC_ADDR, &where);
}

static void requests(int type)
{
	struct timeval times[] = { { 3, 4 }, { 0, 0 }, { -2, 5 }, { 1, -2 }, { 1, 999999 },
				   { 1, 1000001 }, { 100000000, 0 }, { 100000001, 0 } };
	struct sockaddr_in copy;
	struct netbuf where;
	int fd;

	open_pair(type);
	SHOW(client->cl_auth->ah_cred.oa_flavor);
	SHOW(client->cl_netid || client->cl_tp);
	SHOW(fcntl(own, F_GETFL) & O_NONBLOCK);
	for (u_int request = 0; request < 24; request++)
		printf("request %u with NULL: %d\n", request, clnt_control(client, request, NULL));
	SHOW(clnt_control(client, CLSET_PUSH_TIMOD, &fd) || clnt_control(client, CLSET_POP_TIMOD, &fd));
	SHOW(clnt_control(client, 0, &fd) || clnt_control(client, 21, &fd));
	SHOW(clnt_control(client, CLSET_ASYNC, &(int){ 0 }));
	SHOW(clnt_control(client, CLSET_CONNECT, &(int){ 0 }));
	CHECK(clnt_control(client, CLGET_FD, &fd) && fd == own);
	CHECK(clnt_control(client, CLGET_SERVER_ADDR, &copy) && !memcmp(&copy, &address, sizeof copy));
	CHECK(clnt_control(client, CLGET_SVC_ADDR, &where) && !memcmp(where.buf, &address, sizeof copy));
	SHOW(where.len);
	SHOW(move_to(address));

	CHECK(clnt_control(client, CLSET_PROG, &(uint32_t){ 0x1234 }));
	CHECK(clnt_control(client, CLSET_VERS, &(uint32_t){ 9 }));
	show_word("program", CLGET_PROG);
	show_word("version", CLGET_VERS);
	show_time("retry at first", CLGET_RETRY_TIMEOUT);
	if (type == SOCK_DGRAM)
		show_time("timeout at first", CLGET_TIMEOUT);
	call("unanswered", briefly);
	show_arrivals("call", server, xid);
	show_time("timeout after a call", CLGET_TIMEOUT);
	for (size_t i = 0; i < sizeof times / sizeof *times; i++) {
		printf("time %zu: %d %d\n", i, clnt_control(client, CLSET_TIMEOUT, &times[i]),
		       clnt_control(client, CLSET_RETRY_TIMEOUT, &times[i]));
		show_time("  timeout", CLGET_TIMEOUT);
		show_time("  retry", CLGET_RETRY_TIMEOUT);
	}
	/* On a datagram handle this gives the choice back to each call. */
	SHOW(clnt_control(client, CLSET_TIMEOUT, (&(struct timeval){ -1, -1 })));
	show_time("timeout at last", CLGET_TIMEOUT);
	close_pair();
}

static void answer(int type, const char *label, const uint32_t *words, size_t count)
{
	open_pair(type);
	send_words(server, words, count);
	call(label, (struct timeval){ 0, 200000 });
	close_pair();
}

static void replies(int type)
{
	answer(type, "success", WORDS(ACCEPTED, SUCCESS, 42));
	answer(type, "more than the result", WORDS(ACCEPTED, SUCCESS, 42, 43));
	answer(type, "no result", WORDS(ACCEPTED, SUCCESS));
	answer(type, "a verifier", WORDS(xid, REPLY, MSG_ACCEPTED, AUTH_SHORT, 4, 1, SUCCESS, 42));
	for (uint32_t status = PROG_UNAVAIL; status <= SYSTEM_ERR + 1; status++)
		answer(type, "accepted", WORDS(ACCEPTED, status, 2, 5));
	answer(type, "RPC version", WORDS(xid, REPLY, MSG_DENIED, RPC_MISMATCH, 3, 4));
	for (uint32_t why = AUTH_OK; why <= AUTH_FAILED + 1; why++)
		answer(type, "denied", WORDS(xid, REPLY, MSG_DENIED, AUTH_ERROR, why));
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static bool_t xdr_failing(XDR *xdrs, void *unused)
{
	(void)unused;
	return xdrs->x_op == XDR_FREE;
}

static void timeouts(int type)
{
	open_pair(type);
	CHECK(clnt_control(client, CLSET_TIMEOUT, (void *)&briefly));
	double start = now();
	call("CLSET_TIMEOUT wins", a_while);
	CHECK(now() - start >= 0.049 && now() - start < a_while.tv_sec);
	close_pair();

	open_pair(type);
	clnt_control(client, CLSET_RETRY_TIMEOUT, (void *)&briefly);
	send_words(server, WORDS(xid + 1, REPLY, MSG_ACCEPTED, AUTH_NONE, 0, SUCCESS, 1));
	send_words(server, WORDS(ACCEPTED, SUCCESS, 2));
	call("after another call's reply", a_while);
	close_pair();

	/* libtirpc sends no datagram that has a zero timeout. */
	open_pair(type);
	call("zero timeout", at_once);
	if (type == SOCK_STREAM)
		show_arrivals("call", server, xid);
	close_pair();

	open_pair(type);
	show_error("no result routine", CALL_WITHIN(at_once, client, 7, xdr_void, NULL, NULL, NULL));
	if (type == SOCK_STREAM)
		show_arrivals("call", server, xid);
	close_pair();

	open_pair(type);
	send_words(server, WORDS(ACCEPTED, SUCCESS, 1));
	CHECK(clnt_control(client, CLSET_TIMEOUT, (void *)&briefly));
	call("zero timeout after CLSET_TIMEOUT", at_once);
	close_pair();

	open_pair(type);
	show_error("bad arguments", CALL_WITHIN(briefly, client, 7, xdr_failing, NULL, xdr_void, NULL));
	close_pair();
}

static void lost_server(int type)
{
	open_pair(type);
	close(server);
	server = -1;
	call("the server has gone", a_while);
	close_pair();
}

static void retransmission(void)
{
	char first[64], again[64];
	int copies = 0;

	open_pair(SOCK_DGRAM);
	CHECK(clnt_control(client, CLSET_RETRY_TIMEOUT, (&(struct timeval){ 0, 100000 })));
	call("never answered", (struct timeval){ 0, 550000 });
	ssize_t len = recv(server, first, sizeof first, 0);
	for (; is_readable(server, 0); copies++)
		CHECK(recv(server, again, sizeof again, 0) == len && !memcmp(first, again, len));
	CHECK(copies >= 2 && copies <= 6);
	close_pair();
}

static void datagram_options(void)
{
	struct sockaddr_in other;

	open_pair(SOCK_DGRAM);
	int second = bound_socket(SOCK_DGRAM, &other);
	CHECK(move_to(other));
	CHECK(clnt_control(client, CLSET_CONNECT, &(int){ 1 }));
	call("moved", barely);
	show_arrivals("at the first address", server, xid);
	show_arrivals("at the second", second, xid);
	SHOW(getpeername(own, (struct sockaddr *)&other, &(socklen_t){ sizeof other }));
	close(second);
	close_pair();

	open_pair(SOCK_DGRAM);
	CHECK(clnt_control(client, CLSET_ASYNC, &(int){ 1 }));
	call("first half", barely);
	CHECK(clnt_control(client, CLGET_XID, &xid));
	show_arrivals("call", server, xid);
	u_int result = 0;
	send_words(server, WORDS(ACCEPTED, SUCCESS, 42));
	show_error("second half", CALL_WITHIN(briefly, client, 7, NULL, NULL, xdr_u_int, &result));
	SHOW(result);
	show_arrivals("call", server, xid);
	close_pair();
}

static void creation(void)
{
	struct netbuf where = { sizeof address, sizeof address, &address };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	close(bound_socket(SOCK_STREAM, &address));
	CHECK(!clnt_vc_create(fd, &where, TEST_PROGRAM, TEST_VERSION, 0, 0));
	puts(clnt_spcreateerror("refused"));
	close(fd);
	CHECK(!clnt_vc_create(fd, &where, TEST_PROGRAM, TEST_VERSION, 0, 0));
	puts(clnt_spcreateerror("closed"));
	CHECK(!clnt_dg_create(fd, &where, TEST_PROGRAM, TEST_VERSION, 0, 0));
	SHOW(rpc_createerr.cf_stat);
	fd = socket(AF_INET, SOCK_DGRAM, 0);
	CHECK(!clnt_dg_create(fd, NULL, TEST_PROGRAM, TEST_VERSION, 0, 0));
	puts(clnt_spcreateerror("no address"));
	close(fd);
}

int main(void)
{
	setlinebuf(stdout);
	for (int type = SOCK_STREAM; type <= SOCK_DGRAM; type++) {
		printf("== socket type %d\n", type);
		requests(type);
		replies(type);
		timeouts(type);
		lost_server(type);
	}
	retransmission();
	datagram_options();
	creation();
	return 0;
}
