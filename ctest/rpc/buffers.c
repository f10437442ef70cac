/* rdma_buf memory, and what a steady stream of calls costs by count. */
#include "../support/service.h"

#include <rdmarpc.h>

#define MIB (1u << 20)
#define ROUNDS 8

enum { GET_IN_PLACE = FIRST_FREE_PROCEDURE, PUT_LATE, COUNTERS };
enum { REGISTRATIONS, BINDS, INVALIDATIONS, COPIED, SENDS, WRITES, READS, POSTS, OUTGROWN, KINDS };

struct costs {
	uint64_t of[KINDS];
};

static struct costs own_costs(void)
{
	static const char *const names[KINDS] = { "registrations", "binds", "invalidations", "copied_bytes", "sends",
						  "writes", "reads", "posts", "outgrown_replies" };
	struct costs costs;

	for (int kind = 0; kind < KINDS; kind++)
		CHECK((costs.of[kind] = rdmarpc_counter(names[kind])) != UINT64_MAX);
	return costs;
}

static bool_t xdr_costs(XDR *xdrs, struct costs *costs)
{
	return xdr_vector(xdrs, (char *)costs->of, KINDS, sizeof(uint64_t), XDRPROC(xdr_uint64_t));
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct blob blob = { 0 };
	struct costs costs;
	u_int len;

	switch (request->rq_proc) {
	case GET_IN_PLACE:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &len));
		blob = blob_in(rdma_buf_alloc(len), len, len);
		CHECK(svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
		memset(blob.bytes, 0, len); /* it is ours again */
		rdma_buf_free(blob.bytes);
		break;
	case PUT_LATE:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &blob) && is_intact(&blob));
		svc_freeargs(xprt, XDRPROC(xdr_blob), &blob);
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		break;
	case COUNTERS:
		costs = own_costs();
		svc_sendreply(xprt, XDRPROC(xdr_costs), &costs);
		break;
	default:
		CHECK(rdmarpc_svc_lend(xprt, tally->flag) == 0);
		standard_dispatch(request, xprt);
	}
}

static void small_call(CLIENT *client, u_int len)
{
	check_echo(client, len, 1);
}

static void get_in_place(CLIENT *client, u_int len)
{
	check_get_by(client, GET_IN_PLACE, len);
}

static void put_in_place(CLIENT *client, u_int len)
{
	struct blob blob = blob_in(rdma_buf_alloc(len), len, 5);
	bool_t intact = FALSE;

	CHECK_CALL(client, PUT, xdr_blob, &blob, xdr_bool, &intact);
	CHECK(intact && is_intact(&blob));
	rdma_buf_free(blob.bytes);
}

/* What ROUNDS of `work` cost each side once it is warm. The server's count includes the Send of
 * one COUNTERS reply. */
static void sample(CLIENT *client, void (*work)(CLIENT *, u_int), u_int len, struct costs *here,
		   struct costs *there)
{
	struct costs before[2];

	for (int round = 0; round < (work == small_call ? 64 : 4); round++)
		work(client, len);
	CHECK_CALL(client, COUNTERS, xdr_void, NULL, xdr_costs, &before[1]);
	before[0] = own_costs();
	for (int round = 0; round < ROUNDS; round++)
		work(client, len);
	*here = own_costs();
	CHECK_CALL(client, COUNTERS, xdr_void, NULL, xdr_costs, there);
	for (int kind = 0; kind < KINDS; kind++) {
		here->of[kind] -= before[0].of[kind];
		there->of[kind] -= before[1].of[kind];
	}
}

/* A device whose memory windows are not used registers each chunk of the program's memory for its call. */
static int registers_each_chunk(void)
{
	const char *adapter = getenv("TEST_ADAPTER") ?: getenv("LAB_DEVICE") ?: (getenv("TEST_FABRIC") ? "mlx5" : "");

	return runs_on("rdma") && strcmp(adapter, "mlx5");
}

