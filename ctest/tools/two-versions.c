/* A client on the preloaded library calls a server that it starts on another version of it.
 *
 *   two-versions shm|rdma WORKERS SERVER-LIBRARY SERVER-TRANSPORT
 *
 * The first argument is what must carry the calls. The last is the server's RDMARPC_TRANSPORT.
 */
#include "../support/cut.h"
#include "../support/ledger.h"

#include <poll.h>
#include <rdmarpc.h>

#pragma weak rdmarpc_cancel
#pragma weak rdmarpc_clnt_fd
#pragma weak rdmarpc_clnt_lend
#pragma weak rdmarpc_clnt_transport
#pragma weak rdmarpc_counter
#pragma weak rdmarpc_poll
#pragma weak rdmarpc_submit
#pragma weak rdmarpc_svc_transport
#pragma weak rdmarpc_wait
#pragma weak rdma_buf_alloc
#pragma weak rdma_buf_free

#define KIB 1024u
#define MIB (KIB * KIB)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum {
	CAME_BY_FABRIC = LAST_LEDGER_PROCEDURE + 1, /* -> whether this call did */
	NOTE,	  /* a blob, whose seed is the number of earlier notes; no reply */
	HOLD,	  /* as GET, but answered by RELEASE */
	RELEASE,
	MEET,	  /* a number -> the same, once there is such a call in every worker */
	GET_LENT, /* as GET, with the reply sent in place */
};

/* What the server inherits. */
enum { LISTENER_FD = 100, TALLY_FD };

/* Inline in one Send, in a chunk, and outgrowing any first offer. */
static const u_int lengths[] = { 100, 100001, 600002 };

static const char *fabric;
static int workers;
static struct service service;

static int is_slow(void)
{
	return !strcmp(fabric, "rdma");
}

static pthread_barrier_t meeting;
static SVCXPRT *_Atomic held;
static _Atomic u_int held_len;

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct blob blob = { 0 };
	u_int number;

	switch (request->rq_proc) {
	case CAME_BY_FABRIC:
		svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ !strcmp(rdmarpc_svc_transport(xprt), fabric) });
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
	case MEET:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &number));
		pthread_barrier_wait(&meeting);
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &number);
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

static void *cut_on_request(void *unused)
{
	for (unsigned done = 0;; usleep(10000))
		for (; done < tally->flag; done++)
			cut_link(fabric);
	return unused;
}

static void map_tally(void)
{
	tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED, TALLY_FD, 0);
	CHECK(tally != MAP_FAILED);
}

static void serve(void)
{
	pthread_t cutter;

	map_tally();
	CHECK(rpc_control(RDMARPC_SVC_THREADS_SET, &workers));
	CHECK(!workers || pthread_barrier_init(&meeting, NULL, workers) == 0);
	CHECK(pthread_create(&cutter, NULL, cut_on_request, NULL) == 0);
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
		CHECK(setenv("LD_PRELOAD", argv[3], 1) == 0 && setenv("RDMARPC_TRANSPORT", argv[4], 1) == 0);
		CHECK(execl("/proc/self/exe", argv[0], argv[1], argv[2], "serve", NULL) == 0);
	}
	close(listener);
}

/* In the eyes of both ends. */
static int is_upgraded(CLIENT *client)
{
	bool_t came_by_fabric = FALSE;

	CHECK_CALL(client, CAME_BY_FABRIC, xdr_void, NULL, xdr_bool, &came_by_fabric);
	return came_by_fabric && !strcmp(rdmarpc_clnt_transport(client), fabric);
}

static CLIENT *upgraded(CLIENT *client)
{
	EVENTUALLY(is_upgraded(client));
	return client;
}

/* The link is cut at each end in turn, under calls that show any loss or repeat. */
static void fail_over(CLIENT *client)
{
	/* In `auto` the pause before the next upgrade doubles with each cut. */
	unsigned cuts = runs_on(fabric) ? (is_slow() ? 4 : 20) : 2;
	struct load load;

	start_load(&load, upgraded(client), 4);
	for (unsigned i = 0; i < cuts; i++) {
		uint64_t upgrades = rdmarpc_counter("upgrades");

		await_progress(&load);
		if (i % 2)
			cut_link(fabric);
		else
			tally->flag++;
		EVENTUALLY(rdmarpc_counter("upgrades") > upgrades);
		upgraded(client);
	}
	await_progress(&load);
	stop_load(&load);
	CHECK(rdmarpc_counter("failovers") == cuts);
}

static void both_ways(CLIENT *client, u_int len)
{
	unsigned runs = tally->runs;

	check_put(client, len);
	check_get(client, len);
	CHECK(tally->runs == runs + 2);
}

