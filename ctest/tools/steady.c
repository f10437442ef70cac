/* A steady stream of small calls, while polling, allocates nothing and makes no system call. Checks on
 * a clock are told apart in two ways: some round of calls must have no cost at all, and the whole
 * stream may cost only what its time allows. Run it preloaded, with RDMARPC_POLL=always, on two
 * cores or more. */
#include "../support/service.h"
#include "../support/usage.h"

#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

enum { FORBID_SYSTEM_CALLS = FIRST_FREE_PROCEDURE, STEADY, STOP_COUNTING };
enum { CLIENT_SIDE, SERVER };

/* Natively, a round fits between two checks of the server's sockets, and the stream spans every clock. */
#define ROUND (runs_on("rdma") ? 100 : 256)
#define LEAST_SECONDS (runs_on("rdma") ? 0 : 2.2)
#define MOST_SECONDS 20

static struct costs {
	_Atomic unsigned allocations, system_calls;
} uncounted, *_Atomic own = &uncounted, *sides;
static _Atomic int listener = -1;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

void *malloc(size_t size)
{
	own->allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	own->allocations++;
	return __libc_calloc(count, size);
}

void *realloc(void *memory, size_t size)
{
	own->allocations++;
	return __libc_realloc(memory, size);
}

static int is_auto(void)
{
	return !getenv("RDMARPC_TRANSPORT");
}

/* Counts the system calls that the filter reports, and lets them through. */
static void *count_system_calls(void *unused)
{
	while (listener < 0)
		usleep(100);
	for (;;) {
		struct seccomp_notif call = { 0 };

		if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call))
			continue;
		own->system_calls++;
		ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND,
		      &(struct seccomp_notif_resp){ .id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE });
	}
	return unused;
}

#ifndef SYS_poll
#define SYS_poll SYS_ppoll
#endif

#define RULE(applies, number, action) \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (applies) ? number : ~0u, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)

/* From here on, any other system call of this thread kills the process with SIGSYS. */
static void forbid_system_calls(int server)
{
	/* In the lab a call takes as long as the clock's periods, so a count would tell nothing. */
	unsigned by_the_clock = runs_on("rdma") ? SECCOMP_RET_ALLOW : SECCOMP_RET_USER_NOTIF;
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		RULE(1, SYS_exit_group, SECCOMP_RET_ALLOW),
		/* An emulated machine may have no clock for the vDSO. */
		RULE(1, SYS_clock_gettime, SECCOMP_RET_ALLOW),
		/* Soft-RoCE's doorbell, and the look whether its descriptor is still the device's. */
		RULE(runs_on("rdma"), SYS_write, SECCOMP_RET_ALLOW),
		RULE(runs_on("rdma"), SYS_fcntl, SECCOMP_RET_ALLOW),
		/* Twice a second the client shows the stream to be in use, and checks its path. */
		RULE(1, server ? SYS_recvfrom : SYS_sendto, by_the_clock),
		RULE(!server, SYS_getsockopt, by_the_clock),
		/* Every 2 ms it looks whether the program has replaced the socket. */
		RULE(!server, SYS_fstat, by_the_clock),
		/* After a pause of as long, it looks whether an RDMA peer has gone. */
		RULE(!server && runs_on("rdma"), SYS_poll, by_the_clock),
		/* In auto, every 2 ms the client looks whether descriptors are short, in five calls. */
		RULE(is_auto(), SYS_prlimit64, by_the_clock),
		RULE(is_auto() || server, SYS_fcntl, by_the_clock),
		/* svc_run checks its sockets each millisecond, and looks for idle memory. */
		RULE(server, SYS_timerfd_settime, by_the_clock),
		RULE(server, SYS_epoll_pwait, by_the_clock),
		RULE(server, SYS_ppoll, by_the_clock),
		/* Before a sleep, it looks whether the program has replaced a listener. */
		RULE(server, SYS_epoll_ctl, by_the_clock),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog filter = { sizeof rules / sizeof *rules, rules };
	pthread_t counter;

	CHECK(pthread_create(&counter, NULL, count_system_calls, NULL) == 0);
	CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
	CHECK((listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter)) >= 0);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == STOP_COUNTING)
		own = &uncounted;
	if (request->rq_proc == FORBID_SYSTEM_CALLS) {
		own = &sides[SERVER];
		forbid_system_calls(1);
	}
	svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ 0 });
}

static void call(CLIENT *client, rpcproc_t procedure, int times)
{
	while (times-- > 0)
		CHECK_CALL(client, procedure, xdr_void, NULL, xdr_u_int, &(u_int){ 0 });
}

static unsigned all_costs(void)
{
	return sides[CLIENT_SIDE].allocations + sides[CLIENT_SIDE].system_calls + sides[SERVER].allocations +
	       sides[SERVER].system_calls;
}

/* The filter forbids the printing of a failure, so the parent judges. */
static void make_calls(struct service service, double *taken)
{
	const char *(*transport_of)(CLIENT *) = dlsym(RTLD_DEFAULT, "rdmarpc_clnt_transport");
	CLIENT *client = connect_to(service);
	unsigned clean_rounds = 0;

	CHECK(transport_of != NULL);
	own = &sides[CLIENT_SIDE];
	EVENTUALLY((call(client, STEADY, 1), !strcmp(transport_of(client), getenv("RDMARPC_TRANSPORT") ?: "shm")));
	/* The call after a pause takes any wake-up that making the link has left. */
	for (int i = 0; i < 5; i++) {
		usleep(5000);
		call(client, STEADY, 20);
	}
	call(client, FORBID_SYSTEM_CALLS, 1);
	/* The library's allocations do come here. */
	CHECK(sides[CLIENT_SIDE].allocations > 0);
	forbid_system_calls(0);
	double start = seconds_now();
	memset(sides, 0, 2 * sizeof *sides);
	do {
		unsigned before = all_costs();

		call(client, STEADY, ROUND);
		clean_rounds += all_costs() == before;
		*taken = seconds_now() - start;
	} while (*taken < (clean_rounds ? LEAST_SECONDS : MOST_SECONDS));
	call(client, STOP_COUNTING, 1);
	_exit(!clean_rounds);
}

int main(void)
{
	double *taken = mmap(NULL, sizeof *taken, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int status;

	sides = mmap(NULL, 2 * sizeof *sides, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(taken != MAP_FAILED && sides != MAP_FAILED);
	struct service service = start_service(dispatch, svc_run);
	pid_t child = fork();

	if (child == 0)
		make_calls(service, taken);
	CHECK(waitpid(child, &status, 0) == child);
	printf("in %.2f s: client %u allocations and %u system calls, server %u and %u\n", *taken,
	       sides[CLIENT_SIDE].allocations, sides[CLIENT_SIDE].system_calls, sides[SERVER].allocations,
	       sides[SERVER].system_calls);
	int kept_to_the_filter = WIFEXITED(status), had_a_clean_round = status == 0;
	CHECK(kept_to_the_filter);
	CHECK(had_a_clean_round);
	/* Each look for idle memory allocates. */
	CHECK(sides[CLIENT_SIDE].allocations == 0 && sides[SERVER].allocations <= 10 + 5 * *taken);
	CHECK(sides[CLIENT_SIDE].system_calls <= 20 + (is_auto() ? 3010 : 510) * *taken);
	CHECK(sides[SERVER].system_calls <= 50 + 2500 * *taken);
	return 0;
}
