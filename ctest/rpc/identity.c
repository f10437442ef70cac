/* A server sees the caller that the socket has, whatever carries the call. */
#include "../support/cases.h"

#include <ifaddrs.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/un.h>

enum { WHO_AM_I = FIRST_FREE_PROCEDURE };

#define NOBODY 65534

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct sockaddr_un local;
};

/* What a handler finds. Both ends are this program, so it travels as it is. */
struct caller {
	union address address;
	char netid[8];
	rpcvers_t version;
	int flavour;
	uid_t claimed_uid, local_uid;
};

static bool_t xdr_caller(XDR *xdrs, struct caller *caller)
{
	return xdr_opaque(xdrs, (char *)caller, sizeof *caller);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct netbuf *address = svc_getrpccaller(xprt);
	struct caller caller;

	if (request->rq_proc != WHO_AM_I) {
		standard_dispatch(request, xprt);
		return;
	}
	memset(&caller, 0, sizeof caller);
	memcpy(&caller.address, address->buf, address->len);
	if (caller.address.any.sa_family != AF_LOCAL)
		CHECK(xprt->xp_addrlen == (int)address->len && !memcmp(&xprt->xp_raddr, address->buf, address->len));
	strncpy(caller.netid, xprt->xp_netid, sizeof caller.netid - 1);
	caller.version = request->rq_vers;
	caller.flavour = request->rq_cred.oa_flavor;
	if (caller.flavour == AUTH_SYS)
		caller.claimed_uid = ((struct authunix_parms *)request->rq_clntcred)->aup_uid;
	if (__rpc_get_local_uid(xprt, &caller.local_uid) != 0)
		caller.local_uid = -1;
	svc_sendreply(xprt, XDRPROC(xdr_caller), &caller);
}

static struct caller who_am_i(CLIENT *client)
{
	struct caller caller;

	CHECK_CALL(client, WHO_AM_I, xdr_void, NULL, xdr_caller, &caller);
	return caller;
}

static union address name_of(CLIENT *client)
{
	union address address = { 0 };
	int fd;

	CHECK(clnt_control(client, CLGET_FD, &fd));
	CHECK(getsockname(fd, &address.any, &(socklen_t){ sizeof address }) == 0);
	return address;
}

static void become_nobody(void)
{
	CHECK(setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
}

static void check_port(struct service service, int reserved)
{
	CLIENT *client = link_to(service), *udp = udp_client_of(service);
	struct caller caller = who_am_i(client);
	union address own = name_of(client);

	CHECK(!memcmp(&caller.address, &own, sizeof own.v4) && !strcmp(caller.netid, "tcp"));
	CHECK((ntohs(own.v4.sin_port) < IPPORT_RESERVED) == reserved && caller.local_uid == (uid_t)-1);
	caller = who_am_i(udp);
	CHECK(caller.address.v4.sin_port == name_of(udp).v4.sin_port && !strcmp(caller.netid, "udp"));
	CHECK((ntohs(caller.address.v4.sin_port) < IPPORT_RESERVED) == reserved);
	clnt_destroy(udp);
	finish_with(client);
}

static void only_root_calls_from_a_reserved_port(void)
{
	struct service service = start_service(dispatch, svc_run);
	pid_t child = spawn();

	if (child == 0) {
		become_nobody();
		check_port(service, 0);
		exit(0);
	}
	check_port(service, 1);
	await_success(child);
	stop_service(service);
}

/* Binds `address`, fills in its port, and serves two versions there. */
static struct service serve_at(union address *address, socklen_t len)
{
	int listener = socket(address->any.sa_family, SOCK_STREAM, 0);

	if (address->any.sa_family == AF_INET6)
		CHECK(setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int)) == 0);
	CHECK(bind(listener, &address->any, len) == 0 && listen(listener, 8) == 0);
	CHECK(getsockname(listener, &address->any, &len) == 0);
	share_tally();
	struct service service = { .pid = spawn() };
	if (service.pid == 0) {
		CHECK(svc_reg(offer(listener, dispatch), TEST_PROGRAM, TEST_VERSION + 1, dispatch, NULL));
		svc_run();
	}
	close(listener);
	return service;
}

static CLIENT *client_at(union address *address, socklen_t len)
{
	int fd = socket(address->any.sa_family, SOCK_STREAM, 0);
	CLIENT *client = clnt_vc_create(fd, &(struct netbuf){ len, len, address }, TEST_PROGRAM, TEST_VERSION, 0, 0);

	CHECK(client && clnt_control(client, CLSET_FD_CLOSE, NULL));
	return client;
}

/* Loopback, or for RDMA an address of the device. */
static struct sockaddr_in6 ipv6_test_host(void)
{
	struct sockaddr_in6 found = { .sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	struct ifaddrs *all;

