/* A server under a memory limit of 64 MiB, a thousand clients that abuse it, and one that does not.
 *
 *   crowd CGROUP.PROCS   the server joins that group
 *   crowd                it has so much address space instead
 */
#include "../support/service.h"
#include "../support/usage.h"
#include "../support/wire.h"

#include <fcntl.h>
#include <sys/resource.h>

#define MIB (1u << 20)

enum { CLIENTS = 1000, LIMIT = 64 * MIB };

static const char *group;

static void serve_within_limit(void)
{
	if (group)
		CHECK(write(open(group, O_WRONLY), "0", 1) == 1);
	else
		CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){ LIMIT, LIMIT }) == 0);
	svc_run();
}

/* What a client sends: `header`, and then zeros up to `len`, so many `times` or until `stop`. */
static const struct abuse {
	uint32_t len, stop, times, procedure, word;
} abuses[] = {
	{ MIB, MIB / 2, 1, PUT, 0 },	   /* half a record */
	{ 1000 * MIB, 6 * MIB, 1, NAP, 0 }, /* half of a vast one, for a procedure that takes a word */
	{ 48, 0, 64, GET, MIB },	   /* long replies that are not read */
	{ 48, 0, 4000, GET, 2000 },	   /* short ones */
	{ 2 * MIB, 0, 4, ECHO, 0 },	   /* long calls */
	{ 9000, 8000, 1, PUT, 0 },	   /* half a short record */
};

struct client {
	const struct abuse *abuse;
	uint64_t sent;
};

/* Sends what the socket takes; false if there is nothing more to send. */
static int go_on(int fd, struct client *client)
{
	static const char zeros[1 << 16];
	const struct abuse *abuse = client->abuse;
	uint32_t header[] = { LAST_FRAGMENT | (abuse->len - 4), 1, CALL, 2, TEST_PROGRAM, TEST_VERSION,
			      abuse->procedure, 0, 0, 0, 0, abuse->word, abuse->len - 56 };
	uint64_t end = abuse->stop ?: (uint64_t)abuse->len * abuse->times;

	for (size_t index = 0; index < sizeof header / 4; index++)
		header[index] = htonl(header[index]);
	while (client->sent < end) {
		size_t at = client->sent % abuse->len, left = abuse->len - at;
		size_t most = at < sizeof header ? sizeof header - at : sizeof zeros;
		const char *bytes = at < sizeof header ? (char *)header + at : zeros;

		left = left < end - client->sent ? left : end - client->sent;
		ssize_t len = send(fd, bytes, left < most ? left : most, MSG_DONTWAIT | MSG_NOSIGNAL);

		if (len < 0)
			return errno == EAGAIN;
		client->sent += len;
	}
	return 0;
}

/* The sockets' buffers are small, or they would be most of what the test needs. */
static void be_the_crowd(struct service service, int seconds)
{
	static struct pollfd fds[CLIENTS];
	static struct client clients[CLIENTS];

	for (int index = 0; index < CLIENTS; index++) {
		int fd = socket(AF_INET, SOCK_STREAM, 0), size = 1 << 14;

		CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size) == 0);
		CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size) == 0);
		CHECK(connect(fd, (struct sockaddr *)&service.address, sizeof service.address) == 0);
		fds[index] = (struct pollfd){ fd, POLLOUT, 0 };
		clients[index].abuse = &abuses[index % (sizeof abuses / sizeof *abuses)];
	}
	EVENTUALLY(open_descriptors(service.pid) > CLIENTS);
	for (double end = seconds_now() + seconds; seconds_now() < end;) {
		CHECK(poll(fds, CLIENTS, 100) >= 0);
		for (int index = 0; index < CLIENTS; index++)
			if (fds[index].revents && !go_on(fds[index].fd, &clients[index]))
				fds[index].fd = -1;
	}
}

static void be_good(CLIENT *client)
{
	ping(client);
	check_echo(client, 5000, 1);
	check_echo(client, MIB, 2);
}

int main(int argc, char **argv)
{
	struct timeval timeout = { getenv("LAB_IP") ? 40 : 8, 0 };
	int rounds = 0, status;

	group = argc > 1 ? argv[1] : NULL;
	CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 4 * CLIENTS, 4 * CLIENTS }) == 0);
	struct service service = start_service(standard_dispatch, serve_within_limit);
	CLIENT *client = connect_to(service);

	CHECK(clnt_control(client, CLSET_TIMEOUT, (char *)&timeout));
	for (int call = 0; call < 20; call++)
		be_good(client);
	pid_t crowd = fork();

	if (crowd == 0) {
		be_the_crowd(service, getenv("LAB_IP") ? 20 : 6);
		_exit(0);
	}
	for (; waitpid(crowd, &status, WNOHANG) == 0; rounds++) {
		be_good(client);
		/* One that comes meanwhile is served too. */
		if (rounds % 8 == 7) {
			CLIENT *newcomer = connect_to(service);

			CHECK(clnt_control(newcomer, CLSET_TIMEOUT, (char *)&timeout));
			ping(newcomer);
			clnt_destroy(newcomer);
		}
	}
	printf("%d rounds; the server's peak was %ld MiB\n", rounds, status_field(service.pid, "VmHWM:") >> 10);
	CHECK(status == 0 && status_field(service.pid, "VmHWM:") << 10 < LIMIT);
	be_good(client);
	stop_service(service);
	return 0;
}
