/* rdmarpc_svc_callback, rdmarpc_clnt_register and rdmarpc_clnt_serve. */
#include "../support/callers.h"
#include "../support/cut.h"

#include <linux/tcp.h>
#include <poll.h>
#include <setjmp.h>
#include <valgrind/valgrind.h>

enum { CALLBACK_PROGRAM = 0x40000099, MANY = 200 };
/* Each of these has the server run one of the functions below, and answers with no results. */
enum { ECHO_BACK = FIRST_FREE_PROCEDURE, ECHO_MANY, COUNT_BACK, EXPECT_ERRORS, OUTLIVE, ECHO_LATER, BY_HANDLES, ONE_WAY, TWO_PROGRAMS, CANCEL_MANY,
       COUNT_AND_END, BURST };
/* Of the callback program, beside those of service.h. Each is answered as ECHO is. */
enum { NESTED = FIRST_FREE_PROCEDURE, DEFERRED, CUTTING, IGNORED, JUMPING };

static struct service service;
static CLIENT *client;
static _Atomic int is_over, cuts;
static jmp_buf before_serving;

static void echo_many(CLIENT *back, rpcproc_t procedure, int count)
{
	struct echo *echoes[MANY];

	for (int i = 0; i < count; i++)
		echoes[i] = submit_echo(back, procedure, SHORT + i);
	for (int i = 0; i < count; i++)
		finish_echo(echoes[i]);
}

static void count_back(CLIENT *back)
{
	for (u_int i = 0; i < MANY; i++) {
		CHECK(CALL_WITHIN(at_once, back, COUNT, xdr_u_int, &i, NULL, NULL) == RPC_SUCCESS);
		if (i == MANY / 2)
			check_echo_by(back, ECHO, LONG);
	}
	ping(back);
}

static void expect_errors(CLIENT *back)
{
	struct rpc_err error;

	for (int i = 0; i < 6; i++)
		let_time_out(back, IGNORED, SHORT);
	CHECK(CALL_WITHIN(GENEROUS, back, 99, xdr_void, NULL, xdr_void, NULL) == RPC_PROCUNAVAIL);
	CHECK(clnt_control(back, CLSET_VERS, &(rpcvers_t){ 2 }));
	CHECK(CALL_WITHIN(GENEROUS, back, NULLPROC, xdr_void, NULL, xdr_void, NULL) == RPC_PROGVERSMISMATCH);
	clnt_geterr(back, &error);
	CHECK(error.re_vers.low == 1 && error.re_vers.high == 1 && clnt_control(back, CLSET_PROG, &(rpcprog_t){ TEST_PROGRAM }));
	CHECK(CALL_WITHIN(GENEROUS, back, NULLPROC, xdr_void, NULL, xdr_void, NULL) == RPC_PROGUNAVAIL);
	CHECK(!clnt_control(back, RDMARPC_CLSET_RECONNECT, &(int){ 1 }));
}

/* A handle for each lease, with all their first calls out together. */
static void call_by_many_handles(SVCXPRT *xprt)
{
	enum { HANDLES = 1000 };
	CLIENT *handles[HANDLES];
	rdmarpc_call *calls[HANDLES];
	int count = is_slow() ? HANDLES / 10 : HANDLES;

	for (int i = 0; i < count; i++) {
		CHECK((handles[i] = rdmarpc_svc_callback(xprt, CALLBACK_PROGRAM, 1)) != NULL);
		calls[i] = SUBMIT(handles[i], NULLPROC, xdr_void, NULL, xdr_void, NULL);
	}
	for (int i = 0; i < count; i++) {
		CHECK(rdmarpc_wait(calls[i]) == RPC_SUCCESS);
		clnt_destroy(handles[i]);
	}
	pid_t child = spawn();
	if (child == 0) {
		CHECK(!rdmarpc_svc_callback(xprt, CALLBACK_PROGRAM, 1) && rpc_createerr.cf_error.re_errno == ENOTCONN);
		/* A leak check would find the memory of the threads that it has lost. */
		CHECK(execlp("true", "true", NULL) == 0);
	}
	await_success(child);
}

