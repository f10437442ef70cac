/* rdmarpc_clnt_place, rdmarpc_svc_place and rdmarpc_xdr_iovec. */
#include "../support/callers.h"
#include "../support/cut.h"

enum { LOAD = FIRST_FREE_PROCEDURE, /* length -> the data, from the server's cache */
       STORE,			    /* a manner, and data -> whether it is intact */
       LOAD_TWO,		    /* length -> data of that length, and then LEN bytes */
       COPIED };
enum { AT_ONCE, BY_A_THREAD, AFTER_A_CUT, AFTER_A_PAUSE, UNREAD, KEPT, READ_KEPT, BY_A_CHILD };
enum { LEN = 300003, PIECES = 3, CACHE = 1 << 20, UNTOUCHED = 0x5a };

struct data {
	u_int word, len;
	struct iovec *vector;
	int count;
};

static char *cache;
static struct iovec whole, pieces[PIECES];
static struct service service;
/* It does from a registered range, on an adapter without memory windows. */
static int client_copies;

static bool_t xdr_data(XDR *xdrs, struct data *data)
{
	return rdmarpc_xdr_iovec(xdrs, data->vector, data->count, &data->len) && xdr_u_int(xdrs, &data->word);
}

static int pattern(struct data *data, int write)
{
	u_int at = 0;

	for (int i = 0; at < data->len; i++) {
		for (size_t j = 0; j < data->vector[i].iov_len && at < data->len; j++, at++) {
			char *byte = (char *)data->vector[i].iov_base + j;

			if (write)
				*byte = at % 251;
			if (*byte != (char)(at % 251))
				return 0;
		}
	}
	return data->word == ~data->len;
}

static struct data filled(struct iovec *vector, int count, u_int len)
{
	struct data data = { ~len, len, vector, count };

	CHECK(pattern(&data, 1));
	return data;
}

static void *store(void *transport)
{
	SVCXPRT *call = transport;
	struct data data = { .vector = pieces, .count = PIECES };
	bool_t intact = svc_getargs(call, XDRPROC(xdr_data), &data) && pattern(&data, 0);

	tally->counted += intact;
	tally->runs++;
	svc_sendreply(call, XDRPROC(xdr_bool), &intact);
	return NULL;
}

static bool_t xdr_two(XDR *xdrs, struct blob *blobs)
{
	return xdr_blob(xdrs, blobs) && xdr_blob(xdrs, blobs + 1);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static SVCXPRT *kept;
	pthread_t thread;
	u_int word;

	if (request->rq_proc < LOAD)
		return standard_dispatch(request, xprt);
	CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &word));
	if (request->rq_proc == COPIED) {
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ rdmarpc_counter("copied_bytes") });
	} else if (request->rq_proc == LOAD) {
		struct data data = filled(pieces, PIECES, word);

		svc_sendreply(xprt, XDRPROC(xdr_data), &data);
	} else if (request->rq_proc == LOAD_TWO) {
		struct blob blobs[] = { blob_in(cache, word, 1), blob_in(cache + CACHE / 2, LEN, 2) };

		svc_sendreply(xprt, XDRPROC(xdr_two), blobs);
	} else if (word == UNREAD) {
		svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ TRUE });
	} else if (word == KEPT) {
		/* The first has the connection's own SVCXPRT. */
		if (++tally->runs == 2)
			kept = xprt;
	} else if (word == READ_KEPT) {
		store(kept);
		svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ TRUE });
	} else if (word == BY_A_CHILD) {
		if (spawn() == 0)
			_exit(!svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ TRUE }));
		/* The link keeps the call until this handler returns. */
		EVENTUALLY(tally->flag);
	} else if (word == BY_A_THREAD) {
		xprt = rdmarpc_svc_defer(xprt);
		CHECK(!pthread_create(&thread, NULL, store, xprt) && !pthread_join(thread, NULL));
		rdmarpc_svc_release(xprt);
	} else {
		if (word == AFTER_A_CUT && runs_on("rdma"))
			cut_link("rdma");
		tally->flag = word == AFTER_A_PAUSE;
		EVENTUALLY(!tally->flag);
		store(xprt);
	}
}

static CLIENT *begin(void)
{
	CHECK((cache = aligned_alloc(4096, CACHE)) && rdmarpc_buf_register(cache, CACHE) == 0);
	whole = (struct iovec){ cache + 4096, LEN };
	pieces[0] = (struct iovec){ cache + 500000, 100000 };
	pieces[1] = (struct iovec){ cache + 12, 65536 };
	pieces[2] = (struct iovec){ cache + 700001, LEN - 165536 };
	rdmarpc_svc_place(TEST_PROGRAM, TEST_VERSION, STORE);
	service = start_service(dispatch, svc_run);
	return link_to(service);
}

