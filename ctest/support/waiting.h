/* A test server whose calls wait: deferred, forked, blocked or never answered. */
#ifndef CTEST_WAITING_H
#define CTEST_WAITING_H

#include "cases.h"

#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <valgrind/valgrind.h>

enum {
	HOLD = FIRST_FREE_PROCEDURE, /* blob -> the same, when ANSWER says so */
	HOLD_UNREAD,		     /* likewise, but the blob is decoded only then */
	ANSWER,			     /* a held call's place in the order of arrival -> whether the reply went */
	LATER,			     /* blob -> the same, from another thread */
	FORKED,			     /* blob -> the same, from a child, once the gate is open */
	GATED,			     /* microseconds -> how many began before it; waits for the gate, then sleeps */
	SILENT,			     /* anything, which is not read; no reply */
	FIRST_OWN_PROCEDURE
};

struct held_call {
	SVCXPRT *xprt;
	struct blob blob;
	int is_read, fd;
	ino_t socket;
};

/* Memory that the server shares with the test. */
static struct {
	_Atomic unsigned held, forked, gated, silent; /* calls that have arrived */
	_Atomic int gate_is_shut;
	struct held_call calls[512];
} *server;

static struct service service;
/* A second connection, through which held calls are answered. */
static CLIENT *control;

static inline void hold_call(SVCXPRT *xprt, int is_read)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	struct held_call call = { .xprt = xprt, .is_read = is_read, .fd = xprt->xp_fd };
	struct stat status;

	CHECK(fstat(call.fd, &status) == 0);
	call.socket = status.st_ino;
	CHECK(!is_read || svc_getargs(xprt, XDRPROC(xdr_blob), &call.blob));
	pthread_mutex_lock(&lock);
	CHECK(server->held < sizeof server->calls / sizeof call);
	server->calls[server->held] = call;
	server->held++;
	pthread_mutex_unlock(&lock);
}

static inline bool_t answer_call(struct held_call *call)
{
	bool_t sent = (call->is_read || svc_getargs(call->xprt, XDRPROC(xdr_blob), &call->blob)) &&
		      svc_sendreply(call->xprt, XDRPROC(xdr_blob), &call->blob);

	xdr_free(XDRPROC(xdr_blob), &call->blob);
	return sent;
}

static inline void *answer_shortly(void *call)
{
	usleep(1000);
	answer_call(call);
	free(call);
	return NULL;
}

static inline void detach(void *(*work)(void *), void *argument)
{
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, work, argument) == 0 && pthread_detach(thread) == 0);
}

static inline void answer_from_thread(SVCXPRT *xprt)
{
	struct held_call *call = malloc(sizeof *call);

	*call = (struct held_call){ .xprt = xprt, .is_read = 1 };
	CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &call->blob));
	detach(answer_shortly, call);
}

static inline void answer_from_child(SVCXPRT *xprt)
{
	struct blob blob = { 0 };

	CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &blob));
	signal(SIGCHLD, SIG_IGN);
	if (spawn() == 0) {
		/* What the other threads had is out of any child's reach. */
		VALGRIND_CLO_CHANGE("--leak-check=no");
		server->forked++;
		EVENTUALLY(!server->gate_is_shut);
		CHECK(svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
		_exit(0);
	}
	xdr_free(XDRPROC(xdr_blob), &blob);
}

static inline void pass_gate(SVCXPRT *xprt)
{
	u_int nap, place;

	CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &nap));
	place = server->gated++;
	EVENTUALLY(!server->gate_is_shut);
	if (nap)
		usleep(nap);
	svc_sendreply(xprt, XDRPROC(xdr_u_int), &place);
}

static inline void waiting_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	u_int place;

	switch (request->rq_proc) {
	case HOLD:
	case HOLD_UNREAD:
		hold_call(xprt, request->rq_proc == HOLD);
		break;
	case ANSWER:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &place) && place < server->held);
		svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ answer_call(&server->calls[place]) });
		break;
	case LATER:
		answer_from_thread(xprt);
		break;
	case FORKED:
		answer_from_child(xprt);
		break;
	case GATED:
		pass_gate(xprt);
		break;
	case SILENT:
		server->silent++;
		break;
	default:
		standard_dispatch(request, xprt);
	}
}

/* `dispatch` passes what it does not know to waiting_dispatch. */
static inline void begin_with(dispatch_t dispatch, void (*loop)(void))
{
	server = shared_memory(sizeof *server);
	service = start_service(dispatch, loop);
	control = link_to(service);
}

static inline void end(void)
{
	finish_with(control);
	stop_service(service);
}

static inline bool_t answer(u_int place)
{
	bool_t sent = FALSE;

	CHECK_CALL(control, ANSWER, xdr_u_int, &place, xdr_bool, &sent);
	return sent;
}

/* Whether the server has closed the socket of a held call. */
static inline int has_closed(u_int place)
{
	struct stat status;
	char path[64];

	snprintf(path, sizeof path, "/proc/%d/fd/%d", service.pid, server->calls[place].fd);
	return stat(path, &status) != 0 || status.st_ino != server->calls[place].socket;
}

static inline void suspend_server(void)
{
	int status;

	CHECK(kill(service.pid, SIGSTOP) == 0);
	CHECK(waitpid(service.pid, &status, WUNTRACED) == service.pid && WIFSTOPPED(status));
}

static inline void resume_server(void)
{
	CHECK(kill(service.pid, SIGCONT) == 0);
}

#endif
