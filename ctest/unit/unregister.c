/* Unregistering suits a signal handler: it does not even enter the allocator, whose lock the
 * interrupted code may hold. */
#include "binding.h"
#include <sched.h>
#include <sys/mount.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
static volatile sig_atomic_t in_handler, allocations, agreed;

void *malloc(size_t size)
{
	allocations += in_handler;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations += in_handler;
	return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
	allocations += in_handler;
	return __libc_realloc(old, size);
}

static void unregister(int signal)
{
	(void)signal;
	in_handler = 1;
	agreed = pmap_unset(DOUBLER, 1) + rpcb_unset(DOUBLER, 2, NULL);
	in_handler = 0;
}

static void registers_and_unregisters(void)
{
	struct sockaddr_in address = loopback(0);

	CHECK(pmap_set(DOUBLER, 1, IPPROTO_TCP, 700) && pmap_set(DOUBLER, 2, IPPROTO_TCP, 700));
	CHECK(raise(SIGUSR1) == 0 && agreed == 2 && allocations == 0);
	CHECK(pmap_getport(&address, DOUBLER, 1, IPPROTO_TCP) == 0);
}

int main(void)
{
	struct netconfig rdma = { .nc_netid = "rdma", .nc_semantics = NC_TPI_COTS_ORD };
	struct sockaddr_in address = loopback(20049);

	signal(SIGUSR1, unregister);
	registers_and_unregisters();
	CHECK(!rpcb_set(DOUBLER, 1, &rdma, &(struct netbuf){ sizeof address, sizeof address, &address }));

	/* Over loopback, from a reserved port; then with no rpcbind at all. */
	CHECK(unshare(CLONE_NEWNS) == 0 && mount("none", "/run", "tmpfs", 0, NULL) == 0);
	CHECK(raise(SIGUSR1) == 0 && allocations == 0);
	registers_and_unregisters();
	CHECK(unshare(CLONE_NEWNET) == 0);
	CHECK(raise(SIGUSR1) == 0 && agreed == 0 && allocations == 0);
	return 0;
}
