/* Servers and clients that fork, change user and exit. */
#include "../support/cases.h"

#include <dirent.h>
#include <grp.h>
#include <valgrind/valgrind.h>

enum { GET_FROM_CHILD = FIRST_FREE_PROCEDURE, GET_AND_EXIT, GET_AND_STOP, WHO, MOVE, TAKE };

#define NOBODY 65534

static int entries_of(const char *path)
{
	DIR *directory = opendir(path);
	int count = 0;

	CHECK(directory != NULL);
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void get_from_child(struct svc_req *request, SVCXPRT *xprt)
{
	pid_t child = fork();

	if (child == 0) {
		/* What the other threads had is out of any child's reach. */
		if (setup == WORKERS)
			VALGRIND_CLO_CHANGE("--leak-check=no");
		request->rq_proc = GET;
		standard_dispatch(request, xprt);
		_exit(0);
	}
	CHECK(child > 0);
}

/* The child goes on serving, as after daemon(3). */
static void move_to_child(void)
{
	if (fork() != 0)
		_exit(0);
	tally->flag = getpid();
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	rpcproc_t procedure = request->rq_proc;
	struct blob blob = { 0 };

	switch (procedure) {
	case GET_FROM_CHILD:
		get_from_child(request, xprt);
		break;
	case GET_AND_EXIT:
	case GET_AND_STOP:
		request->rq_proc = GET;
		standard_dispatch(request, xprt);
		if (procedure == GET_AND_EXIT)
			exit(0);
		svc_exit();
		break;
	case WHO:
		svc_sendreply(xprt, XDRPROC(xdr_int), &(int){ getpid() });
		break;
	case MOVE:
		move_to_child();
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		break;
	case TAKE:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &blob) && is_intact(&blob));
		svc_freeargs(xprt, XDRPROC(xdr_blob), &blob);
		tally->counted++;
		break;
	default:
		standard_dispatch(request, xprt);
	}
}

static void nothing_starts_before_the_first_call(void)
{
	struct service service;
	int threads = entries_of("/proc/self/task"), descriptors = entries_of("/proc/self/fd");
	SVCXPRT *xprt = offer(listen_on_test_host(&service.address), dispatch);
	CLIENT *client = connect_to(service);

	CHECK(entries_of("/proc/self/task") == threads);
	CHECK(entries_of("/proc/self/fd") == descriptors + 2);
	clnt_destroy(client);
	svc_destroy(xprt);
	CHECK(entries_of("/proc/self/fd") == descriptors);
}

static void daemonize_and_run(void)
{
	move_to_child();
	CHECK(setsid() > 0);
	svc_run();
}

/* Waits for the server's first process to leave, and takes the second as our own child. */
static void follow(struct service *service)
{
	await_success(service->pid);
	EVENTUALLY(tally->flag);
	service->pid = tally->flag;
}

static void server_daemonizes(void)
{
	CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
	struct service service = start_service(dispatch, daemonize_and_run);

	follow(&service);
	CLIENT *client = link_to(service);
	check_echo(client, LONG, 1);
	finish_with(client);
	stop_service(service);
}