static void end(CLIENT *client)
{
	CHECK(rdmarpc_buf_deregister(cache) == 0);
	free(cache);
	clnt_destroy(client);
	stop_service(service);
}

static u_int copied_by_server(CLIENT *client)
{
	u_int bytes = 0;

	CHECK_CALL(client, COPIED, xdr_u_int, &bytes, xdr_u_int, &bytes);
	return bytes;
}

static enum clnt_stat load(CLIENT *client, struct iovec *vector, int count, u_int len, struct timeval timeout)
{
	struct data data = { .vector = vector, .count = count };

	CHECK(rdmarpc_clnt_place(client, vector, count) == 0);
	enum clnt_stat status = CALL_WITHIN(timeout, client, LOAD, xdr_u_int, &len, xdr_data, &data);
	CHECK(status != RPC_SUCCESS || (data.len == len && pattern(&data, 0)));
	return status;
}

static bool_t xdr_store(XDR *xdrs, struct data *data)
{
	return xdr_u_int(xdrs, &data[1].word) && xdr_data(xdrs, data);
}

static rdmarpc_call *submit_store(CLIENT *client, struct iovec *vector, int count, u_int len, u_int manner)
{
	static bool_t intact;

	return SUBMIT(client, STORE, xdr_store, ((struct data[]){ filled(vector, count, len), { .word = manner } }), xdr_bool, &intact);
}

static size_t untouched_bytes(void)
{
	size_t count = 0;

	for (size_t at = 0; at < CACHE; at++)
		count += cache[at] == UNTOUCHED;
	return count;
}

static void check_no_copies(CLIENT *client, struct iovec *vector, int count)
{
	/* The first reply may outgrow what a client that copies has offered. */
	CHECK(load(client, vector, count, LEN, GENEROUS) == RPC_SUCCESS);
	u_int there = copied_by_server(client), here = rdmarpc_counter("copied_bytes");

	memset(cache, UNTOUCHED, CACHE);
	CHECK(load(client, vector, count, LEN, GENEROUS) == RPC_SUCCESS && untouched_bytes() >= CACHE - LEN);
	CHECK(rdmarpc_wait(submit_store(client, vector, count, LEN, AT_ONCE)) == RPC_SUCCESS);
	CHECK(rdmarpc_wait(submit_store(client, vector, count, LEN, BY_A_THREAD)) == RPC_SUCCESS);
	here = rdmarpc_counter("copied_bytes") - here;
	there = copied_by_server(client) - there;
	const char *reason = rdmarpc_buf_reason(cache);
	client_copies = reason != NULL;
	CHECK(!reason || strstr(reason, "memory windows"));
	if (runs_on("rdma") && !runs_under_tls())
		CHECK(there < 1000 && (client_copies || here < 1000));
}

static void nothing_is_copied_over_verbs(void)
{
	CLIENT *client = begin();
	struct iovec pooled = { rdma_buf_alloc(LEN), LEN };

	check_no_copies(client, &pooled, 1);
	CHECK(!client_copies);
	check_no_copies(client, &whole, 1);
	check_no_copies(client, pieces, PIECES);
	CHECK(tally->counted == 6 && rdmarpc_counter("failovers") == 0);
	rdma_buf_free(pooled.iov_base);
	end(client);
}

static void any_length_and_any_memory(void)
{
	static const u_int lengths[] = { 0, 1, 4095, 8191, 8192, 8197, 100000, 100001, LEN };
	static char plain[LEN];
	CLIENT *client = begin();
	struct iovec odd[] = { { cache, 7 }, { NULL, 0 }, { plain, 9001 }, { cache + 7, LEN } }, pages[80];
	u_int stores = 0;

	for (int i = 0; i < 80; i++)
		pages[i] = (struct iovec){ cache + 8192 * i, 4096 };
	for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
		struct data shapes[] = { { 0, 0, pieces, PIECES }, { 0, 0, odd, 4 }, { 0, 0, pages, 80 }, { 0, 0, &whole, 1 } };

		for (int j = is_slow() ? i % 4 : 0; j < 4; j += is_slow() ? 4 : 1, stores++) {
			CHECK(load(client, shapes[j].vector, shapes[j].count, lengths[i], GENEROUS) == RPC_SUCCESS);
			CHECK(rdmarpc_wait(submit_store(client, shapes[j].vector, shapes[j].count, lengths[i], AT_ONCE)) == RPC_SUCCESS);
		}
	}
	CHECK(tally->counted == stores && rdmarpc_wait(submit_store(client, &whole, 1, LEN, UNREAD)) == RPC_SUCCESS);
	memset(cache, UNTOUCHED, CACHE);
	CHECK(load(client, pieces, 2, LEN, GENEROUS) == RPC_CANTDECODERES && untouched_bytes() >= CACHE - 165536);
	CHECK(rdmarpc_clnt_place(client, NULL, 1) == -1 && errno == EINVAL && rdmarpc_counter("failovers") == 0);
	end(client);
}

