/* A handle stays right while threads, other handles and forked children share what it uses. */
#include "../support/callers.h"
#include "../support/waiting.h"

/* A socket that the test reads as a server would. */
static int open_udp(struct service *at)
{
	socklen_t len = sizeof at->address;
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	at->address = (struct sockaddr_in){ .sin_family = AF_INET };
	CHECK(inet_aton(getenv("TEST_HOST"), &at->address.sin_addr));
	CHECK(bind(fd, (struct sockaddr *)&at->address, len) == 0);
	CHECK(getsockname(fd, (struct sockaddr *)&at->address, &len) == 0);
	return fd;
}

/* The procedure of the next call on the socket, or 0 if there is none. */
static u_int next_procedure(int fd)
{
	uint32_t header[6];

	return recv(fd, header, sizeof header, MSG_DONTWAIT) == sizeof header ? ntohl(header[5]) : 0;
}

/* Counts the calls that have arrived, whose procedures must be 1, 2 and so on. */
static u_int count_in_order(int fd, u_int *count)
{
	for (u_int procedure; (procedure = next_procedure(fd));)
		CHECK(procedure == ++*count);
	return *count;
}

static void datagrams_wait_in_order_for_a_silent_server(void)
{
	enum { CALLS = 64, AWAITED = 10 };
	struct echo *echoes[CALLS];
	struct service silent;
	int fd = open_udp(&silent);
	CLIENT *client = udp_client_of(silent);
	u_int arrived = 0;

	for (int index = 0; index < CALLS; index++) {
		echoes[index] = submit_echo(client, index + 1, 8000);
		count_in_order(fd, &arrived);
	}
	CHECK(arrived < CALLS);
	EVENTUALLY(is_pending(echoes[CALLS - 1]) && count_in_order(fd, &arrived) >= AWAITED);
	for (int index = 0; index < CALLS; index++)
		cancel_echo(echoes[index]);
	clnt_destroy(client);
}

static void *echo_long_datagrams(void *client)
{
	for (int round = 0; round < 3; round++)
		check_echo_by(client, ECHO, 8000);
	return NULL;
}

static void threads_overlap_long_datagrams(void)
{
	struct threads threads = { 0 };

	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = udp_client_of(service);
	/* A busy machine can stall the server for longer than the window waits. */
	CHECK(clnt_control(client, CLSET_RETRY_TIMEOUT, (&(struct timeval){ 1, 0 })));
	ping(client);
	add_threads(&threads, is_slow() ? 16 : 64, echo_long_datagrams, client);
	join_threads(&threads);
	clnt_destroy(client);
	end();
}

static void retransmissions_keep_their_server(void)
{
	struct service old, new;
	int old_fd = open_udp(&old), new_fd = open_udp(&new);
	struct netbuf address = { sizeof new.address, sizeof new.address, &new.address };
	CLIENT *client = udp_client_of(old);

	CHECK(clnt_control(client, CLSET_RETRY_TIMEOUT, (&(struct timeval){ 0, 10000 })));
	struct echo *first = submit_echo(client, 1, SHORT);
	CHECK(clnt_control(client, CLSET_SVC_ADDR, &address));
	for (int copies = 0; copies < 3; copies++)
		EVENTUALLY(is_pending(first) && next_procedure(old_fd) == 1);
	struct echo *second = submit_echo(client, 2, SHORT);
	u_int procedure;
	EVENTUALLY((procedure = next_procedure(new_fd)));
	CHECK(procedure == 2);
	cancel_echo(first);
	cancel_echo(second);
	clnt_destroy(client);
}

static void udp_handles_share_a_socket(void)
{
	struct threads threads = { 0 };
	struct blob blob = { 0 };
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	begin_with(waiting_dispatch, svc_run);
	CLIENT *small = clntudp_bufcreate(&service.address, TEST_PROGRAM, TEST_VERSION, patient, &fd, 1024, 1024);
	CLIENT *one = clntudp_create(&service.address, TEST_PROGRAM, TEST_VERSION, patient, &fd);
	CLIENT *other = clntudp_create(&service.address, TEST_PROGRAM, TEST_VERSION, patient, &fd);
	CHECK(small && one && other);
	add_threads(&threads, 1, echo_long_datagrams, one);
	add_threads(&threads, 1, echo_long_datagrams, other);
	join_threads(&threads);
	CHECK(CALL_WITHIN(GENEROUS, small, GET, xdr_u_int, &(u_int){ 2000 }, xdr_blob, &blob) == RPC_CANTDECODERES);
	xdr_free(XDRPROC(xdr_blob), &blob);
	clnt_destroy(small);

	struct echo *first = submit_echo(one, ECHO, SHORT);
	check_echo_by(other, ECHO, SHORT);
	clnt_destroy(other);
	finish_echo(first);
	clnt_destroy(one);
	end();
}

