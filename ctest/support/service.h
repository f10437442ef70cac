/* A forked test server with a few procedures, and clients of it, in plain TI-RPC. */
#ifndef CTEST_SERVICE_H
#define CTEST_SERVICE_H

#include "check.h"

#include <arpa/inet.h>
#include <rpc/rpc.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#define TEST_PROGRAM 0x20000099
#define TEST_VERSION 1
#define XDRPROC(routine) ((xdrproc_t)(void (*)(void))(routine))

enum {
	ECHO = 1, /* blob -> the same blob */
	PUT,	  /* blob -> whether it is intact */
	GET,	  /* length -> an intact blob */
	NAP,	  /* microseconds -> the same, after sleeping them */
	COUNT,	  /* a number, which must be the next from 0; no reply */
	FIRST_FREE_PROCEDURE
};

/* Its bytes follow from its seed and length. The words around them catch misplaced data. */
struct blob {
	u_int seed;
	u_int len;
	char *bytes;
	u_int after;
};

/* Memory that the server shares with the test. */
struct tally {
	_Atomic unsigned runs; /* of procedures other than 0 */
	_Atomic unsigned counted;
	_Atomic unsigned flag;
};

struct service {
	pid_t pid;
	struct sockaddr_in address;
};

typedef void (*dispatch_t)(struct svc_req *, SVCXPRT *);

static struct tally *tally;
static const struct timeval patient = { 120, 0 };

static inline bool_t xdr_blob(XDR *xdrs, struct blob *blob)
{
	return xdr_u_int(xdrs, &blob->seed) && xdr_bytes(xdrs, &blob->bytes, &blob->len, ~0u) &&
	       xdr_u_int(xdrs, &blob->after);
}

/* Whole words at a time, because the lab is slow. */
static inline int blob_pattern(const struct blob *blob, int write)
{
	uint64_t word = blob->seed * 0x9e3779b97f4a7c15 + blob->len, differ = 0, found;
	size_t at = 0;

	for (; at + 8 <= blob->len; at += 8, word += 0x0123456789abcdef) {
		if (write)
			memcpy(blob->bytes + at, &word, 8);
		memcpy(&found, blob->bytes + at, 8);
		differ |= found ^ word;
	}
	if (at == blob->len)
		return !differ;
	if (write)
		memcpy(blob->bytes + at, &word, blob->len - at);
	return !differ && !memcmp(blob->bytes + at, &word, blob->len - at);
}

static inline struct blob blob_in(void *bytes, u_int len, u_int seed)
{
	struct blob blob = { seed, len, bytes, ~seed };

	CHECK(bytes != NULL && blob_pattern(&blob, 1));
	return blob;
}

static inline struct blob new_blob(u_int len, u_int seed)
{
	return blob_in(malloc(len + 1), len, seed);
}

static inline bool_t is_intact(const struct blob *blob)
{
	return blob->after == ~blob->seed && blob_pattern(blob, 0);
}

static inline void standard_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct blob blob = { 0 };
	u_int number;

	tally->runs += request->rq_proc != NULLPROC;
	switch (request->rq_proc) {
	case NULLPROC:
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		return;
	case ECHO:
	case PUT:
		if (!svc_getargs(xprt, XDRPROC(xdr_blob), &blob))
			svcerr_decode(xprt);
		else if (request->rq_proc == ECHO)
			svc_sendreply(xprt, XDRPROC(xdr_blob), &blob);
		else
			svc_sendreply(xprt, XDRPROC(xdr_bool), &(bool_t){ is_intact(&blob) });
		svc_freeargs(xprt, XDRPROC(xdr_blob), &blob);
		return;
	case GET:
	case NAP:
	case COUNT:
		break;
	default:
		svcerr_noproc(xprt);
		return;
	}
	if (!svc_getargs(xprt, XDRPROC(xdr_u_int), &number)) {
		svcerr_decode(xprt);
	} else if (request->rq_proc == GET) {
		blob = new_blob(number, number);
		if (!svc_sendreply(xprt, XDRPROC(xdr_blob), &blob))
			svcerr_systemerr(xprt);
		free(blob.bytes);
	} else if (request->rq_proc == NAP) {
		usleep(number);
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &number);
	} else {
		CHECK(number == tally->counted++);
	}
}