/* The first large item is not the one that the program meant, or goes elsewhere. */
static void another_item_arrives_there(void)
{
	CLIENT *client = begin();

	for (u_int len = 100; len < LEN; len *= 30) {
		for (int meant = 0; meant < 2; meant++) {
			struct blob blobs[2] = { 0 };

			blobs[meant].bytes = whole.iov_base;
			CHECK(rdmarpc_clnt_place(client, &whole, 1) == 0);
			CHECK_CALL(client, LOAD_TWO, xdr_u_int, &len, xdr_two, blobs);
			CHECK(blobs[0].len == len && is_intact(blobs) && blobs[1].len == LEN && is_intact(blobs + 1));
			free(blobs[!meant].bytes);
		}
	}
	end(client);
}

static void after_a_timeout_the_memory_is_left_alone(void)
{
	CLIENT *client = begin();
	int status;

	CHECK(load(client, &whole, 1, LEN, GENEROUS) == RPC_SUCCESS);
	CHECK(kill(service.pid, SIGSTOP) == 0 && waitpid(service.pid, &status, WUNTRACED) == service.pid);
	CHECK(load(client, &whole, 1, LEN, BRIEFLY) == RPC_TIMEDOUT);
	memset(cache, UNTOUCHED, CACHE);
	CHECK(rdmarpc_buf_deregister(cache) == 0 && rdmarpc_buf_register(cache, CACHE) == 0);
	CHECK(kill(service.pid, SIGCONT) == 0);
	check_echo(upgraded(client), LONG, 1);
	CHECK(untouched_bytes() == CACHE);
	end(client);
}

static void through_failures(void)
{
	CLIENT *client = begin();
	struct data data = { .vector = pieces, .count = PIECES };
	int status;

	/* The handler has started, so it gets the data from the call that is sent again. */
	CHECK(rdmarpc_wait(submit_store(client, pieces, PIECES, LEN, AFTER_A_CUT)) == RPC_SUCCESS);
	CHECK(tally->runs == 1 && tally->counted == 1 && rdmarpc_counter("failovers") == (uint64_t)runs_on("rdma"));

	/* One that the client has given up must not be run with bytes that have changed. */
	rdmarpc_call *call = submit_store(upgraded(client), pieces, PIECES, LEN, AFTER_A_PAUSE);
	EVENTUALLY(rdmarpc_poll(call) == RPC_INPROGRESS && tally->flag);
	int is_lent = runs_on("rdma") && !rdmarpc_buf_reason(cache);
	rdmarpc_cancel(call);
	memset(cache, UNTOUCHED, CACHE);
	tally->flag = 0;
	EVENTUALLY(tally->runs == 2);
	CHECK(tally->counted == 2u - is_lent);

	upgraded(client);
	CHECK(kill(service.pid, SIGSTOP) == 0 && waitpid(service.pid, &status, WUNTRACED) == service.pid);
	CHECK(rdmarpc_clnt_place(client, pieces, PIECES) == 0);
	call = SUBMIT(client, LOAD, xdr_u_int, &(u_int){ LEN }, xdr_data, &data);
	if (!runs_on("tcp"))
		cut_link(rdmarpc_clnt_transport(client));
	CHECK(kill(service.pid, SIGCONT) == 0 && rdmarpc_wait(call) == RPC_SUCCESS && data.len == LEN && pattern(&data, 0));
	end(client);
}

