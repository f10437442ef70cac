/* A server keeps to its memory budget, and calls that do not fit it are served all the same. */
#include "../support/callers.h"
#include "../support/waiting.h"
#include "../support/wire.h"

#include <sys/resource.h>

#define MIB (1u << 20)
/* Several times the budget that most cases have. */
#define HUGE (is_slow() ? 3 * MIB : 9 * MIB)

enum {
	COUNTER = FIRST_OWN_PROCEDURE, /* name -> its value in the server */
	SUM,			       /* array of numbers -> their sum */
	FIRST_WORD,		       /* blob -> its seed; the rest is not read */
	DEFER_UNREAD,		       /* blob -> whether it is intact, from a thread that decodes it */
	READ_IN_CHILD,		       /* the same, from a child */
	READ_IN_RAW_CHILD,	       /* the same, from a child that no fork handler has seen */
	ASK_FIRST,		       /* the same, after a callback */
	GATED_PUT,		       /* the same, once the gate opens in mid-call */
	SKIP,			       /* blob -> its last word, reached by xdr_setpos */
	STARVE,			       /* the server's malloc fails from now on, or no longer */
	IGNORE,			       /* blob; it is neither read nor answered */
};

enum { BACK_PROGRAM = 0x40000099 };

struct numbers {
	u_int count, *values;
};

static bool_t xdr_numbers(XDR *xdrs, struct numbers *numbers)
{
	return xdr_array(xdrs, (char **)&numbers->values, &numbers->count, ~0u, sizeof(u_int), XDRPROC(xdr_u_int));
}

static bool_t xdr_gated_blob(XDR *xdrs, struct blob *blob)
{
	if (!xdr_u_int(xdrs, &blob->seed) || !xdr_u_int(xdrs, &blob->len) || !(blob->bytes = malloc(blob->len)) ||
	    !xdr_opaque(xdrs, blob->bytes, blob->len / 2))
		return FALSE;
	server->gated++;
	EVENTUALLY(!server->gate_is_shut);
	return xdr_opaque(xdrs, blob->bytes + blob->len / 2, blob->len / 2) && xdr_u_int(xdrs, &blob->after);
}

static bool_t xdr_last_word(XDR *xdrs, struct blob *blob)
{
	return xdr_u_int(xdrs, &blob->seed) && xdr_u_int(xdrs, &blob->len) &&
	       xdr_setpos(xdrs, xdr_getpos(xdrs) + blob->len) && xdr_u_int(xdrs, &blob->after);
}

static void answer_put(SVCXPRT *xprt, xdrproc_t decode)
{
	struct blob blob = { 0 };
	bool_t intact = svc_getargs(xprt, decode, &blob) && is_intact(&blob);

	server->silent += intact;
	free(blob.bytes);
	svc_sendreply(xprt, XDRPROC(xdr_bool), &intact);
}

static void *answer_deferred(void *call)
{
	usleep(20000);
	answer_put(call, XDRPROC(xdr_blob));
	rdmarpc_svc_release(call);
	return NULL;
}

static void answer_in_child(SVCXPRT *xprt, pid_t (*make)(void))
{
	unsigned runs = ++tally->runs;

	signal(SIGCHLD, SIG_IGN);
	if (make() == 0) {
		VALGRIND_CLO_CHANGE("--leak-check=no");
		/* By then the client has had every chance to use the call's memory again. */
		EVENTUALLY(tally->flag >= runs);
		answer_put(xprt, XDRPROC(xdr_blob));
		_exit(0);
	}
}

