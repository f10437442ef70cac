/* Universal addresses, the socket helpers and reserved ports. */
#include "binding.h"
#include <pthread.h>
#include <sys/resource.h>

static void translate(const char *netid, const char *universal)
{
	struct netconfig *entry = getnetconfigent(netid);
	struct netbuf *address = uaddr2taddr(entry, universal);

	printf("%s %s:", netid, text(universal));
	if (address) {
		char *back = taddr2uaddr(entry, address);

		printf(" %u/%u ", address->len, address->maxlen);
		for (unsigned i = 0; i < address->len; i++)
			printf("%02x", ((unsigned char *)address->buf)[i]);
		printf(" %s", text(back));
		free(back);
		free(address->buf);
		free(address);
	}
	printf("\n");
	freenetconfigent(entry);
}

static void universal_addresses(void)
{
	const char *cases[][2] = {
		{ "tcp", "127.0.0.1.8.1" }, { "udp", "0.0.0.0.0.111" }, { "tcp", "192.0.2.1.255.255" },
		{ "tcp", "127.0.0.1" }, { "tcp", "" }, { "tcp", "::1.8.1" }, { "tcp", "1.2.3.256.0.1" },
		{ "tcp6", "::1.8.1" }, { "udp6", "::.0.111" }, { "tcp6", "::ffff:192.0.2.1.3.4" },
		{ "tcp6", "::192.0.2.1.3.4" }, { "tcp6", "2001:DB8:0:0:1:0:0:1.0.0" }, { "tcp6", "::1" },
		{ "tcp6", "127.0.0.1.8.1" }, { "local", "/run/x.sock" }, { "local", "/a.b.1.2" },
		{ "local", "relative" }, { "rawip", "127.0.0.1.8.1" }, { "tcp", NULL },
	};
	struct sockaddr_in in = loopback(2049);
	struct netbuf whole = { sizeof in, sizeof in, &in }, empty = { 0, 0, NULL };
	char *universal = __rpc_taddr2uaddr_af(AF_INET, &whole);

	EACH(c, cases)
		translate((*c)[0], (*c)[1]);
	printf("%s\n", universal);
	free(universal);
	CHECK(__rpc_taddr2uaddr_af(AF_INET, &empty) == NULL);
	CHECK(__rpc_taddr2uaddr_af(AF_PACKET, &whole) == NULL);
}

static void fix_up(const char *found, const char *server)
{
	struct netbuf *address = __rpc_uaddr2taddr_af(AF_INET6, found);
	struct netbuf *through = __rpc_uaddr2taddr_af(AF_INET6, server);
	int result;

	((struct sockaddr_in6 *)through->buf)->sin6_scope_id = 7;
	result = __rpc_fixup_addr(address, through);
	printf("%s through %s: %d, scope %u\n", found, server, result,
	       ((struct sockaddr_in6 *)address->buf)->sin6_scope_id);
	free(address->buf), free(address), free(through->buf), free(through);
}

static void show_info(const char *what, int known, struct __rpc_sockinfo *info)
{
	const char *netid = NULL;

	printf("  %s %d", what, known);
	if (known) {
		known = __rpc_sockinfo2netid(info, &netid);
		printf(": %d %d %d %d, %d %s", info->si_af, info->si_proto, info->si_socktype, info->si_alen,
		       known, text(netid));
	}
	printf("\n");
}

static void describe(int fd)
{
	struct __rpc_sockinfo info = { 0 };
	struct netconfig *entry = __rpcgettp(fd);

	show_info("fd2sockinfo", __rpc_fd2sockinfo(fd, &info), &info);
	printf("  %s, bound %d, v6only %d, cloexec %d\n", entry ? entry->nc_netid : "no netid",
	       info.si_af != AF_UNIX && __rpc_sockisbound(fd), socket_option(fd, IPPROTO_IPV6, IPV6_V6ONLY), fcntl(fd, F_GETFD));
	freenetconfigent(entry);
	close(fd);
}

