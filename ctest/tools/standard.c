/*
 * standard ADDRESS: a server of nettype "rdma" that forks after svc_create and has its own event
 * loop, and a standard client of it. Needs librdmarpc preloaded.
 */
#include "check.h"
#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <rdmarpc.h>
#include <rpc/rpc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROGRAM = 0x20000f21, ECHO = 1, CALLS = 2, CALL_BACK = 3, LARGEST = 1 << 20, TOGETHER = 16 };

struct block {
	unsigned size;
	char *bytes;
};

static const struct timeval patience = { 100, 0 };
static const char *host;

static bool_t xdr_block(XDR *xdrs, struct block *block)
{
	return xdr_bytes(xdrs, &block->bytes, &block->size, LARGEST);
}

static void looks_like_tcp(SVCXPRT *transport)
{
	struct sockaddr_in *caller = svc_getrpccaller(transport)->buf;
	int type;
	socklen_t length = sizeof type;

	CHECK(getsockopt(transport->xp_fd, SOL_SOCKET, SO_TYPE, &type, &length) == 0 && type == SOCK_STREAM);
	CHECK(strcmp(transport->xp_netid, "tcp") == 0);
	CHECK(caller->sin_family == AF_INET && caller->sin_addr.s_addr == inet_addr(host));
	CHECK(caller->sin_port != 0 && memcmp(caller, &transport->xp_raddr, sizeof *caller) == 0);
}

static void echo_back(SVCXPRT *transport)
{
	struct block block = { 0 };

	CHECK(svc_getargs(transport, (xdrproc_t)xdr_block, &block));
	svc_sendreply(transport, (xdrproc_t)xdr_block, &block);
	svc_freeargs(transport, (xdrproc_t)xdr_block, &block);
}

static void *echo_deferred(void *call)
{
	void (*release)(SVCXPRT *) = dlsym(RTLD_DEFAULT, "rdmarpc_svc_release");

	echo_back(call);
	release(call);
	return NULL;
}

#define EXTENSION(name) ((typeof(&name))dlsym(RTLD_DEFAULT, #name))

static enum clnt_stat echo(CLIENT *client, unsigned size);

static void call_back(SVCXPRT *transport)
{
	CLIENT *client = EXTENSION(rdmarpc_svc_callback)(transport, PROGRAM, 1);

	for (int i = 0; i < 6; i++)
		CHECK(echo(client, 1000 * i) == RPC_SUCCESS);
	CHECK(echo(client, 9000) == RPC_CANTSEND && strstr(clnt_sperror(client, ""), "one Send"));
	clnt_destroy(client);
	CHECK(svc_sendreply(transport, (xdrproc_t)xdr_void, NULL));
}

static void called_back(struct svc_req *request, SVCXPRT *transport)
{
	CHECK(request->rq_proc == ECHO);
	echo_back(transport);
}

static void be_called_back(CLIENT *client)
{
	CHECK(EXTENSION(rdmarpc_clnt_register)(client, PROGRAM, 1, called_back) == 0);
	rdmarpc_call *call = EXTENSION(rdmarpc_submit)(client, CALL_BACK, NULL, NULL, NULL, NULL, patience);
	for (int served = 0, more; served < 6; served += more)
		CHECK((more = EXTENSION(rdmarpc_clnt_serve)(client, patience)) > 0);
	CHECK(EXTENSION(rdmarpc_wait)(call) == RPC_SUCCESS);
}

/* Every other echo is answered by another thread. */
static void dispatch(struct svc_req *request, SVCXPRT *transport)
{
	SVCXPRT *(*defer)(SVCXPRT *) = dlsym(RTLD_DEFAULT, "rdmarpc_svc_defer");
	static _Atomic int echoes;
	pthread_t thread;

	looks_like_tcp(transport);
	if (request->rq_proc == CALL_BACK)
		return call_back(transport);
	if (request->rq_proc == CALLS) {
		CHECK(svc_sendreply(transport, (xdrproc_t)xdr_int, &(int){ echoes }));
		return;
	}
	if (echoes++ % 2 == 0)
		echo_back(transport);
	else
		CHECK(!pthread_create(&thread, NULL, echo_deferred, defer(transport)) && !pthread_detach(thread));
}

static void serve(void)
{
	for (;;) {
		struct pollfd fds[64];
		int count = svc_max_pollfd;

		CHECK(count <= 64);
		memcpy(fds, svc_pollfd, count * sizeof *fds);
		svc_getreq_poll(fds, poll(fds, count, -1));
	}
}

static enum clnt_stat echo(CLIENT *client, unsigned size)
{
	static char bytes[LARGEST];
	struct block sent = { size, bytes }, got = { 0 };
	enum clnt_stat status;

	for (unsigned i = 0; i < size; i++)
		bytes[i] = i % 251 + size;
	status = clnt_call(client, ECHO, (xdrproc_t)xdr_block, &sent, (xdrproc_t)xdr_block, &got, patience);
	CHECK(status != RPC_SUCCESS || (got.size == size && (!size || memcmp(got.bytes, bytes, size) == 0)));
	free(got.bytes);
	return status;
}

