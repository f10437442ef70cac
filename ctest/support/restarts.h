/* A server that is killed and started again, with the test's own dispatch routine. */
#ifndef CTEST_RESTARTS_H
#define CTEST_RESTARTS_H

#include "callers.h"

static struct service service;
static int restarts, uses_rpcbind;

static void dispatch(struct svc_req *request, SVCXPRT *xprt);

/* On the same port each time, or with rpcbind on any. It keeps none of the test's sockets. */
static inline void start(int delay_us)
{
	static const int on = 1;
	struct sockaddr *address = (struct sockaddr *)&service.address;

	if (!tally) {
		share_tally();
		close(listen_on_test_host(&service.address));
	}
	tally->flag = 0;
	if ((service.pid = spawn()) == 0) {
		for (int fd = 3; fd < 64; fd++)
			close(fd);
		usleep(delay_us);
		if (uses_rpcbind) {
			rpcb_unset(TEST_PROGRAM, TEST_VERSION, NULL);
			CHECK(svc_create(dispatch, TEST_PROGRAM, TEST_VERSION, "netpath") > 0);
		} else {
			int fd = socket(AF_INET, SOCK_STREAM, 0);

			CHECK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
			CHECK(bind(fd, address, sizeof service.address) == 0 && listen(fd, 16) == 0);
			offer(fd, dispatch);
		}
		tally->flag = 1;
		svc_run();
	}
	if (delay_us == 0)
		EVENTUALLY(tally->flag);
}

static inline void restart(int delay_us)
{
	stop_service(service);
	restarts++;
	start(delay_us);
}

/* A server that was forked beside another thread has lost that thread's memory, so it gets no leak check. */
static inline void end_unchecked(CLIENT *client)
{
	clnt_destroy(client);
	CHECK(kill(service.pid, SIGKILL) == 0 && waitpid(service.pid, NULL, 0) == service.pid);
}

#endif
