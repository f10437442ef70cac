/* Cuts this process's only link: puts its queue pair in error, or shuts its shared memory's socket. */
#ifndef CTEST_CUT_H
#define CTEST_CUT_H

#include "check.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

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

static inline int is_link_socket(int fd)
{
	struct sockaddr_un near = { 0 }, far = { 0 };

	return !getsockname(fd, (struct sockaddr *)&near, &(socklen_t){ sizeof near }) &&
	       !getpeername(fd, (struct sockaddr *)&far, &(socklen_t){ sizeof far }) &&
	       !(strncmp(near.sun_path + 1, "rdmarpc-", 8) && strncmp(far.sun_path + 1, "rdmarpc-", 8));
}

static inline void cut_link(const char *transport)
{
	struct ibv_qp_attr error = { .qp_state = IBV_QPS_ERR };
	int fd = 3;

	if (!strcmp(transport, "rdma")) {
		/* Some adapters treat a failure that the library did not ask for differently. */
		int (*fail)(struct ibv_qp *) = dlsym(RTLD_DEFAULT, "adapter_fail_pair");

		pthread_mutex_lock(&pair_lock);
		CHECK(newest_pair != NULL);
		CHECK((fail ? fail(newest_pair) : NEXT(ibv_modify_qp)(newest_pair, &error, IBV_QP_STATE)) == 0);
		pthread_mutex_unlock(&pair_lock);
		return;
	}
	while (!is_link_socket(fd))
		CHECK(++fd < 1024);
	CHECK(shutdown(fd, SHUT_RDWR) == 0);
}

#endif
