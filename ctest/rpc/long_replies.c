/* Neither end holds all of a very long reply, which takes TCP. So does any that a child of the server sends. */
#include "../support/callers.h"
#include "../support/waiting.h"

#include <sys/epoll.h>

#define BLOCK 4000u
/* In blocks. A server that pauses has by then sent more than a client gathers before it decodes. */
#define PAUSE 700u
#define MEDIUM_LIST 900u
#define LONG_LIST (is_slow() ? MEDIUM_LIST : 20000u)

/* Under TLS only the parent can send part of a reply, and it takes the link if there is one. */
#define NEEDS_A_PAUSE                                                                              \
	if (!runs_on("tcp"))                                                                       \
	UNLESS_UNDER_TLS("a child's reply is sent whole")

enum {
	LIST = FIRST_OWN_PROCEDURE, /* count -> so many blocks; it pauses while the gate is shut */
	LIST_FROM_CHILD,
	HALF_LIST_FROM_CHILD, /* the same, but the connection ends at the pause */
};

/* Neither end holds more than one of its blocks. */
struct list {
	u_int count, done;
	int opens_gate, ending_socket;
};

static bool_t xdr_list(XDR *xdrs, struct list *list)
{
	char bytes[BLOCK];
	struct blob block = { .len = BLOCK, .bytes = bytes };

	if (!xdr_u_int(xdrs, &list->count))
		return FALSE;
	for (list->done = 0; list->done < list->count; list->done++) {
		if (xdrs->x_op == XDR_ENCODE) {
			if (list->done == PAUSE)
				EVENTUALLY(!server->gate_is_shut);
			if (list->done == PAUSE && list->ending_socket)
				return shutdown(list->ending_socket, SHUT_RDWR) != 0;
			block = blob_in(bytes, BLOCK, list->done);
		}
		if (!xdr_blob(xdrs, &block))
			return FALSE;
		CHECK(xdrs->x_op == XDR_ENCODE || (block.seed == list->done && is_intact(&block)));
		if (list->opens_gate)
			server->gate_is_shut = 0;
	}
	return TRUE;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct list list = { .ending_socket = request->rq_proc == HALF_LIST_FROM_CHILD ? xprt->xp_fd : 0 };

	if (request->rq_proc < LIST)
		return waiting_dispatch(request, xprt);
	CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &list.count));
	signal(SIGCHLD, SIG_IGN);
	if (request->rq_proc == LIST || (runs_under_tls() && runs_on("tcp"))) {
		svc_sendreply(xprt, XDRPROC(xdr_list), &list);
	} else if (spawn() == 0) {
		VALGRIND_CLO_CHANGE("--leak-check=no");
		svc_sendreply(xprt, XDRPROC(xdr_list), &list);
		_exit(0);
	}
}

static CLIENT *begin(void)
{
	begin_with(dispatch, svc_run);
	return link_to(service);
}

static void check_list(CLIENT *client, rpcproc_t procedure, u_int count)
{
	struct list list = { .opens_gate = 1 };

	CHECK(succeeded(client, CALL_WITHIN(GENEROUS, client, procedure, xdr_u_int, &count, xdr_list, &list)));
	CHECK(list.count == count && list.done == count);
}

static void little_of_it_is_in_memory(void)
{
	NEEDS_A_PAUSE;
	CLIENT *client = begin();
	long before = status_field(getpid(), "VmHWM:");

	/* The server goes on only once the client has decoded a block. */
	server->gate_is_shut = 1;
	check_list(client, LIST_FROM_CHILD, LONG_LIST);
	CHECK_AT_MOST(status_field(getpid(), "VmHWM:") - before, 4096);
	check_list(client, LIST, LONG_LIST);
	finish_with(client);
	end();
}

/* It begins in the Reply chunk that the reply before it has made the client offer. */
static void a_reply_leaves_the_link_when_it_outgrows_the_budget(void)
{
	u_int count = is_slow() ? 4000 : 10000;
	CLIENT *client;
	long before;

	CHECK(setenv("RDMARPC_MEMORY", "2M", 1) == 0);
	client = begin();
	before = status_field(service.pid, "VmHWM:");
	check_list(client, LIST, 50);
	for (int round = 0; round < 2; round++)
		check_list(client, LIST, count);
	CHECK_AT_MOST(status_field(service.pid, "VmHWM:") - before, count * BLOCK / 1024 * 2 / 3);
	finish_with(client);
	end();
}

static void on_one_host_it_stays_within_the_default_budget(void)
{
	CLIENT *client = begin();
	long before = status_field(service.pid, "VmHWM:");

	for (int round = 0; round < 3; round++)
		check_list(client, LIST, LONG_LIST);
	CHECK_AT_MOST(status_field(service.pid, "VmHWM:") - before, (48 + 8 * workers) << 10);
	finish_with(client);
	end();
}