static void sockets(void)
{
	void *handle = setnetconfig();
	struct __rpc_sockinfo info;
	struct netconfig *entry;
	int families[] = { AF_INET, AF_INET6, AF_UNIX, AF_PACKET }, protocols[] = { 0, 6, 17 };
	struct sockaddr_un path = { AF_UNIX, "/run/addresses.sock" };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	while ((entry = getnetconfig(handle))) {
		printf("%s\n", entry->nc_netid);
		show_info("nconf2sockinfo", __rpc_nconf2sockinfo(entry, &info), &info);
		if (entry->nc_semantics == NC_TPI_RAW)
			continue;
		describe(__rpc_nconf2fd(entry));
		describe(__rpc_nconf2fd_flags(entry, SOCK_CLOEXEC));
	}
	endnetconfig(handle);
	CHECK(bind(fd, (struct sockaddr *)&path, sizeof path) == 0 && unlink(path.sun_path) == 0);
	describe(fd);
	describe(socket(AF_UNIX, SOCK_DGRAM, 0));
	describe(open("/dev/null", O_RDONLY));
	for (int i = 0; i < 6; i++)
		printf("%d: %d %d\n", i, __rpc_seman2socktype(i), __rpc_socktype2seman(i));
	EACH(family, families) {
		printf("family %d: %u", *family, __rpc_get_a_size(*family));
		EACH(protocol, protocols)
			printf(", %u %u %u", __rpc_get_t_size(*family, *protocol, 0),
			       __rpc_get_t_size(*family, *protocol, 5), __rpc_get_t_size(*family, *protocol, 1 << 20));
		printf("\n");
	}
}

static void *bind_many(void *seen)
{
	for (int i = 0; i < 100; i++) {
		struct sockaddr_in address = loopback(0);

		CHECK(bindresvport(socket(AF_INET, SOCK_DGRAM, 0), &address) == 0);
		CHECK(ntohs(address.sin_port) < IPPORT_RESERVED);
		((char *)seen)[ntohs(address.sin_port)]++;
	}
	return NULL;
}

static void try_bind(const char *what, int fd, void *address)
{
	int result = bindresvport_sa(fd, address);

	printf("%s: %d, %s\n", what, result, result ? strerror(errno) : port_kind(port_of(fd)));
}

static void reserved_ports(void)
{
	static char seen[IPPORT_RESERVED];
	struct sockaddr_in wanted = loopback(700), high = loopback(7000), other = { .sin_family = AF_UNIX };
	struct sockaddr_in6 six = { .sin6_family = AF_INET6 };
	pthread_t threads[4];
	int fd, lowest = IPPORT_RESERVED;

	try_bind("no address", fd = socket(AF_INET, SOCK_STREAM, 0), NULL);
	try_bind("bound already", fd, NULL);
	try_bind("IPv6", socket(AF_INET6, SOCK_STREAM, 0), NULL);
	try_bind("IPv6 address", fd = socket(AF_INET6, SOCK_STREAM, 0), &six);
	CHECK(ntohs(six.sin6_port) == port_of(fd));
	try_bind("local", socket(AF_UNIX, SOCK_STREAM, 0), NULL);
	try_bind("wrong family", socket(AF_INET, SOCK_STREAM, 0), &other);
	try_bind("closed", -1, NULL);
	try_bind("port 7000", socket(AF_INET, SOCK_STREAM, 0), &high);
	try_bind("port 700", fd = socket(AF_INET, SOCK_DGRAM, 0), &wanted);
	close(fd);

	EACH(thread, threads)
		CHECK(pthread_create(thread, NULL, bind_many, seen) == 0);
	EACH(thread, threads)
		CHECK(pthread_join(*thread, NULL) == 0);
	for (int port = 0; port < IPPORT_RESERVED; port++)
		CHECK(seen[port] <= (port >= 600));
	/* Listed in /etc/bindresvport.blacklist. */
	CHECK(!seen[631] && !seen[873] && !seen[993]);
	while (bindresvport(fd = socket(AF_INET, SOCK_DGRAM, 0), NULL) == 0)
		lowest = MIN(lowest, (int)port_of(fd));
	printf("exhausted: %s, below 600: %d\n", strerror(errno), lowest < 600);
	CHECK(lowest >= 512);
}

int main(void)
{
	struct rlimit limit;

	universal_addresses();
	fix_up("fe80::1.8.1", "fe80::1.0.111");
	fix_up("2001:db8::1.8.1", "fe80::1.0.111");
	fix_up("fe80::1.8.1", "2001:db8::1.0.111");
	fix_up("fec0::1.8.1", "fec0::2.0.111");
	sockets();
	CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
	SHOW((rlim_t)__rpc_dtbsize() == limit.rlim_cur);
	SHOW((rlim_t)__rpc_dtbsize() == limit.rlim_max);
	SHOW((rlim_t)_rpc_dtablesize() == limit.rlim_cur);
	SHOW(_rpc_dtablesize() == FD_SETSIZE);
	reserved_ports();
	return 0;
}
