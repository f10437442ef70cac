/* A steady stream of small calls, while polling, allocates nothing and makes no system call.
 * Run it preloaded, with RDMARPC_POLL=always and a transport named. */
#include "../support/service.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/syscall.h>

enum { FORBID_SYSTEM_CALLS = FIRST_FREE_PROCEDURE, ALLOCATIONS };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static u_int allocations;

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return __libc_calloc(count, size);
}

void *realloc(void *memory, size_t size)
{
	allocations++;
	return __libc_realloc(memory, size);
}

#define ALLOW(number) \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

/* From here on, any other system call kills the process with SIGSYS. */
static void forbid_system_calls(int server)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		ALLOW(SYS_exit_group),
		ALLOW(SYS_clock_gettime), /* an emulated machine may have no clock for the vDSO */
		/* Soft-RoCE's doorbell, and the look whether its descriptor is still the device's. */
		ALLOW(runs_on("rdma") ? SYS_write : SYS_exit_group),
		ALLOW(runs_on("rdma") ? SYS_fcntl : SYS_exit_group),
		/* Twice a second the client shows the stream to be in use, and checks its path. */
		ALLOW(server ? SYS_recvfrom : SYS_sendto),
		ALLOW(server ? SYS_exit_group : SYS_getsockopt),
		/* svc_run checks its sockets, and looks for idle memory, by the clock and not for each call. */
		ALLOW(server ? SYS_fcntl : SYS_exit_group),
		ALLOW(server ? SYS_timerfd_settime : SYS_exit_group),
		ALLOW(server ? SYS_epoll_pwait : SYS_exit_group),
		ALLOW(server ? SYS_ppoll : SYS_exit_group),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog filter = { sizeof rules / sizeof *rules, rules };

	CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
	CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	u_int count = allocations;

	if (request->rq_proc == FORBID_SYSTEM_CALLS)
		forbid_system_calls(1);
	svc_sendreply(xprt, XDRPROC(xdr_u_int), &count);
}

static u_int call(CLIENT *client, rpcproc_t procedure, int times)
{
	u_int count = 0;

	while (times-- > 0)
		CHECK_CALL(client, procedure, xdr_void, NULL, xdr_u_int, &count);
	return count;
}

int main(void)
{
	CLIENT *client = connect_to(start_service(dispatch, svc_run));
	u_int here, there;

	call(client, ALLOCATIONS, 100);
	there = call(client, FORBID_SYSTEM_CALLS, 1);
	here = allocations;
	CHECK(here > 0 && there > 0);
	forbid_system_calls(0);
	/* A look for idle memory may fall among the calls. */
	CHECK(call(client, ALLOCATIONS, 100) - there < 10);
	CHECK(allocations == here);
	_exit(0);
}