	CHECK(getifaddrs(&all) == 0);
	for (struct ifaddrs *each = all; each && runs_on("rdma"); each = each->ifa_next) {
		struct sockaddr_in6 *address = (struct sockaddr_in6 *)each->ifa_addr;

		if (address && address->sin6_family == AF_INET6 && !IN6_IS_ADDR_LOOPBACK(&address->sin6_addr))
			found = *address;
	}
	freeifaddrs(all);
	return found;
}

static void dual_stack_listener(void)
{
	union address any = { .v6.sin6_family = AF_INET6 }, v6 = { .v6 = ipv6_test_host() };
	union address v4 = { .v4.sin_family = AF_INET };
	struct service service = serve_at(&any, sizeof any.v6);

	v4.v4.sin_port = v6.v6.sin6_port = any.v6.sin6_port;
	CHECK(inet_aton(getenv("TEST_HOST"), &v4.v4.sin_addr));
	CLIENT *client = upgraded(client_at(&v4, sizeof v4.v4));
	struct caller caller = who_am_i(client);
	union address own = name_of(client);
	CHECK(!strcmp(caller.netid, "tcp6") && IN6_IS_ADDR_V4MAPPED(&caller.address.v6.sin6_addr));
	CHECK(caller.address.v6.sin6_addr.s6_addr32[3] == own.v4.sin_addr.s_addr);
	CHECK(caller.address.v6.sin6_port == own.v4.sin_port);
	check_echo(client, LONG, 4);
	finish_with(client);

	client = client_at(&v6, sizeof v6.v6);
	/* A guest's link-local address is in no certificate. */
	struct rdmarpc_tls tls = { RDMARPC_TLS_REQUIRE, getenv("RDMARPC_TLS_CERT"), getenv("RDMARPC_TLS_KEY"),
				   getenv("RDMARPC_TLS_CA"), "localhost" };
	CHECK(!runs_under_tls() || rdmarpc_clnt_set_tls(client, &tls) == 0);
	caller = who_am_i(upgraded(client));
	own = name_of(client);
	CHECK(!strcmp(caller.netid, "tcp6") && !memcmp(&caller.address, &own, sizeof own.v6));
	check_echo(client, LONG, 6);
	finish_with(client);
	stop_service(service);
}

static void call_locally(union address *address)
{
	CLIENT *client = client_at(address, sizeof address->local);

	if (runs_on("rdma")) {
		CHECK(CALL_WITHIN(patient, client, 0, xdr_void, NULL, xdr_void, NULL) == RPC_CANTSEND);
		CHECK(strstr(clnt_sperror(client, ""), "a local socket has no RDMA address"));
		clnt_destroy(client);
		return;
	}
	struct caller caller = who_am_i(upgraded(client));
	CHECK(caller.local_uid == getuid() && caller.address.any.sa_family == AF_LOCAL);
	check_all_sizes(client);
	finish_with(client);
}

static void local_socket_shows_the_user(void)
{
	union address address = { .local.sun_family = AF_LOCAL };

	sprintf(address.local.sun_path, "/run/identity-%d", getpid());
	umask(0);
	struct service service = serve_at(&address, sizeof address.local);
	pid_t child = spawn();
	if (child == 0) {
		become_nobody();
		call_locally(&address);
		exit(0);
	}
	call_locally(&address);
	await_success(child);
	stop_service(service);
}

static void live_handle_changes_credential_and_version(void)
{
	union address address = { .v4.sin_family = AF_INET };

	CHECK(inet_aton(getenv("TEST_HOST"), &address.v4.sin_addr));
	struct service service = serve_at(&address, sizeof address.v4);
	CLIENT *client = upgraded(client_at(&address, sizeof address.v4));
	CHECK(who_am_i(client).flavour == AUTH_NONE);
	for (uid_t uid = 1000; uid < 1002; uid++) {
		auth_destroy(client->cl_auth);
		client->cl_auth = authunix_create("host", uid, 100, 0, NULL);
		CHECK(who_am_i(client).claimed_uid == uid);
		check_echo(client, LONG, uid);
	}
	CHECK(clnt_control(client, CLSET_VERS, &(rpcvers_t){ TEST_VERSION + 2 }));
	CHECK(CALL_WITHIN(patient, client, 0, xdr_void, NULL, xdr_void, NULL) == RPC_PROGVERSMISMATCH);
	CHECK(clnt_control(client, CLSET_VERS, &(rpcvers_t){ TEST_VERSION + 1 }));
	CHECK(who_am_i(client).version == TEST_VERSION + 1);
	auth_destroy(client->cl_auth);
	client->cl_auth = authnone_create();
	finish_with(client);
	stop_service(service);
}

static _Atomic char port_is_taken[IPPORT_RESERVED];

static void *bind_reserved_ports(void *unused)
{
	for (int i = 0; i < 20; i++) {
		struct sockaddr_in address = { .sin_family = AF_INET };

		CHECK(bindresvport(socket(AF_INET, SOCK_STREAM, 0), &address) == 0);
		in_port_t port = ntohs(address.sin_port);
		CHECK(port > 0 && port < IPPORT_RESERVED && !port_is_taken[port]++);
	}
	return unused;
}

static void threads_bind_reserved_ports_at_once(void)
{
	pthread_t threads[8];

	for (int i = 0; i < 8; i++)
		CHECK(pthread_create(&threads[i], NULL, bind_reserved_ports, NULL) == 0);
	for (int i = 0; i < 8; i++)
		CHECK(pthread_join(threads[i], NULL) == 0);
}

int main(void)
{
	return RUN_CASES(CASE(only_root_calls_from_a_reserved_port), CASE(dual_stack_listener),
			 CASE(local_socket_shows_the_user), CASE(live_handle_changes_credential_and_version),
			 CASE(threads_bind_reserved_ports_at_once));
}
