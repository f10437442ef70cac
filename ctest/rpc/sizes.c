/* Sizes from 0 to 64 MiB arrive intact in both directions, and each handler runs once. */
#include "../support/service.h"

#include <rdmarpc.h>

#define KIB 1024u
#define MIB (KIB * KIB)

static CLIENT *client;
static unsigned calls;

static void both_ways(u_int len)
{
	check_put(client, len);
	check_get(client, len);
	calls += 2;
	CHECK(tally->runs == calls);
}

/* A threshold may apply to the data, or to the message with 36 to 80 bytes of headers. */
static void around(u_int threshold, u_int step)
{
	for (u_int len = threshold - 88; len <= threshold + 8; len += step)
		both_ways(len);
}

int main(void)
{
	struct service service = start_service(standard_dispatch, svc_run);
	CLIENT *udp = udp_client_of(service);

	client = connect_to(service);
	for (u_int len = 0; len < 260; len++) /* a ring's cell, and a NIC's inline data */
		both_ways(len);
	around(512, 3);	      /* records that are gathered */
	around(KIB, 3);	      /* items that XDR copies itself */
	around(4 * KIB, 3);   /* items that get a part of their own */
	around(8 * KIB, 1);   /* inline Sends */
	around(12 * KIB, 7);  /* one read of a stream */
	around(24 * KIB, 3);  /* a reply that just outgrows the offer */
	around(32 * KIB, 7);  /* fragments with a buffer of their own */
	around(64 * KIB, 7);  /* streamed fragments, and overlapped copies */
	around(72 * KIB, 11); /* a size class */
	for (u_int len = MIB - 1; len <= MIB + 1; len++)
		both_ways(len);
	/* The longest chunk, and a message in pieces: on verbs, and then on shared memory. */
	both_ways(16 * MIB + 8 * KIB - 55);
	both_ways(16 * MIB + 8 * KIB + 1);
	if (!getenv("TEST_VALGRIND"))
		both_ways(64 * MIB);
	if (!getenv("TEST_VALGRIND") && !runs_on("rdma"))
		both_ways(64 * MIB + 8 * KIB + 1);
	both_ways(1);
	CHECK(runs_on(rdmarpc_clnt_transport(client)) && rdmarpc_counter("failovers") == 0);

	for (u_int len = 0; len <= 8748; len += len < 9 || len > 8700 ? 1 : 97)
		check_echo(udp, len, len);
	struct blob too_long = new_blob(8749, 0);
	CHECK(CALL_WITHIN(patient, udp, PUT, xdr_blob, &too_long, xdr_void, NULL) == RPC_CANTENCODEARGS);
	free(too_long.bytes);

	clnt_destroy(udp);
	clnt_destroy(client);
	stop_service(service);
	return 0;
}
