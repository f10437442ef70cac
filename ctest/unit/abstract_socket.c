/* Registrations go to rpcbind's abstract socket first, unless another user has taken its name. */
#include "../support/service.h"

#include <sched.h>
#include <stddef.h>
#include <sys/un.h>

static void agree(struct svc_req *request, SVCXPRT *xprt)
{
	tally->runs += request->rq_proc == RPCBPROC_UNSET;
	svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ TRUE });
}

/* Returns whether a stand-in for rpcbind that runs as `user` is asked. */
static int is_asked(uid_t user)
{
	struct sockaddr_un name = { AF_UNIX, "\0/run/rpcbind.sock" };
	socklen_t len = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name.sun_path + 1);
	int ready[2];

	tally->runs = 0;
	CHECK(pipe(ready) == 0);
	pid_t child = fork();
	if (child == 0) {
		int fd = socket(AF_UNIX, SOCK_STREAM, 0);

		CHECK(setuid(user) == 0 && bind(fd, (struct sockaddr *)&name, len) == 0 && listen(fd, 8) == 0);
		SVCXPRT *xprt = svc_vc_create(fd, 0, 0);
		for (rpcvers_t version = 2; version <= 4; version++)
			CHECK(xprt && svc_reg(xprt, RPCBPROG, version, agree, NULL));
		CHECK(write(ready[1], "", 1) == 1);
		svc_run();
	}
	CHECK(close(ready[1]) == 0 && read(ready[0], &(char){ 0 }, 1) == 1 && close(ready[0]) == 0);
	CHECK(rpcb_unset(TEST_PROGRAM, TEST_VERSION, NULL));
	stop_service((struct service){ .pid = child });
	return tally->runs > 0;
}

int main(void)
{
	/* The sandbox's own rpcbind may have the name, so this leaves its network. Its path still works. */
	CHECK(unshare(CLONE_NEWNET) == 0);
	tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(tally != MAP_FAILED);
	CHECK(is_asked(0));
	CHECK(!is_asked(65534));
	return 0;
}