static void call_two_programs(CLIENT *back)
{
	for (rpcprog_t i = 0; i < 40; i++) {
		CHECK(clnt_control(back, CLSET_PROG, &(rpcprog_t){ CALLBACK_PROGRAM + i % 2 }));
		CHECK(clnt_control(back, CLSET_VERS, &(rpcvers_t){ 1 + i % 4 / 2 }));
		CHECK(CALL_WITHIN(GENEROUS, back, NULLPROC, xdr_void, NULL, xdr_void, NULL) ==
		      (i % 4 < 2 ? RPC_SUCCESS : RPC_PROGVERSMISMATCH));
	}
}

/* Those that have found no credit are withdrawn, the newest first. */
static void cancel_many(CLIENT *back, u_int count)
{
	rdmarpc_call **calls = calloc(count, sizeof *calls);

	for (u_int i = 0; i < count; i++)
		calls[i] = SUBMIT(back, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	while (count-- > 0)
		rdmarpc_cancel(calls[count]);
	free(calls);
}

enum ending { BY_DESTROY, BY_EXIT, BY_RAW_EXIT, BY_EXEC, ENDINGS };

/* More calls than there are credits, either one-way or timed out. */
static void count_and_end(SVCXPRT *xprt, CLIENT *back, enum ending ending)
{
	for (u_int i = 0; i < 20; i++)
		CHECK(CALL_WITHIN(((struct timeval){ 0, i % 2 * 1000 }), back, COUNT, xdr_u_int, &i, xdr_void, NULL) ==
		      RPC_TIMEDOUT);
	clnt_destroy(back);
	if (ending != BY_DESTROY)
		VALGRIND_CLO_CHANGE("--leak-check=no");
	if (ending == BY_EXIT)
		exit(0);
	if (ending == BY_RAW_EXIT)
		_exit(0);
	CHECK(ending != BY_EXEC || execlp("true", "true", NULL) == 0);
	svc_destroy(xprt);
	tally->flag = 1;
}

static void *outlive(void *handle)
{
	CLIENT *back = handle;
	struct echo *echo = submit_echo(back, IGNORED, SHORT);

	tally->flag = 1;
	CHECK(rdmarpc_wait(echo->call) == RPC_CANTRECV && call_echo(echo, GENEROUS) == RPC_CANTSEND);
	free(echo);
	clnt_destroy(back);
	tally->flag = 2;
	return NULL;
}

static void *echo_later(void *handle)
{
	CLIENT *back = handle;

	for (int i = 0; i < 5; i++)
		echo_many(back, ECHO, 40);
	check_all_sizes(back);
	clnt_destroy(back);
	tally->flag = 1;
	return NULL;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	u_int given[2];
	pthread_t thread;

	if (request->rq_proc < ECHO_BACK)
		return standard_dispatch(request, xprt);
	CLIENT *back = rdmarpc_svc_callback(xprt, CALLBACK_PROGRAM, 1);
	if (!back) {
		CHECK(rpc_createerr.cf_error.re_errno == ENOTCONN);
		return svcerr_systemerr(xprt);
	}
	CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &given[0]) && svc_getargs(xprt, XDRPROC(xdr_u_int), &given[1]));
	if (request->rq_proc == OUTLIVE || request->rq_proc == ECHO_LATER) {
		CHECK(!pthread_create(&thread, NULL, request->rq_proc == OUTLIVE ? outlive : echo_later, back));
		CHECK(!pthread_detach(thread) && svc_sendreply(xprt, XDRPROC(xdr_void), NULL));
		return;
	}
	if (request->rq_proc == COUNT_AND_END)
		return count_and_end(xprt, back, given[1]);
	if (request->rq_proc == ECHO_BACK)
		check_echo_by(back, given[0], given[1]);
	else if (request->rq_proc == ECHO_MANY)
		echo_many(back, given[0], given[1]);
	else if (request->rq_proc == COUNT_BACK)
		count_back(back);
	else if (request->rq_proc == BY_HANDLES)
		call_by_many_handles(xprt);
	else if (request->rq_proc == TWO_PROGRAMS)
		call_two_programs(back);
	else if (request->rq_proc == CANCEL_MANY)
		cancel_many(back, given[1]);
	else if (request->rq_proc == BURST)
		for (u_int i = 0; i < given[1]; i++)
			CHECK(CALL_WITHIN(at_once, back, COUNT, xdr_u_int, &i, NULL, NULL) == RPC_SUCCESS);
	else if (request->rq_proc == ONE_WAY)
		CHECK(CALL_WITHIN(at_once, back, given[0], xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
	else
		expect_errors(back);
	clnt_destroy(back);
	CHECK(svc_sendreply(xprt, XDRPROC(xdr_void), NULL));
}

static void *answer(void *call)
{
	standard_dispatch(&(struct svc_req){ .rq_proc = ECHO }, call);
	rdmarpc_svc_release(call);
	return NULL;
}

static void called_back(struct svc_req *request, SVCXPRT *xprt)
{
	pthread_t thread;

	CHECK(svc_getcaller(xprt)->sin6_port == service.address.sin_port);
	switch (request->rq_proc) {
	case IGNORED:
		return;
	case JUMPING:
		longjmp(before_serving, 1);
	case DEFERRED:
		CHECK(!pthread_create(&thread, NULL, answer, rdmarpc_svc_defer(xprt)) && !pthread_join(thread, NULL));
		return;
	case NESTED:
		check_echo_by(client, ECHO, LONG);
		request->rq_proc = ECHO;
		break;
	case CUTTING:
		if (++cuts == 10 && !runs_on("tcp"))
			cut_link(rdmarpc_clnt_transport(client));
		request->rq_proc = ECHO;
	}
	standard_dispatch(request, xprt);
}

static bool_t xdr_pair(XDR *xdrs, u_int *pair)
{
	return xdr_u_int(xdrs, pair) && xdr_u_int(xdrs, pair + 1);
}

static void ask(rpcproc_t procedure, rpcproc_t callback, u_int amount)
{
	CHECK_CALL(client, procedure, xdr_pair, ((u_int[]){ callback, amount }), xdr_void, NULL);
}

static void *serve(void *unused)
{
	while (!is_over)
		CHECK(rdmarpc_clnt_serve(client, (struct timeval){ 0, 100000 }) >= 0);
	return unused;
}

static struct threads threads;

static void begin(int serving_threads)
{
	service = start_service(dispatch, svc_run);
	client = connect_to(service);
	CHECK(rdmarpc_clnt_serve(client, at_once) == -1 && errno == EINVAL);
	CHECK(rdmarpc_clnt_register(client, CALLBACK_PROGRAM, 1, called_back) == 0);
	CHECK(rdmarpc_clnt_serve(upgraded(client), at_once) == 0);
	add_threads(&threads, serving_threads, serve, NULL);
}

static void end(void)
{
	is_over = 1;
	join_threads(&threads);
	clnt_destroy(client);
	stop_service(service);
}

static uint64_t bytes_by_tcp(void)
{
	struct tcp_info info;
	int fd;

	CHECK(clnt_control(client, CLGET_FD, &fd));
	/* What was sent counts only once it is acknowledged, which the server may delay. */
	EVENTUALLY(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof info }) == 0 &&
		   info.tcpi_unacked == 0 && info.tcpi_notsent_bytes == 0);
	return info.tcpi_bytes_received + info.tcpi_bytes_acked;
}

