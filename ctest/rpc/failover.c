/* 100 cuts of the link, at either end, under calls that are not idempotent: none fails, is lost or
 * runs twice. A cut puts the queue pair in error, or shuts the socket of the shared memory. */
#include "../support/ledger.h"

#include "../support/cut.h"

#include <rdmarpc.h>

#define CUTS (getenv("TEST_VALGRIND") ? 12u : 100u)

static void *cut_on_request(void *unused)
{
	for (unsigned done = 0;; usleep(2000))
		for (; done < tally->flag; done++)
			cut_link(getenv("RDMARPC_TRANSPORT"));
	return unused;
}

static int workers;

static void serve(void)
{
	pthread_t cutter;

	CHECK(rpc_control(RDMARPC_SVC_THREADS_SET, &workers));
	CHECK(pthread_create(&cutter, NULL, cut_on_request, NULL) == 0);
	svc_run();
}

int main(void)
{
	for (workers = 0; workers <= 2; workers += 2) {
		struct service service = start_service(ledger_dispatch, serve);
		CLIENT *client = connect_to(service);
		struct load load;

		start_load(&load, client, 4);
		for (unsigned i = 0; i < CUTS / 2 && !runs_on("tcp"); i++) {
			uint64_t upgrades = rdmarpc_counter("upgrades");

			await_progress(&load);
			if (i % 2)
				cut_link(getenv("RDMARPC_TRANSPORT"));
			else
				tally->flag++;
			EVENTUALLY(rdmarpc_counter("upgrades") > upgrades);
		}
		await_progress(&load);
		CHECK(stop_load(&load) <= 5 || getenv("TEST_VALGRIND"));
		CHECK(runs_on(rdmarpc_clnt_transport(client)));
		clnt_destroy(client);
		stop_service(service);
	}
	CHECK(rdmarpc_counter("failovers") == (runs_on("tcp") ? 0 : CUTS));
	return 0;
}
