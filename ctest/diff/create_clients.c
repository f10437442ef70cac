/* Every way to make a client handle, and how each fails. */
#include "binding.h"
#include <netinet/tcp.h>

CLIENT *__libc_clntudp_bufcreate(struct sockaddr_in *, u_long, u_long, struct timeval, int *, u_int, u_int, int);

enum { DEAD = UNREGISTERED + 1 };
static struct sockaddr_un path = { AF_UNIX, "/run/doubler.sock" };

static void setup(void)
{
	struct netconfig *local = getnetconfigent("local");

	CHECK(svc_create(doubler, DOUBLER, 2, "visible") == 4);
	CHECK(svc_create(doubler, DOUBLER, 3, "visible") == 4);
	CHECK(svc_reg(svcunix_create(RPC_ANYSOCK, 0, 0, path.sun_path), DOUBLER, 2, doubler, local));
}

static void show(const char *how, CLIENT *client)
{
	struct timeval retry = { -1, 0 };
	rpcprog_t program;
	rpcvers_t version;
	int fd;

	printf("%s: ", how);
	if (!client) {
		show_create_error();
		return;
	}
	CHECK(clnt_control(client, CLGET_FD, &fd) && clnt_control(client, CLGET_VERS, &version));
	CHECK(clnt_control(client, CLGET_PROG, &program));
	clnt_control(client, CLGET_RETRY_TIMEOUT, &retry);
	printf("%s %s %x.%u, retry %ld, %s, nodelay %d, cloexec %d, ", text(client->cl_netid), text(client->cl_tp),
	       program, version, retry.tv_sec, port_kind(port_of(fd)),
	       socket_option(fd, IPPROTO_TCP, TCP_NODELAY), fcntl(fd, F_GETFD));
	printf("doubles %d, ", doubles(client));
	clnt_destroy(client);
	printf("%s\n", close(fd) == 0 ? "left open" : "closed");
	memset(&rpc_createerr, 0, sizeof rpc_createerr);
}
#define TRY(call) show(#call, call)

static void generic(void)
{
	const char *nettypes[] = { NULL, "tcp", "udp", "circuit_v", "Datagram_N", "tcp6", "nonesuch" };
	const char *hosts[] = { "127.0.0.1", "::1", "no such host" };
	struct timeval timeout = { 7, 0 };

	EACH(host, hosts)
		EACH(nettype, nettypes) {
			printf("%s ", *host);
			show(text(*nettype), clnt_create(*host, DOUBLER, 2, *nettype));
		}
	TRY(clnt_create("localhost", DOUBLER, 9, "tcp"));
	TRY(clnt_create("127.0.0.1", UNREGISTERED, 1, "tcp"));
	TRY(clnt_create("127.0.0.1", UNREGISTERED, 1, "udp"));
	TRY(clnt_create("::1", UNREGISTERED, 1, "netpath"));
	TRY(clnt_create("127.0.0.1", DEAD, 1, "tcp"));
	TRY(clnt_create("192.0.2.1", DOUBLER, 2, "tcp"));
	TRY(clnt_create("192.0.2.1", DOUBLER, 2, "udp"));
	TRY(clnt_create_timed("localhost", DOUBLER, 2, "udp", &timeout));
	TRY(clnt_create_timed("localhost", DOUBLER, 2, "tcp", NULL));
	setenv("NETPATH", "local", 1);
	TRY(clnt_create("localhost", DOUBLER, 2, NULL));
	setenv("NETPATH", "nonesuch", 1);
	TRY(clnt_create("localhost", DOUBLER, 2, NULL));
	unsetenv("NETPATH");
}

static void versions(void)
{
	rpcvers_t ranges[][2] = { { 1, 9 }, { 2, 2 }, { 1, 2 }, { 4, 9 }, { 1, 1 } }, chosen;
	struct timeval timeout = { 7, 0 };

	EACH(range, ranges) {
		chosen = 0;
		TRY(clnt_create_vers("localhost", DOUBLER, &chosen, (*range)[0], (*range)[1], "tcp"));
		printf("%u-%u: %u\n", (*range)[0], (*range)[1], chosen);
	}
	TRY(clnt_create_vers_timed("localhost", DOUBLER, &chosen, 1, 9, "udp", &timeout));
	TRY(clnt_create_vers("localhost", UNREGISTERED, &chosen, 1, 9, "udp"));
}

