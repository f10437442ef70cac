/* RDMARPC_CLSET_RECONNECT, RDMARPC_CLSET_IDEMPOTENT and RDMARPC_CLSET_SILENCE. */
#include "../support/cut.h"
#include "../support/restarts.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <rpc/pmap_clnt.h>
#include <sched.h>
#include <sys/mount.h>

enum { HANG = FIRST_FREE_PROCEDURE, /* as ECHO, but never answered by the first server */
       HANG_IDEMPOTENT,
       CRASH,
       KEEP /* see answer_in_pairs */ };

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == KEEP)
		return restarts ? answer_in_pairs(xprt) : (void)tally->counted++;
	if (request->rq_proc == CRASH) {
		tally->runs++;
		raise(getenv("TEST_VALGRIND") ? SIGPWR : SIGKILL);
	}
	if (request->rq_proc == HANG || request->rq_proc == HANG_IDEMPOTENT) {
		tally->counted++;
		if (restarts == 0) {
			CHECK(rdmarpc_svc_defer(xprt) != NULL);
			return;
		}
		request->rq_proc = ECHO;
	}
	standard_dispatch(request, xprt);
}

static CLIENT *reconnecting(CLIENT *client)
{
	CHECK(client && clnt_control(client, RDMARPC_CLSET_RECONNECT, &(int){ 1 }));
	CHECK(clnt_control(client, RDMARPC_CLSET_IDEMPOTENT, &(rpcproc_t){ HANG_IDEMPOTENT }));
	return client;
}

static CLIENT *begin(void)
{
	start(0);
	return reconnecting(link_to(service));
}

static void end(CLIENT *client)
{
	clnt_destroy(client);
	stop_service(service);
}