static void a_pause_is_a_timeout_and_the_rest_is_skipped(void)
{
	NEEDS_A_PAUSE;
	struct timeval timeout = { is_slow() ? 3 : 1, 0 };
	CLIENT *client = begin();
	struct list list = { 0 };
	u_int count = MEDIUM_LIST;

	server->gate_is_shut = 1;
	CHECK(CALL_WITHIN(timeout, client, LIST_FROM_CHILD, xdr_u_int, &count, xdr_list, &list) == RPC_TIMEDOUT);
	CHECK(list.done > 0 && list.done <= PAUSE);
	server->gate_is_shut = 0;
	check_list(client, LIST_FROM_CHILD, count);
	check_all_sizes(client);
	clnt_destroy(client);
	end();
}

static void a_deadline_ends_it(void)
{
	NEEDS_A_PAUSE;
	CLIENT *client = begin();
	struct list list = { 0 };
	struct timespec deadline;
	u_int count = MEDIUM_LIST;

	server->gate_is_shut = 1;
	CHECK(clock_gettime(CLOCK_MONOTONIC, &deadline) == 0);
	deadline.tv_sec++;
	CHECK(rdmarpc_clnt_deadline(client, &deadline) == 0);
	CHECK(CALL_WITHIN(patient, client, LIST_FROM_CHILD, xdr_u_int, &count, xdr_list, &list) == RPC_TIMEDOUT);
	server->gate_is_shut = 0;
	check_list(client, LIST_FROM_CHILD, count);
	clnt_destroy(client);
	end();
}

static void the_end_of_the_connection_is_no_decoding_error(void)
{
	NEEDS_A_PAUSE;
	CLIENT *client = begin();
	struct list list = { .opens_gate = 1 };
	u_int count = MEDIUM_LIST;

	server->gate_is_shut = 1;
	CHECK(CALL_WITHIN(GENEROUS, client, HALF_LIST_FROM_CHILD, xdr_u_int, &count, xdr_list, &list) == RPC_CANTRECV);
	CHECK(errno_of(client) == ECONNRESET && list.done > 0);
	clnt_destroy(client);
	end();
}

static void what_is_not_decoded_is_taken_from_the_socket(void)
{
	CLIENT *client = begin();
	u_int count = LONG_LIST, first = 0;
	int fd;

	CHECK_CALL(client, LIST_FROM_CHILD, xdr_u_int, &count, xdr_u_int, &first);
	CHECK(first == count && clnt_control(client, CLGET_FD, (char *)&fd));
	CHECK(clnt_control(client, CLSET_FD_NCLOSE, NULL));
	clnt_destroy(client);
	client = upgraded(clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0));
	check_list(client, LIST_FROM_CHILD, MEDIUM_LIST);
	clnt_destroy(client);
	end();
}

static void *get_lists(void *client)
{
	for (int round = is_slow() ? 1 : 6; round > 0; round--) {
		check_list(client, round % 2 ? LIST_FROM_CHILD : LIST, MEDIUM_LIST);
		check_echo_by(client, ECHO, LONG);
	}
	return NULL;
}

static void it_overlaps_other_calls(void)
{
	CLIENT *client = overlapping(begin());
	struct threads threads = { 0 };
	struct list list = { 0 };
	u_int count = MEDIUM_LIST;
	rdmarpc_call *call = SUBMIT(client, LIST_FROM_CHILD, xdr_u_int, &count, xdr_list, &list);

	add_threads(&threads, 3, get_lists, client);
	join_threads(&threads);
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS && list.done == count);
	clnt_destroy(client);
	end();
}

/* The loop is slow, so that the end of the reply has long been in the socket. */
static void an_edge_triggered_loop_gets_all_of_it(void)
{
	CLIENT *client = begin();
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	struct list list = { 0 };
	u_int count = MEDIUM_LIST;
	int set = epoll_create1(0);
	enum clnt_stat status;

	CHECK(epoll_ctl(set, EPOLL_CTL_ADD, rdmarpc_clnt_fd(client), &event) == 0);
	rdmarpc_call *call = SUBMIT_WITHIN(patient, client, LIST_FROM_CHILD, xdr_u_int, &count, xdr_list, &list);

	while ((status = rdmarpc_poll(call)) == RPC_INPROGRESS) {
		usleep(2000);
		CHECK(epoll_wait(set, &event, 1, GENEROUS.tv_sec * 1000) == 1);
	}
	CHECK(status == RPC_SUCCESS && list.done == count);
	close(set);
	clnt_destroy(client);
	end();
}

int main(void)
{
	return RUN_CASES(CASE(little_of_it_is_in_memory), LONG_CASE(a_reply_leaves_the_link_when_it_outgrows_the_budget),
			 LONG_CASE(on_one_host_it_stays_within_the_default_budget), LONG_CASE(a_pause_is_a_timeout_and_the_rest_is_skipped),
			 LONG_CASE(a_deadline_ends_it), CASE(the_end_of_the_connection_is_no_decoding_error),
			 CASE(what_is_not_decoded_is_taken_from_the_socket), CASE(it_overlaps_other_calls),
			 LONG_CASE(an_edge_triggered_loop_gets_all_of_it));
}