static void one_transport(const char *netid, const char *host)
{
	struct netconfig *entry = getnetconfigent(netid), *other = getnetconfigent(strchr(netid, '6') ? "tcp" : "tcp6");
	struct sockaddr_storage storage = { 0 };
	struct netbuf address = { sizeof storage, 0, &storage };
	struct timeval timeout = { 7, 0 };
	int fd;

	printf("%s\n", netid);
	TRY(clnt_tp_create(host, DOUBLER, 2, entry));
	TRY(clnt_tp_create_timed(host, DOUBLER, 2, entry, &timeout));
	TRY(clnt_tp_create(host, UNREGISTERED, 2, entry));
	CHECK(rpcb_getaddr(DOUBLER, 2, entry, &address, host));
	TRY(clnt_tli_create(RPC_ANYFD, entry, &address, DOUBLER, 2, 0, 0));
	TRY(clnt_tli_create(__rpc_nconf2fd(entry), entry, &address, DOUBLER, 2, 0, 0));
	TRY(clnt_tli_create(__rpc_nconf2fd(entry), NULL, &address, DOUBLER, 2, 0, 0));
	fd = __rpc_nconf2fd(entry);
	CHECK(connect(fd, address.buf, address.len) == 0);
	TRY(clnt_tli_create(fd, NULL, &address, DOUBLER, 2, 0, 0));
	TRY(clnt_tli_create(RPC_ANYFD, other, &address, DOUBLER, 2, 0, 0));
	TRY(clnt_tli_create(RPC_ANYFD, NULL, &address, DOUBLER, 2, 0, 0));
	TRY(clnt_tli_create(999, entry, &address, DOUBLER, 2, 0, 0));
	freenetconfigent(entry), freenetconfigent(other);
}

static void old(void)
{
	struct sockaddr_in tcp = loopback(0), udp = loopback(0), unknown = loopback(0), closed = loopback(9);
	struct sockaddr_un missing = { AF_UNIX, "/run/missing.sock" };
	struct timeval wait = { 3, 0 };
	int fd;

#define TRY_OLD(given, call) (fd = (given), TRY(call), printf("  socket %s\n", fd < 0 ? "unset" : "set"))
	TRY_OLD(RPC_ANYSOCK, clnttcp_create(&tcp, DOUBLER, 2, &fd, 0, 0));
	TRY_OLD(RPC_ANYSOCK, clntudp_create(&udp, DOUBLER, 2, wait, &fd));
	CHECK(tcp.sin_port && udp.sin_port);
	TRY_OLD(socket(AF_INET, SOCK_STREAM, 0), clnttcp_create(&tcp, DOUBLER, 2, &fd, 100, 100));
	TRY_OLD(socket(AF_INET, SOCK_DGRAM, 0), clntudp_bufcreate(&udp, DOUBLER, 2, wait, &fd, 400, 400));
	TRY_OLD(RPC_ANYSOCK, __libc_clntudp_bufcreate(&udp, DOUBLER, 2, wait, &fd, 400, 400, SOCK_CLOEXEC));
	TRY_OLD(RPC_ANYSOCK, clnttcp_create(&unknown, UNREGISTERED, 2, &fd, 0, 0));
	TRY_OLD(RPC_ANYSOCK, clntudp_create(&unknown, UNREGISTERED, 2, wait, &fd));
	TRY_OLD(RPC_ANYSOCK, clnttcp_create(&closed, DOUBLER, 2, &fd, 0, 0));
	TRY_OLD(RPC_ANYSOCK, clntunix_create(&path, DOUBLER, 2, &fd, 0, 0));
	TRY_OLD(socket(AF_UNIX, SOCK_STREAM, 0), clntunix_create(&path, DOUBLER, 2, &fd, 0, 0));
	fd = RPC_ANYSOCK;
	TRY(clntunix_create(&missing, DOUBLER, 2, &fd, 0, 0));
}

int main(void)
{
	pid_t server = serve_in_child(setup);
	CLIENT *client;

	CHECK(pmap_set(DEAD, 1, IPPROTO_TCP, 9));
	generic();
	versions();
	one_transport("tcp", "127.0.0.1");
	one_transport("udp", "127.0.0.1");
	one_transport("tcp6", "::1");
	one_transport("udp6", "::1");
	one_transport("local", "localhost");
	TRY(clnt_tp_create("localhost", DOUBLER, 2, NULL));
	old();
	CHECK((client = clnt_create("localhost", DOUBLER, 2, "tcp")) != NULL);
	SHOW(rpc_nullproc(client) != NULL);
	stop_child(server);
	clnt_destroy(client);
	CHECK(rpcb_unset(DOUBLER, 2, NULL) && rpcb_unset(DOUBLER, 3, NULL) && unlink(path.sun_path) == 0);
	pmap_unset(DEAD, 1);
	return 0;
}