static void new_calls_work(void)
{
	CLIENT *client = begin(), *plain = link_to(service);
	int fd, descriptors = 0;

	CHECK(clnt_control(client, CLGET_FD, &fd) && fcntl(fd, F_SETFD, FD_CLOEXEC) == 0);
	for (int round = 0; round < 3; round++) {
		/* The call may also begin before there is a server. */
		restart(round == 1 ? 100000 : 0);
		check_echo_by(client, ECHO, round ? LONG : SHORT);
		check_all_sizes(upgraded(client));
		CHECK(CALL_WITHIN(GENEROUS, plain, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
		CHECK(round == 0 || open_descriptors(getpid()) <= descriptors);
		descriptors = open_descriptors(getpid());
	}
	CHECK(fcntl(fd, F_GETFD) == FD_CLOEXEC && !(fcntl(fd, F_GETFL) & O_NONBLOCK));
	CHECK(rdmarpc_counter("reconnections") == 3);
	struct netbuf server = { sizeof service.address, sizeof service.address, &service.address };
	CLIENT *second = clnt_vc_create(fd, &server, TEST_PROGRAM, TEST_VERSION, 0, 0);
	CHECK(second && !strcmp(rdmarpc_clnt_transport(second), rdmarpc_clnt_transport(client)));
	clnt_destroy(second);
	CHECK(clnt_control(plain, RDMARPC_CLSET_RECONNECT, &(int){ 1 }));
	check_echo_by(plain, ECHO, SHORT);
	clnt_destroy(plain);
	end(client);
}

static void calls_in_flight(void)
{
	CLIENT *client = overlapping(begin());
	struct echo *lost = submit_echo(client, HANG, SHORT), *again[] = {
		submit_echo(client, HANG_IDEMPOTENT, SHORT), submit_echo(client, HANG_IDEMPOTENT, LONG),
		start_echo(client, HANG_IDEMPOTENT, VAST),
	};

	EVENTUALLY(is_pending(lost) && tally->counted == 4);
	restart(0);
	CHECK(rdmarpc_wait(lost->call) == RPC_CANTRECV && strstr(clnt_sperror(client, ""), "may have run"));
	free(lost);
	for (int i = 0; i < 3; i++)
		finish_echo(again[i]);
	CHECK(tally->counted == 4 + 3);
	end_unchecked(upgraded(client));
}

static bool_t xdr_restarting(XDR *xdrs, struct blob *blob)
{
	bool_t encoded = xdr_blob(xdrs, blob);

	restart(0);
	usleep(100000);
	return encoded;
}

/* On TCP the long call has begun to leave, and no other can be sent until it has been encoded. */
static void while_another_call_is_being_encoded(void)
{
	CLIENT *client = overlapping(begin());
	struct echo *again = start_echo(client, HANG_IDEMPOTENT, SHORT);
	struct blob sent = new_blob(VAST, 1);

	EVENTUALLY(tally->counted == 1);
	CALL_WITHIN(BRIEFLY, client, NULLPROC, xdr_restarting, &sent, xdr_void, NULL);
	free(sent.bytes);
	finish_echo(again);
	end_unchecked(client);
}

static void while_there_is_no_server(void)
{
	CLIENT *client = begin();
	struct rpc_err error;
	u_int first = 0;

	stop_service(service);
	CHECK(CALL_WITHIN(((struct timeval){ 0, 300000 }), client, COUNT, xdr_u_int, &first, xdr_void, NULL) == RPC_CANTSEND);
	clnt_geterr(client, &error);
	CHECK(error.re_errno == ECONNREFUSED || is_slow());
	CHECK(CALL_WITHIN(at_once, client, COUNT, xdr_u_int, &first, NULL, NULL) == RPC_CANTSEND);

	/* An event loop learns of the new connection, and of the reply. */
	struct echo *echo = submit_echo(client, ECHO, LONG);
	struct pollfd ready = { rdmarpc_clnt_fd(client), POLLIN, 0 };
	enum clnt_stat status;

	start(50000);
	while ((status = rdmarpc_poll(echo->call)) == RPC_INPROGRESS)
		CHECK(poll(&ready, 1, 30000) == 1);
	check_outcome(echo, status);
	CHECK(tally->counted == 0);

	CHECK(clnt_control(client, RDMARPC_CLSET_RECONNECT, &(int){ 0 }));
	restart(0);
	CHECK(CALL_WITHIN(GENEROUS, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
	end(client);
}

static void a_call_that_kills_servers_is_given_up(void)
{
	CLIENT *client = begin();
	enum clnt_stat status;

	CHECK(clnt_control(client, RDMARPC_CLSET_IDEMPOTENT, &(rpcproc_t){ CRASH }));
	rdmarpc_call *call = SUBMIT(client, CRASH, xdr_void, NULL, xdr_void, NULL);
	while ((status = rdmarpc_poll(call)) == RPC_INPROGRESS)
		if (usleep(1000), waitpid(service.pid, NULL, WNOHANG) > 0)
			start(0);
	CHECK(status == RPC_CANTRECV && tally->runs == 4);
	clnt_destroy(client);
}

static void a_failed_link_is_no_new_connection(void)
{
	CLIENT *client = begin();

	if (!runs_on("tcp"))
		cut_link(rdmarpc_clnt_transport(client));
	check_all_sizes(client);
	CHECK(tally->runs == 3 && rdmarpc_counter("reconnections") == 0);
	end(client);
}

static void the_port_is_looked_up_again(void)
{
	uses_rpcbind = 1;
	start(0);
	CLIENT *stream = reconnecting(clnt_create(getenv("TEST_HOST"), TEST_PROGRAM, TEST_VERSION, "tcp"));
	CLIENT *datagrams = reconnecting(clnt_create(getenv("TEST_HOST"), TEST_PROGRAM, TEST_VERSION, "udp"));

	ping(datagrams);
	upgraded(stream);
	restart(0);
	check_echo_by(datagrams, ECHO, SHORT);
	pid_t child = spawn();
	check_echo_by(stream, ECHO, LONG);
	upgraded(stream);
	clnt_destroy(stream);
	clnt_destroy(datagrams);
	if (child == 0)
		exit(0);
	await_success(child);
	stop_service(service);
}

/* The asynchronous call waits for rpcbind's answer, which rdmarpc_submit does not. */
static void an_asynchronous_datagram_follows_its_server(void)
{
	uses_rpcbind = 1;
	start(0);
	CLIENT *client = reconnecting(clnt_create(getenv("TEST_HOST"), TEST_PROGRAM, TEST_VERSION, "udp"));

	ping(client);
	stop_service(service);
	CHECK(CALL_WITHIN(BRIEFLY, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
	start(0);
	finish_echo(submit_echo(client, ECHO, SHORT));
	check_echo_by(client, ECHO, SHORT);
	end_unchecked(client);
}

static void name_host(const char *path, const char *address)
{
	FILE *hosts = fopen(path, "w");

	CHECK(hosts && fprintf(hosts, "127.0.0.1 localhost\n%s store\n", address) > 0 && fclose(hosts) == 0);
}

static void the_name_is_looked_up_again(void)
{
	char path[256];
	struct sockaddr_in first, reached;
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	snprintf(path, sizeof path, "%s/hosts", getenv("TMPDIR"));
	name_host(path, "198.51.100.7");
	CHECK(system("ip address add 198.51.100.7/32 dev lo") == 0);
	CHECK(unshare(CLONE_NEWNS) == 0 && mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) == 0);
	CHECK(mount(path, "/etc/hosts", "none", MS_BIND, NULL) == 0);
	start(0);
	first = service.address;
	CHECK(inet_aton("198.51.100.7", &first.sin_addr));
	CHECK(bind(listener, (struct sockaddr *)&first, sizeof first) == 0 && listen(listener, 1) == 0);
	rpcb_unset(TEST_PROGRAM, TEST_VERSION, NULL);
	CHECK(pmap_set(TEST_PROGRAM, TEST_VERSION, IPPROTO_TCP, ntohs(first.sin_port)));
	CLIENT *client = reconnecting(clnt_create("store", TEST_PROGRAM, TEST_VERSION, "tcp"));

	CHECK(poll(&(struct pollfd){ listener, POLLIN, 0 }, 1, 30000) == 1);
	CHECK(close(accept(listener, NULL, NULL)) == 0 && close(listener) == 0);
	CHECK(system("ip address delete 198.51.100.7/32 dev lo") == 0);
	name_host(path, getenv("TEST_HOST"));
	check_echo_by(client, ECHO, SHORT);
	CHECK(clnt_control(upgraded(client), CLGET_SERVER_ADDR, &reached));
	CHECK(reached.sin_addr.s_addr == service.address.sin_addr.s_addr);
	end(client);
}

static int option(int fd, int level, int name)
{
	int value;

	CHECK(getsockopt(fd, level, name, &value, &(socklen_t){ sizeof value }) == 0);
	return value;
}

/* The calls that wait for a new connection take TCP, which is all that this source can have. */
static void the_source_and_the_options_are_kept(void)
{
	static const int options[][3] = {
		{ SOL_SOCKET, SO_KEEPALIVE, 1 }, { IPPROTO_TCP, TCP_KEEPIDLE, 77 },	    { IPPROTO_IP, IP_TOS, 0x28 },
		{ SOL_SOCKET, SO_PRIORITY, 5 },	 { IPPROTO_TCP, TCP_USER_TIMEOUT, 54321 }, { SOL_SOCKET, SO_RCVBUF, 50000 },
	};
	enum { OPTIONS = sizeof options / sizeof *options };
	struct sockaddr_in source = { .sin_family = AF_INET }, now;
	struct timeval patience = { 44, 0 };
	int fd = socket(AF_INET, SOCK_STREAM, 0), before[OPTIONS];

	start(0);
	CHECK(inet_aton("127.0.0.9", &source.sin_addr) && bindresvport(fd, &source) == 0);
	CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0);
	for (int i = 0; i < OPTIONS; i++) {
		CHECK(setsockopt(fd, options[i][0], options[i][1], &options[i][2], sizeof(int)) == 0);
		before[i] = option(fd, options[i][0], options[i][1]);
	}
	CLIENT *client = reconnecting(clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0));

	for (int round = 0; round < 2; round++) {
		restart(0);
		check_echo_by(client, ECHO, SHORT);
		CHECK(getsockname(fd, (struct sockaddr *)&now, &(socklen_t){ sizeof now }) == 0);
		CHECK(now.sin_addr.s_addr == source.sin_addr.s_addr && now.sin_port == source.sin_port);
		for (int i = 0; i < OPTIONS; i++)
			CHECK(option(fd, options[i][0], options[i][1]) == before[i]);
		CHECK(getsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, &(socklen_t){ sizeof patience }) == 0);
		CHECK(patience.tv_sec == 44);
	}
	CHECK(rdmarpc_counter("reconnections") == 2);
	end(client);
	close(fd);
}

static enum clnt_stat ping_briefly(CLIENT *client, int is_asynchronous)
{
	if (!is_asynchronous)
		return CALL_WITHIN(BRIEFLY, client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	rdmarpc_call *call = SUBMIT_WITHIN(BRIEFLY, client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	enum clnt_stat status;

	while ((status = rdmarpc_poll(call)) == RPC_INPROGRESS)
		usleep(1000);
	return status;
}

/* Each server stops with its connection open, and the next takes over its listener. */
static void a_silent_server_is_left(void)
{
	int listener = listen_on_test_host(&service.address), fd;
	struct service servers[3];
	CLIENT *client = NULL;
	uint64_t before = 0;

	share_tally();
	for (unsigned i = 0; i < 3; i++) {
		if ((servers[i].pid = spawn()) == 0) {
			offer(listener, dispatch);
			svc_run();
		}
		if (!client)
			client = reconnecting(link_to(service));
		CHECK(clnt_control(client, RDMARPC_CLSET_SILENCE, &(struct timeval){ .tv_usec = 60000 }));
		EVENTUALLY(i == 0 || rdmarpc_counter("reconnections") > before || (ping_briefly(client, i == 2), 0));
		CHECK(clnt_control(client, CLGET_FD, &fd) && option(fd, SOL_SOCKET, SO_KEEPALIVE));
		CHECK(clnt_control(client, RDMARPC_CLSET_SILENCE, &(struct timeval){ 0 }) && !option(fd, SOL_SOCKET, SO_KEEPALIVE));
		check_echo_by(upgraded(client), ECHO, LONG);
		before = rdmarpc_counter("reconnections");
		suspend(servers[i]);
	}
	for (int i = 0; i < 5; i++)
		CHECK(ping_briefly(client, 0) == RPC_TIMEDOUT);
	CHECK(rdmarpc_counter("reconnections") == before);
	clnt_destroy(client);
	for (int i = 0; i < 3; i++)
		CHECK(kill(servers[i].pid, SIGKILL) == 0 && waitpid(servers[i].pid, NULL, 0) > 0);
}

static void a_call_that_has_time_keeps_its_connection(void)
{
	CLIENT *client = begin();

	CHECK(clnt_control(client, RDMARPC_CLSET_SILENCE, &(struct timeval){ .tv_usec = 30000 }));
	suspend(service);
	struct echo *patient = submit_echo(client, ECHO, SHORT);

	for (int i = 0; i < 3; i++)
		CHECK(ping_briefly(client, 0) == RPC_TIMEDOUT);
	resume(service);
	finish_echo(patient);
	CHECK(rdmarpc_counter("reconnections") == 0);
	end(client);
}

/* The second call is made beside one that has been sent again. In the first round that is the handle's first. */
static void a_new_server_keeps_overlapping_calls_apart(void)
{
	for (int round = 0; round < 2; round++) {
		restarts = 0;
		start(0);
		tally->counted = 0;
		CLIENT *client = reconnecting(round ? link_to(service) : connect_to(service));

		CHECK(clnt_control(client, RDMARPC_CLSET_IDEMPOTENT, &(rpcproc_t){ KEEP }));
		struct echo *first = submit_echo(client, KEEP, SHORT);

		EVENTUALLY(is_pending(first) && tally->counted == 1);
		restart(0);
		EVENTUALLY(is_pending(first) && tally->counted == 2);
		finish_echo(submit_echo(client, KEEP, SHORT));
		finish_echo(first);
		end(client);
	}
}

int main(void)
{
	return RUN_CASES(CASE(new_calls_work), CASE(calls_in_flight), CASE(while_there_is_no_server),
			 SERIAL_CASE(a_call_that_kills_servers_is_given_up), CASE(a_failed_link_is_no_new_connection),
			 CASE(the_port_is_looked_up_again), CASE(while_another_call_is_being_encoded),
			 SERIAL_CASE(an_asynchronous_datagram_follows_its_server), SERIAL_CASE(the_name_is_looked_up_again),
			 SERIAL_CASE(the_source_and_the_options_are_kept), CASE(a_silent_server_is_left),
			 CASE(a_call_that_has_time_keeps_its_connection), SERIAL_CASE(a_new_server_keeps_overlapping_calls_apart));
}
