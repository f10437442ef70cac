/* A server that misbehaves or dies gives its client an error that names the cause, and no signal. */
#include "../support/service.h"
#include "../support/usage.h"

#include <rdmarpc.h>

#define LAST 0x80000000u
#define XID 77
#define ACCEPTED XID, REPLY, MSG_ACCEPTED, 0, 0, SUCCESS
#define WORDS(...) (uint32_t[]){ __VA_ARGS__ }, sizeof((uint32_t[]){ __VA_ARGS__ })

enum ending { STAYS, CLOSES };

static void fails_with(CLIENT *client, u_int len, enum clnt_stat expected, const char *cause)
{
	struct timeval timeout = expected == RPC_TIMEDOUT ? (struct timeval){ 0, 50000 } : patient;
	struct blob sent = new_blob(len, 0), received = { 0 };
	enum clnt_stat status = CALL_WITHIN(timeout, client, ECHO, xdr_blob, &sent, xdr_blob, &received);

	clnt_perror(client, cause);
	CHECK(status == expected && strstr(clnt_sperror(client, ""), cause));
	clnt_freeres(client, XDRPROC(xdr_blob), &received);
	free(sent.bytes);
}

/* The server's words are in the socket before the call is made. It reads nothing. */
static void answered(int type, uint32_t *words, size_t size, enum ending ending, u_int len,
		     enum clnt_stat expected, const char *cause)
{
	struct service service = { .address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } } };
	struct sockaddr_in from;
	struct sockaddr *address = (struct sockaddr *)&service.address;
	int listener = socket(AF_INET, type, 0), fd;
	socklen_t address_len = sizeof from;
	CLIENT *client;

	CHECK(!bind(listener, address, address_len) && !getsockname(listener, address, &address_len));
	if (type == SOCK_STREAM) {
		CHECK(listen(listener, 1) == 0);
		client = connect_to(service);
		fd = accept(listener, NULL, NULL);
	} else {
		client = udp_client_of(service);
		CHECK(clnt_control(client, CLGET_FD, &fd));
		CHECK(!getsockname(fd, (struct sockaddr *)&from, &address_len));
		from.sin_addr = service.address.sin_addr;
		CHECK(!connect(fd = dup(listener), (struct sockaddr *)&from, address_len));
	}
	close(listener);
	for (size_t i = 0; i < size / 4; i++)
		words[i] = htonl(words[i]);
	CHECK(write(fd, words, size) == (ssize_t)size);
	if (ending == CLOSES)
		close(fd);
	CHECK(clnt_control(client, CLSET_XID, &(uint32_t){ XID }));
	fails_with(client, len, expected, cause);
	clnt_destroy(client);
	if (ending == STAYS)
		close(fd);
}

static void die_in_echo(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == ECHO)
		raise(SIGKILL);
	standard_dispatch(request, xprt);
}

int main(void)
{
	long peak = status_field(getpid(), "VmPeak:");

	answered(SOCK_STREAM, WORDS(0xffffffff), STAYS, 0, RPC_CANTRECV, "over the limit");
	answered(SOCK_STREAM, WORDS(LAST | 1000000000, XID), STAYS, 0, RPC_TIMEDOUT, "Timed out");
	answered(SOCK_STREAM, WORDS(LAST | 100, XID), CLOSES, 0, RPC_CANTRECV, "reset");
	answered(SOCK_STREAM, WORDS(LAST, LAST | 8, 5, REPLY), STAYS, 0, RPC_TIMEDOUT, "Timed out");
	answered(SOCK_STREAM, WORDS(LAST | 12, XID, REPLY, 9), STAYS, 0, RPC_CANTDECODERES, "decode");
	answered(SOCK_STREAM, WORDS(LAST | 32, ACCEPTED, 0, 0xfffffff0), STAYS, 0, RPC_CANTDECODERES,
		 "decode");
	answered(SOCK_STREAM, WORDS(0), CLOSES, 16 << 20, RPC_CANTSEND, "errno");
	answered(SOCK_DGRAM, WORDS(XID), STAYS, 0, RPC_CANTDECODERES, "header is malformed");
	answered(SOCK_DGRAM, WORDS(ACCEPTED, 0, 0xfffffff0), STAYS, 0, RPC_CANTDECODERES, "decode");
	answered(SOCK_DGRAM, WORDS(5, REPLY), CLOSES, 0, RPC_CANTRECV, "refused");
	CHECK(status_field(getpid(), "VmPeak:") - peak < 100 << 10);

	struct service service = start_service(die_in_echo, svc_run);
	CLIENT *client = connect_to(service);

	EVENTUALLY(ping(client), !strcmp(rdmarpc_clnt_transport(client), "shm"));
	fails_with(client, 100000, RPC_CANTRECV, "reset");
	fails_with(client, 0, RPC_CANTRECV, "reset");
	clnt_destroy(client);
	return 0;
}
