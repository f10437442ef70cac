/* What a call was given stays its own: its bytes, its transport and its socket. */
#include "../support/callers.h"
#include "../support/wire.h"

#include <sys/resource.h>
#include <valgrind/valgrind.h>

enum {
	READ_AFTER_REPLY = FIRST_FREE_PROCEDURE, /* a number and a blob, which is decoded after the reply */
	READ_IN_CHILD,				 /* blob; no reply. A child decodes it after two more calls */
	REFLECT,				 /* bytes -> the same, by XDR_INLINE both ways */
	LOG_IN,
	END_LOGIN,
	CALL_BACK,
	LIMIT_ADDRESS_SPACE,
	ALLOCATE,
	OPEN_FILES, /* blob; no reply. It is slow, and the first takes most descriptors */
};

enum { CALLS = 12, CHUNK = 16384, BACK_PROGRAM = 0x40000099, DESCRIPTORS = 96 };

struct inlined {
	u_int len;
	char *bytes;
	char copy[CHUNK];
};

static bool_t xdr_inlined(XDR *xdrs, struct inlined *inlined)
{
	if (!xdr_u_int(xdrs, &inlined->len) || inlined->len > CHUNK)
		return FALSE;
	if (xdrs->x_op == XDR_DECODE) {
		inlined->bytes = (char *)XDR_INLINE(xdrs, inlined->len);
		if (inlined->bytes)
			return TRUE;
		inlined->bytes = inlined->copy;
	}
	return xdr_opaque(xdrs, inlined->bytes, inlined->len);
}

/* Decoding may fail, but must not give another call's bytes. */
static void check_own_or_none(SVCXPRT *xprt, u_int seed)
{
	struct blob blob = { 0 };

	if (svc_getargs(xprt, XDRPROC(xdr_blob), &blob) && (blob.seed != seed || !is_intact(&blob)))
		tally->flag++;
	free(blob.bytes);
	tally->counted++;
}

static void read_in_child(SVCXPRT *xprt)
{
	SVCXPRT *call = rdmarpc_svc_defer(xprt);
	u_int seed = tally->runs++;

	signal(SIGCHLD, SIG_IGN);
	if (spawn() == 0) {
		VALGRIND_CLO_CHANGE("--leak-check=no");
		EVENTUALLY(tally->runs > seed + 2 || tally->runs == CALLS);
		check_own_or_none(call, seed);
		_exit(0);
	}
	rdmarpc_svc_release(call);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static SVCXPRT *_Atomic login;
	struct inlined inlined;
	struct rlimit limit;
	CLIENT *back;
	u_int number;

	switch (request->rq_proc) {
	case READ_AFTER_REPLY:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &number) && svc_sendreply(xprt, XDRPROC(xdr_void), NULL));
		usleep(5000);
		return check_own_or_none(xprt, number);
	case READ_IN_CHILD:
		return read_in_child(xprt);
	case REFLECT:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_inlined), &inlined));
		CHECK(svc_sendreply(xprt, XDRPROC(xdr_inlined), &inlined));
		return;
	case LOG_IN:
		login = xprt;
		break;
	case END_LOGIN:
		svc_destroy(login);
		break;
	case CALL_BACK:
		back = rdmarpc_svc_callback(xprt, BACK_PROGRAM, 1);
		CHECK(CALL_WITHIN(at_once, back, GET, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		clnt_destroy(back);
		return;
	case LIMIT_ADDRESS_SPACE:
		limit.rlim_cur = limit.rlim_max = status_field(getpid(), "VmSize:") * 1024 + (96 << 20);
		CHECK(getenv("TEST_VALGRIND") || setrlimit(RLIMIT_AS, &limit) == 0);
		break;
	case ALLOCATE:
		CHECK(mmap(NULL, 40 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
		break;
	case OPEN_FILES:
		usleep(50000);
		while (tally->counted == 0 && dup(0) < DESCRIPTORS - 8)
			continue;
		tally->counted++;
		return;
	default:
		return standard_dispatch(request, xprt);
	}
	svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
}

static bool_t xdr_numbered_blob(XDR *xdrs, struct blob *blob)
{
	return xdr_u_int(xdrs, &blob->seed) && xdr_blob(xdrs, blob);
}

static void check_late_readers(rpcproc_t procedure)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (u_int seed = 0; seed < CALLS; seed++) {
		struct blob blob = new_blob(CHUNK, seed);

		if (procedure == READ_AFTER_REPLY) {
			CHECK_CALL(client, procedure, xdr_numbered_blob, &blob, xdr_void, NULL);
		} else {
			CHECK(CALL_WITHIN(at_once, client, procedure, xdr_blob, &blob, xdr_void, NULL) == RPC_TIMEDOUT);
			EVENTUALLY(tally->runs > seed);
			ping(client);
		}
		free(blob.bytes);
	}
	EVENTUALLY(tally->counted == CALLS);
	CHECK(tally->flag == 0);
	finish_with(client);
	stop_service(service);
}

static void arguments_after_the_reply(void)
{
	check_late_readers(READ_AFTER_REPLY);
}

static void arguments_in_the_child_of_a_deferred_call(void)
{
	check_late_readers(READ_IN_CHILD);
}

static void inline_pointers_last_as_long_as_with_libtirpc(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service), *other = link_to(service);
	static struct inlined sent, received;

	for (u_int len = 4; len <= CHUNK; len *= 2) {
		sent = (struct inlined){ .len = len, .bytes = sent.copy };
		for (u_int at = 0; at < len; at++)
			sent.copy[at] = at * 7 + len / 4;
		CHECK_CALL(client, REFLECT, xdr_inlined, &sent, xdr_inlined, &received);
		check_echo(other, len, len);
		CHECK(received.len == len && !memcmp(received.bytes, sent.copy, len));
	}
	finish_with(client);
	finish_with(other);
	stop_service(service);
}

