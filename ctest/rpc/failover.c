/* 100 cuts of the link, at either end, under calls that are not idempotent: none fails, is lost or
 * runs twice. A cut puts the queue pair in error, or shuts the socket of the shared memory. */
#include "../support/ledger.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdmarpc.h>
#include <sys/un.h>

#define CUTS (getenv("TEST_VALGRIND") ? 12u : 100u)
#define NEXT(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

static pthread_mutex_t pair_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_qp *newest_pair;

/* These two stand before libibverbs' own, to learn the library's queue pair. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
	pthread_mutex_lock(&pair_lock);
	struct ibv_qp *pair = newest_pair = NEXT(ibv_create_qp)(domain, attributes);
	pthread_mutex_unlock(&pair_lock);
	return pair;
}

int ibv_destroy_qp(struct ibv_qp *pair)
{
	pthread_mutex_lock(&pair_lock);
	if (pair == newest_pair)
		newest_pair = NULL;
	pthread_mutex_unlock(&pair_lock);
	return NEXT(ibv_destroy_qp)(pair);
}

static int is_link_socket(int fd)
{
	struct sockaddr_un near = { 0 }, far = { 0 };

	return !getsockname(fd, (struct sockaddr *)&near, &(socklen_t){ sizeof near }) &&
	       !getpeername(fd, (struct sockaddr *)&far, &(socklen_t){ sizeof far }) &&
	       !(strncmp(near.sun_path + 1, "rdmarpc-", 8) && strncmp(far.sun_path + 1, "rdmarpc-", 8));
}

static void cut(void)
{
	struct ibv_qp_attr error = { .qp_state = IBV_QPS_ERR };
	int fd = 3;

	if (runs_on("rdma")) {
		pthread_mutex_lock(&pair_lock);
		CHECK(newest_pair && NEXT(ibv_modify_qp)(newest_pair, &error, IBV_QP_STATE) == 0);
		pthread_mutex_unlock(&pair_lock);
		return;
	}
	while (!is_link_socket(fd))
		CHECK(++fd < 100);
	CHECK(shutdown(fd, SHUT_RDWR) == 0);
}

static void *cut_on_request(void *unused)
{
	for (unsigned done = 0;; usleep(2000))
		for (; done < tally->flag; done++)
			cut();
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
				cut();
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
