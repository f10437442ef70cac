/* Clients that misbehave on TCP and UDP cost a server that runs one handler at a time little memory,
 * and keep nobody else waiting. */
#include "../support/service.h"
#include "../support/usage.h"

#include <poll.h>

#define LAST 0x80000000u
#define HEADER(procedure) 1, CALL, 2, TEST_PROGRAM, TEST_VERSION, procedure
#define ANONYMOUS 0, 0, 0, 0
#define SEND(fd, ...) send_words(fd, (uint32_t[]){ __VA_ARGS__ }, sizeof((uint32_t[]){ __VA_ARGS__ }))

static struct service service;
static CLIENT *good, *good_udp;

enum { DEFER = FIRST_FREE_PROCEDURE, ANSWER_DEFERRED };

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static SVCXPRT *deferred;

	if (request->rq_proc == DEFER) {
		deferred = xprt;
		tally->flag = 1;
	} else if (request->rq_proc == ANSWER_DEFERRED) {
		struct blob blob = new_blob(10 << 20, 1);

		CHECK(svc_sendreply(deferred, XDRPROC(xdr_blob), &blob));
		free(blob.bytes);
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
	} else {
		standard_dispatch(request, xprt);
	}
}

static int dial(int type)
{
	int fd = socket(AF_INET, type, 0);

	CHECK(connect(fd, (struct sockaddr *)&service.address, sizeof service.address) == 0);
	return fd;
}

static int send_words(int fd, uint32_t *words, size_t size)
{
	for (size_t i = 0; i < size / 4; i++)
		words[i] = htonl(words[i]);
	return send(fd, words, size, MSG_NOSIGNAL | MSG_DONTWAIT) == (ssize_t)size;
}

static void others_are_served(void)
{
	check_echo(good, 20000, 1);
	check_echo(good_udp, 100, 2);
}

static void is_dropped(int fd)
{
	CHECK(read(fd, &(char){ 0 }, 1) <= 0);
	close(fd);
	others_are_served();
}

/* The accept_stat of the next reply on a stream. */
static uint32_t verdict(int fd)
{
	uint32_t reply[7];

	CHECK(recv(fd, reply, sizeof reply, MSG_WAITALL) == sizeof reply);
	return ntohl(reply[6]);
}

static void lengths_that_lie(void)
{
	int fd;

	SEND(fd = dial(SOCK_STREAM), 0xffffffff);
	is_dropped(fd);
	SEND(fd = dial(SOCK_STREAM), LAST | 32, HEADER(0), AUTH_SYS, 0xfffffffc);
	is_dropped(fd);
	SEND(fd = dial(SOCK_STREAM), LAST | 8, 1, CALL);
	is_dropped(fd);
	/* Something that is no call is sent again, for a link that never was. */
	SEND(fd = dial(SOCK_STREAM), LAST | 56, 1, CALL, 2, 0x3f52444d, 2, 2, ANONYMOUS, 9, 0, 0, 1);
	is_dropped(fd);

	/* Arguments that lie cost only their call. */
	fd = dial(SOCK_STREAM);
	for (uint32_t claim = 0xffffffff; claim > 16; claim >>= 1) {
		SEND(fd, LAST | 52, HEADER(PUT), ANONYMOUS, 0, claim, 0);
		CHECK(verdict(fd) == GARBAGE_ARGS);
	}
	SEND(fd, LAST | 40, HEADER(0), ANONYMOUS);
	CHECK(verdict(fd) == SUCCESS);
	close(fd);
}

static void half_records_and_unfinished_upgrades(void)
{
	int fds[100];

	for (int i = 0; i < 100; i++) {
		fds[i] = dial(SOCK_STREAM);
		if (i % 4 == 0)
			CHECK(write(fds[i], "\x80", 1) == 1);
		else if (i % 4 == 1)
			SEND(fds[i], LAST | 1000000000, HEADER(PUT));
		else if (i % 4 == 2)
			SEND(fds[i], 0, 0, 0, 0, 4, 1);
		else
			for (int offers = 0; offers < 100; offers++)
				SEND(fds[i], LAST | 56, 1, CALL, 2, 0x3f52444d, 2, 1, ANONYMOUS, 1, 0, 0, 0);
		others_are_served();
	}
	for (int i = 0; i < 100; i++)
		close(fds[i]);
}

static void readers_that_stop(void)
{
	int fd = dial(SOCK_STREAM);
	unsigned before = tally->runs;

	for (int i = 0; i < 1000; i++)
		SEND(fd, LAST | 44, HEADER(GET), ANONYMOUS, 1 << 20);
	CHECK(poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, -1) == 1);
	for (int i = 0; i < 50; i++)
		others_are_served();
	CHECK(tally->runs - before < 100 + 50);
	/* The server's next write finds the connection reset, which must raise no SIGPIPE. */
	close(fd);
	others_are_served();
}

static void deferred_reply_is_not_read(void)
{
	int fd = dial(SOCK_STREAM);

	SEND(fd, LAST | 40, HEADER(DEFER), ANONYMOUS);
	EVENTUALLY(tally->flag);
	CHECK_CALL(good, ANSWER_DEFERRED, xdr_void, NULL, xdr_void, NULL);
	others_are_served();
	close(fd);
}

/* Good calls with some words spoilt, and cut short. */
static void garbage(int type)
{
	unsigned seed = type;

	for (int round = 0; round < 1000; round++) {
		uint32_t call[] = { LAST | 76, HEADER(PUT), AUTH_SYS, 20, 0, 0, 0, 0, 0, 0, 0, 7, 4, 0, ~7u };
		int fd = dial(type), skip = type == SOCK_DGRAM;

		for (int i = rand_r(&seed) % 8; i >= 0; i--)
			call[rand_r(&seed) % 20] = rand_r(&seed) * 2654435761u >> rand_r(&seed) % 32;
		call[6] = PUT;
		send_words(fd, call + skip, sizeof call - 4 * skip - (round % 2) * (rand_r(&seed) % 76));
		close(fd);
		if (round % 20 == 19)
			others_are_served();
	}
}

int main(void)
{
	service = start_service(dispatch, svc_run);
	good = connect_to(service);
	good_udp = udp_client_of(service);
	do
		others_are_served();
	while (tally->runs < 20);
	int descriptors = open_descriptors(service.pid);
	long peak = status_field(service.pid, "VmPeak:");

	lengths_that_lie();
	half_records_and_unfinished_upgrades();
	readers_that_stop();
	garbage(SOCK_STREAM);
	garbage(SOCK_DGRAM);

	EVENTUALLY(open_descriptors(service.pid) == descriptors);
	CHECK(status_field(service.pid, "VmPeak:") - peak < 32 << 10);
	deferred_reply_is_not_read();
	stop_service(service);
	return 0;
}
