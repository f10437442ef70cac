/* A client on the preloaded library calls a server that it starts on another version of it. Both are
 * in `auto`, and must meet on TCP.
 *
 *   two-versions WORKERS SERVER-LIBRARY
 */
#include "../support/ledger.h"

#include <dlfcn.h>
#include <poll.h>
#include <rdmarpc.h>

#pragma weak rdmarpc_cancel
#pragma weak rdmarpc_clnt_fd
#pragma weak rdmarpc_clnt_lend
#pragma weak rdmarpc_clnt_transport
#pragma weak rdmarpc_poll
#pragma weak rdmarpc_submit
#pragma weak rdmarpc_svc_transport
#pragma weak rdmarpc_wait
#pragma weak rdma_buf_alloc
#pragma weak rdma_buf_free

#define MIB (1u << 20)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum {
	CAME_BY_TCP = LAST_LEDGER_PROCEDURE + 1, /* -> whether this call did */
	NOTE,	  /* a blob, whose seed is the number of earlier notes; no reply */
	HOLD,	  /* as GET, but answered by RELEASE */
	RELEASE,
	GET_LENT, /* as GET, with the reply sent in place */
};

/* What the server inherits. */
enum { LISTENER_FD = 100, TALLY_FD };

static const u_int lengths[] = { 100, 100001, 600002 };

static int workers;
static struct service service;

static SVCXPRT *_Atomic held;
static _Atomic u_int held_len;

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct blob blob = { 0 };
	u_int number;

	switch (request->rq_proc) {
	case CAME_BY_TCP:
		svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ !strcmp(rdmarpc_svc_transport(xprt), "tcp") });
		break;
	case NOTE:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &blob) && is_intact(&blob));
		CHECK(tally->counted++ == blob.seed || workers);
		svc_freeargs(xprt, XDRPROC(xdr_blob), &blob);
		break;
	case HOLD:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &number));
		held_len = number;
		held = xprt;
		tally->runs++;
		break;
	case RELEASE:
		blob = new_blob(held_len, held_len);
		CHECK(svc_sendreply(held, XDRPROC(xdr_blob), &blob));
		free(blob.bytes);
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		break;
	case GET_LENT:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &number));
		blob = blob_in(rdma_buf_alloc(number), number, number);
		svc_sendreply(xprt, XDRPROC(xdr_blob), &blob);
		rdma_buf_free(blob.bytes);
		break;
	default:
		ledger_dispatch(request, xprt);
	}
}

static void map_tally(void)
{
	tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED, TALLY_FD, 0);
	CHECK(tally != MAP_FAILED);
}