/* More calls at once than there are credits at first. */
static void echo_together(CLIENT *client)
{
	void *(*submit)(CLIENT *, rpcproc_t, xdrproc_t, void *, xdrproc_t, void *, struct timeval) =
		dlsym(RTLD_DEFAULT, "rdmarpc_submit");
	enum clnt_stat (*finish)(void *) = dlsym(RTLD_DEFAULT, "rdmarpc_wait");
	static char bytes[TOGETHER * 1000];
	struct block got[TOGETHER] = { 0 };
	void *calls[TOGETHER];

	for (unsigned i = 0; i < TOGETHER; i++) {
		struct block sent = { i * 1000 + 1, memset(bytes, i, sizeof bytes) };

		CHECK(calls[i] = submit(client, ECHO, (xdrproc_t)xdr_block, &sent, (xdrproc_t)xdr_block,
					&got[i], patience));
	}
	for (unsigned i = TOGETHER; i-- > 0; free(got[i].bytes)) {
		CHECK(finish(calls[i]) == RPC_SUCCESS && got[i].size == i * 1000 + 1);
		CHECK(!memcmp(got[i].bytes, memset(bytes, i, sizeof bytes), got[i].size));
	}
}

static _Atomic int prepared;

static int call_first(CLIENT *client, int event, void *count)
{
	if (event == RDMARPC_DISCONNECTED)
		CHECK(EXTENSION(rdmarpc_clnt_redirect)(client, host, 0) == 0);
	if (event == RDMARPC_RECONNECTED) {
		CHECK(clnt_call(client, CALLS, (xdrproc_t)xdr_void, NULL, (xdrproc_t)xdr_int, &(int){ 0 }, patience) == RPC_SUCCESS);
		++*(_Atomic int *)count;
	}
	return 0;
}

int main(int argc, char **argv)
{
	typeof(&rdmarpc_clnt_create) create = EXTENSION(rdmarpc_clnt_create);
	typeof(&rdmarpc_svc_eligible) eligible = EXTENSION(rdmarpc_svc_eligible);
	static const unsigned sizes[] = { 0, 1, 8100, 8193, 100001, LARGEST };
	CLIENT *client, *modest, *lasting;
	int echoes;
	pid_t server, successor;

	CHECK(argc == 2 && create);
	host = argv[1];
	CHECK(!clnt_create(host, PROGRAM, 1, "rdma"));
	CHECK(strstr(clnt_spcreateerror(""), "nothing listens for RDMA"));
	/* A client that offers no Write chunk must get the item in its place all the same. */
	CHECK(eligible(PROGRAM, 1, ECHO, &(uint32_t){ 2 }, 1) == -1 && errno == EINVAL);
	CHECK(eligible(PROGRAM, 1, ECHO, &(uint32_t){ 0 }, 1) == 0);
	EXTENSION(rdmarpc_svc_place)(PROGRAM, 1, ECHO);
	if ((successor = fork()) == 0) {
		raise(SIGSTOP);
		CHECK(svc_create(dispatch, PROGRAM, 1, "rdma") == 1);
		serve();
	}
	CHECK(svc_create(dispatch, PROGRAM, 1, "rdma") == 1);
	if ((server = fork()) == 0)
		serve();
	for (int tries = 0; !(client = clnt_create(host, PROGRAM, 1, "rdma")); tries++) {
		CHECK(tries < 600);
		usleep(100000);
	}
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
		CHECK(echo(client, sizes[i]) == RPC_SUCCESS);

	CHECK(modest = create(host, 20049, PROGRAM, 1, 20000));
	CHECK(echo(modest, 30000) == RPC_CANTRECV && strstr(clnt_sperror(modest, ""), "too long"));
	CHECK(echo(modest, 19000) == RPC_SUCCESS);
	echo_together(modest);
	clnt_destroy(modest);
	CHECK(clnt_call(client, CALLS, (xdrproc_t)xdr_void, NULL, (xdrproc_t)xdr_int, &echoes, patience) == RPC_SUCCESS);
	CHECK(echoes == sizeof sizes / sizeof *sizes + 2 + TOGETHER);

	CHECK(lasting = create(host, 20049, PROGRAM, 1, 20000));
	CHECK(EXTENSION(rdmarpc_clnt_notify)(lasting, call_first, &prepared) == 0);
	be_called_back(lasting);

	kill(server, SIGKILL);
	CHECK(waitpid(server, NULL, 0) == server);
	CHECK(echo(client, 1) != RPC_SUCCESS && strstr(clnt_sperror(client, ""), "RDMA"));
	clnt_destroy(client);

	CHECK(kill(successor, SIGCONT) == 0 && echo(lasting, 19000) == RPC_SUCCESS);
	be_called_back(lasting);
	CHECK(EXTENSION(rdmarpc_counter)("reconnections") == 1 && prepared == 1);
	clnt_destroy(lasting);
	CHECK(kill(successor, SIGKILL) == 0 && waitpid(successor, NULL, 0) == successor);
	return 0;
}