/* Forks a server on TCP and UDP that runs `loop`, such as svc_run. It dies with the test. */
static inline struct service start_service(dispatch_t dispatch, void (*loop)(void))
{
	struct service service = { .address.sin_family = AF_INET };
	struct sockaddr *address = (struct sockaddr *)&service.address;
	socklen_t len = sizeof service.address;
	int tcp = socket(AF_INET, SOCK_STREAM, 0), udp = socket(AF_INET, SOCK_DGRAM, 0);

	if (!tally)
		tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(tally != MAP_FAILED);
	memset(tally, 0, sizeof *tally);
	CHECK(getenv("TEST_HOST") && inet_aton(getenv("TEST_HOST"), &service.address.sin_addr));
	/* The port that TCP is given may be in use for UDP, as by rpcbind. */
	for (int tries = 1;; tries++, service.address.sin_port = 0) {
		CHECK(bind(tcp, address, len) == 0 && getsockname(tcp, address, &len) == 0);
		if (bind(udp, address, len) == 0)
			break;
		CHECK(errno == EADDRINUSE && tries < 100 && close(tcp) == 0);
		tcp = socket(AF_INET, SOCK_STREAM, 0);
	}
	CHECK(listen(tcp, 4096) == 0);
	fflush(NULL);
	CHECK((service.pid = fork()) >= 0);
	if (service.pid == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		CHECK(svc_reg(svc_vc_create(tcp, 0, 0), TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
		CHECK(svc_reg(svc_dg_create(udp, 0, 0), TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
		loop();
		exit(0);
	}
	close(tcp);
	close(udp);
	return service;
}

/* The server must still have been running. Valgrind looks for leaks unless it dies of SIGKILL. */
/* Valgrind takes what a thread holds when it is killed for a leak. */
static inline void await_rest(pid_t pid)
{
	struct timespec before, after;
	clockid_t clock;
	int looks = 100;

	while (clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &before) == 0 && looks-- > 0) {
		usleep(50000);
		if (clock_gettime(clock, &after) != 0 || (after.tv_sec == before.tv_sec && after.tv_nsec - before.tv_nsec < 500000))
			return;
	}
}

static inline void stop_service(struct service service)
{
	if (getenv("TEST_VALGRIND"))
		await_rest(service.pid);
	int status, end = getenv("TEST_VALGRIND") ? SIGPWR : SIGKILL;

	CHECK(kill(service.pid, end) == 0 && waitpid(service.pid, &status, 0) == service.pid);
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == end);
}

static inline void await_success(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

static inline CLIENT *connect_to(struct service service)
{
	int fd = RPC_ANYSOCK;
	CLIENT *client = clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0);

	if (!client)
		clnt_pcreateerror("connect_to");
	CHECK(client != NULL);
	return client;
}

static inline CLIENT *udp_client_of(struct service service)
{
	int fd = RPC_ANYSOCK;
	CLIENT *client = clntudp_create(&service.address, TEST_PROGRAM, TEST_VERSION, patient, &fd);

	CHECK(client != NULL);
	return client;
}

/* Whether a call succeeded; prints why not. */
static inline int succeeded(CLIENT *client, enum clnt_stat status)
{
	if (status != RPC_SUCCESS)
		clnt_perror(client, "call");
	return status == RPC_SUCCESS;
}

#define CALL_WITHIN(timeout, client, procedure, encode, arguments, decode, results)               \
	clnt_call(client, procedure, XDRPROC(encode), (void *)(arguments), XDRPROC(decode),       \
		  (void *)(results), timeout)
#define CHECK_CALL(client, ...) CHECK(succeeded(client, CALL_WITHIN(patient, client, __VA_ARGS__)))

static inline void ping(CLIENT *client)
{
	CHECK_CALL(client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
}

/* Calls a procedure that takes a length, as GET does. */
static inline void check_get_by(CLIENT *client, rpcproc_t procedure, u_int len)
{
	struct blob blob = { 0 };

	CHECK_CALL(client, procedure, xdr_u_int, &len, xdr_blob, &blob);
	CHECK(blob.len == len && is_intact(&blob));
	CHECK(clnt_freeres(client, XDRPROC(xdr_blob), &blob));
}

static inline void check_get(CLIENT *client, u_int len)
{
	check_get_by(client, GET, len);
}

static inline void check_put(CLIENT *client, u_int len)
{
	struct blob blob = new_blob(len, len + 1);
	bool_t intact = FALSE;

	CHECK_CALL(client, PUT, xdr_blob, &blob, xdr_bool, &intact);
	CHECK(intact);
	free(blob.bytes);
}

static inline void check_echo(CLIENT *client, u_int len, u_int seed)
{
	struct blob sent = new_blob(len, seed), received = { 0 };

	CHECK_CALL(client, ECHO, xdr_blob, &sent, xdr_blob, &received);
	CHECK(received.len == len && received.seed == seed && is_intact(&received));
	free(sent.bytes);
	free(received.bytes);
}

/* Whether the test is being run on the transport of that name. */
static inline int runs_on(const char *transport)
{
	const char *named = getenv("RDMARPC_TRANSPORT");

	return named && !strcmp(named, transport);
}

/* Whether all of the test's processes have TLS. docs/tls.md lists what that rules out. */
static inline int runs_under_tls(void)
{
	return getenv("RDMARPC_TLS") != NULL;
}

/* Leaves a case that TLS rules out, and says so. */
#define UNLESS_UNDER_TLS(reason) \
	if (runs_under_tls())    \
	return (void)fprintf(stderr, "%s is not run under TLS: %s\n", __func__, reason)

#endif
