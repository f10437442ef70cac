/* The netconfig database, NETPATH and the classes of transport. */
#include "binding.h"

static void show(const struct netconfig *entry)
{
	printf("%s %lu %lu %s %s %s %lu %d\n", entry->nc_netid, entry->nc_semantics, entry->nc_flag,
	       entry->nc_protofmly, entry->nc_proto, entry->nc_device, entry->nc_nlookups,
	       entry->nc_lookups != NULL);
}

static void show_and_free(const char *asked, struct netconfig *entry)
{
	printf("%s: ", text(asked));
	if (entry)
		show(entry);
	else
		printf("none\n");
	freenetconfigent(entry);
}

static void database(void)
{
	const char *netids[] = { "tcp", "udp6", "local", "rawip", "TCP", "tc", "", NULL };
	const char *protocols[] = { "tcp", "udp", "tcp6", "TCP" };
	void *outer = setnetconfig(), *inner = setnetconfig();
	struct netconfig *first = getnetconfig(outer), *entry;

	while ((entry = getnetconfig(inner)))
		show(entry);
	CHECK(getnetconfig(inner) == NULL);
	CHECK(endnetconfig(inner) == 0);
	show(first);
	show(getnetconfig(outer));
	CHECK(endnetconfig(outer) == 0);

	CHECK(getnetconfigent("nonesuch") == NULL);
	printf("%s\n", nc_sperror());
	CHECK(getnetconfig(NULL) == NULL);
	printf("%s\n", nc_sperror());
	SHOW(endnetconfig(NULL));
	SHOW(endnetpath(NULL));
	CHECK(getnetpath(NULL) == NULL && __rpc_getconf(NULL) == NULL);
	__rpc_endconf(NULL);
	EACH(netid, netids)
		show_and_free(*netid, getnetconfigent(*netid));
	EACH(protocol, protocols)
		show_and_free(*protocol, __rpc_getconfip(*protocol));
}

static void classes(const char *netpath)
{
	const char *nettypes[] = { NULL, "", "netpath", "visible", "circuit_v", "datagram_v", "circuit_n",
				   "datagram_n", "tcp", "udp", "TCP", "Visible", "tcp6", "local", "unix" };
	struct netconfig *entry;
	void *handle;

	CHECK((netpath ? setenv("NETPATH", netpath, 1) : unsetenv("NETPATH")) == 0);
	printf("NETPATH=%s:", text(netpath));
	CHECK((handle = setnetpath()) != NULL);
	while ((entry = getnetpath(handle)))
		printf(" %s", entry->nc_netid);
	CHECK(endnetpath(handle) == 0);
	EACH(nettype, nettypes) {
		handle = __rpc_setconf(*nettype);
		printf("\n  %s:%s", text(*nettype), handle ? "" : " unknown");
		while ((entry = __rpc_getconf(handle)))
			printf(" %s", entry->nc_netid);
		__rpc_endconf(handle);
	}
	printf("\n");
}

static void tokens(const char *list)
{
	char copy[32], *rest;

	strcpy(copy, list);
	rest = _get_next_token(copy, ':');
	printf("%s: [%s] [%s]\n", list, copy, text(rest));
}

int main(void)
{
	const char *netpaths[] = { NULL, "tcp6:nonesuch:local:udp", "udp::tcp:tcp:", "", "rawip" };
	const char *lists[] = { "a:b:c", "a", "", ":a", "a:", "a\\\\:b", "a\\b:c" };

	database();
	EACH(netpath, netpaths)
		classes(*netpath);
	EACH(list, lists)
		tokens(*list);
	return 0;
}
