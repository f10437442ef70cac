/* A process may fork without running fork handlers, and a server may execute itself anew. */
#include "../support/callers.h"

#include <fcntl.h>

enum { RESTART = FIRST_FREE_PROCEDURE, RESTART_UNANSWERED, HAND_OVER, RESTARTS, ECHO_FROM_CHILD, IN_PAIRS };

static char *program;
static int restarts;

static void restart(SVCXPRT *xprt)
{
	char fd[16], count[16], threads[16];

	sprintf(fd, "%d", xprt->xp_fd);
	sprintf(count, "%d", restarts + 1);
	sprintf(threads, "%d", workers);
	CHECK(fcntl(xprt->xp_fd, F_SETFD, 0) == 0);
	CHECK(execl(program, program, fd, count, threads, NULL) == 0);
}

static void hand_over(SVCXPRT *xprt)
{
	int destroyed[2];

	usleep(is_slow() ? 100000 : 0);
	CHECK(pipe(destroyed) == 0);
	if (spawn() == 0) {
		CHECK(read(destroyed[0], &(char){ 0 }, 1) == 1);
		restart(xprt);
	}
	svc_destroy(xprt);
	CHECK(write(destroyed[1], "", 1) == 1);
	tally->flag = 1;
}

static void echo_from_child(SVCXPRT *xprt)
{
	struct blob blob = { 0 };
	pid_t child = _Fork();

	if (child == 0)
		_exit(!svc_getargs(xprt, XDRPROC(xdr_blob), &blob) || !svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
	await_success(child);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	switch (request->rq_proc) {
	case RESTART:
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		/* A device may take a moment to send it. */
		usleep(is_slow() ? 100000 : 0);
		return restart(xprt);
	case RESTART_UNANSWERED:
		return restart(xprt);
	case HAND_OVER:
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		return hand_over(xprt);
	case RESTARTS:
		svc_sendreply(xprt, XDRPROC(xdr_int), &restarts);
		return;
	case ECHO_FROM_CHILD:
		return echo_from_child(xprt);
	case IN_PAIRS:
		return answer_in_pairs(xprt);
	default:
		standard_dispatch(request, xprt);
	}
}

static void a_child_without_fork_handlers_leaves_the_link_alone(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (u_int round = 0; round < 2; round++) {
		pid_t child = _Fork();

		if (child == 0) {
			check_echo(client, SHORT, 1000);
			clnt_destroy(client);
			_exit(0);
		}
		await_success(child);
		check_echo(client, SHORT, round);
	}
	clnt_destroy(client);
	stop_service(service);
}

static void such_a_child_of_a_handler_replies(void)
{
	UNLESS_UNDER_TLS("a child of _Fork cannot reply");
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (u_int round = 0; round < 3; round++) {
		check_echo_by(client, ECHO_FROM_CHILD, SHORT);
		check_echo(client, SHORT, round);
	}
	finish_with(client);
	stop_service(service);
}

static void check_restarts(CLIENT *client, int expected)
{
	int count = -1;

	CHECK_CALL(client, RESTARTS, xdr_void, NULL, xdr_int, &count);
	CHECK(count == expected);
	check_echo(upgraded(client), LONG, 1);
}

static int has_restarted(struct service service)
{
	char path[64], words[4096];

	sprintf(path, "/proc/%d/cmdline", service.pid);
	int fd = open(path, O_RDONLY), len = read(fd, words, sizeof words), count = 0;

	close(fd);
	while (len-- > 0)
		count += !words[len];
	return count == 4;
}

static void a_restarted_server_goes_on_serving(void)
{
	UNLESS_UNDER_TLS("a session does not outlast exec");
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	CHECK_CALL(client, RESTART, xdr_void, NULL, xdr_void, NULL);
	EVENTUALLY(has_restarted(service));
	/* Only shared memory can tell afterwards that the next call was never read. */
	usleep(runs_on("shm") ? 0 : 300000);
	check_restarts(client, 1);
	clnt_destroy(client);
	stop_service(service);
}

static void another_program_takes_a_connection_over(void)
{
	UNLESS_UNDER_TLS("a session does not outlast exec");
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	CHECK_CALL(client, HAND_OVER, xdr_void, NULL, xdr_void, NULL);
	EVENTUALLY(tally->flag);
	usleep(runs_on("rdma") ? 300000 : 0);
	check_restarts(client, 1);
	clnt_destroy(client);
	stop_service(service);
}

static void a_call_that_the_old_program_took_is_not_run_again(void)
{
	UNLESS_UNDER_TLS("a session does not outlast exec");
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct timeval timeout = runs_on("tcp") ? (struct timeval){ 1, 0 } : GENEROUS;

	CHECK(CALL_WITHIN(timeout, client, RESTART_UNANSWERED, xdr_void, NULL, xdr_void, NULL) ==
	      (runs_on("tcp") ? RPC_TIMEDOUT : RPC_CANTRECV));
	check_restarts(client, 1);
	clnt_destroy(client);
	stop_service(service);
}

static void the_new_program_is_told_that_calls_overlap(void)
{
	UNLESS_UNDER_TLS("a session does not outlast exec");
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (int round = 0; round < 2; round++) {
		struct echo *first = submit_echo(client, IN_PAIRS, SHORT);

		finish_echo(submit_echo(client, IN_PAIRS, SHORT));
		finish_echo(first);
		if (round == 0) {
			CHECK_CALL(client, RESTART, xdr_void, NULL, xdr_void, NULL);
			EVENTUALLY(has_restarted(service));
			usleep(runs_on("rdma") ? 300000 : 0);
			check_restarts(client, 1);
		}
	}
	clnt_destroy(client);
	stop_service(service);
}

int main(int count, char **words)
{
	program = words[0];
	if (count == 4) {
		share_tally();
		restarts = atoi(words[2]);
		set_workers(atoi(words[3]));
		CHECK(svc_reg(svc_fd_create(atoi(words[1]), 0, 0), TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
		svc_run();
		return 1;
	}
	return RUN_CASES(CASE(a_child_without_fork_handlers_leaves_the_link_alone), SERIAL_CASE(such_a_child_of_a_handler_replies),
			 CASE(a_restarted_server_goes_on_serving), CASE(a_call_that_the_old_program_took_is_not_run_again),
			 SERIAL_CASE(another_program_takes_a_connection_over), SERIAL_CASE(the_new_program_is_told_that_calls_overlap));
}
