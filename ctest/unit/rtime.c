/* rtime against a time server on loopback that answers, answers badly, is silent, or is gone. */
#include <pthread.h>
#include <rpc/rpc.h>
#include <rpc/auth_des.h>

#include "check.h"

static int server, answer_length;

static void *answer(void *over_udp)
{
	uint32_t time = htonl(2208988800u + 1234567890), request;
	struct sockaddr peer;
	socklen_t size = sizeof peer;

	if (over_udp) {
		CHECK(recvfrom(server, &request, 4, 0, &peer, &size) >= 0);
		CHECK(!answer_length || sendto(server, &time, answer_length, 0, &peer, size) > 0);
	} else {
		int connection = accept(server, NULL, NULL);
		CHECK(write(connection, &time, answer_length) == answer_length && !close(connection));
	}
	return NULL;
}

/* Returns the errno, or zero. */
static int ask(struct timeval *timeout)
{
	struct sockaddr_in address = { .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct timeval time = { -1, -1 };
	int result = rtime(&address, &time, timeout);

	CHECK(address.sin_family == AF_INET && address.sin_port == htons(37));
	CHECK(result == -1 || (time.tv_sec == 1234567890 && time.tv_usec == 0));
	return result ? errno : 0;
}

static void serve(int type)
{
	struct sockaddr_in address = { AF_INET, htons(37), { htonl(INADDR_LOOPBACK) }, { 0 } };
	pthread_t thread;

	server = socket(AF_INET, type, 0);
	CHECK(!bind(server, (struct sockaddr *)&address, sizeof address));
	CHECK(type == SOCK_DGRAM || !listen(server, 1));
	for (answer_length = 4; answer_length >= 0; answer_length -= 2) {
		struct timeval wait = { answer_length ? 30 : 0, 1000 };
		struct timeval *timeout = type == SOCK_DGRAM ? &wait : NULL;

		CHECK(!pthread_create(&thread, NULL, answer, timeout));
		CHECK(ask(timeout) == (answer_length == 4 ? 0 : timeout && !answer_length ? ETIMEDOUT : EIO));
		CHECK(!pthread_join(thread, NULL));
	}
	close(server);
}

int main(void)
{
	serve(SOCK_DGRAM);
	serve(SOCK_STREAM);
	CHECK(ask(NULL) == ECONNREFUSED);
	return 0;
}