static void server_daemonizes_with_clients(void)
{
	CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
	struct service service = start_service(dispatch, svc_run);
	CLIENT *mover = link_to(service), *bystander = link_to(service);

	enum clnt_stat moved = CALL_WITHIN(patient, mover, MOVE, xdr_void, NULL, xdr_void, NULL);
	follow(&service);
	/* A session ends with its process, and the clients are told. */
	if (runs_under_tls()) {
		CHECK(CALL_WITHIN(patient, mover, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
		CHECK(CALL_WITHIN(patient, bystander, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
		clnt_destroy(link_to(service));
	} else {
		CHECK(succeeded(mover, moved));
		check_echo(mover, LONG, 1);
		check_echo(bystander, LONG, 2);
		CHECK(tally->runs == 2);
	}
	clnt_destroy(mover);
	clnt_destroy(bystander);
	stop_service(service);
}

static void prefork_and_run(void)
{
	pid_t child = spawn();

	if (child)
		tally->flag = child;
	svc_run();
}

/* Each process is stopped in turn, so that the other must take the connection. */
static void server_preforks(void)
{
	struct service service = start_service(dispatch, prefork_and_run);
	CLIENT *clients[2];

	EVENTUALLY(tally->flag);
	pid_t pids[2] = { service.pid, tally->flag }, server;
	for (int i = 0; i < 2; i++) {
		CHECK(kill(pids[!i], SIGSTOP) == 0);
		usleep(is_slow() ? 200000 : 20000);
		clients[i] = link_to(service);
		CHECK(kill(pids[!i], SIGCONT) == 0);
	}
	for (int i = 0; i < 2; i++) {
		CHECK_CALL(clients[i], WHO, xdr_void, NULL, xdr_int, &server);
		CHECK(server == pids[i]);
		check_echo(clients[i], LONG, i);
		finish_with(clients[i]);
	}
	stop_service(service);
}

static void drop_root_and_run(void)
{
	CHECK(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
	svc_run();
}

static void server_drops_root(void)
{
	struct service service = start_service(dispatch, drop_root_and_run);
	CLIENT *client = link_to(service);

	check_echo(client, LONG, 1);
	finish_with(client);
	stop_service(service);
}

static void reap_and_run(void)
{
	signal(SIGCHLD, SIG_IGN);
	svc_run();
}

/* As ypserv does for a whole map. There are more such calls than a link has credits. */
static void child_of_a_handler_replies(void)
{
	struct service service = start_service(dispatch, reap_and_run);
	CLIENT *client = link_to(service), *udp = udp_client_of(service);
	unsigned calls = 0;

	FOR_EACH_SIZE(len) {
		check_get_by(client, GET_FROM_CHILD, len);
		check_echo(client, SHORT, len);
		calls += 2;
	}
	for (int more = is_slow() ? 0 : 140; more > 0; more--, calls++)
		check_get_by(client, GET_FROM_CHILD, more);
	check_get_by(udp, GET_FROM_CHILD, SHORT);
	CHECK(tally->runs == calls + 1);
	clnt_destroy(udp);
	finish_with(client);
	stop_service(service);
}

static void children_leave_the_connection_alone(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (int destroys = 0; destroys < 2; destroys++) {
		check_echo(client, LONG, 1);
		pid_t child = spawn();
		if (child == 0) {
			if (destroys)
				clnt_destroy(client);
			exit(0);
		}
		await_success(child);
	}
	check_echo(client, LONG, 2);
	finish_with(client);
	stop_service(service);
}

static void parent_and_child_take_turns_on_a_handle(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	check_echo(client, LONG, 1);
	pid_t child = spawn();
	if (child == 0) {
		check_echo(upgraded(client), LONG, 2);
		finish_with(client);
		exit(0);
	}
	await_success(child);
	check_echo(client, LONG, 3);
	check_echo(client, SHORT, 4);
	CHECK(tally->runs == 4);
	clnt_destroy(client);
	stop_service(service);
}

static void last_reply_by(rpcproc_t procedure)
{
	FOR_EACH_SIZE(len) {
		struct service service = start_service(dispatch, svc_run);
		CLIENT *client = link_to(service);

		check_get_by(client, procedure, len);
		await_success(service.pid);
		clnt_destroy(client);
	}
}

static void handler_replies_and_exits(void)
{
	last_reply_by(GET_AND_EXIT);
}

static void handler_replies_and_calls_svc_exit(void)
{
	last_reply_by(GET_AND_STOP);
}

/* The client leaves while the server is stopped, or as soon as it can if that blocks it. */
static void one_way_calls_arrive(u_int count, u_int len, int warm, int destroys)
{
	struct service service = start_service(dispatch, svc_run);
	pid_t child = spawn();

	if (child == 0) {
		static CLIENT *client;
		struct blob blob = new_blob(len, 1);

		client = warm ? link_to(service) : connect_to(service);
		CHECK(kill(service.pid, SIGSTOP) == 0);
		tally->flag = 1;
		for (u_int i = 0; i < count; i++)
			CHECK(CALL_WITHIN(at_once, client, TAKE, xdr_blob, &blob, xdr_void, NULL) == RPC_TIMEDOUT);
		free(blob.bytes);
		if (destroys)
			clnt_destroy(client);
		exit(0);
	}
	EVENTUALLY(tally->flag);
	usleep(30000);
	CHECK(kill(service.pid, SIGCONT) == 0);
	await_success(child);
	EVENTUALLY(tally->counted == count);
	stop_service(service);
}

static void one_way_calls_then(int destroys)
{
	one_way_calls_arrive(10, SHORT, 0, destroys);
	one_way_calls_arrive(is_slow() ? 4 : 20, LONG, 0, destroys);
	one_way_calls_arrive(200, SHORT, 1, destroys);
	one_way_calls_arrive(1, VAST, 1, destroys);
}

static void one_way_calls_then_destroy(void)
{
	one_way_calls_then(1);
}

static void one_way_calls_then_exit(void)
{
	one_way_calls_then(0);
}

int main(void)
{
	return RUN_CASES(CASE(nothing_starts_before_the_first_call), CASE(server_daemonizes),
			 SERIAL_CASE(server_daemonizes_with_clients), CASE(server_preforks),
			 CASE(server_drops_root), CASE(child_of_a_handler_replies),
			 CASE(children_leave_the_connection_alone),
			 CASE(parent_and_child_take_turns_on_a_handle), CASE(handler_replies_and_exits),
			 CASE(handler_replies_and_calls_svc_exit), CASE(one_way_calls_then_destroy),
			 CASE(one_way_calls_then_exit));
}
