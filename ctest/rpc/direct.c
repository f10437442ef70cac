/* A link goes around no relay, and leaves the stream looking as busy as the connection is. */
#include "../support/cases.h"
#include "../support/wire.h"

#include <linux/tcp.h>

enum { CALL_BACK = FIRST_FREE_PROCEDURE, BACK_PROGRAM = 0x40000099 };

static struct service service;
static const char *fabric;
/* What the relay has passed towards the server. */
static _Atomic size_t *relayed;

static void copy_both_ways(int near, int far)
{
	static char bytes[65536];
	struct pollfd ends[] = { { near, POLLIN, 0 }, { far, POLLIN, 0 } };

	while (poll(ends, 2, -1) > 0) {
		for (int from = 0; from < 2; from++) {
			ssize_t len = ends[from].revents ? read(ends[from].fd, bytes, sizeof bytes) : -2;

			if (len == 0 || len == -1)
				raise(SIGKILL);
			*relayed += from == 0 && len > 0 ? len : 0;
			CHECK(len < 0 || write(ends[!from].fd, bytes, len) == len);
		}
	}
}

static CLIENT *client_on(int fd)
{
	struct sockaddr_storage address;
	struct netbuf where = { sizeof address, sizeof address, &address };

	CHECK(getpeername(fd, where.buf, &where.len) == 0);
	CLIENT *client = clnt_vc_create(fd, &where, TEST_PROGRAM, TEST_VERSION, 0, 0);
	CHECK(client && clnt_control(client, CLSET_FD_CLOSE, NULL));
	return client;
}

static CLIENT *through_relay(void)
{
	struct sockaddr_in address;
	int listener = listen_on_test_host(&address);

	if (spawn() == 0)
		copy_both_ways(accept(listener, NULL, NULL), connected_socket(SOCK_STREAM, &service.address));
	close(listener);
	return client_on(connected_socket(SOCK_STREAM, &address));
}

/* Every byte of its calls passes the relay, or none is sent. */
static void check_no_link(CLIENT *client, const char *cause)
{
	size_t before = *relayed;

	if (getenv("RDMARPC_TRANSPORT")) {
		for (int call = 0; call < 2; call++)
			CHECK(CALL_WITHIN(patient, client, 0, xdr_void, NULL, xdr_void, NULL) == RPC_CANTSEND);
		CHECK(strstr(clnt_sperror(client, ""), cause));
	} else {
		for (u_int call = 0; call < 30; call++, usleep(2000))
			check_echo(client, 10000, call);
		CHECK(*relayed - before > 30 * 10000 && !strcmp(rdmarpc_clnt_transport(client), "tcp"));
	}
	CHECK(strstr(rdmarpc_clnt_reason(client), cause) && rdmarpc_counter("upgrades") == 0);
	clnt_destroy(client);
}

static void begin(const char *server_waives, const char *client_waives, dispatch_t dispatch)
{
	fabric = runs_on("rdma") ? "rdma" : "shm";
	relayed = shared_memory(sizeof *relayed);
	setenv("RDMARPC_INDIRECT", server_waives, 1);
	service = start_service(dispatch, svc_run);
	setenv("RDMARPC_INDIRECT", client_waives, 1);
}

/* Settings are read once, so each pair of them has a process. Workers would have had them read. */
static void relay_with(const char *server_waives, const char *client_waives, const char *cause)
{
	pid_t child = spawn();

	if (child == 0) {
		begin(server_waives, client_waives, standard_dispatch);
		if (cause) {
			check_no_link(through_relay(), cause);
		} else {
			CLIENT *client = upgraded(through_relay());

			check_echo(client, LONG, 1);
			CHECK(*relayed < LONG);
			finish_with(client);
		}
		stop_service(service);
		exit(0);
	}
	await_success(child);
}

static void a_relay_is_not_bypassed(void)
{
	begin("", "", standard_dispatch);
	check_no_link(through_relay(), "the client sees other addresses or ports");
	finish_with(link_to(service));
	stop_service(service);
}

static void only_both_ends_together_can_waive_that(void)
{
	relay_with("any", "off", "the client sees other addresses or ports");
	relay_with("off", "any", "the client sees other addresses or ports");
	relay_with("nat", "any", runs_on("rdma") ? NULL : "does not hold the socket's other end");
	relay_with("any", "any", NULL);
}