static void a_cancel_leaves_the_others_their_link(void)
{
	CLIENT *client = begin();
	struct data data = { .vector = &whole, .count = 1 };

	CHECK(load(client, &whole, 1, LEN, GENEROUS) == RPC_SUCCESS);
	for (int round = 0; round < 3; round++) {
		CHECK(rdmarpc_clnt_place(client, &whole, 1) == 0);
		rdmarpc_cancel(SUBMIT(client, LOAD, xdr_u_int, &(u_int){ 16384 }, xdr_data, &data));
		memset(cache, UNTOUCHED, CACHE);
		ping(client);
		CHECK(untouched_bytes() == CACHE);
		rdmarpc_cancel(submit_store(client, &whole, 1, 16384, UNREAD));
		CHECK(rdmarpc_buf_deregister(cache) == 0 && rdmarpc_buf_register(cache, CACHE) == 0);
	}
	CHECK(rdmarpc_counter("failovers") == 0);
	end(client);
}

static void *name_and_wait(void *client)
{
	CHECK(rdmarpc_clnt_place(client, &whole, 1) == 0);
	tally->counted = 1;
	EVENTUALLY(tally->counted == 2);
	/* The range is no longer registered, so nothing may be written there. */
	check_get(client, LEN);
	return NULL;
}

static void a_range_is_free_unless_a_call_is_under_way(void)
{
	CLIENT *client = begin();
	struct threads threads = { 0 };

	add_threads(&threads, 1, name_and_wait, client);
	EVENTUALLY(tally->counted == 1);
	CHECK(rdmarpc_buf_deregister(cache) == 0);
	memset(cache, UNTOUCHED, CACHE);
	tally->counted = 2;
	join_threads(&threads);
	CHECK(untouched_bytes() == CACHE && rdmarpc_buf_register(cache, CACHE) == 0);

	CHECK(rdmarpc_wait(submit_store(client, &whole, 1, LEN, BY_A_CHILD)) == RPC_SUCCESS);
	CHECK(rdmarpc_buf_deregister(cache) == 0 && rdmarpc_buf_register(cache, CACHE) == 0);
	tally->flag = 1;
	ping(client);
	end(client);
}

static void unread_arguments_count_towards_their_limit(void)
{
	enum { CALLS = (16 << 20) / LEN + 4 };
	CLIENT *client = begin();
	rdmarpc_call *calls[CALLS];

	for (int i = 0; i < CALLS; i++)
		calls[i] = submit_store(client, &whole, 1, LEN, KEPT);
	CHECK(rdmarpc_wait(submit_store(client, &whole, 1, LEN, READ_KEPT)) == RPC_SUCCESS);
	CHECK(tally->runs == CALLS + 1 && tally->counted == 0);
	for (int i = 0; i < CALLS; i++)
		rdmarpc_cancel(calls[i]);
	end(client);
}

static void in_memory_streams(void)
{
	char wire[2][32], bytes[] = "abcdefg", back[8] = "", *start = bytes;
	struct iovec from[] = { { bytes, 2 }, { bytes + 2, 5 } }, to[] = { { back, 5 }, { back + 5, 1 } };
	u_int len = 6;
	XDR xdrs;

	memset(wire, 1, sizeof wire);
	xdrmem_create(&xdrs, wire[0], 32, XDR_ENCODE);
	CHECK(rdmarpc_xdr_iovec(&xdrs, from, 2, &len) && !rdmarpc_xdr_iovec(&xdrs, from, 2, &(u_int){ 8 }));
	xdrmem_create(&xdrs, wire[1], 32, XDR_ENCODE);
	CHECK(xdr_bytes(&xdrs, &start, &len, 8) && !memcmp(wire[0], wire[1], 32));
	xdrmem_create(&xdrs, wire[0], 32, XDR_DECODE);
	CHECK(rdmarpc_xdr_iovec(&xdrs, to, 2, &len) && !strcmp(back, "abcdef") && xdr_getpos(&xdrs) == 12);
	CHECK(xdr_setpos(&xdrs, 0) && !rdmarpc_xdr_iovec(&xdrs, to, 1, &len));
	xdr_free(XDRPROC(xdr_data), &(struct data){ 0, 6, to, 2 });
}

int main(void)
{
	return RUN_CASES(CASE(nothing_is_copied_over_verbs), CASE(any_length_and_any_memory), CASE(another_item_arrives_there),
			 CASE(after_a_timeout_the_memory_is_left_alone), CASE(through_failures), SERIAL_CASE(in_memory_streams),
			 CASE(a_cancel_leaves_the_others_their_link), SERIAL_CASE(a_range_is_free_unless_a_call_is_under_way),
			 SERIAL_CASE(unread_arguments_count_towards_their_limit));
}
