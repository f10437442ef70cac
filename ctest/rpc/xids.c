/* Xids are random enough for a reply cache, and only rdmarpc's clients show its mark. */
#include "../support/cases.h"
#include "../support/wire.h"

#define CONTROL 0x3f52444du

static struct service service;

/* From docs/protocol.md. */
static int is_counted(uint32_t from, uint32_t to)
{
	return labs((int32_t)(to - from)) < 65536 || labs((int32_t)(ntohl(to) - ntohl(from))) < 65536;
}

static uint32_t mark_after(uint32_t previous, uint32_t kind)
{
	for (;; kind += 2) {
		uint32_t x = previous ^ CONTROL * kind;

		for (int round = 0; round < 2; round++)
			x = (x ^ x >> 16) * 0x9e3779b1;
		if (!is_counted(previous, x ^= x >> 16))
			return x;
	}
}

/* The next message, which must come. Returns its length in words. */
static size_t receive(int fd, uint32_t words[static 32])
{
	size_t len = 4 * 32;

	CHECK(is_readable(fd, 30000));
	if (is_stream(fd)) {
		CHECK(recv(fd, words, 4, MSG_WAITALL) == 4);
		CHECK((len = ntohl(words[0]) & ~LAST_FRAGMENT) <= 4 * 32);
	}
	len = recv(fd, words, len, is_stream(fd) ? MSG_WAITALL : 0) / 4;
	for (size_t i = 0; i < len; i++)
		words[i] = ntohl(words[i]);
	return len;
}

/* Makes a null call, and returns the xid of the first message that follows. */
static uint32_t first_answer(int fd, uint32_t xid)
{
	uint32_t words[32];

	send_words(fd, WORDS(xid, CALL, 2, TEST_PROGRAM, TEST_VERSION, 0, 0, 0, 0, 0));
	CHECK(receive(fd, words) >= 6);
	return words[0];
}

static void with_a_cache(int unused)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in address;

	CHECK(getsockname(unused, (struct sockaddr *)&address, &(socklen_t){ sizeof address }) == 0);
	CHECK(bind(fd, (struct sockaddr *)&address, sizeof address) == 0);
	SVCXPRT *xprt = svc_dg_create(fd, 0, 0);
	CHECK(xprt && svc_dg_enablecache(xprt, 4096));
	CHECK(svc_reg(xprt, TEST_PROGRAM, TEST_VERSION, standard_dispatch, NULL));
	tally->flag = 1;
	svc_run();
}

/* Among 4,000 xids of 32 random bits, three repeat once in a billion runs. Of 20 bits, seven would. */
static void new_handles_do_not_meet_cached_replies(void)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0), handles = is_slow() ? 500 : 2000, wrong = 0;

	service = start_own(with_a_cache);
	EVENTUALLY(tally->flag);
	for (int i = 0; i < handles; i++) {
		CLIENT *client = clntudp_create(&service.address, TEST_PROGRAM, TEST_VERSION, patient, &fd);

		for (u_int seed = 2 * i; seed < 2u * i + 2; seed++) {
			struct blob sent = new_blob(0, seed), received = { 0 };

			CHECK_CALL(client, ECHO, xdr_blob, &sent, xdr_blob, &received);
			wrong += received.seed != seed;
			free(sent.bytes);
		}
		clnt_destroy(client);
	}
	/* Two handles with one first xid have the same second. */
	CHECK(wrong <= 2 * 2);
	stop_service(service);
}

static void other_clients_get_only_their_replies(void)
{
	unsigned seed = 1;

	service = start_service(standard_dispatch, svc_run);
	for (int round = 0; round < (is_slow() ? 40 : 1000); round++) {
		int fd = connected_socket(round % 2 ? SOCK_STREAM : SOCK_DGRAM, &service.address);
		uint32_t xid = rand_r(&seed) * 2654435761u;

		for (int call = 0; call < 8; call++) {
			const uint32_t next[] = { xid + 1, xid - 1, htonl(ntohl(xid) - 1), xid, rand_r(&seed) * 2654435761u };

			CHECK(first_answer(fd, xid) == xid);
			xid = next[round / 2 % 5];
		}
		/* One whose xids jump about is not even tried for long. */
		if (round % 10 == 9)
			CHECK(first_answer(fd, xid) == xid && first_answer(fd, mark_after(xid, 1)) != CONTROL);
		close(fd);
	}
	stop_service(service);
}

