/*
 * block-client HOST: runs the lines "read NUMBER" and "write NUMBER TEXT" from standard input.
 *
 * It keeps the blocks that it has read until the server recalls their leases. When the server has
 * restarted, it reclaims those leases before it makes any other call.
 */
#include "block.h"
#include "checksum.h"

#include <err.h>
#include <pthread.h>
#include <rdmarpc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { EMPTY = -1 };

static const struct timeval timeout = { 25, 0 };
static CLIENT *client;
static atomic_bool is_connected = 1;

/* Block N can only be in entry N % LEASES. */
static struct entry {
	atomic_llong number;
	_Atomic uint64_t checksum;
	char *bytes;
} cache[LEASES];

static void forget(u_int number)
{
	atomic_compare_exchange_strong(&cache[number % LEASES].number, &(long long){ number }, EMPTY);
}

static void called_back(struct svc_req *request, SVCXPRT *xprt)
{
	u_int number;

	if (request->rq_proc != BLOCK_RECALL) {
		svcerr_noproc(xprt);
	} else if (!svc_getargs(xprt, (xdrproc_t)xdr_u_int, &number)) {
		svcerr_decode(xprt);
	} else {
		forget(number);
		svc_sendreply(xprt, (xdrproc_t)xdr_void, NULL);
	}
}

static void *serve_callbacks(void *unused)
{
	while (rdmarpc_clnt_serve(client, timeout) >= 0)
		;
	return unused;
}

static void call(rpcproc_t procedure, xdrproc_t encode, void *arguments, xdrproc_t decode, void *results)
{
	if (clnt_call(client, procedure, encode, arguments, decode, results, timeout) != RPC_SUCCESS)
		errx(1, "%s", clnt_sperror(client, "call"));
}

/* Returns -1 if the connection fails meanwhile. The library then makes another. */
static int reclaim_leases(void)
{
	int held = 0, reclaimed = 0;

	for (struct entry *entry = cache; entry < cache + LEASES; entry++) {
		long long number = entry->number;
		reclaim_args arguments = { number, entry->checksum };
		bool_t is_granted;

		if (number == EMPTY)
			continue;
		if (clnt_call(client, BLOCK_RECLAIM, (xdrproc_t)xdr_reclaim_args, &arguments, (xdrproc_t)xdr_bool,
			      &is_granted, timeout) != RPC_SUCCESS)
			return -1;
		if (!is_granted)
			forget(number);
		held++;
		reclaimed += is_granted;
	}
	is_connected = 1;
	printf("reclaimed %d of %d leases\n", reclaimed, held);
	return 0;
}

/* Runs on a thread of the library's. Without a connection no lease can be recalled, so none is good. */
static int notified(CLIENT *handle, int event, void *context)
{
	(void)handle, (void)context;
	is_connected = 0;
	return event == RDMARPC_RECONNECTED ? reclaim_leases() : 0;
}

static void read_block(u_int number)
{
	struct entry *entry = &cache[number % LEASES];
	block_data data = { 0, entry->bytes };
	int may_use_cache = is_connected;
	/* Set first, so that a recall which overtakes the reply still counts. */
	int is_cached = atomic_exchange(&entry->number, number) == number && may_use_cache;

	if (!is_cached) {
		rdmarpc_clnt_place(client, &(struct iovec){ entry->bytes, BLOCK_SIZE }, 1);
		call(BLOCK_READ, (xdrproc_t)xdr_u_int, &number, (xdrproc_t)xdr_block_data, &data);
		entry->checksum = checksum(entry->bytes, BLOCK_SIZE);
	}
	printf("%u from the %s: %.*s\n", number, is_cached ? "cache" : "server", BLOCK_SIZE, entry->bytes);
}

static void write_block(u_int number, const char *text)
{
	struct entry *entry = &cache[number % LEASES];
	write_args arguments = { number, { BLOCK_SIZE, entry->bytes } };

	entry->number = EMPTY;
	strncpy(entry->bytes, text, BLOCK_SIZE);
	call(BLOCK_WRITE, (xdrproc_t)xdr_write_args, &arguments, (xdrproc_t)xdr_void, NULL);
	printf("%u written\n", number);
}

int main(int argc, char **argv)
{
	char line[1024], text[sizeof line];
	pthread_t thread;
	u_int number;

	if (argc != 2)
		errx(2, "usage: block-client HOST");
	if (!(client = clnt_create(argv[1], BLOCK_PROG, BLOCK_V1, "tcp")))
		errx(1, "%s", clnt_spcreateerror(argv[1]));
	for (int i = 0; i < LEASES; i++) {
		cache[i].number = EMPTY;
		if (!(cache[i].bytes = rdma_buf_alloc(BLOCK_SIZE)))
			err(1, "the cache");
	}
	setlinebuf(stdout);
	clnt_control(client, RDMARPC_CLSET_IDEMPOTENT, &(rpcproc_t){ BLOCK_READ });
	if (rdmarpc_clnt_notify(client, notified, NULL) != 0 ||
	    rdmarpc_clnt_register(client, BLOCK_CALLBACK, BLOCK_CALLBACK_V1, called_back) != 0 ||
	    pthread_create(&thread, NULL, serve_callbacks, NULL) != 0)
		errx(1, "cannot start");

	while (fgets(line, sizeof line, stdin)) {
		if (sscanf(line, " read %u", &number) == 1)
			read_block(number);
		else if (sscanf(line, " write %u %[^\r\n]", &number, text) == 2)
			write_block(number, text);
		else if (sscanf(line, " %c", text) == 1)
			warnx("expected: read NUMBER, or write NUMBER TEXT");
	}
	return 0;
}
