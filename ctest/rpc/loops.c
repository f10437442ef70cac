/* Programs' own event loops, and what programs do with their descriptors. */
#include "../support/cases.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/resource.h>

enum { RELEASE = FIRST_FREE_PROCEDURE, UNREGISTER };

/* A descriptor of the program's own, whose bytes the loop counts in `tally->flag`. */
static int own[2];

static void read_own(void)
{
	CHECK(read(own[0], &(char){ 0 }, 1) == 1);
	tally->flag++;
}

static void poll_once(void)
{
	int count = svc_max_pollfd;
	struct pollfd fds[count + 1];

	memcpy(fds, svc_pollfd, count * sizeof *fds);
	fds[count] = (struct pollfd){ own[0], POLLIN, 0 };
	int ready = poll(fds, count + 1, -1);
	CHECK(ready > 0);
	if (fds[count].revents) {
		read_own();
		ready--;
	}
	svc_getreq_poll(fds, ready);
}

static void poll_loop(void)
{
	for (;;)
		poll_once();
}

static fd_set select_once(void)
{
	fd_set ready = svc_fdset;

	FD_SET(own[0], &ready);
	CHECK(select((svc_maxfd > own[0] ? svc_maxfd : own[0]) + 1, &ready, NULL, NULL, NULL) > 0);
	if (FD_ISSET(own[0], &ready))
		read_own();
	FD_CLR(own[0], &ready);
	return ready;
}

static void select_loop(void)
{
	for (;;) {
		fd_set ready = select_once();
		svc_getreqset(&ready);
	}
}

static void descriptor_loop(void)
{
	for (;;) {
		fd_set ready = select_once();
		for (int fd = 0; fd < FD_SETSIZE; fd++)
			if (FD_ISSET(fd, &ready))
				fd % 2 && fd < 31 ? svc_getreq(1 << fd) : svc_getreq_common(fd);
	}
}

/* The pauses let the server fall asleep, so that a call has to wake it. */
static void serves_with(void (*loop)(void))
{
	CHECK(pipe(own) == 0);
	struct service service = start_service(standard_dispatch, loop);
	CLIENT *first = link_to(service), *second = link_to(service), *udp = udp_client_of(service);

	for (unsigned round = 1; round <= 12; round++) {
		usleep(round * round * 30);
		check_echo(round % 2 ? first : second, round * 1500, round);
		check_echo(udp, round, round);
		CHECK(write(own[1], "x", 1) == 1);
		/* A busy client must not starve the program's descriptor. */
		EVENTUALLY(ping(first), tally->flag == round);
	}
	finish_with(first);
	check_all_sizes(second);
	finish_with(second);
	clnt_destroy(udp);
	stop_service(service);
}

static void by_poll(void)
{
	serves_with(poll_loop);
}

static void by_select(void)
{
	serves_with(select_loop);
}

static void by_descriptor(void)
{
	serves_with(descriptor_loop);
}

static int bits_set(void)
{
	int bits = 0;

	for (int fd = 0; fd < FD_SETSIZE; fd++)
		bits += FD_ISSET(fd, &svc_fdset) != 0;
	return bits;
}

/* Ends, as the servers of `rpcgen -I` do, when only the listener is left. */
static void serve_until_idle(int listener)
{
	SVCXPRT *xprt = offer(listener, standard_dispatch);

	CHECK(bits_set() == 1);
	do
		poll_once();
	while (bits_set() > 1);
	CHECK(FD_ISSET(listener, &svc_fdset) && svc_maxfd == listener);
	for (int slot = 0; slot < svc_max_pollfd; slot++)
		CHECK(svc_pollfd[slot].fd == -1 || svc_pollfd[slot].fd == listener);
	svc_destroy(xprt);
	CHECK(bits_set() == 0);
}

static void idle_server_lists_nothing_extra(void)
{
	CHECK(pipe(own) == 0);
	struct service service = start_own(serve_until_idle);
	CLIENT *client = link_to(service);

	check_all_sizes(client);
	finish_with(client);
	await_success(service.pid);
}

