/* TLS for one handle or listener: who is let in, what a handler learns, and what forks and restarts do to it.
 * time-limit: 120 */
#include "../support/callers.h"
#include "../support/cut.h"
#include "../support/usage.h"

#include <fcntl.h>
#include <limits.h>

enum { WHO = FIRST_FREE_PROCEDURE, WHO_LATER, ECHO_FROM_CHILD, EXECUTE_ANEW };

#define CIPHER "TLS_AES_128_GCM_SHA256"

static char *program;
static struct rdmarpc_tls servers_tls;

static const char *file_of(const char *name, const char *ending)
{
	static char paths[32][PATH_MAX];
	static unsigned next;
	char *path = paths[next++ % 32];

	if (!name)
		return NULL;
	snprintf(path, PATH_MAX, "%s/%s.%s", getenv("TEST_CERTIFICATES"), name, ending);
	return path;
}

static struct rdmarpc_tls tls_of(int mode, const char *own, const char *authority)
{
	return (struct rdmarpc_tls){ mode, file_of(own, "pem"), file_of(own, "key"), file_of(authority, "pem"), NULL };
}

static void tell_who(SVCXPRT *xprt)
{
	char text[200], *answer = text;
	size_t size = 1;
	const unsigned char *certificate = rdmarpc_svc_certificate(xprt, &size);

	CHECK(certificate ? size == 4u + (certificate[2] << 8 | certificate[3]) : size == 0);
	CHECK(!certificate == !rdmarpc_svc_identity(xprt));
	snprintf(text, sizeof text, "%s %s", rdmarpc_svc_cipher(xprt) ?: "plain", rdmarpc_svc_identity(xprt) ?: "nobody");
	svc_sendreply(xprt, XDRPROC(xdr_wrapstring), &answer);
}

static void *tell_later(void *xprt)
{
	usleep(5000);
	tell_who(xprt);
	rdmarpc_svc_release(xprt);
	return NULL;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct blob blob = { 0 };
	pthread_t thread;
	char fd[16];

	switch (request->rq_proc) {
	case WHO:
		return tell_who(xprt);
	case WHO_LATER:
		CHECK(pthread_create(&thread, NULL, tell_later, rdmarpc_svc_defer(xprt)) == 0);
		pthread_detach(thread);
		return;
	case ECHO_FROM_CHILD:
		signal(SIGCHLD, SIG_IGN);
		CHECK(svc_getargs(xprt, XDRPROC(xdr_blob), &blob));
		if (fork() == 0) {
			svc_sendreply(xprt, XDRPROC(xdr_blob), &blob);
			/* Valgrind would take what the parent's other threads hold for leaks. */
			execl("/bin/true", "true", NULL);
		}
		svc_freeargs(xprt, XDRPROC(xdr_blob), &blob);
		return;
	case EXECUTE_ANEW:
		sprintf(fd, "%d", xprt->xp_fd);
		CHECK(fcntl(xprt->xp_fd, F_SETFD, 0) == 0 && execl(program, program, fd, NULL) == 0);
		return;
	default:
		standard_dispatch(request, xprt);
	}
}

static void serve(int listener)
{
	CHECK(rdmarpc_svc_set_tls(offer(listener, dispatch), &servers_tls) == 0);
	tally->flag = 1;
	svc_run();
}

static struct service start(int mode, const char *own, const char *authority)
{
	servers_tls = tls_of(mode, own, authority);
	struct service service = start_own(serve);

	EVENTUALLY(tally->flag);
	return service;
}

static struct service start_usual(void)
{
	return start(RDMARPC_TLS_REQUIRE, "server", "ca");
}

static CLIENT *dial(struct service service, int mode, const char *own)
{
	CLIENT *client = connect_to(service);
	struct rdmarpc_tls tls = tls_of(mode, own, "ca");

	CHECK(rdmarpc_clnt_set_tls(client, &tls) == 0);
	return client;
}

static CLIENT *as_alice(struct service service)
{
	return upgraded(dial(service, RDMARPC_TLS_REQUIRE, "alice"));
}

static void check_who(CLIENT *client, const char *expected)
{
	for (rpcproc_t procedure = WHO; procedure <= WHO_LATER; procedure++) {
		char *who = NULL;

		CHECK_CALL(client, procedure, xdr_void, NULL, xdr_wrapstring, &who);
		CHECK(!strcmp(who, expected));
		free(who);
	}
}

