/* What the tests of rpcbind look-up and of the creation functions share. */
#ifndef BINDING_H
#define BINDING_H

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <rpc/rpc.h>
#include <rpc/nettype.h>
#include <rpc/rpc_com.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define ROUTINE(f) ((xdrproc_t)(void (*)(void))(f))
#define EACH(item, array) \
	for (__typeof__(&(array)[0]) item = (array); item < (array) + sizeof(array) / sizeof(*item); item++)
#define SHOW(expression) printf("%s = %ld\n", #expression, (long)(expression))

enum { DOUBLER = 0x20000b1d, UNREGISTERED, DOUBLE = 1 };

/* libtirpc complains through this function, where rdmarpc writes only what RDMARPC_LOG asks for. */
void warnx(const char *format, ...)
{
	(void)format;
}

static inline const char *text(const char *s)
{
	return s ? s : "(null)";
}

/* Prints and clears rpc_createerr. Only some statuses give the rest of it a meaning. */
static inline void show_create_error(void)
{
	enum clnt_stat status = rpc_createerr.cf_stat;
	struct rpc_err *error = &rpc_createerr.cf_error;

	printf("cf_stat %d", status);
	if (status == RPC_RPCBFAILURE)
		printf(" re_status %d", error->re_status);
	if (status == RPC_SYSTEMERROR || (status == RPC_RPCBFAILURE && error->re_status == RPC_CANTRECV))
		printf(" errno %d", error->re_errno);
	if (status == RPC_PROGVERSMISMATCH)
		printf(" versions %u-%u", error->re_vers.low, error->re_vers.high);
	printf("\n");
	memset(&rpc_createerr, 0, sizeof rpc_createerr);
}

static inline unsigned port_of(int fd)
{
	struct sockaddr_in6 address = { 0 };
	socklen_t length = sizeof address;

	CHECK(getsockname(fd, (struct sockaddr *)&address, &length) == 0);
	return address.sin6_family == AF_UNIX ? 0 : ntohs(address.sin6_port);
}

static inline const char *port_kind(unsigned port)
{
	return port == 0 ? "no port" : port < IPPORT_RESERVED ? "reserved port" : "ordinary port";
}

static inline int socket_option(int fd, int level, int name)
{
	int value;
	socklen_t length = sizeof value;

	return getsockopt(fd, level, name, &value, &length) == 0 ? value : -1;
}

static inline struct sockaddr_in loopback(unsigned port)
{
	return (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port),
				     .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
}

static inline void doubler(struct svc_req *request, SVCXPRT *xprt)
{
	int value = 0;

	if (request->rq_proc == NULLPROC) {
		svc_sendreply(xprt, ROUTINE(xdr_void), NULL);
	} else if (request->rq_proc != DOUBLE) {
		svcerr_noproc(xprt);
	} else {
		CHECK(svc_getargs(xprt, ROUTINE(xdr_int), &value));
		value *= 2;
		svc_sendreply(xprt, ROUTINE(xdr_int), &value);
	}
}

static inline bool_t doubles(CLIENT *client)
{
	int value = 21, result = 0;
	struct timeval timeout = { 20, 0 };

	return clnt_call(client, DOUBLE, ROUTINE(xdr_int), &value, ROUTINE(xdr_int), &result, timeout) ==
		       RPC_SUCCESS && result == 42;
}

/* Forks a child that runs `setup` and then serves; returns once `setup` has run. */
static inline pid_t serve_in_child(void (*setup)(void))
{
	int ready[2];
	char byte;
	pid_t child;

	fflush(stdout);
	CHECK(pipe(ready) == 0 && (child = fork()) >= 0);
	if (child == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		setup();
		fflush(stdout);
		CHECK(write(ready[1], "", 1) == 1);
		svc_run();
		_exit(1);
	}
	close(ready[1]);
	CHECK(read(ready[0], &byte, 1) == 1);
	close(ready[0]);
	return child;
}

static inline void stop_child(pid_t child)
{
	CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}

#endif
