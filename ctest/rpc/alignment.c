/* Lent data is aligned for O_DIRECT, however it came and whatever precedes it. */
#include "../support/callers.h"

enum { ALIGNED_ECHO = FIRST_FREE_PROCEDURE, COPIED };
enum { LARGE = 300001 };

struct named {
	char *name;
	u_int count;
	struct blob blobs[2];
};

static struct service service;

static bool_t xdr_named(XDR *xdrs, struct named *named)
{
	return xdr_wrapstring(xdrs, &named->name) && xdr_u_int(xdrs, &named->count) && named->count <= 2 &&
	       xdr_vector(xdrs, (char *)named->blobs, named->count, sizeof *named->blobs, XDRPROC(xdr_blob));
}

static void check_aligned(const struct named *named)
{
	for (u_int i = 0; i < named->count; i++)
		CHECK((uintptr_t)named->blobs[i].bytes % 4096 == 0 && is_intact(&named->blobs[i]));
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct named named = { 0 };

	if (request->rq_proc == COPIED) {
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ rdmarpc_counter("copied_bytes") });
	} else if (request->rq_proc == ALIGNED_ECHO) {
		CHECK(svc_getargs(xprt, XDRPROC(xdr_named), &named));
		check_aligned(&named);
		CHECK(svc_sendreply(xprt, XDRPROC(xdr_named), &named) && svc_freeargs(xprt, XDRPROC(xdr_named), &named));
	} else {
		standard_dispatch(request, xprt);
	}
}

static CLIENT *lending(CLIENT *client)
{
	CHECK(rdmarpc_clnt_lend(client, 1) == 0);
	return client;
}

static CLIENT *begin(void)
{
	CHECK(rdmarpc_svc_lend(NULL, 1) == 0);
	service = start_service(dispatch, svc_run);
	return lending(link_to(service));
}

static void echo(CLIENT *client, size_t name_len, u_int count, u_int len)
{
	struct named sent = { calloc(1, name_len + 1), count, { new_blob(len, 1), new_blob(len, 2) } }, received = { 0 };

	memset(sent.name, 'n', name_len);
	CHECK_CALL(client, ALIGNED_ECHO, xdr_named, &sent, xdr_named, &received);
	CHECK(received.count == count && !strcmp(received.name, sent.name));
	check_aligned(&received);
	CHECK(clnt_freeres(client, XDRPROC(xdr_named), &received));
	sent.count = 2;
	xdr_free(XDRPROC(xdr_named), &sent);
}

static void every_item_of_a_page_or_more(void)
{
	static const u_int lengths[] = { 4096, 4099, 8192, 20001, 65536, LARGE };
	CLIENT *client = begin(), *datagrams = lending(udp_client_of(service));

	/* The first reply of each length outgrows what the client has offered. */
	for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
		echo(client, 1, 1, lengths[i]);
		echo(client, 50, 1, lengths[i]);
		echo(client, 9000, 2, lengths[i]);
	}
	echo(datagrams, 3, 2, 4096);
	clnt_destroy(datagrams);
	finish_with(client);
	stop_service(service);
}

static void an_item_that_is_decoded_as_it_arrives(void)
{
	setenv("RDMARPC_MEMORY", "1048576", 1);
	CLIENT *client = begin();

	echo(client, 5, 1, 1500001);
	finish_with(client);
	stop_service(service);
}

static u_int copied_by_server(CLIENT *client)
{
	u_int bytes;

	CHECK_CALL(client, COPIED, xdr_void, NULL, xdr_u_int, &bytes);
	return bytes;
}

/* The client's own data is staged, and on shared memory the server copies it out and in. On TCP each
 * end copies what it receives. */
static void alignment_costs_a_link_no_copy(void)
{
	UNLESS_UNDER_TLS("sealing copies");
	enum { CALLS = 8 };
	CLIENT *client = begin();
	u_int there = runs_on("tcp") ? 1 : runs_on("rdma") ? 0 : 2;

	echo(client, 0, 1, LARGE);
	u_int server_before = copied_by_server(client), before = rdmarpc_counter("copied_bytes");
	for (int i = 0; i < CALLS; i++)
		echo(client, 27 * i, 1, LARGE);
	CHECK(rdmarpc_counter("copied_bytes") - before <= CALLS * LARGE);
	CHECK(copied_by_server(client) - server_before <= CALLS * there * LARGE);
	finish_with(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(every_item_of_a_page_or_more), CASE(alignment_costs_a_link_no_copy),
			 SERIAL_CASE(an_item_that_is_decoded_as_it_arrives));
}