/* Such sockets have no addresses to compare. */
static void a_relay_of_local_sockets_is_not_bypassed(void)
{
	int served[2][2], near[2];

	relayed = shared_memory(sizeof *relayed);
	share_tally();
	if (!runs_on("shm"))
		unsetenv("RDMARPC_TRANSPORT");
	for (int i = 0; i < 2; i++)
		CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, served[i]) == 0);
	if ((service.pid = spawn()) == 0) {
		for (int i = 0; i < 2; i++)
			CHECK(svc_reg(svc_fd_create(served[i][0], 0, 0), TEST_PROGRAM, TEST_VERSION, standard_dispatch, NULL));
		svc_run();
	}
	CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, near) == 0);
	if (spawn() == 0)
		copy_both_ways(near[0], served[0][1]);
	check_no_link(client_on(near[1]), "does not hold the socket's other end");
	finish_with(upgraded(client_on(served[1][1])));
	stop_service(service);
}

static struct tcp_info info_of(CLIENT *client)
{
	struct tcp_info info;
	int fd;

	CHECK(clnt_control(client, CLGET_FD, (char *)&fd));
	CHECK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof info }) == 0);
	return info;
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static void call_back(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc != CALL_BACK)
		return standard_dispatch(request, xprt);
	CLIENT *back = rdmarpc_svc_callback(xprt, BACK_PROGRAM, 1);

	for (double end = seconds() + 1.7; seconds() < end; usleep(20000))
		ping(back);
	clnt_destroy(back);
	svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
}

/* However slow the machine, no step ends half a second after the stream was last written. */
static void check_in_use(CLIENT *client, double began)
{
	CHECK(info_of(client).tcpi_last_data_sent / 1e3 < 0.52 + (seconds() - began));
}

static CLIENT *called_back;

static void answer_callback(struct svc_req *request, SVCXPRT *xprt)
{
	static double last;

	(void)request;
	check_in_use(called_back, last);
	last = seconds();
	svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
}

static void a_busy_link_shows_on_the_stream_and_an_idle_one_does_not(void)
{
	begin("", "", call_back);
	CLIENT *client = called_back = link_to(service);
	uint64_t sent = info_of(client).tcpi_bytes_sent;
	double start = seconds();

	for (u_int count = 0; seconds() < start + 1.7; usleep(20000)) {
		double began = seconds();

		if (began < start + 0.8 || workers)
			ping(client);
		else
			CHECK(CALL_WITHIN(at_once, client, COUNT, xdr_u_int, &(u_int){ count++ }, xdr_void, NULL) == RPC_TIMEDOUT);
		check_in_use(client, began);
	}
	CHECK(info_of(client).tcpi_bytes_sent - sent <= (runs_under_tls() ? 66 : 44) * (2 * (seconds() - start) + 1));

	ping(client);
	sent = info_of(client).tcpi_bytes_sent;
	usleep(700000);
	CHECK(!strcmp(rdmarpc_clnt_transport(client), fabric) && info_of(client).tcpi_bytes_sent == sent);

	CHECK(rdmarpc_clnt_register(client, BACK_PROGRAM, 1, answer_callback) == 0);
	struct rdmarpc_call *call =
		rdmarpc_submit(client, CALL_BACK, XDRPROC(xdr_void), NULL, XDRPROC(xdr_void), NULL, patient);
	enum clnt_stat status;

	while ((status = rdmarpc_poll(call)) == RPC_INPROGRESS)
		CHECK(rdmarpc_clnt_serve(client, (struct timeval){ 0, 10000 }) >= 0);
	CHECK(status == RPC_SUCCESS);
	finish_with(client);
	stop_service(service);
}

int main(void)
{
	/* There is nothing to go around on TCP, so that run is made in `auto`. */
	if (runs_on("tcp"))
		unsetenv("RDMARPC_TRANSPORT");
	return RUN_CASES(CASE(a_relay_is_not_bypassed), SERIAL_CASE(only_both_ends_together_can_waive_that),
			 SERIAL_CASE(a_relay_of_local_sockets_is_not_bypassed),
			 CASE(a_busy_link_shows_on_the_stream_and_an_idle_one_does_not));
}