static void unreachable_server_fails_only_its_own_calls(void)
{
	struct service nobody;
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	begin_with(waiting_dispatch, svc_run);
	close(open_udp(&nobody));
	CLIENT *live = clntudp_create(&service.address, TEST_PROGRAM, TEST_VERSION, patient, &fd);
	CLIENT *dead = clntudp_create(&nobody.address, TEST_PROGRAM, TEST_VERSION, patient, &fd);
	CHECK(live && dead);
	struct echo *held = submit_echo(live, HOLD, SHORT);
	EVENTUALLY(server->held == 1);
	CHECK(CALL_WITHIN(GENEROUS, dead, NULLPROC, xdr_void, NULL, xdr_void, NULL) == RPC_CANTRECV);
	/* This error is found by the next send. */
	rdmarpc_call *refused = SUBMIT(dead, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	check_echo_by(live, ECHO, SHORT);
	CHECK(rdmarpc_wait(refused) == RPC_CANTRECV);
	CHECK(answer(0));
	finish_echo(held);
	clnt_destroy(live);
	clnt_destroy(dead);
	end();
}

static void plain_client_displaces_no_deferred_datagram(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = udp_client_of(service), *plain = udp_client_of(service);

	/* The server recognises a client at its second call. */
	ping(client);
	struct echo *held = submit_echo(client, HOLD, SHORT);

	EVENTUALLY(server->held == 1);
	check_echo_by(plain, ECHO, SHORT);
	CHECK(answer(0));
	finish_echo(held);
	clnt_destroy(client);
	clnt_destroy(plain);
	end();
}

static void *resume_later(void *unused)
{
	sleep(3);
	resume_server();
	return unused;
}

static void socket_outlives_a_half_written_call(void)
{
	struct threads threads = { 0 };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	begin_with(waiting_dispatch, svc_run);
	CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){ 65536 }, sizeof(int)) == 0);
	CHECK(connect(fd, (struct sockaddr *)&service.address, sizeof service.address) == 0);
	CLIENT *client = upgraded(clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0));
	suspend_server();
	add_threads(&threads, 1, resume_later, NULL);
	let_time_out(client, SILENT, VAST);
	clnt_destroy(client);
	join_threads(&threads);
	client = upgraded(clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0));
	check_echo_by(client, ECHO, LONG);
	clnt_destroy(client);
	close(fd);
	end();
}

static void *answer_soon(void *unused)
{
	usleep(50000);
	CHECK(answer(0));
	return unused;
}

/* Returns once the server holds the call. */
static struct echo *held_on_thread(CLIENT *client)
{
	unsigned before = server->held;
	struct echo *echo = start_echo(client, HOLD, SHORT);

	EVENTUALLY(server->held > before);
	return echo;
}

static void cancel_caller(pthread_t caller)
{
	void *result;

	CHECK(pthread_cancel(caller) == 0 && pthread_join(caller, &result) == 0);
	CHECK(result == PTHREAD_CANCELED);
}

static void *call_unanswered(void *client)
{
	CALL_WITHIN(GENEROUS, (CLIENT *)client, SILENT, xdr_void, NULL, xdr_void, NULL);
	return NULL;
}

static void destroy_waits_for_a_call(void)
{
	struct threads threads = { 0 };

	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct echo *echo = held_on_thread(client);
	pid_t child = spawn();
	if (child == 0) {
		/* What the other thread had is out of the child's reach. */
		VALGRIND_CLO_CHANGE("--leak-check=no");
		clnt_destroy(client);
		_exit(0);
	}
	await_success(child);
	add_threads(&threads, 1, answer_soon, NULL);
	clnt_destroy(client);
	CHECK(echo->result.seed == echo->seed);
	finish_echo(echo);
	join_threads(&threads);
	end();
}

static void destroy_follows_a_cancelled_call(void)
{
	pthread_t caller;

	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	CHECK(pthread_create(&caller, NULL, call_unanswered, client) == 0);
	EVENTUALLY(server->silent == 1);
	cancel_caller(caller);
	clnt_destroy(client);
	end();
}

static void echo_in_event_loop(CLIENT *client, int fd)
{
	struct echo *echo = submit_echo(client, ECHO, SHORT);
	struct pollfd event = { .fd = fd, .events = POLLIN };
	enum clnt_stat status;

	do
		CHECK(poll(&event, 1, GENEROUS.tv_sec * 500) == 1 && event.revents == POLLIN);
	while ((status = rdmarpc_poll(echo->call)) == RPC_INPROGRESS);
	check_outcome(echo, status);
	CHECK(rdmarpc_clnt_fd(client) == fd);
}

static void event_descriptor_survives_a_fork(void)
{
	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	int fd = rdmarpc_clnt_fd(client);
	echo_in_event_loop(client, fd);
	pid_t child = spawn();
	if (child == 0) {
		VALGRIND_CLO_CHANGE("--leak-check=no");
		echo_in_event_loop(client, fd);
		_exit(0);
	}
	await_success(child);
	echo_in_event_loop(client, fd);
	clnt_destroy(client);
	/* The child's link has replaced the parent's, which counts as a fail-over. */
	clnt_destroy(control);
	stop_service(service);
}

/* The second caller waits for its turn, or with workers, as a follower. */
static void caller_behind_another_is_cancelled(void)
{
	pthread_t caller;

	begin_with(waiting_dispatch, svc_run);
	CLIENT *client = link_to(service);
	if (workers)
		overlapping(client);
	struct echo *first = held_on_thread(client);
	CHECK(pthread_create(&caller, NULL, call_unanswered, client) == 0);
	EVENTUALLY(server->silent == !!workers);
	usleep(20000);
	struct echo *third = start_echo(client, ECHO, SHORT);
	cancel_caller(caller);
	CHECK(answer(0));
	finish_echo(first);
	finish_echo(third);
	CHECK(server->silent == !!workers);
	clnt_destroy(client);
	end();
}

int main(void)
{
	return RUN_CASES(SERIAL_CASE(datagrams_wait_in_order_for_a_silent_server),
			 WORKER_CASE(threads_overlap_long_datagrams),
			 SERIAL_CASE(retransmissions_keep_their_server),
			 CASE(udp_handles_share_a_socket),
			 CASE(unreachable_server_fails_only_its_own_calls),
			 CASE(plain_client_displaces_no_deferred_datagram),
			 SERIAL_CASE(socket_outlives_a_half_written_call),
			 CASE(destroy_waits_for_a_call),
			 CASE(destroy_follows_a_cancelled_call),
			 CASE(event_descriptor_survives_a_fork),
			 CASE(caller_behind_another_is_cancelled));
}