static void from_a_handler(void)
{
	begin(1);
	FOR_EACH_SIZE(len) {
		ask(ECHO_BACK, ECHO, len);
		ask(ECHO_BACK, DEFERRED, len);
	}
	uint64_t before = bytes_by_tcp();
	ask(ECHO_MANY, ECHO, MANY);
	CHECK(runs_on("tcp") || bytes_by_tcp() - before < 1000);
	CHECK(tally->runs == 6 + MANY && rdmarpc_counter("failovers") == 0);
	end();
}

static void one_way_calls_keep_their_order(void)
{
	begin(1);
	ask(COUNT_BACK, 0, 0);
	CHECK(tally->counted == MANY);
	end();
}

static void they_return_to_the_link_after_a_burst(void)
{
	uint64_t before;

	begin(1);
	ask(BURST, 0, 20);
	EVENTUALLY(tally->counted == 20);
	for (int tries = 0; !runs_on("tcp"); tries++) {
		CHECK(tries < 100);
		before = bytes_by_tcp();
		ask(ONE_WAY, IGNORED, 0);
		usleep(20000);
		if (bytes_by_tcp() == before)
			break;
	}
	CHECK(rdmarpc_counter("failovers") == 0);
	end();
}

static void errors_and_timeouts(void)
{
	begin(1);
	ask(EXPECT_ERRORS, 0, 0);
	ask(ECHO_MANY, ECHO, 20);
	CLIENT *datagrams = udp_client_of(service);
	CHECK(CALL_WITHIN(GENEROUS, datagrams, ECHO_BACK, xdr_void, NULL, xdr_void, NULL) == RPC_SYSTEMERROR);
	CHECK(rdmarpc_clnt_register(datagrams, CALLBACK_PROGRAM, 1, called_back) == -1 && errno == EINVAL);
	clnt_destroy(datagrams);
	end();
}

