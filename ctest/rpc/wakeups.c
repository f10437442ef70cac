/* No wake-up is lost, and nothing stays locked. */
#include "../support/callers.h"

#include <poll.h>
#include <setjmp.h>
#include <sys/epoll.h>
#include <valgrind/valgrind.h>

enum { JUMP = FIRST_FREE_PROCEDURE, REPLY_AND_JUMP };

static _Atomic int is_over;
static _Atomic unsigned calls;

static void *call_until_over(void *client)
{
	for (; !is_over; calls++)
		ping(client);
	return NULL;
}

static void await_calls(unsigned count)
{
	count += calls;
	EVENTUALLY(calls >= count);
}

/* More wake-ups than a socket holds, and then a hang-up behind those that are unread. */
static void a_server_that_sleeps_for_each_call_sees_its_link_end(void)
{
	struct service service = start_service(standard_dispatch, svc_run);
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	CHECK(connect(fd, (struct sockaddr *)&service.address, sizeof service.address) == 0);
	pid_t child = spawn();

	if (child == 0) {
		CLIENT *client = upgraded(clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0));

		for (int call = 0; call < (runs_on("shm") ? 400 : 10); call++) {
			usleep(500);
			ping(client);
		}
		CHECK(rdmarpc_counter("failovers") == 0);
		tally->flag = open_descriptors(service.pid);
		VALGRIND_CLO_CHANGE("--leak-check=no");
		_exit(0);
	}
	await_success(child);
	EVENTUALLY(!runs_on("shm") || open_descriptors(service.pid) < (int)tally->flag);
	close(fd);
	stop_service(service);
}

static void edge_triggered_loop(void)
{
	int set = epoll_create1(0);

	for (struct epoll_event event;; svc_getreq_common(event.data.fd)) {
		for (int at = 0; at < svc_max_pollfd; at++) {
			event = (struct epoll_event){ EPOLLIN | EPOLLET, { .fd = svc_pollfd[at].fd } };
			CHECK(event.data.fd < 0 || epoll_ctl(set, EPOLL_CTL_ADD, event.data.fd, &event) == 0 || errno == EEXIST);
		}
		CHECK(epoll_wait(set, &event, 1, -1) == 1);
	}
}

static void an_edge_triggered_loop_misses_nothing(void)
{
	struct service service = start_service(standard_dispatch, edge_triggered_loop);
	CLIENT *client = link_to(service);

	for (u_int call = 0; call < (is_slow() ? 50 : 2000); call++)
		check_echo(client, call % 10 ? SHORT : LONG, call);
	check_echo(client, VAST, 1);
	if (!workers) {
		for (u_int count = 0; count < 500; count++)
			CHECK(CALL_WITHIN(at_once, client, COUNT, xdr_u_int, &count, NULL, NULL) == RPC_SUCCESS);
		ping(client);
		CHECK(tally->counted == 500);
	}
	finish_with(client);
	stop_service(service);
}

static void *change_workers(void *unused)
{
	for (unsigned seed = 1;; usleep(rand_r(&seed) % 4000)) {
		CHECK(rpc_control(RDMARPC_SVC_THREADS_SET, &(int){ tally->counted % 2 ? rand_r(&seed) % 5 : 0 }));
		tally->counted++;
		while (tally->flag)
			pause();
	}
	return unused;
}

static void changing_loop(void)
{
	add_threads(&(struct threads){ 0 }, 1, change_workers, NULL);
	svc_run();
}

static void the_number_of_workers_changes_under_load(void)
{
	struct service service = start_service(standard_dispatch, changing_loop);
	CLIENT *clients[] = { overlapping(link_to(service)), overlapping(link_to(service)) };
	struct threads threads = { 0 };

	for (int i = 0; i < 2; i++)
		add_threads(&threads, 3, call_until_over, clients[i]);
	for (unsigned changes = 0; changes < (is_slow() ? 20 : 400); changes += 10)
		EVENTUALLY(tally->counted > changes);
	tally->flag = is_over = 1;
	join_threads(&threads);
	for (int i = 0; i < 2; i++)
		finish_with(clients[i]);
	stop_service(service);
}

static void a_child_uses_a_handle_that_threads_waited_for(void)
{
	struct service service = start_service(standard_dispatch, svc_run);

	for (int round = 0; round < (is_slow() ? 1 : 8); round++) {
		CLIENT *client = link_to(service);
		struct threads threads = { 0 };

		tally->flag = is_over = 0;
		add_threads(&threads, 8, call_until_over, client);
		await_calls(50);
		pid_t child = spawn();

		if (child == 0) {
			VALGRIND_CLO_CHANGE("--leak-check=no");
			threads = (struct threads){ 0 };
			EVENTUALLY(tally->flag);
			add_threads(&threads, 8, call_until_over, client);
			await_calls(is_slow() ? 50 : 1000);
		}
		is_over = 1;
		join_threads(&threads);
		if (child == 0)
			_exit(0);
		tally->flag = 1;
		await_success(child);
		clnt_destroy(client);
	}
	stop_service(service);
}

static void a_caller_that_never_sleeps_is_cancelled(void)
{
	setenv("RDMARPC_POLL", "always", 0);
	struct service service = start_service(standard_dispatch, svc_run);
	CLIENT *client = link_to(service);
	pthread_t caller;
	void *result;

	CHECK(pthread_create(&caller, NULL, call_until_over, client) == 0);
	await_calls(20);
	CHECK(pthread_cancel(caller) == 0);
	unsigned before = calls;

	CHECK(pthread_join(caller, &result) == 0 && result == PTHREAD_CANCELED && calls <= before + 1);
	ping(client);
	clnt_destroy(client);
	stop_service(service);
}

static jmp_buf top;

static void jumping_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == REPLY_AND_JUMP)
		svcerr_systemerr(xprt);
	else if (request->rq_proc != JUMP)
		return standard_dispatch(request, xprt);
	/* What the skipped frames held is not freed, as with any library. */
	VALGRIND_CLO_CHANGE("--leak-check=no");
	longjmp(top, 1);
}

static void (*loop)(void);

static void reentered_loop(void)
{
	if (setjmp(top))
		tally->counted++;
	loop();
}

static void check_jumps(CLIENT *client)
{
	for (u_int round = 0; round < 100; round++) {
		CHECK(CALL_WITHIN(patient, client, REPLY_AND_JUMP, xdr_void, NULL, xdr_void, NULL) == RPC_SYSTEMERROR);
		CHECK(CALL_WITHIN(at_once, client, JUMP, xdr_void, NULL, xdr_void, NULL) == RPC_TIMEDOUT);
		check_echo(client, SHORT, round);
	}
}

static void handlers_leave_by_longjmp(void)
{
	for (int own = 0; own < 2; own++) {
		loop = own ? own_loop : svc_run;
		struct service service = start_service(jumping_dispatch, reentered_loop);
		CLIENT *client = link_to(service), *datagrams = udp_client_of(service);

		check_jumps(client);
		check_jumps(datagrams);
		CHECK(tally->counted == 400);
		clnt_destroy(datagrams);
		finish_with(client);
		stop_service(service);
	}
}

int main(void)
{
	return RUN_CASES(CASE(an_edge_triggered_loop_misses_nothing), SERIAL_CASE(the_number_of_workers_changes_under_load),
			 CASE(a_child_uses_a_handle_that_threads_waited_for), CASE(a_caller_that_never_sleeps_is_cancelled),
			 SERIAL_CASE(handlers_leave_by_longjmp), CASE(a_server_that_sleeps_for_each_call_sees_its_link_end));
}