/* Takes all that malloc has or can get, or gives it back. */
static void starve(void)
{
	static void *blocks;
	static struct rlimit usual;
	void *block;

	if (blocks) {
		for (CHECK(setrlimit(RLIMIT_DATA, &usual) == 0); (block = blocks); free(block))
			blocks = *(void **)block;
		return;
	}
	CHECK(getrlimit(RLIMIT_DATA, &usual) == 0);
	CHECK(setrlimit(RLIMIT_DATA, &(struct rlimit){ 1, usual.rlim_max }) == 0);
	for (size_t size = MIB; size >= sizeof block; size -= size > 2048 ? size / 2 : sizeof block)
		for (; (block = malloc(size)); blocks = block)
			*(void **)block = blocks;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct numbers numbers = { 0 };
	struct blob blob = { 0 };
	char *name = NULL;
	uint64_t value = 0;
	CLIENT *back;

	switch (request->rq_proc) {
	case COUNTER:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_wrapstring), &name));
		value = rdmarpc_counter(name);
		free(name);
		break;
	case IGNORE:
		return;
	case SUM:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_numbers), &numbers));
		while (numbers.count > 0)
			value += numbers.values[--numbers.count];
		free(numbers.values);
		break;
	case FIRST_WORD:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &blob.seed));
		value = blob.seed;
		break;
	case SKIP:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_last_word), &blob));
		value = blob.after;
		break;
	case DEFER_UNREAD:
		return detach(answer_deferred, rdmarpc_svc_defer(xprt));
	case READ_IN_CHILD:
		return answer_in_child(xprt, fork);
	case READ_IN_RAW_CHILD:
		return answer_in_child(xprt, _Fork);
	case ASK_FIRST:
		CHECK((back = rdmarpc_svc_callback(xprt, BACK_PROGRAM, 1)) != NULL);
		ping(back);
		clnt_destroy(back);
		return answer_put(xprt, XDRPROC(xdr_blob));
	case GATED_PUT:
		return answer_put(xprt, XDRPROC(xdr_gated_blob));
	case STARVE:
		starve();
		break;
	default:
		return waiting_dispatch(request, xprt);
	}
	svc_sendreply(xprt, XDRPROC(xdr_uint64_t), &value);
}

/* The settings must not have been read yet. */
static void begin_within(const char *budget)
{
	CHECK(!budget || setenv("RDMARPC_MEMORY", budget, 1) == 0);
	begin_with(dispatch, svc_run);
}

static uint64_t server_counter(const char *name)
{
	uint64_t value;

	CHECK_CALL(control, COUNTER, xdr_wrapstring, &name, xdr_uint64_t, &value);
	return value;
}

static double server_peak_mib(void)
{
	return status_field(service.pid, "VmHWM:") / 1024.0;
}

/* On shared memory a call stays in its client's pages, and takes nothing. */
static void end_after_streaming(void)
{
	if (runs_on("tcp") || runs_on("rdma"))
		CHECK(server_counter("streamed_calls") > 0);
	EVENTUALLY(server_counter("held_bytes") <= server_counter("budget_bytes") / 4 * 3);
	end();
}

static void check_put_by(CLIENT *client, rpcproc_t procedure, u_int len)
{
	struct blob blob = new_blob(len, len + procedure);
	bool_t intact = FALSE;

	CHECK_CALL(client, procedure, xdr_blob, &blob, xdr_bool, &intact);
	CHECK(intact);
	free(blob.bytes);
}

static void calls_and_replies_of_any_size_pass(void)
{
	begin_within(" 1 MiB");
	CHECK(server_counter("budget_bytes") == MIB);
	for (u_int len = 7000; len < HUGE; len = len * 2 + 1)
		check_echo(control, len, len);
	check_echo(control, HUGE, 1);
	check_get(control, HUGE);
	end_after_streaming();
}

static void arrays_are_decoded_as_they_arrive(void)
{
	struct numbers numbers = { HUGE / 8, malloc(HUGE / 2) };
	uint64_t sum;

	for (u_int index = 0; index < numbers.count; index++)
		numbers.values[index] = index;
	begin_within("1M");
	CHECK_CALL(control, SUM, xdr_numbers, &numbers, xdr_uint64_t, &sum);
	CHECK(sum == (uint64_t)numbers.count * (numbers.count - 1) / 2);
	free(numbers.values);
	end_after_streaming();
}

