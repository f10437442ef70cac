/* Ways to have several calls under way at once. */
#ifndef CTEST_CALLERS_H
#define CTEST_CALLERS_H

#include "cases.h"

#include <pthread.h>

/* Only a call that is stuck takes this long, and the test still has the time to say so. */
#define GENEROUS ((struct timeval){ is_slow() ? 60 : 15, 0 })
/* For a call that is meant to time out. */
#define BRIEFLY ((struct timeval){ 0, 20000 })

/* A call whose result must be the blob that it sent. */
struct echo {
	CLIENT *client;
	rpcproc_t procedure;
	u_int len, seed;
	struct blob result;
	rdmarpc_call *call;
	pthread_t thread;
};

static inline struct echo *new_echo(CLIENT *client, rpcproc_t procedure, u_int len)
{
	static _Atomic u_int seeds;
	struct echo *echo = malloc(sizeof *echo);

	*echo = (struct echo){ .client = client, .procedure = procedure, .len = len, .seed = ++seeds };
	return echo;
}

/* Frees the echo. */
static inline void check_outcome(struct echo *echo, enum clnt_stat status)
{
	if (status != RPC_SUCCESS)
		fprintf(stderr, "procedure %u with %u bytes: %s\n", echo->procedure, echo->len, clnt_sperrno(status));
	CHECK(status == RPC_SUCCESS);
	CHECK(echo->result.seed == echo->seed && echo->result.len == echo->len && is_intact(&echo->result));
	xdr_free(XDRPROC(xdr_blob), &echo->result);
	free(echo);
}

static inline enum clnt_stat call_echo(struct echo *echo, struct timeval timeout)
{
	struct blob sent = new_blob(echo->len, echo->seed);
	enum clnt_stat status = CALL_WITHIN(timeout, echo->client, echo->procedure, xdr_blob, &sent, xdr_blob, &echo->result);

	free(sent.bytes);
	return status;
}

static inline void check_echo_by(CLIENT *client, rpcproc_t procedure, u_int len)
{
	struct echo *echo = new_echo(client, procedure, len);

	check_outcome(echo, call_echo(echo, GENEROUS));
}

static inline void let_time_out(CLIENT *client, rpcproc_t procedure, u_int len)
{
	struct echo *echo = new_echo(client, procedure, len);

	CHECK(call_echo(echo, BRIEFLY) == RPC_TIMEDOUT && echo->result.bytes == NULL);
	free(echo);
}

static inline rdmarpc_call *submitted(rdmarpc_call *call)
{
	CHECK(call != NULL);
	return call;
}

#define SUBMIT_WITHIN(timeout, client, procedure, encode, arguments, decode, results)              \
	submitted(rdmarpc_submit(client, procedure, XDRPROC(encode), arguments, XDRPROC(decode), results, timeout))
#define SUBMIT(...) SUBMIT_WITHIN(GENEROUS, __VA_ARGS__)

/* Starts an asynchronous call. */
static inline struct echo *submit_echo(CLIENT *client, rpcproc_t procedure, u_int len)
{
	struct echo *echo = new_echo(client, procedure, len);
	struct blob sent = new_blob(len, echo->seed);

	echo->call = SUBMIT(client, procedure, xdr_blob, &sent, xdr_blob, &echo->result);
	free(sent.bytes);
	return echo;
}

/* Calls advance only inside the library, so whoever waits for one to arrive must keep polling. */
static inline int is_pending(struct echo *echo)
{
	CHECK(rdmarpc_poll(echo->call) == RPC_INPROGRESS);
	return 1;
}

static inline void cancel_echo(struct echo *echo)
{
	rdmarpc_cancel(echo->call);
	free(echo);
}

static inline void *call_on_thread(void *echo)
{
	return (void *)(uintptr_t)call_echo(echo, GENEROUS);
}

/* Starts a clnt_call on a thread of its own. */
static inline struct echo *start_echo(CLIENT *client, rpcproc_t procedure, u_int len)
{
	struct echo *echo = new_echo(client, procedure, len);

	CHECK(pthread_create(&echo->thread, NULL, call_on_thread, echo) == 0);
	return echo;
}

/* Waits for a call of either kind, and checks it. */
static inline void finish_echo(struct echo *echo)
{
	void *status;

	if (echo->call) {
		check_outcome(echo, rdmarpc_wait(echo->call));
		return;
	}
	CHECK(pthread_join(echo->thread, &status) == 0);
	check_outcome(echo, (uintptr_t)status);
}

struct threads {
	int count;
	pthread_t each[128];
};

static inline void add_threads(struct threads *threads, int count, void *(*work)(void *), void *argument)
{
	while (count-- > 0) {
		CHECK(threads->count < 128);
		CHECK(pthread_create(&threads->each[threads->count++], NULL, work, argument) == 0);
	}
}

static inline void join_threads(struct threads *threads)
{
	while (threads->count > 0)
		CHECK(pthread_join(threads->each[--threads->count], NULL) == 0);
}

/* Returns `client`, having made an asynchronous call, which is one way to let its calls overlap. */
static inline CLIENT *overlapping(CLIENT *client)
{
	finish_echo(submit_echo(client, ECHO, SHORT));
	return client;
}

/* For a server without workers: keeps the SVCXPRT of one ECHO, and answers it after the next. */
static inline void answer_in_pairs(SVCXPRT *xprt)
{
	static SVCXPRT *kept;
	static struct blob first;
	struct blob second = { 0 };

	CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), kept ? &second : &first));
	tally->counted++;
	if (!kept) {
		kept = xprt;
		return;
	}
	svc_sendreply(kept, XDRPROC(xdr_blob), &first);
	svc_sendreply(xprt, XDRPROC(xdr_blob), &second);
	xdr_free(XDRPROC(xdr_blob), &first);
	xdr_free(XDRPROC(xdr_blob), &second);
	kept = NULL;
}

/* Returns once the server has stopped. */
static inline void suspend(struct service service)
{
	int status;

	CHECK(kill(service.pid, SIGSTOP) == 0 && waitpid(service.pid, &status, WUNTRACED) == service.pid);
}

static inline void resume(struct service service)
{
	CHECK(kill(service.pid, SIGCONT) == 0);
}

static inline int errno_of(CLIENT *client)
{
	struct rpc_err error;

	clnt_geterr(client, &error);
	return error.re_errno;
}

static inline void send_batched(CLIENT *client, rpcproc_t procedure, u_int count)
{
	while (count-- > 0)
		CHECK(CALL_WITHIN(at_once, client, procedure, xdr_void, NULL, NULL, NULL) == RPC_SUCCESS);
}

#endif
