/* Every way to make a server transport, and how each fails. */
#include "binding.h"
#include <poll.h>

static void show(const char *how, SVCXPRT *xprt)
{
	printf("%s: ", how);
	if (!xprt) {
		printf("failed\n");
		return;
	}
	printf("%s %s, type %d, %s, xp_port %s, listening %d, v6only %d, reuse %d, cloexec %d\n",
	       text(xprt->xp_netid), text(xprt->xp_tp), xprt->xp_type, port_kind(port_of(xprt->xp_fd)),
	       xprt->xp_port == 0 ? "0" : xprt->xp_port == port_of(xprt->xp_fd) ? "right" : "other",
	       socket_option(xprt->xp_fd, SOL_SOCKET, SO_ACCEPTCONN),
	       socket_option(xprt->xp_fd, IPPROTO_IPV6, IPV6_V6ONLY),
	       socket_option(xprt->xp_fd, SOL_SOCKET, SO_REUSEADDR), fcntl(xprt->xp_fd, F_GETFD));
	svc_destroy(xprt);
}
#define TRY(call) show(#call, call)

static int bound(int type, unsigned port)
{
	struct sockaddr_in address = loopback(port);
	int fd = socket(AF_INET, type, 0);

	CHECK(bind(fd, (struct sockaddr *)&address, sizeof address) == 0);
	return fd;
}

static int paired(void)
{
	int ends[2];

	CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
	return ends[0];
}

static void show_registered(void)
{
	struct netconfig *local = getnetconfigent("local");
	rpcblist *list = rpcb_getmaps(local, "localhost");

	printf("registered:");
	for (rpcblist *at = list; at; at = at->rpcb_next)
		if (at->rpcb_map.r_prog == DOUBLER)
			printf(" %u/%s", at->rpcb_map.r_vers, at->rpcb_map.r_netid);
	printf("\n");
	xdr_free(ROUTINE(xdr_rpcblist_ptr), &list);
	freenetconfigent(local);
}

static int descriptors(void)
{
	int count = 0;

	for (int i = 0; i < svc_max_pollfd; i++)
		count += svc_pollfd[i].fd >= 0;
	return count;
}

static void one_transport(const char *netid, const char *universal)
{
	struct netconfig *entry = getnetconfigent(netid);
	struct netbuf *address = uaddr2taddr(entry, universal);
	struct t_bind at = { *address, 8 };
	SVCXPRT *first = svc_tli_create(RPC_ANYFD, entry, &at, 0, 0);

	printf("%s\n", netid);
	CHECK(first != NULL);
	show("address in use", svc_tli_create(RPC_ANYFD, entry, &at, 0, 0));
	show("at an address", first);
	if (universal[0] == '/') {
		CHECK(unlink(universal) == 0);
	} else {
		TRY(svc_tli_create(RPC_ANYFD, entry, NULL, 0, 0));
		TRY(svc_tli_create(__rpc_nconf2fd(entry), entry, NULL, 0, 0));
		TRY(svc_tli_create(__rpc_nconf2fd(entry), NULL, NULL, 0, 0));
		TRY(svc_tp_create(doubler, DOUBLER, 1, entry));
	}
	free(address->buf), free(address), freenetconfigent(entry);
}

int main(void)
{
	int before;

	one_transport("tcp", "127.0.0.1.8.1");
	one_transport("udp", "127.0.0.1.8.1");
	one_transport("tcp6", "::1.8.1");
	one_transport("udp6", "::1.8.1");
	one_transport("local", "/run/servers.sock");
	show_registered();
	svc_unreg(DOUBLER, 1);
	TRY(svc_tli_create(RPC_ANYFD, NULL, NULL, 0, 0));
	TRY(svc_tli_create(999, NULL, NULL, 0, 0));
	TRY(svc_tli_create(bound(SOCK_STREAM, 0), NULL, NULL, 0, 0));
	TRY(svc_tp_create(doubler, DOUBLER, 1, NULL));

	TRY(svctcp_create(RPC_ANYSOCK, 0, 0));
	TRY(svctcp_create(socket(AF_INET, SOCK_STREAM, 0), 0, 0));
	TRY(svctcp_create(socket(AF_INET6, SOCK_STREAM, 0), 0, 0));
	TRY(svctcp_create(bound(SOCK_STREAM, 0), 0, 0));
	TRY(svctcp_create(999, 0, 0));
	TRY(svcudp_create(RPC_ANYSOCK));
	TRY(svcudp_create(socket(AF_INET, SOCK_DGRAM, 0)));
	TRY(svcudp_bufcreate(bound(SOCK_DGRAM, 0), 400, 400));
	TRY(svcunix_create(RPC_ANYSOCK, 0, 0, "/run/servers.sock"));
	TRY(svcunix_create(RPC_ANYSOCK, 0, 0, "/run/servers.sock"));
	CHECK(unlink("/run/servers.sock") == 0);
	TRY(svcunix_create(socket(AF_UNIX, SOCK_STREAM, 0), 0, 0, "/run/servers.sock"));
	CHECK(unlink("/run/servers.sock") == 0);
	TRY(svcfd_create(paired(), 0, 0));
	TRY(svcunixfd_create(paired(), 0, 0));

	before = descriptors();
	SHOW(svc_create(doubler, DOUBLER, 1, "nonesuch"));
	SHOW(svc_create(doubler, DOUBLER, 1, "tcp"));
	SHOW(descriptors() - before);
	SHOW(svc_create(doubler, DOUBLER, 2, NULL));
	SHOW(svc_create(doubler, DOUBLER, 2, "udp"));
	SHOW(descriptors() - before);
	show_registered();
	svc_unreg(DOUBLER, 1);
	svc_unreg(DOUBLER, 2);
	show_registered();
	return 0;
}