static void what_a_handler_does_not_read_is_skipped(void)
{
	uint64_t word;

	begin_within("1M");
	for (u_int seed = 1; seed <= 2; seed++) {
		struct blob blob = new_blob(HUGE, seed);

		CHECK_CALL(control, FIRST_WORD, xdr_blob, &blob, xdr_uint64_t, &word);
		CHECK(word == seed);
		CHECK_CALL(control, SKIP, xdr_blob, &blob, xdr_uint64_t, &word);
		CHECK(word == ~seed);
		CHECK(CALL_WITHIN(patient, control, 999, xdr_blob, &blob, xdr_void, NULL) == RPC_PROCUNAVAIL);
		free(blob.bytes);
	}
	end_after_streaming();
}

static void another_thread_decodes_a_deferred_call(void)
{
	begin_within("1M");
	check_put_by(control, DEFER_UNREAD, MIB / 2);
	check_put_by(control, DEFER_UNREAD, HUGE);
	end_after_streaming();
}

static void check_children(rpcproc_t procedure, u_int len)
{
	CLIENT *client = overlapping(link_to(service));

	for (u_int seed = 0; seed < 3; seed++) {
		struct blob blob = new_blob(len, seed);
		bool_t intact = FALSE;
		unsigned runs = tally->runs;
		rdmarpc_call *call = SUBMIT(client, procedure, xdr_blob, &blob, xdr_bool, &intact);

		EVENTUALLY(rdmarpc_poll(call) == RPC_INPROGRESS && tally->runs > runs);
		check_put(client, len + 4);
		check_put(client, len + 8);
		tally->flag = tally->runs;
		CHECK(rdmarpc_wait(call) == RPC_SUCCESS && intact);
		free(blob.bytes);
	}
	finish_with(client);
}

static void a_child_decodes_what_the_budget_could_hold(void)
{
	begin_within("1M");
	check_children(READ_IN_CHILD, MIB / 8 * 7);
	end_after_streaming();
}

static void unanswered_arguments_go_with_their_connection(void)
{
	begin_within(NULL);
	CLIENT *client = overlapping(link_to(service));
	struct blob blob = new_blob(MIB, 1);
	rdmarpc_call *calls[3];

	for (int i = 0; i < 3; i++)
		calls[i] = SUBMIT(client, IGNORE, xdr_blob, &blob, xdr_void, NULL);
	ping(client);
	EVENTUALLY(server_counter("held_bytes") >= 2 * MIB);
	for (int i = 0; i < 3; i++)
		rdmarpc_cancel(calls[i]);
	clnt_destroy(client);
	EVENTUALLY(server_counter("held_bytes") < MIB);
	free(blob.bytes);
	end();
}

static void a_child_without_fork_handlers_decodes_late(void)
{
	UNLESS_UNDER_TLS("a child of _Fork cannot reply");
	begin_within(NULL);
	check_children(READ_IN_RAW_CHILD, 40000);
	end();
}

static void *serve_a_callback(void *client)
{
	CHECK(rdmarpc_clnt_serve(client, patient) == 1);
	return NULL;
}

static void a_reply_to_a_callback_is_reached_behind_the_call(void)
{
	struct threads threads = { 0 };

	begin_within("4M");
	CHECK(rdmarpc_clnt_register(control, BACK_PROGRAM, 1, standard_dispatch) == 0);
	add_threads(&threads, 1, serve_a_callback, control);
	check_put_by(control, ASK_FIRST, 2 * MIB);
	join_threads(&threads);
	end_after_streaming();
}

static void *put_through_gate(void *client)
{
	struct blob blob = new_blob(HUGE, 1);
	bool_t intact = FALSE;

	/* It gives its link up when it times out, and sends all of the call over TCP. */
	CHECK(CALL_WITHIN(((struct timeval){ is_slow() && !getenv("TEST_FABRIC") ? 6 : 1, 0 }), (CLIENT *)client, GATED_PUT, xdr_blob, &blob, xdr_bool,
			  &intact) != RPC_CANTSEND);
	free(blob.bytes);
	return NULL;
}