/* Twice, since a first failure must not open a way round. Destroys the handle. */
static void check_refused(CLIENT *client, const char *cause)
{
	unsigned runs = tally->runs;

	for (int i = 0; i < 2; i++) {
		CHECK(CALL_WITHIN(GENEROUS, client, NAP, xdr_u_int, &(u_int){ 0 }, xdr_u_int, &(u_int){ 0 }) != RPC_SUCCESS);
		fprintf(stderr, "%s\n", clnt_sperror(client, cause));
		CHECK(i > 0 || strstr(clnt_sperror(client, ""), cause));
	}
	CHECK(tally->runs == runs);
	clnt_destroy(client);
}

static void a_handler_learns_the_verified_identity(void)
{
	struct service service = start_usual();
	CLIENT *client = as_alice(service);

	CHECK(!strcmp(rdmarpc_clnt_cipher(client), CIPHER));
	check_who(client, CIPHER " CN=alice");
	check_all_sizes(client);
	finish_with(client);
	check_refused(dial(service, RDMARPC_TLS_ALLOW, NULL), "requires a certificate");
	check_refused(dial(service, RDMARPC_TLS_ALLOW, "expired"), "expired");
	check_refused(dial(service, RDMARPC_TLS_ALLOW, "other/server"), "issuer");
	stop_service(service);
}

static void without_an_authority_no_client_has_an_identity(void)
{
	struct service service = start(RDMARPC_TLS_ALLOW, "server", NULL);
	CLIENT *secure = as_alice(service), *plain = link_to(service);

	check_who(secure, CIPHER " nobody");
	check_who(plain, "plain nobody");
	CHECK(!rdmarpc_clnt_cipher(plain));
	finish_with(secure);
	finish_with(plain);
	stop_service(service);
}

static void a_server_that_requires_tls_runs_no_plain_call(void)
{
	struct service service = start_usual();

	check_refused(connect_to(service), "too weak");
	stop_service(service);
}

static struct sockaddr_in *side_doors;

/* Three more transports for another program: plain, with TLS but no authority, and UDP. */
static void serve_with_side_doors(int listener)
{
	struct rdmarpc_tls lax = tls_of(RDMARPC_TLS_REQUIRE, "server", NULL);
	int udp = socket(AF_INET, SOCK_DGRAM, 0);
	SVCXPRT *doors[3];

	for (int i = 0; i < 2; i++)
		doors[i] = svc_vc_create(listen_on_test_host(&side_doors[i]), 0, 0);
	side_doors[2] = side_doors[0];
	side_doors[2].sin_port = 0;
	CHECK(bind(udp, (struct sockaddr *)&side_doors[2], sizeof *side_doors) == 0 && (doors[2] = svc_dg_create(udp, 0, 0)));
	CHECK(getsockname(udp, (struct sockaddr *)&side_doors[2], &(socklen_t){ sizeof *side_doors }) == 0);
	CHECK(svc_reg(doors[0], TEST_PROGRAM + 1, TEST_VERSION, dispatch, NULL) && rdmarpc_svc_set_tls(doors[1], &lax) == 0);
	serve(listener);
}

static void a_service_keeps_its_requirement_on_every_transport(void)
{
	side_doors = shared_memory(3 * sizeof *side_doors);
	servers_tls = tls_of(RDMARPC_TLS_REQUIRE, "server", "ca");
	struct service service = start_own(serve_with_side_doors);

	EVENTUALLY(tally->flag);
	finish_with(as_alice(service));
	check_refused(connect_to((struct service){ 0, side_doors[0] }), "too weak");
	check_refused(dial((struct service){ 0, side_doors[1] }, RDMARPC_TLS_REQUIRE, NULL), "too weak");
	check_refused(udp_client_of((struct service){ 0, side_doors[2] }), "too weak");
	CLIENT *other = connect_to((struct service){ 0, side_doors[0] });

	CHECK(clnt_control(other, CLSET_PROG, &(rpcprog_t){ TEST_PROGRAM + 1 }));
	check_who(other, "plain nobody");
	clnt_destroy(other);
	stop_service(service);
}

