/* An echo service for the tests of direct connections, which preload the library.
 *
 *   direct serve PORT [tls]                 on every address, IPv4 ones mapped
 *   direct call HOST PORT TEXT [tls]        until the upgrade has been decided, and some more
 *   direct call HOST PORT TEXT SECONDS      for so long; with 0, until it is killed
 *
 * With `tls`, the kernel encrypts the stream under a fixed key. A client prints "TRANSPORT: REASON"
 * whenever that changes, or the error that ends it.
 */
#include "../support/service.h"

#include <linux/tls.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <rdmarpc.h>

#pragma weak rdmarpc_clnt_transport
#pragma weak rdmarpc_clnt_reason

static void start_tls(int fd)
{
	struct tls12_crypto_info_aes_gcm_128 keys = { { TLS_1_2_VERSION, TLS_CIPHER_AES_GCM_128 }, .key = "a key" };

	CHECK(setsockopt(fd, IPPROTO_TCP, TCP_ULP, "tls", 3) == 0);
	CHECK(setsockopt(fd, SOL_TLS, TLS_TX, &keys, sizeof keys) == 0);
	CHECK(setsockopt(fd, SOL_TLS, TLS_RX, &keys, sizeof keys) == 0);
}

static void serve(int port, int is_tls)
{
	struct sockaddr_in6 address = { .sin6_family = AF_INET6, .sin6_port = htons(port) };
	int listener = socket(AF_INET6, SOCK_STREAM, 0), fd = -1;

	tally = &(struct tally){ 0 };
	CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) == 0);
	CHECK(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 8) == 0);
	puts("serving");
	while (is_tls && (fd = accept(listener, NULL, NULL)) >= 0 && fork() > 0)
		close(fd);
	if (is_tls)
		start_tls(fd);
	SVCXPRT *xprt = is_tls ? svc_fd_create(fd, 0, 0) : svc_vc_create(listener, 0, 0);
	CHECK(xprt && svc_reg(xprt, TEST_PROGRAM, TEST_VERSION, standard_dispatch, NULL));
	svc_run();
}

static CLIENT *dial(const char *host, const char *port, int is_tls)
{
	struct addrinfo *found;

	CHECK(getaddrinfo(host, port, &(struct addrinfo){ .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM }, &found) == 0);
	struct netbuf where = { found->ai_addrlen, found->ai_addrlen, found->ai_addr };
	int fd = socket(found->ai_family, SOCK_STREAM, 0);

	CHECK(connect(fd, found->ai_addr, found->ai_addrlen) == 0);
	if (is_tls)
		start_tls(fd);
	CLIENT *client = clnt_vc_create(fd, &where, TEST_PROGRAM, TEST_VERSION, 0, 0);
	CHECK(client != NULL);
	return client;
}

/* Returns whether the upgrade has been decided. */
static int echo(CLIENT *client, const char *text, u_int len)
{
	static char bytes[20000], last[1000];
	struct blob sent = { .len = len, .bytes = bytes }, received = { 0 };
	char status[sizeof last];

	for (size_t at = 0, period = strlen(text); at < len; at++)
		bytes[at] = text[at % period];
	if (CALL_WITHIN(((struct timeval){ 20, 0 }), client, ECHO, xdr_blob, &sent, xdr_blob, &received) != RPC_SUCCESS) {
		puts(clnt_sperror(client, "failed"));
		exit(1);
	}
	CHECK(received.len == len && !memcmp(received.bytes, bytes, len));
	free(received.bytes);
	snprintf(status, sizeof status, "%s: %s", rdmarpc_clnt_transport(client), rdmarpc_clnt_reason(client));
	if (strcmp(status, last))
		puts(strcpy(last, status));
	return !strstr(status, "too few calls") && !strstr(status, "not finished");
}

int main(int argc, char **argv)
{
	int is_tls = !strcmp(argv[argc - 1], "tls");

	CHECK(argc > 2 && rdmarpc_clnt_reason != NULL && geteuid() != 0);
	setlinebuf(stdout);
	if (!strcmp(argv[1], "serve")) {
		serve(atoi(argv[2]), is_tls);
		return 1;
	}
	CHECK(argc > 4);
	CLIENT *client = dial(argv[2], argv[3], is_tls);
	while (!echo(client, argv[4], 100))
		usleep(10000);
	for (int call = 0; call < 10; call++)
		echo(client, argv[4], call % 2 ? 100 : 20000);
	time_t end = argc > 5 && !is_tls ? time(NULL) + (atoi(argv[5]) ?: 600) : 0;
	for (; time(NULL) < end; usleep(50000))
		echo(client, argv[4], 100);
	return 0;
}