static void sizes(CLIENT *client)
{
	/* Each may apply to the data, or to the message with up to 80 bytes of headers. */
	static const u_int thresholds[] = { 88,	      176,	264,	  512,	    KIB,     4 * KIB,
					    8 * KIB, 24 * KIB, 32 * KIB, 64 * KIB, 72 * KIB };

	upgraded(client);
	for (size_t i = 0; i < LENGTH(thresholds); i++) {
		u_int step = !is_slow() ? 1 : thresholds[i] == 8 * KIB ? 3 : 19;

		for (u_int len = thresholds[i] - 88; len <= thresholds[i] + 8; len += step)
			both_ways(client, len);
	}
	both_ways(client, MIB + 1);
	/* Longer than the longest chunk, so in pieces. */
	both_ways(client, (is_slow() ? 16 : 64) * MIB + 8 * KIB + 1);
	both_ways(client, 1);
}

static void lent_buffers(CLIENT *client)
{
	CHECK(rdmarpc_clnt_lend(upgraded(client), 1) == 0);
	for (size_t i = 0; i < LENGTH(lengths); i++) {
		struct blob blob = blob_in(rdma_buf_alloc(lengths[i]), lengths[i], i);
		bool_t intact = FALSE;

		CHECK_CALL(client, PUT, xdr_blob, &blob, xdr_bool, &intact);
		CHECK(intact);
		rdma_buf_free(blob.bytes);
		/* The second reply finds an offer of its size. */
		check_get_by(client, GET_LENT, lengths[i]);
		check_get_by(client, GET_LENT, lengths[i]);
	}
}

/* Batched and sent at once, from before the upgrade until after it, and more than there are credits. */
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
		ping(round == 3 ? upgraded(client) : client);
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
	CLIENT *other = upgraded(connect_to(service));

	upgraded(client);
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

/* More than any link has credits for. */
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

	/* In `auto`, these straddle the upgrade. */
	submit_echoes(client, calls, results);
	for (u_int i = IN_FLIGHT; i-- > 0;)
		check_echoed(client, rdmarpc_wait(calls[i]), &results[i], i);

	submit_echoes(upgraded(client), calls, results);
	ping(client);
	for (u_int i = 0; i < IN_FLIGHT; i++) {
		struct pollfd events = { .fd = rdmarpc_clnt_fd(client), .events = POLLIN };
		enum clnt_stat status;

		while ((status = rdmarpc_poll(calls[i])) == RPC_INPROGRESS)
			CHECK(poll(&events, 1, -1) == 1);
		check_echoed(client, status, &results[i], i);
	}
	CHECK(tally->runs == runs + 2 * IN_FLIGHT);

	/* Cancelled calls give their credits back. */
	submit_echoes(client, calls, results);
	for (u_int i = 0; i < IN_FLIGHT; i++)
		rdmarpc_cancel(calls[i]);
	check_echo(client, lengths[1], 1);
}

static void *meet(void *argument)
{
	struct caller *caller = argument;

	for (size_t i = 0; i < LENGTH(lengths); i++) {
		u_int answer = ~0u;

		CHECK_CALL(caller->client, MEET, xdr_u_int, &caller->number, xdr_u_int, &answer);
		CHECK(answer == caller->number);
		check_echo(caller->client, lengths[i], caller->number);
	}
	return NULL;
}

/* No call returns unless those of all the threads are in the server at once. */
static void threads_overlap(CLIENT *client)
{
	struct caller callers[workers];

	upgraded(client);
	for (int i = 0; i < workers; i++) {
		callers[i] = (struct caller){ .client = client, .number = i };
		CHECK(pthread_create(&callers[i].thread, NULL, meet, &callers[i]) == 0);
	}
	for (int i = 0; i < workers; i++)
		CHECK(pthread_join(callers[i].thread, NULL) == 0);
}

/* A case gets a new handle. It must end on the fabric, and only `fail_over` may have left it. */
static void run(const char *name, void (*test)(CLIENT *))
{
	uint64_t failovers = rdmarpc_counter("failovers");
	CLIENT *client = connect_to(service);

	printf("  %s\n", name);
	test(client);
	CHECK(is_upgraded(client) && (test == fail_over || rdmarpc_counter("failovers") == failovers));
	clnt_destroy(client);
}

#define RUN(test) run(#test, test)

int main(int argc, char **argv)
{
	Dl_info library;

	CHECK(argc == 5 || (argc == 4 && !strcmp(argv[3], "serve")));
	CHECK(getenv("LD_PRELOAD") && dladdr(dlsym(RTLD_DEFAULT, "svc_run"), &library));
	CHECK(!strcmp(library.dli_fname, getenv("LD_PRELOAD")));
	fabric = argv[1];
	workers = atoi(argv[2]);
	if (argc == 4) {
		serve();
		return 1;
	}
	setlinebuf(stdout);
	start_server(argv);
	/* First, while each end has only the one link to cut. */
	RUN(fail_over);
	RUN(sizes);
	RUN(lent_buffers);
	RUN(one_way);
	RUN(deferred);
	if (workers)
		RUN(threads_overlap);
	/* Last, because the server may yet run the calls that it cancels. */
	RUN(asynchronous);
	stop_service(service);
	return 0;
}