static void a_kept_transport_goes_on_naming_its_client(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service), *other = link_to(service);

	/* A call that follows one without a reply has an SVCXPRT of its own, even without workers. */
	CHECK(CALL_WITHIN(at_once, client, COUNT, xdr_u_int, &(u_int){ 0 }, xdr_void, NULL) == RPC_TIMEDOUT);
	CHECK_CALL(client, LOG_IN, xdr_void, NULL, xdr_void, NULL);
	for (int call = 0; call < (is_slow() ? 200 : 20000); call++)
		ping(other);
	CHECK_CALL(other, END_LOGIN, xdr_void, NULL, xdr_void, NULL);
	EVENTUALLY(CALL_WITHIN(patient, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
	clnt_destroy(client);
	finish_with(other);
	stop_service(service);
}

static SVCXPRT *callback;

static void defer_callback(struct svc_req *request, SVCXPRT *xprt)
{
	(void)request;
	callback = rdmarpc_svc_defer(xprt);
}

static void *answer_callback(void *unused)
{
	struct blob blob = new_blob(VAST, 1);

	svc_sendreply(callback, XDRPROC(xdr_blob), &blob);
	rdmarpc_svc_release(callback);
	free(blob.bytes);
	return unused;
}

static void a_reply_to_a_callback_ends_with_its_handle(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct threads threads = { 0 };
	int fd, pair[2];

	CHECK(rdmarpc_clnt_register(client, BACK_PROGRAM, 1, defer_callback) == 0);
	CHECK_CALL(client, CALL_BACK, xdr_void, NULL, xdr_void, NULL);
	CHECK(rdmarpc_clnt_serve(client, patient) == 1 && kill(service.pid, SIGSTOP) == 0);
	add_threads(&threads, 1, answer_callback, NULL);
	usleep(200000);

	CHECK(clnt_control(client, CLGET_FD, (char *)&fd) && socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	clnt_destroy(client);
	CHECK(dup2(pair[0], fd) == fd && !is_readable(pair[1], 300));
	CHECK(kill(service.pid, SIGCONT) == 0);
	join_threads(&threads);
	CHECK(!is_readable(pair[1], 0));
	stop_service(service);
}

static void serve_with_few_descriptors(void)
{
	CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ DESCRIPTORS, DESCRIPTORS }) == 0 || getenv("TEST_VALGRIND"));
	svc_run();
}

static void one_way_calls_outlive_a_link_that_is_given_back(void)
{
	/* A named transport keeps its link. */
	if (!runs_on("rdma"))
		unsetenv("RDMARPC_TRANSPORT");
	struct service service = start_service(dispatch, serve_with_few_descriptors);
	CLIENT *client = link_to(service);
	struct blob blob = new_blob(CHUNK, 1);

	for (int call = 0; call < CALLS; call++)
		CHECK(CALL_WITHIN(at_once, client, OPEN_FILES, xdr_blob, &blob, xdr_void, NULL) == RPC_TIMEDOUT);
	EVENTUALLY(tally->counted == CALLS);
	free(blob.bytes);
	clnt_destroy(client);
	stop_service(service);
}

static void unanswered_calls_leave_the_address_space_to_the_program(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);
	u_int count = 0;

	CHECK_CALL(client, LIMIT_ADDRESS_SPACE, xdr_void, NULL, xdr_void, NULL);
	CHECK(CALL_WITHIN(((struct timeval){ 0, 1000 }), client, COUNT, xdr_u_int, &count, xdr_void, NULL) == RPC_TIMEDOUT);
	while (++count < (is_slow() ? 500 : 500000))
		CHECK(clnt_call(client, COUNT, XDRPROC(xdr_u_int), (void *)&count, NULL, NULL, at_once) == RPC_SUCCESS);
	CHECK_CALL(client, ALLOCATE, xdr_void, NULL, xdr_void, NULL);
	CHECK(tally->counted == count);
	clnt_destroy(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(arguments_after_the_reply), CASE(arguments_in_the_child_of_a_deferred_call),
			 CASE(inline_pointers_last_as_long_as_with_libtirpc), CASE(a_kept_transport_goes_on_naming_its_client),
			 CASE(a_reply_to_a_callback_ends_with_its_handle),
			 SERIAL_CASE(one_way_calls_outlive_a_link_that_is_given_back),
			 SERIAL_CASE(unanswered_calls_leave_the_address_space_to_the_program));
}