static void close_all_but(int kept)
{
	for (int fd = 0; fd < 64; fd++)
		if (fd != kept)
			close(fd);
}

static void serve_from_zero(int listener)
{
	/* Daemons unregister first. */
	svc_unreg(TEST_PROGRAM, TEST_VERSION);
	CHECK(dup2(listener, 0) == 0);
	close_all_but(0);
	CHECK(offer(0, standard_dispatch)->xp_fd == 0);
	svc_run();
}

static void standard_descriptors_are_sockets(void)
{
	struct service service = start_own(serve_from_zero);
	int fd = -1;

	close_all_but(STDERR_FILENO);
	CLIENT *client = link_to(service);
	CHECK(clnt_control(client, CLGET_FD, &fd) && fd == 0);
	check_all_sizes(client);
	finish_with(client);
	stop_service(service);
}

static void limit_descriptors(rlim_t most)
{
	struct rlimit limit;

	CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
	limit.rlim_cur = most < limit.rlim_max ? most : limit.rlim_max;
	CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static void descriptors_past_1023(void)
{
	limit_descriptors(2048);
	CHECK(pipe(own) == 0);
	for (int fd = 0; fd < FD_SETSIZE;)
		CHECK((fd = dup(own[0])) >= 0);
	for (int own_loop = 0; own_loop < 2; own_loop++) {
		struct service service = start_service(standard_dispatch, own_loop ? poll_loop : svc_run);
		CLIENT *client = link_to(service);

		check_echo(client, LONG, 1);
		finish_with(client);
		stop_service(service);
	}
}

/* The heap that a transport and a handle take, in a new process with that limit. */
static unsigned heap_under(rlim_t limit)
{
	pid_t child = spawn();

	if (child == 0) {
		struct service service;

		limit_descriptors(limit);
		SVCXPRT *xprt = offer(listen_on_test_host(&service.address), standard_dispatch);
		CLIENT *client = connect_to(service);
		tally->flag = mallinfo2().uordblks + mallinfo2().hblkhd;
		clnt_destroy(client);
		svc_destroy(xprt);
		exit(0);
	}
	await_success(child);
	return tally->flag;
}

static void no_table_follows_the_limit(void)
{
	share_tally();
	CHECK(heap_under(64) == heap_under(1000000000));
}

static int option_of(int fd, int option)
{
	int value = -1;

	CHECK(getsockopt(fd, SOL_SOCKET, option, &value, &(socklen_t){ sizeof value }) == 0);
	return value;
}

static void destroying_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	int fd = xprt->xp_fd;

	CHECK(option_of(fd, SO_TYPE) == SOCK_STREAM);
	if (request->rq_proc < RELEASE) {
		standard_dispatch(request, xprt);
		return;
	}
	CHECK(svc_sendreply(xprt, XDRPROC(xdr_void), NULL));
	xprt_unregister(xprt);
	CHECK(!FD_ISSET(fd, &svc_fdset));
	if (request->rq_proc == RELEASE)
		xprt->xp_fd = -1;
	svc_destroy(xprt);
	if (request->rq_proc == RELEASE)
		CHECK(option_of(fd, SO_TYPE) == SOCK_STREAM && close(fd) == 0);
}

static void serve_without_blocking(int listener)
{
	SVCXPRT *xprt = offer(listener, destroying_dispatch);

	CHECK(xprt->xp_fd == listener && fcntl(listener, F_SETFL, O_NONBLOCK) == 0);
	/* A connection that another process has taken. */
	svc_getreq_common(listener);
	xprt->xp_fd = -1;
	svc_destroy(xprt);
	CHECK(bits_set() == 0 && option_of(listener, SO_ACCEPTCONN));
	offer(listener, destroying_dispatch);
	tally->flag = 1;
	svc_run();
}