/* The server calls back from a thread while the client has all its credits in use. */
static void both_directions_at_once(void)
{
	begin(2);
	ask(ECHO_LATER, 0, 0);
	while (!tally->flag)
		echo_many(client, ECHO, 100);
	CHECK(rdmarpc_counter("failovers") == 0);
	end();
}

static void a_callback_makes_calls(void)
{
	begin(1);
	ask(ECHO_BACK, NESTED, SHORT);
	end();
}

static void in_an_event_loop(void)
{
	begin(0);
	struct pollfd ready = { rdmarpc_clnt_fd(client), POLLIN, 0 };
	int served = 0;

	ask(ECHO_LATER, 0, 0);
	while (served < 5 * 40 + 3) {
		CHECK(poll(&ready, 1, 30000) == 1);
		served += rdmarpc_clnt_serve(client, at_once);
	}
	EVENTUALLY(tally->flag);
	stop_service(service);
	CHECK(poll(&ready, 1, 30000) == 1);
	EVENTUALLY(rdmarpc_clnt_serve(client, BRIEFLY) == -1 && errno == ECONNRESET);
	clnt_destroy(client);
}

static void none_is_lost_or_run_twice_when_the_link_fails(void)
{
	begin(1);
	ask(ECHO_BACK, ECHO, SHORT);
	ask(ECHO_MANY, CUTTING, 50);
	CHECK(cuts == 50);
	EVENTUALLY(rdmarpc_counter("failovers") == !runs_on("tcp"));
	upgraded(client);
	ask(ECHO_MANY, ECHO, 50);
	end();
}

static void the_handle_outlives_the_connection(void)
{
	begin(0);
	ask(OUTLIVE, 0, 0);
	CHECK(rdmarpc_clnt_serve(client, GENEROUS) == 1);
	clnt_destroy(client);
	EVENTUALLY(tally->flag == 2);
	stop_service(service);
}

static void many_handles_and_a_child(void)
{
	begin(1);
	ask(BY_HANDLES, 0, 0);
	end();
}

/* The server reads no more until the client has read replies, and the client has one thread. */
static void behind_the_clients_own_calls(void)
{
	struct echo *echoes[MANY];
	int count = is_slow() ? MANY / 10 : MANY;

	begin(0);
	for (int answered = 0; answered < 2; answered++) {
		ask(ONE_WAY, answered ? NULLPROC : IGNORED, 0);
		for (int i = 0; i < count; i++)
			echoes[i] = submit_echo(client, ECHO, LONG);
		CHECK(rdmarpc_clnt_serve(client, GENEROUS) == 1);
		for (int i = 0; i < count; i++)
			finish_echo(echoes[i]);
	}
	end();
}

static void *serve_second(void *second)
{
	while (!tally->flag)
		CHECK(rdmarpc_clnt_serve(second, (struct timeval){ 0, 20000 }) >= 0);
	return NULL;
}

