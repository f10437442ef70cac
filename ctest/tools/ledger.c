/* The service of support/ledger.h for scripts, which preload the library.
 *
 *   ledger serve
 *   ledger load HOST THREADS SECONDS   until SIGTERM; no call may take more than SECONDS
 *   ledger sizes HOST LENGTH...        each both ways, after the upgrade has had its chance
 */
#include "../support/ledger.h"

#include <rdmarpc.h>

#pragma weak rdmarpc_clnt_transport
#pragma weak rdmarpc_clnt_reason
#pragma weak rdmarpc_counter
#pragma weak rdma_buf_alloc
#pragma weak rdma_buf_free

enum { GET_LENT = LAST_LEDGER_PROCEDURE + 1 }; /* GET, with the reply sent in place */

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	u_int len;

	if (request->rq_proc == GET_LENT && svc_getargs(xprt, XDRPROC(xdr_u_int), &len)) {
		struct blob blob = blob_in(rdma_buf_alloc(len), len, len);

		svc_sendreply(xprt, XDRPROC(xdr_blob), &blob);
		rdma_buf_free(blob.bytes);
	} else {
		ledger_dispatch(request, xprt);
	}
}

static void run_load(CLIENT *client, int threads, double limit)
{
	struct load load;
	sigset_t signals;
	int upgraded = 0;

	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	CHECK(pthread_sigmask(SIG_BLOCK, &signals, NULL) == 0);
	start_load(&load, client, threads);
	do {
		await_progress(&load);
		/* Loading the device's driver, once, is no part of a fail-over. */
		if (!upgraded && (upgraded = rdmarpc_counter("upgrades") > 0)) {
			await_progress(&load);
			for (int i = 0; i < threads; i++)
				load.loaders[i].account.longest = 0;
		}
		printf("progress on %s\n", rdmarpc_clnt_transport(client));
	} while (sigtimedwait(&signals, NULL, &(struct timespec){ .tv_nsec = 100000000 }) != SIGTERM);
	CHECK(stop_load(&load) <= limit);
}

static void settle(struct account *account)
{
	for (int i = 0; i < 3 || strstr(rdmarpc_clnt_reason(account->client), "not finished"); i++)
		append(account, 0, 0);
}

static void run_sizes(CLIENT *client, char **lengths)
{
	struct account account = open_account(client);

	settle(&account);
	for (; *lengths; lengths++) {
		append(&account, atoi(*lengths), 0);
		append(&account, 0, atoi(*lengths));
	}
	settle(&account);
	printf("%s after %d fail-overs: %s\n", rdmarpc_clnt_transport(client),
	       (int)rdmarpc_counter("failovers"), rdmarpc_clnt_reason(client));
}

int main(int argc, char **argv)
{
	CLIENT *client;

	CHECK(argc > 1 && rdmarpc_counter != NULL);
	setlinebuf(stdout);
	if (!strcmp(argv[1], "serve")) {
		tally = &(struct tally){ 0 };
		CHECK(svc_create(dispatch, TEST_PROGRAM, TEST_VERSION, "tcp") > 0);
		svc_run();
		return 1;
	}
	CHECK(argc > 3 && (client = clnt_create(argv[2], TEST_PROGRAM, TEST_VERSION, "tcp")));
	if (!strcmp(argv[1], "load") && argc == 5)
		run_load(client, atoi(argv[3]), atof(argv[4]));
	else
		run_sizes(client, argv + 3);
	clnt_destroy(client);
	return 0;
}