static void handlers_destroy_their_transport(void)
{
	struct service service = start_own(serve_without_blocking);

	EVENTUALLY(tally->flag);
	for (rpcproc_t procedure = RELEASE; procedure <= UNREGISTER; procedure++) {
		CLIENT *client = link_to(service);

		CHECK_CALL(client, procedure, xdr_void, NULL, xdr_void, NULL);
		if (setup != WORKERS) {
			enum clnt_stat status = CALL_WITHIN(patient, client, 0, xdr_void, NULL, xdr_void, NULL);
			CHECK(status == RPC_CANTRECV || status == RPC_CANTSEND);
		}
		clnt_destroy(client);
	}
	CLIENT *last = link_to(service);
	clnt_destroy(last);
	stop_service(service);
}

static CLIENT *handle_on(int fd, struct service service)
{
	return upgraded(clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0));
}

/* A call of procedure 0 and its reply, with no library on this side. */
static void ping_by_hand(int fd)
{
	uint32_t call[11] = { htonl(0x80000028), 7, CALL, htonl(2), htonl(TEST_PROGRAM), htonl(TEST_VERSION) };
	uint32_t wanted[7] = { htonl(0x80000018), 7, htonl(REPLY) }, reply[7];

	CHECK(write(fd, call, sizeof call) == sizeof call);
	CHECK(recv(fd, reply, sizeof reply, MSG_WAITALL) == sizeof reply);
	CHECK(!memcmp(reply, wanted, sizeof reply));
}

static void socket_outlives_its_handle(void)
{
	UNLESS_UNDER_TLS("the program writes to the socket itself");
	struct service service = start_service(standard_dispatch, svc_run);
	CLIENT *client = link_to(service);
	int fd;

	CHECK(clnt_control(client, CLGET_FD, &fd) && clnt_control(client, CLSET_FD_NCLOSE, NULL));
	for (int round = 0; round < 2; round++) {
		check_echo(client, LONG, round);
		finish_with(client);
		ping_by_hand(fd);
		client = handle_on(fd, service);
	}
	CHECK(clnt_control(client, CLSET_FD_CLOSE, NULL));
	finish_with(client);
	CHECK(fcntl(fd, F_GETFD) == -1);
	stop_service(service);
}

static void two_handles_share_a_socket(void)
{
	struct service service = start_service(standard_dispatch, svc_run);
	CLIENT *owner = link_to(service);
	int fd;

	CHECK(clnt_control(owner, CLGET_FD, &fd));
	CLIENT *guest = handle_on(fd, service);
	for (u_int round = 0; round < 6; round++)
		check_echo(round % 2 ? owner : guest, round * 9000, round);
	finish_with(guest);
	check_echo(owner, LONG, 1);
	finish_with(owner);
	stop_service(service);
}

/* As under inetd's `nowait`: the server ends with its one connection. */
static void serve_one_connection(int listener)
{
	SVCXPRT *xprt = svc_fd_create(accept(listener, NULL, NULL), 0, 0);

	CHECK(xprt && svc_reg(xprt, TEST_PROGRAM, TEST_VERSION, standard_dispatch, NULL));
	while (bits_set() > 0)
		poll_once();
}

static void connection_accepted_by_the_program(void)
{
	CHECK(pipe(own) == 0);
	struct service service = start_own(serve_one_connection);
	CLIENT *client = link_to(service);

	check_echo(client, LONG, 1);
	finish_with(client);
	await_success(service.pid);
}

int main(void)
{
	return RUN_CASES(CASE(by_poll), CASE(by_select), CASE(by_descriptor),
			 CASE(idle_server_lists_nothing_extra), CASE(standard_descriptors_are_sockets),
			 CASE(descriptors_past_1023), CASE(no_table_follows_the_limit),
			 CASE(handlers_destroy_their_transport), CASE(socket_outlives_its_handle),
			 CASE(two_handles_share_a_socket), CASE(connection_accepted_by_the_program));
}