static void each_reaches_its_own_handle(void)
{
	struct threads others = { 0 };
	int fd;

	begin(1);
	CHECK(clnt_control(client, CLGET_FD, &fd));
	CLIENT *second = clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0);

	CHECK(second && rdmarpc_clnt_register(second, CALLBACK_PROGRAM + 1, 1, called_back) == 0);
	add_threads(&others, 1, serve_second, second);
	ask(TWO_PROGRAMS, 0, 0);
	tally->flag = 1;
	join_threads(&others);
	/* What waits for a handle that is destroyed is refused by the other. */
	CHECK(rdmarpc_clnt_register(second, TEST_PROGRAM, 2, called_back) == 0);
	clnt_destroy(second);
	ask(EXPECT_ERRORS, 0, 0);
	end();
}

static void an_answer_passes_thousands_of_calls(void)
{
	enum { CALLS = 3000 };
	static rdmarpc_call *calls[CALLS];
	int count = runs_on("tcp") ? CALLS : 100;

	begin(0);
	rdmarpc_call *first = SUBMIT(client, ECHO_BACK, xdr_pair, ((u_int[]){ ECHO, SHORT }), xdr_void, NULL);

	for (int i = 0; i < count; i++)
		calls[i] = SUBMIT(client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	CHECK(rdmarpc_clnt_serve(client, GENEROUS) == 1 && rdmarpc_wait(first) == RPC_SUCCESS);
	for (int i = 0; i < count; i++)
		CHECK(rdmarpc_wait(calls[i]) == RPC_SUCCESS);
	end();
}

/* A search for each would keep the server for longer than the call waits. */
static void queued_ones_are_withdrawn(void)
{
	int count = runs_on("tcp") || is_slow() ? 1000 : 300000, run = 0;

	begin(0);
	/* The first may take the stream, which has no credits. */
	add_threads(&threads, 1, serve, NULL);
	ask(ECHO_BACK, ECHO, SHORT);
	is_over = 1;
	join_threads(&threads);
	CHECK(CALL_WITHIN(GENEROUS, client, CANCEL_MANY, xdr_pair, ((u_int[]){ 0, count }), xdr_void, NULL) == RPC_SUCCESS);
	for (int more; (more = rdmarpc_clnt_serve(client, BRIEFLY)) > 0;)
		run += more;
	CHECK(run == (runs_on("tcp") ? count : 4));
	end();
}

static void those_that_were_sent_outlast_their_server(void)
{
	for (u_int ending = 0; ending < ENDINGS; ending++) {
		int exits = ending != BY_DESTROY;

		begin(0);
		/* The server has heard by now that the link takes callbacks. */
		ask(ONE_WAY, NULLPROC, 0);
		CHECK(rdmarpc_clnt_serve(client, GENEROUS) == 1);
		CHECK(CALL_WITHIN(at_once, client, COUNT_AND_END, xdr_pair, ((u_int[]){ 0, ending }), xdr_void, NULL) !=
		      RPC_SUCCESS);
		if (exits)
			await_success(service.pid);
		else
			EVENTUALLY(tally->flag);
		while (rdmarpc_clnt_serve(client, GENEROUS) > 0)
			;
		CHECK(tally->counted == 20);
		clnt_destroy(client);
		if (!exits)
			stop_service(service);
	}
}

static void *destroy_client(void *unused)
{
	clnt_destroy(client);
	return unused;
}

static void a_routine_may_leave_by_longjmp(void)
{
	begin(0);
	ask(ONE_WAY, JUMPING, 0);
	if (setjmp(before_serving) == 0)
		CHECK(rdmarpc_clnt_serve(client, GENEROUS) == -2);
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, destroy_client, NULL) == 0 && pthread_join(thread, NULL) == 0);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(from_a_handler), CASE(one_way_calls_keep_their_order), CASE(errors_and_timeouts),
			 CASE(both_directions_at_once), WORKER_CASE(a_callback_makes_calls), CASE(in_an_event_loop),
			 CASE(none_is_lost_or_run_twice_when_the_link_fails), CASE(the_handle_outlives_the_connection),
			 CASE(many_handles_and_a_child), CASE(behind_the_clients_own_calls),
			 CASE(each_reaches_its_own_handle), CASE(an_answer_passes_thousands_of_calls),
			 CASE(those_that_were_sent_outlast_their_server), CASE(a_routine_may_leave_by_longjmp),
			 CASE(they_return_to_the_link_after_a_burst), SERIAL_CASE(queued_ones_are_withdrawn));
}