static void babble(int listener)
{
	static uint32_t empty_records[4096];
	int fd = accept(listener, NULL, NULL);

	for (int i = 0; i < 4096; i++)
		empty_records[i] = htonl(1u << 31);
	for (time_t end = time(NULL) + 50; time(NULL) < end;)
		send(fd, empty_records, sizeof empty_records, MSG_NOSIGNAL);
}

/* The server would end first if the call waited for it. */
static void stray_records_do_not_hold_a_probe_past_its_timeout(void)
{
	struct service service = start_own(babble);
	CLIENT *client = dial(service, RDMARPC_TLS_REQUIRE, NULL);

	CHECK(CALL_WITHIN(BRIEFLY, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
	CHECK(waitpid(service.pid, NULL, WNOHANG) == 0 && kill(service.pid, SIGKILL) == 0);
	clnt_destroy(client);
}

static void a_client_that_requires_tls_sends_no_plain_call(void)
{
	struct service service = start(RDMARPC_TLS_OFF, NULL, NULL);
	CLIENT *client = upgraded(dial(service, RDMARPC_TLS_ALLOW, "alice"));

	check_who(client, "plain nobody");
	check_all_sizes(client);
	finish_with(client);
	check_refused(dial(service, RDMARPC_TLS_REQUIRE, "alice"), "does not offer");
	stop_service(service);
}

static void a_bad_certificate_is_no_reason_to_go_on_in_the_clear(void)
{
	static const char *const faults[][2] = {
		{ "expired", "expired" }, { "other/server", "issuer" }, { "elsewhere.example", "not valid for name" }
	};

	for (int i = 0; i < 3; i++) {
		struct service service = start(RDMARPC_TLS_ALLOW, faults[i][0], NULL);
		CLIENT *reconnecting = dial(service, RDMARPC_TLS_ALLOW, NULL);

		check_refused(dial(service, RDMARPC_TLS_ALLOW, NULL), faults[i][1]);
		CHECK(clnt_control(reconnecting, RDMARPC_CLSET_RECONNECT, &(int){ 1 }));
		check_refused(reconnecting, faults[i][1]);
		if (i == 2) {
			CLIENT *client = connect_to(service);
			struct rdmarpc_tls tls = tls_of(RDMARPC_TLS_REQUIRE, NULL, "ca");

			tls.name = "Elsewhere.Example.";
			CHECK(rdmarpc_clnt_set_tls(client, &tls) == 0);
			finish_with(upgraded(client));
		}
		stop_service(service);
	}
}

static void tls_is_set_only_where_it_can_be_kept(void)
{
	struct service service = start_service(standard_dispatch, svc_run);
	CLIENT *client = connect_to(service), *udp = udp_client_of(service);
	struct rdmarpc_tls good = tls_of(RDMARPC_TLS_REQUIRE, "alice", "ca"), wrong_key = good, no_mode = good;

	wrong_key.key = file_of("server", "key");
	no_mode.mode = 7;
	CHECK(rdmarpc_clnt_set_tls(client, &wrong_key) == -1 && errno == EACCES);
	CHECK(rdmarpc_clnt_set_tls(client, &no_mode) == -1 && errno == EINVAL);
	CHECK(rdmarpc_clnt_set_tls(udp, &good) == -1 && errno == ENOTSUP);
	ping(client);
	CHECK(rdmarpc_clnt_set_tls(client, &good) == -1 && errno == EISCONN);
	clnt_destroy(client);
	clnt_destroy(udp);
	stop_service(service);
}

static void children_of_a_handler_reply_beside_their_parent(void)
{
	struct service service = start_usual();
	CLIENT *client = as_alice(service);

	FOR_EACH_SIZE(len) {
		struct echo *echoes[4];

		for (int i = 0; i < 4; i++)
			echoes[i] = submit_echo(client, i % 2 ? ECHO : ECHO_FROM_CHILD, len / 4);
		for (int i = 0; i < 4; i++)
			finish_echo(echoes[i]);
	}
	finish_with(client);
	stop_service(service);
}

/* Had they shared a session, the server would have found a record out of order. */
static void children_of_a_client_call_beside_their_parent(void)
{
	struct service service = start_usual();
	CLIENT *client = as_alice(service);
	pid_t children[2] = { spawn() };

	if (children[0])
		children[1] = _Fork();
	for (int i = 0; i < 10; i++)
		check_echo(client, i % 2 ? SHORT : LONG, getpid());
	check_who(client, CIPHER " CN=alice");
	finish_with(upgraded(client));
	if (!children[1])
		_exit(0);
	await_success(children[0]);
	await_success(children[1]);
	stop_service(service);
}

static int count_reconnections(CLIENT *client, int event, void *count)
{
	(void)client;
	*(_Atomic int *)count += event == RDMARPC_RECONNECTED;
	return 0;
}

static void a_child_is_told_of_its_new_connection(void)
{
	static _Atomic int count;
	struct service service = start_usual();
	CLIENT *client = as_alice(service);

	CHECK(rdmarpc_clnt_notify(client, count_reconnections, &count) == 0);
	pid_t child = spawn();

	check_who(client, CIPHER " CN=alice");
	CHECK(count == (child == 0));
	if (child == 0) {
		clnt_destroy(client);
		exit(0);
	}
	await_success(child);
	check_who(client, CIPHER " CN=alice");
	CHECK(count == 0);
	finish_with(client);
	stop_service(service);
}

/* As when a program becomes a daemon. On a link, they have left before the fork. */
static void a_child_that_reconnects_sends_its_parents_batch(void)
{
	struct service service = start_usual();

	for (int is_told = 0; is_told < 2; is_told++) {
		static _Atomic int count;
		CLIENT *client = as_alice(service);
		unsigned runs = tally->runs;

		CHECK(clnt_control(client, RDMARPC_CLSET_RECONNECT, &(int){ 1 }));
		CHECK(!is_told || rdmarpc_clnt_notify(client, count_reconnections, &count) == 0);
		for (int i = 0; i < 3; i++)
			CHECK(clnt_call(client, NAP, XDRPROC(xdr_u_int), &(u_int){ 0 }, NULL, NULL, at_once) == RPC_SUCCESS);
		pid_t child = spawn();

		if (child == 0) {
			check_who(client, CIPHER " CN=alice");
			EVENTUALLY(tally->runs == runs + 3);
			clnt_destroy(client);
			exit(0);
		}
		await_success(child);
		CHECK(tally->runs == runs + 3);
		finish_with(client);
		EVENTUALLY(tally->runs == runs + (runs_on("tcp") ? 6 : 3));
	}
	stop_service(service);
}

static void a_name_for_the_certificate_outlasts_a_redirection(void)
{
	struct service standby = start(RDMARPC_TLS_REQUIRE, "elsewhere.example", NULL);

	tally->flag = 0;
	struct service first = start(RDMARPC_TLS_REQUIRE, "elsewhere.example", NULL);
	CLIENT *client = connect_to(first);
	struct rdmarpc_tls tls = tls_of(RDMARPC_TLS_REQUIRE, NULL, "ca");

	tls.name = "elsewhere.example";
	CHECK(rdmarpc_clnt_set_tls(client, &tls) == 0 && clnt_control(client, RDMARPC_CLSET_RECONNECT, &(int){ 1 }));
	CHECK(rdmarpc_clnt_redirect(upgraded(client), getenv("TEST_HOST"), ntohs(standby.address.sin_port)) == 0);
	stop_service(first);
	EVENTUALLY(CALL_WITHIN(GENEROUS, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) == RPC_SUCCESS);
	clnt_destroy(client);
	stop_service(standby);
}

static void a_closed_connection_keeps_no_descriptor_for_its_children(void)
{
	struct service service = start_usual();
	CLIENT *control = as_alice(service);
	int before = open_descriptors(service.pid);

	for (int i = 0; i < 12; i++) {
		CLIENT *client = dial(service, RDMARPC_TLS_REQUIRE, "alice");

		check_echo_by(client, ECHO_FROM_CHILD, SHORT);
		clnt_destroy(client);
	}
	/* Another worker may have started meanwhile. */
	EVENTUALLY(open_descriptors(service.pid) < before + 12);
	finish_with(control);
	stop_service(service);
}

static void a_socket_takes_its_session_to_a_new_handle(void)
{
	struct service service = start_usual();
	CLIENT *client = as_alice(service);
	int fd;

	for (int i = 0; i < 3; i++) {
		CHECK(clnt_control(client, CLGET_FD, &fd) && clnt_control(client, CLSET_FD_NCLOSE, NULL));
		clnt_destroy(client);
		client = upgraded(clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, 0, 0));
		check_who(client, CIPHER " CN=alice");
		check_echo(client, LONG, i);
	}
	clnt_destroy(client);
	stop_service(service);
}

static void a_server_that_executes_itself_anew_ends_its_connections(void)
{
	struct service service = start_usual();
	CLIENT *client = as_alice(service);

	CHECK(CALL_WITHIN(((struct timeval){ 1, 0 }), client, EXECUTE_ANEW, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
	enum clnt_stat status = CALL_WITHIN(GENEROUS, client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	CHECK(status == RPC_CANTRECV || status == RPC_CANTSEND);
	clnt_destroy(client);
	CHECK(kill(service.pid, SIGKILL) == 0);
}

static void calls_of_a_failed_link_finish_inside_tls(void)
{
	struct service service = start_usual();
	CLIENT *client = as_alice(service);
	struct echo *echoes[6];

	for (int i = 0; i < 6; i++)
		echoes[i] = submit_echo(client, ECHO, i % 2 ? SHORT : LONG);
	if (!runs_on("tcp"))
		cut_link(rdmarpc_clnt_transport(client));
	for (int i = 0; i < 6; i++)
		finish_echo(echoes[i]);
	CHECK(tally->runs == 6);
	check_who(upgraded(client), CIPHER " CN=alice");
	clnt_destroy(client);
	stop_service(service);
}

/* The second server has no TLS. */
static void a_new_connection_has_tls_too(void)
{
	struct service service;
	int listener = listen_on_test_host(&service.address);
	CLIENT *client = NULL;

	share_tally();
	for (int round = 0; round < 3; round++) {
		servers_tls = round < 2 ? tls_of(RDMARPC_TLS_ALLOW, "server", "ca") : tls_of(RDMARPC_TLS_OFF, NULL, NULL);
		if ((service.pid = spawn()) == 0) {
			for (int fd = 3; fd < 64; fd++)
				if (fd != listener)
					close(fd);
			serve(listener);
		}
		client = client ?: as_alice(service);
		CHECK(clnt_control(client, RDMARPC_CLSET_RECONNECT, &(int){ 1 }));
		if (round < 2)
			check_who(upgraded(client), CIPHER " CN=alice");
		else
			CHECK(CALL_WITHIN(((struct timeval){ 1, 0 }), client, NAP, xdr_u_int, &(u_int){ 0 }, xdr_void, NULL) && !tally->runs);
		CHECK(kill(service.pid, SIGKILL) == 0 && waitpid(service.pid, NULL, 0) == service.pid);
	}
	clnt_destroy(client);
}

int main(int count, char **arguments)
{
	program = arguments[0];
	if (count == 2) {
		share_tally();
		CHECK(svc_reg(svc_fd_create(atoi(arguments[1]), 0, 0), TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
		svc_run();
		return 0;
	}
	return RUN_CASES(CASE(a_handler_learns_the_verified_identity), CASE(without_an_authority_no_client_has_an_identity),
			 CASE(a_server_that_requires_tls_runs_no_plain_call), CASE(a_client_that_requires_tls_sends_no_plain_call),
			 LONG_CASE(a_bad_certificate_is_no_reason_to_go_on_in_the_clear), LONG_CASE(tls_is_set_only_where_it_can_be_kept),
			 LONG_CASE(children_of_a_handler_reply_beside_their_parent), CASE(children_of_a_client_call_beside_their_parent),
			 CASE(a_socket_takes_its_session_to_a_new_handle), LONG_CASE(a_server_that_executes_itself_anew_ends_its_connections),
			 LONG_CASE(a_service_keeps_its_requirement_on_every_transport),
			 LONG_CASE(stray_records_do_not_hold_a_probe_past_its_timeout),
			 CASE(a_child_is_told_of_its_new_connection), LONG_CASE(a_name_for_the_certificate_outlasts_a_redirection),
			 LONG_CASE(a_closed_connection_keeps_no_descriptor_for_its_children),
			 LONG_CASE(a_child_that_reconnects_sends_its_parents_batch),
			 CASE(calls_of_a_failed_link_finish_inside_tls), LONG_CASE(a_new_connection_has_tls_too));
}
