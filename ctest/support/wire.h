/* For tests that play one end of a connection by hand, and print what the library does. */
#ifndef CTEST_WIRE_H
#define CTEST_WIRE_H

#include "service.h"

#include <poll.h>

#define LAST_FRAGMENT 0x80000000u
#define SHOW(...) printf("%s: %ld\n", #__VA_ARGS__, (long)(__VA_ARGS__))
#define WORDS(...) (uint32_t[]){ __VA_ARGS__ }, sizeof(uint32_t[]){ __VA_ARGS__ } / 4

static inline int bound_socket(int type, struct sockaddr_in *address)
{
	int fd = socket(AF_INET, type, 0);

	*address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	CHECK(bind(fd, (struct sockaddr *)address, sizeof *address) == 0);
	CHECK(getsockname(fd, (struct sockaddr *)address, &(socklen_t){ sizeof *address }) == 0);
	CHECK(type != SOCK_STREAM || listen(fd, 8) == 0);
	return fd;
}

static inline int connected_socket(int type, const struct sockaddr_in *address)
{
	int fd = socket(AF_INET, type, 0);

	CHECK(connect(fd, (const struct sockaddr *)address, sizeof *address) == 0);
	return fd;
}

static inline int is_stream(int fd)
{
	int type;

	CHECK(getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof type }) == 0);
	return type == SOCK_STREAM;
}

/* As a record or a datagram. Loopback has delivered it when this returns. */
static inline void send_words(int fd, const uint32_t *words, size_t count)
{
	uint32_t message[count + 1];
	size_t skipped = !is_stream(fd), len = 4 * (count + 1 - skipped);

	message[0] = htonl(LAST_FRAGMENT | 4 * count);
	for (size_t i = 0; i < count; i++)
		message[i + 1] = htonl(words[i]);
	CHECK(send(fd, message + skipped, len, 0) == (ssize_t)len);
}

static inline int is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, milliseconds) == 1;
}

/* Prints the words that have arrived, record marks included, and `xid`, unless it is 0, by name. */
static inline void show_arrivals(const char *label, int fd, uint32_t xid)
{
	uint32_t words[256];
	ssize_t len = 1;

	printf("%s:", label);
	while (len > 0 && is_readable(fd, 20)) {
		len = recv(fd, words, sizeof words, 0);
		for (ssize_t i = 0; i < len / 4; i++)
			printf(xid && ntohl(words[i]) == xid ? " xid" : " %x", ntohl(words[i]));
		if (len <= 0)
			printf(" closed");
	}
	printf("\n");
}

#endif