static void a_call_whose_link_ends_halfway_runs_once(void)
{
	struct threads threads = { 0 };

	begin_within("1M");
	CLIENT *client = link_to(service);

	server->gate_is_shut = 1;
	add_threads(&threads, 1, put_through_gate, client);
	EVENTUALLY(server->gated > 0);
	if (runs_on("rdma"))
		EVENTUALLY(rdmarpc_counter("failovers") > 0);
	server->gate_is_shut = 0;
	join_threads(&threads);
	check_echo(client, LONG, 1);
	CHECK(server->gated == 1 && server->silent == 1);
	clnt_destroy(client);
	stop_service(service);
}

/* The start of a PUT of `len` bytes, of which `sent` follow as far as the server takes them. */
static int begin_put(rpcproc_t procedure, uint32_t len, size_t sent)
{
	static const char zeros[1 << 16];
	uint32_t header[] = { LAST_FRAGMENT | (52 + len), 1, CALL, 2, TEST_PROGRAM, TEST_VERSION, procedure, 0, 0, 0, 0, 0, len };
	struct pollfd client = { connected_socket(SOCK_STREAM, &service.address), POLLOUT, 0 };

	for (size_t index = 0; index < sizeof header / 4; index++)
		header[index] = htonl(header[index]);
	CHECK(write(client.fd, header, sizeof header) == sizeof header);
	for (ssize_t step = 0; sent > 0 && step >= 0 && poll(&client, 1, 5000) == 1; sent -= step)
		step = send(client.fd, zeros, sent < sizeof zeros ? sent : sizeof zeros, MSG_DONTWAIT | MSG_NOSIGNAL);
	return client.fd;
}

static int has_ended(int fd)
{
	return poll(&(struct pollfd){ fd, POLLRDHUP, 0 }, 1, 0) == 1;
}

static void half_records_stay_within_the_budget(void)
{
	int fds[4];

	begin_within("8M");
	double before = server_peak_mib();

	for (int index = 0; index < 4; index++)
		fds[index] = begin_put(FIRST_WORD, 1000 * MIB, is_slow() ? 6 * MIB : 64 * MIB);
	check_echo(control, LONG, 1);
	CHECK_AT_MOST(server_peak_mib() - before, 8 + 4);
	for (int index = 0; index < 4; index++)
		CHECK(!has_ended(fds[index]) && close(fds[index]) == 0);
	end();
}

static void a_sender_that_stalls_is_dropped_only_for_others(void)
{
	if (workers)
		set_workers(1);
	begin_within("1M");
	int fd = begin_put(PUT, 2 * MIB, MIB);

	usleep(1300000);
	CHECK(!has_ended(fd));
	ping(control);
	EVENTUALLY(has_ended(fd));
	CHECK(server_counter("dropped_connections") == 1 && close(fd) == 0);
	end();
}

static void a_reader_that_stalls_is_dropped_only_for_others(void)
{
	if (workers)
		set_workers(1);
	begin_within("1M");
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	double before = server_peak_mib();

	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){ 1 << 16 }, sizeof(int)) == 0);
	CHECK(connect(fd, (struct sockaddr *)&service.address, sizeof service.address) == 0);
	send_words(fd, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, GET, 0, 0, 0, 0, 12 * MIB));
	CHECK(is_readable(fd, 60000));
	usleep(1300000);
	ping(control);
	CHECK(server_counter("dropped_connections") == 1);
	/* The handler's own copy, and no second. */
	CHECK_AT_MOST(server_peak_mib() - before, 12 + 4);
	close(fd);
	end();
}