static void serve(void)
{
	map_tally();
	CHECK(rpc_control(RDMARPC_SVC_THREADS_SET, &workers));
	CHECK(svc_reg(svc_vc_create(LISTENER_FD, 0, 0), TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
	svc_run();
}

static void start_server(char **argv)
{
	struct sockaddr *address = (struct sockaddr *)&service.address;
	socklen_t len = sizeof service.address;
	int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

	service.address.sin_family = AF_INET;
	CHECK(getenv("TEST_HOST") && inet_aton(getenv("TEST_HOST"), &service.address.sin_addr));
	CHECK(bind(listener, address, len) == 0 && getsockname(listener, address, &len) == 0);
	CHECK(listen(listener, 16) == 0);
	CHECK(dup2(memfd_create("tally", MFD_CLOEXEC), TALLY_FD) >= 0 && ftruncate(TALLY_FD, sizeof *tally) == 0);
	map_tally();
	CHECK((service.pid = fork()) >= 0);
	if (service.pid == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		CHECK(dup2(listener, LISTENER_FD) >= 0);
		CHECK(setenv("LD_PRELOAD", argv[2], 1) == 0);
		CHECK(execl("/proc/self/exe", argv[0], argv[1], "serve", NULL) == 0);
	}
	close(listener);
}

/* In the eyes of both ends. */
static int is_on_tcp(CLIENT *client)
{
	bool_t came_by_tcp = FALSE;

	CHECK_CALL(client, CAME_BY_TCP, xdr_void, NULL, xdr_bool, &came_by_tcp);
	return came_by_tcp && !strcmp(rdmarpc_clnt_transport(client), "tcp");
}

static void sizes(CLIENT *client)
{
	for (u_int len = 1; len < 64 * MIB; len = 3 * len + 1) {
		unsigned runs = tally->runs;

		check_put(client, len);
		check_get(client, len);
		CHECK(tally->runs == runs + 2);
	}
}

static void lent_buffers(CLIENT *client)
{
	CHECK(rdmarpc_clnt_lend(client, 1) == 0);
	for (size_t i = 0; i < LENGTH(lengths); i++) {
		struct blob blob = blob_in(rdma_buf_alloc(lengths[i]), lengths[i], i);
		bool_t intact = FALSE;

		CHECK_CALL(client, PUT, xdr_blob, &blob, xdr_bool, &intact);
		CHECK(intact);
		rdma_buf_free(blob.bytes);
		check_get_by(client, GET_LENT, lengths[i]);
	}
}

/* Batched and sent at once. */
static void one_way(CLIENT *client)
{
	u_int notes = 0;

	for (int round = 0; round < 6; round++) {
		for (int i = 0; i < (round < 5 ? 6 : 100); i++) {
			struct blob blob = new_blob(lengths[i == 3 ? 1 + round % 2 : 0], notes++);
			xdrproc_t decode = i % 5 == 4 ? XDRPROC(xdr_void) : NULL;

			CHECK(CALL_WITHIN((struct timeval){ 0 }, client, NOTE, xdr_blob, &blob, decode, NULL) ==
			      (decode ? RPC_TIMEDOUT : RPC_SUCCESS));
			free(blob.bytes);
		}
		ping(client);
		CHECK(workers || tally->counted == notes);
		EVENTUALLY(tally->counted == notes);
	}
}

struct caller {
	pthread_t thread;
	CLIENT *client;
	u_int number;
};

static void *call_and_be_held(void *argument)
{
	struct caller *caller = argument;

	check_get_by(caller->client, HOLD, caller->number);
	return NULL;
}

/* The reply comes from the handler of another connection's call. */
static void deferred(CLIENT *client)
{
	CLIENT *other = connect_to(service);

	for (size_t i = 0; i < LENGTH(lengths); i++) {
		struct caller caller = { .client = client, .number = lengths[i] };
		unsigned runs = tally->runs;

		CHECK(pthread_create(&caller.thread, NULL, call_and_be_held, &caller) == 0);
		EVENTUALLY(tally->runs == runs + 1);
		ping(other);
		CHECK_CALL(other, RELEASE, xdr_void, NULL, xdr_void, NULL);
		CHECK(pthread_join(caller.thread, NULL) == 0);
	}
	clnt_destroy(other);
}

#define IN_FLIGHT 100

static u_int echo_len(u_int index)
{
	return 100001 >> index % 16;
}

static void submit_echoes(CLIENT *client, rdmarpc_call **calls, struct blob *results)
{
	for (u_int i = 0; i < IN_FLIGHT; i++) {
		struct blob blob = new_blob(echo_len(i), i);

		results[i] = (struct blob){ 0 };
		calls[i] = rdmarpc_submit(client, ECHO, XDRPROC(xdr_blob), &blob, XDRPROC(xdr_blob), &results[i], patient);
		CHECK(calls[i] != NULL);
		free(blob.bytes);
	}
}

static void check_echoed(CLIENT *client, enum clnt_stat status, struct blob *result, u_int index)
{
	CHECK(succeeded(client, status));
	CHECK(result->seed == index && result->len == echo_len(index) && is_intact(result));
	free(result->bytes);
}

static void asynchronous(CLIENT *client)
{
	rdmarpc_call *calls[IN_FLIGHT];
	struct blob results[IN_FLIGHT];
	unsigned runs = tally->runs;

	submit_echoes(client, calls, results);
	for (u_int i = IN_FLIGHT; i-- > 0;)
		check_echoed(client, rdmarpc_wait(calls[i]), &results[i], i);

	submit_echoes(client, calls, results);
	ping(client);
	for (u_int i = 0; i < IN_FLIGHT; i++) {
		struct pollfd events = { .fd = rdmarpc_clnt_fd(client), .events = POLLIN };
		enum clnt_stat status;

		while ((status = rdmarpc_poll(calls[i])) == RPC_INPROGRESS)
			CHECK(poll(&events, 1, -1) == 1);
		check_echoed(client, status, &results[i], i);
	}
	CHECK(tally->runs == runs + 2 * IN_FLIGHT);

	submit_echoes(client, calls, results);
	for (u_int i = 0; i < IN_FLIGHT; i++)
		rdmarpc_cancel(calls[i]);
	check_echo(client, lengths[1], 1);
}

/* A case gets a new handle. */
static void run(const char *name, void (*test)(CLIENT *))
{
	CLIENT *client = connect_to(service);

	printf("  %s\n", name);
	test(client);
	CHECK(is_on_tcp(client));
	clnt_destroy(client);
}

#define RUN(test) run(#test, test)

int main(int argc, char **argv)
{
	Dl_info library;

	CHECK(argc == 3);
	CHECK(getenv("LD_PRELOAD") && dladdr(dlsym(RTLD_DEFAULT, "svc_run"), &library));
	CHECK(!strcmp(library.dli_fname, getenv("LD_PRELOAD")));
	workers = atoi(argv[1]);
	if (!strcmp(argv[2], "serve")) {
		serve();
		return 1;
	}
	setlinebuf(stdout);
	start_server(argv);
	RUN(sizes);
	RUN(lent_buffers);
	RUN(one_way);
	RUN(deferred);
	/* Last, because the server may yet run the calls that it cancels. */
	RUN(asynchronous);
	stop_service(service);
	return 0;
}