static void a_mark_is_answered_with_the_version(void)
{
	uint32_t words[32];

	service = start_service(standard_dispatch, svc_run);
	for (uint32_t kind = 1; kind <= 2; kind++) {
		int fd = connected_socket(SOCK_STREAM, &service.address);

		CHECK(first_answer(fd, 77) == 77);
		send_words(fd, WORDS(mark_after(77, kind), CALL, 2, TEST_PROGRAM, TEST_VERSION, 0, 0, 0, 0, 0));
		uint32_t notice[] = { CONTROL, REPLY, 0, CONTROL, 0, 0, 2, 1, workers > 0 };
		CHECK(receive(fd, words) == 9 && !memcmp(words, notice, sizeof notice));
		CHECK(receive(fd, words) == 6 && words[0] == mark_after(77, kind));

		send_words(fd, WORDS(5, CALL, 2, CONTROL, 3, 1, 0, 0, 0, 0));
		uint32_t mismatch[] = { 5, REPLY, 0, 0, 0, PROG_MISMATCH, 2, 2 };
		CHECK(receive(fd, words) == 8 && !memcmp(words, mismatch, sizeof mismatch));
		close(fd);
	}
	stop_service(service);
}

static void play_version_3(int listener)
{
	uint32_t words[32], last = 0;

	for (int fd = accept(listener, NULL, NULL); recv(fd, words, 1, MSG_PEEK) == 1 && receive(fd, words);) {
		if (words[3] == CONTROL) {
			CHECK(words[4] == 2 && words[5] == 1);
			send_words(fd, WORDS(words[0], REPLY, 0, 0, 0, PROG_MISMATCH, 3, 3));
			continue;
		}
		if (words[0] == mark_after(last, 1))
			send_words(fd, WORDS(CONTROL, REPLY, 0, CONTROL, 0, 0, 3));
		send_words(fd, WORDS(last = words[0], REPLY, 0, 0, 0, SUCCESS));
	}
	pause();
}

static void another_version_is_named_as_the_reason(void)
{
	int is_named = getenv("RDMARPC_TRANSPORT") && !runs_on("tcp");

	CLIENT *client = connect_to(service = start_own(play_version_3));
	for (int call = 0; call < 5; call++)
		CHECK(CALL_WITHIN(patient, client, 0, xdr_void, NULL, xdr_void, NULL) == (is_named ? RPC_CANTSEND : RPC_SUCCESS));
	CHECK(strstr(rdmarpc_clnt_reason(client), runs_on("tcp") ? "RDMARPC_TRANSPORT=tcp" : "the server has version 3"));
	clnt_destroy(client);
	stop_service(service);
}

/* A program may try a version with one handle, and then make another on the same socket. */
static void a_later_handle_on_a_socket_is_recognised(void)
{
	service = start_service(standard_dispatch, svc_run);
	int fd = connected_socket(SOCK_STREAM, &service.address);

	for (int calls = 1; calls <= 2; calls++) {
		CLIENT *client = clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0);

		ping(client);
		if (calls == 2)
			upgraded(client);
		clnt_destroy(client);
	}
	stop_service(service);
}

static void a_fork_after_one_call_costs_nobody_the_upgrade(void)
{
	CLIENT *client = connect_to(service = start_service(standard_dispatch, svc_run));

	ping(client);
	for (int turn = 0; turn < 2; turn++) {
		pid_t child = spawn();

		if (child == 0) {
			finish_with(upgraded(client));
			exit(0);
		}
		await_success(child);
	}
	clnt_destroy(upgraded(client));
	stop_service(service);
}

/* A lost datagram takes the mark of the next with it. */
static void datagrams_are_marked_until_a_whole_mark_has_arrived(void)
{
	int fd = bound_socket(SOCK_DGRAM, &service.address);
	CLIENT *client = udp_client_of(service);
	uint32_t last = 0;

	for (int call = 0; call < 5; call++) {
		rdmarpc_call *made = rdmarpc_submit(client, 0, XDRPROC(xdr_void), NULL, XDRPROC(xdr_void), NULL, patient);
		struct sockaddr_in from;
		uint32_t words[32], xid;

		CHECK(made && recvfrom(fd, words, sizeof words, 0, &from, &(socklen_t){ sizeof from }) == 40);
		CHECK(connect(fd, (struct sockaddr *)&from, sizeof from) == 0);
		xid = ntohl(words[0]);
		CHECK(call == 0 || xid == (call < 3 ? mark_after(last, 2) : last + 1));
		last = xid;
		if (call == 0) {
			rdmarpc_cancel(made);
			continue;
		}
		send_words(fd, WORDS(xid, REPLY, 0, 0, 0, SUCCESS));
		CHECK(rdmarpc_wait(made) == RPC_SUCCESS);
	}
	clnt_destroy(client);
}

int main(void)
{
	return RUN_CASES(CASE(new_handles_do_not_meet_cached_replies), CASE(other_clients_get_only_their_replies),
			 CASE(a_mark_is_answered_with_the_version), CASE(another_version_is_named_as_the_reason),
			 CASE(a_later_handle_on_a_socket_is_recognised), CASE(a_fork_after_one_call_costs_nobody_the_upgrade),
			 SERIAL_CASE(datagrams_are_marked_until_a_whole_mark_has_arrived));
}