/* The pool grows by a block when a call first overtakes the last reply's acknowledgement. */
static void measure(CLIENT *client, void (*work)(CLIENT *, u_int), u_int len, struct costs *here,
		    struct costs *there)
{
	uint64_t most = registers_each_chunk() && tally->flag ? 2 * ROUNDS : 0;
	int tries = 3;

	do
		sample(client, work, len, here, there);
	while (here->of[REGISTRATIONS] + there->of[REGISTRATIONS] > most && --tries > 0);
	CHECK(here->of[REGISTRATIONS] + there->of[REGISTRATIONS] <= most);
	CHECK(tally->flag || here->of[BINDS] + here->of[INVALIDATIONS] == 0);
	CHECK(here->of[OUTGROWN] == 0);
}

/* Each end is kept waiting until all the messages of a round have come. */
static void pipelined_calls(CLIENT *client, u_int window)
{
	static struct rdmarpc_call *calls[32];
	static u_int nap = 30000, napped;

	for (u_int i = 0; i < 32; i++) {
		CHECK(!calls[i] || rdmarpc_wait(calls[i]) == RPC_SUCCESS);
		calls[i] = i >= window ? NULL :
			   rdmarpc_submit(client, i ? NULLPROC : NAP, XDRPROC(xdr_u_int), &nap,
					  i ? XDRPROC(xdr_void) : XDRPROC(xdr_u_int), &napped, patient);
		CHECK(calls[i] || i >= window);
	}
	usleep(3 * nap);
}

/* A batch is cut short if its thread loses the processor, so the best of several tries counts. */
static void check_batches(struct service service)
{
	CLIENT *client = connect_to(service);
	int client_batches = 0, server_batches = 0;
	struct costs here, there;

	for (int tries = 0; tries < 10 && !(client_batches && server_batches); tries++) {
		sample(client, pipelined_calls, 32, &here, &there);
		printf("doorbells for %d calls: %lu and %lu\n", 32 * ROUNDS, here.of[POSTS], there.of[POSTS]);
		/* With 32 credits a whole batch is four, and on an adapter 50 microseconds cut it short. */
		client_batches |= 3 * here.of[POSTS] <= here.of[SENDS];
		server_batches |= 4 * there.of[POSTS] <= there.of[SENDS];
	}
	CHECK(client_batches && server_batches);
	pipelined_calls(client, 0);
	clnt_destroy(client);
}

static void check_allocator(void)
{
	char *empty = rdma_buf_alloc(0), *page = rdma_buf_alloc(4096);
	uint64_t mapped;

	CHECK(empty && page && empty != page && (uintptr_t)page % 4096 == 0);
	rdma_buf_free(empty);
	rdma_buf_free(page);
	rdma_buf_free(NULL);
	errno = 0;
	CHECK(rdma_buf_alloc(SIZE_MAX) == NULL && errno == ENOMEM);
	rdma_buf_free(rdma_buf_alloc(MIB));
	mapped = rdmarpc_counter("pool_bytes");
	for (int round = 0; round < 1000; round++)
		rdma_buf_free(rdma_buf_alloc(MIB));
	CHECK(rdmarpc_counter("pool_bytes") == mapped && rdmarpc_counter("registrations") == 0);
	CHECK(rdmarpc_counter("no such counter") == UINT64_MAX && errno == EINVAL);
}

/* After a timeout the buffer is the caller's again: the server must not run the call with what the
 * caller puts there next. */
static void check_timeout_with_lent_memory(CLIENT *client, struct blob blob)
{
	struct timeval brief = { 0, 1000 };
	u_int nap = 500000;

	CHECK(CALL_WITHIN(brief, client, NAP, xdr_u_int, &nap, xdr_u_int, &nap) == RPC_TIMEDOUT);
	usleep(100000);
	CHECK(CALL_WITHIN(brief, client, PUT_LATE, xdr_blob, &blob, xdr_void, NULL) == RPC_TIMEDOUT);
	memset(blob.bytes, 0xff, MIB);
	check_echo(client, 100000, 3);
	rdma_buf_free(blob.bytes);
}