/* Its large buffer opens the window only every two seconds. */
static void a_reader_at_twice_the_minimum_rate_stays(void)
{
	static char bytes[8192];

	if (workers)
		set_workers(1);
	begin_within("1M");
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){ 4 * MIB }, sizeof(int)) == 0);
	CHECK(connect(fd, (struct sockaddr *)&service.address, sizeof service.address) == 0);
	send_words(fd, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, GET, 0, 0, 0, 0, 18 * MIB));
	CHECK(is_readable(fd, 60000));
	rdmarpc_call *waiting = SUBMIT(control, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	double began = seconds_now();

	for (size_t taken = 0; taken < 18 * MIB; taken += sizeof bytes) {
		while (seconds_now() - began < 3 && taken > (seconds_now() - began) * MIB / 4)
			usleep(10000);
		CHECK(recv(fd, bytes, sizeof bytes, MSG_WAITALL) == sizeof bytes);
	}
	CHECK(rdmarpc_wait(waiting) == RPC_SUCCESS && server_counter("dropped_connections") == 0);
	close(fd);
	end();
}

static void many_clients_in_turn_share_the_budget(void)
{
	enum { CLIENTS = 12 };
	u_int len = is_slow() ? MIB / 2 : 2 * MIB;
	CLIENT *clients[CLIENTS];

	begin_within(is_slow() ? "2M" : "8M");
	for (int index = 0; index < CLIENTS; index++)
		clients[index] = link_to(service);
	double before = server_peak_mib();

	for (int call = 0; call < 2 * CLIENTS; call++) {
		check_get(clients[call % CLIENTS], len);
		check_put(clients[call % CLIENTS], len);
	}
	/* Each thread has the handler's copy, and what malloc keeps of it. */
	CHECK_AT_MOST(server_peak_mib() - before, 8 + 6 * (workers ?: 1));
	for (int index = 0; index < CLIENTS; index++)
		finish_with(clients[index]);
	end();
}

static void a_server_whose_malloc_fails_lives(void)
{
	uint64_t none;

	/* Valgrind's malloc takes no notice of the limit. */
	if (getenv("TEST_VALGRIND"))
		return calls_and_replies_of_any_size_pass();
	begin_within(NULL);
	CLIENT *client = link_to(service);
	struct blob blob = new_blob(LONG, 1), echoed = { 0 };
	struct timeval brief = { 0, 200000 };

	CHECK_CALL(control, STARVE, xdr_void, NULL, xdr_uint64_t, &none);
	int waiting = connected_socket(SOCK_STREAM, &service.address);

	send_words(waiting, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, NULLPROC, 0, 0, 0, 0));
	CHECK(CALL_WITHIN(brief, client, ECHO, xdr_blob, &blob, xdr_blob, &echoed) != RPC_SUCCESS);
	for (int call = 0; call < 100; call++)
		ping(control);
	CHECK_CALL(control, STARVE, xdr_void, NULL, xdr_uint64_t, &none);
	CHECK(is_readable(waiting, 60000) && close(waiting) == 0);
	check_all_sizes(control);
	clnt_destroy(client);
	free(blob.bytes);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(calls_and_replies_of_any_size_pass), CASE(arrays_are_decoded_as_they_arrive),
			 CASE(what_a_handler_does_not_read_is_skipped), CASE(another_thread_decodes_a_deferred_call),
			 SERIAL_CASE(a_child_decodes_what_the_budget_could_hold),
			 SERIAL_CASE(a_child_without_fork_handlers_decodes_late),
			 CASE(unanswered_arguments_go_with_their_connection), CASE(a_reply_to_a_callback_is_reached_behind_the_call),
			 LONG_CASE(a_call_whose_link_ends_halfway_runs_once), LONG_CASE(half_records_stay_within_the_budget),
			 LONG_CASE(a_sender_that_stalls_is_dropped_only_for_others),
			 LONG_CASE(a_reader_that_stalls_is_dropped_only_for_others), LONG_CASE(a_reader_at_twice_the_minimum_rate_stays),
			 LONG_CASE(many_clients_in_turn_share_the_budget), SERIAL_CASE(a_server_whose_malloc_fails_lives));
}