/* More than a connection's memory can lend. They stay whole through later calls, can be sent on,
 * and outlive their handle. */
static void check_results_that_are_kept(struct service service)
{
	CLIENT *client = connect_to(service);
	struct blob kept[40] = { 0 };

	CHECK(rdmarpc_clnt_lend(client, 1) == 0);
	for (u_int i = 0, len = MIB; i < 40; i++, len++)
		CHECK_CALL(client, GET_IN_PLACE, xdr_u_int, &len, xdr_blob, &kept[i]);
	for (u_int i = 0; i < 40; i += 13) {
		bool_t intact = FALSE;

		CHECK_CALL(client, PUT, xdr_blob, &kept[i], xdr_bool, &intact);
		CHECK(intact);
	}
	clnt_destroy(client);
	for (u_int i = 0; i < 40; i++) {
		CHECK(kept[i].len == MIB + i && is_intact(&kept[i]));
		rdma_buf_free(kept[i].bytes);
	}
}

int main(void)
{
	struct service service;
	struct costs here, there;
	struct blob result = { 0 };
	CLIENT *client;
	/* A sealed link copies, and acknowledges long replies. */
	int verbs = runs_on("rdma") && !runs_under_tls();

	check_allocator();
	service = start_service(dispatch, svc_run);
	client = connect_to(service);

	/* One Send each way, and nothing else. */
	measure(client, small_call, 100, &here, &there);
	CHECK(!verbs || (here.of[SENDS] == ROUNDS && here.of[POSTS] == ROUNDS));
	CHECK(!verbs || (there.of[SENDS] == ROUNDS + 1 && there.of[POSTS] == ROUNDS + 1));
	CHECK(there.of[WRITES] == 0 && there.of[READS] == 0);

	/* The Writes leave with their Send, and there is no further exchange. */
	measure(client, check_get, MIB, &here, &there);
	CHECK(!verbs || (here.of[SENDS] == ROUNDS && there.of[POSTS] == ROUNDS + 1));
	CHECK(!verbs || (there.of[WRITES] >= ROUNDS && there.of[READS] == 0));
	CHECK(!verbs || (here.of[COPIED] == ROUNDS * MIB && there.of[COPIED] == ROUNDS * MIB));
	measure(client, check_put, MIB, &here, &there);
	CHECK(!verbs || (there.of[READS] == ROUNDS && there.of[WRITES] == 0));

	CHECK(rdmarpc_clnt_lend(client, 1) == 0);
	tally->flag = 1;
	for (u_int len = MIB; len <= MIB + 3; len += 3) {
		measure(client, get_in_place, len, &here, &there);
		CHECK(!verbs || (here.of[COPIED] == 0 && there.of[COPIED] == 0));
		CHECK(!runs_on("shm") || here.of[COPIED] == 0);
		measure(client, put_in_place, len, &here, &there);
		CHECK(!verbs || (here.of[COPIED] == 0 && there.of[COPIED] == 0));
	}
	for (u_int len = 1; len < 20 * MIB; len = len * 11 + 2) {
		get_in_place(client, len);
		put_in_place(client, len);
	}
	CHECK(rdmarpc_counter("failovers") == 0);
	CHECK_CALL(client, GET_IN_PLACE, xdr_u_int, &(u_int){ MIB }, xdr_blob, &result);
	CHECK(rdmarpc_clnt_lend(client, 0) == 0);
	check_timeout_with_lent_memory(client, result);
	check_timeout_with_lent_memory(client, blob_in(rdma_buf_alloc(MIB), MIB, 9));

	clnt_destroy(client);
	check_results_that_are_kept(service);
	if (verbs)
		check_batches(service);
	stop_service(service);
	return 0;
}
