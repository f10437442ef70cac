/* The XDR routines of the rpcbind and portmap protocols: bytes, round trips and short input. */
#include "binding.h"
#include <rpc/pmap_rmt.h>

static char wire[1024];

static unsigned encode(const char *name, xdrproc_t routine, void *object)
{
	XDR xdrs;

	xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
	CHECK(routine(&xdrs, object));
	printf("%s:", name);
	for (unsigned i = 0; i < xdr_getpos(&xdrs); i++)
		printf("%s%02x", i % 4 ? "" : " ", (unsigned char)wire[i]);
	printf("\n");
	return xdr_getpos(&xdrs);
}

static bool_t decode(xdrproc_t routine, void *object, unsigned length)
{
	XDR xdrs;

	xdrmem_create(&xdrs, wire, length, XDR_DECODE);
	return routine(&xdrs, object);
}

static void round_trip(const char *name, xdrproc_t routine, void *object)
{
	unsigned length = encode(name, routine, object);

	for (unsigned given = 0; given <= length; given += 4) {
		long copy[64] = { 0 };

		CHECK(decode(routine, copy, given) == (given == length));
		if (given == length)
			CHECK(encode(name, routine, copy) == length);
		xdr_free(routine, copy);
	}
}
#define ROUND_TRIP(routine, object) round_trip(#routine, ROUTINE(routine), object)

static void remote_calls(void)
{
	int value = 7, result = 0;
	u_long port = 2049;
	struct rmtcallargs old_call = { 1, 2, 3, 0, (caddr_t)&value, ROUTINE(xdr_int) };
	struct rmtcallres old_reply = { &port, 4, (caddr_t)&value, ROUTINE(xdr_int) };
	struct r_rpcb_rmtcallargs call = { 1, 2, 3, { 0, (char *)&value }, ROUTINE(xdr_int) };
	struct r_rpcb_rmtcallres reply = { "1.2.3.4.5.6", { 4, (char *)&value }, ROUTINE(xdr_int) };
	unsigned length;

	encode("xdr_rmtcall_args", ROUTINE(xdr_rmtcall_args), &old_call);
	encode("xdr_rpcb_rmtcallargs", ROUTINE(xdr_rpcb_rmtcallargs), &call);
	CHECK(old_call.arglen == 4 && call.args.args_len == 4);
	length = encode("xdr_rmtcallres", ROUTINE(xdr_rmtcallres), &old_reply);
	port = 0, old_reply.results_ptr = (caddr_t)&result;
	CHECK(decode(ROUTINE(xdr_rmtcallres), &old_reply, length) && port == 2049 && result == 7);
	length = encode("xdr_rpcb_rmtcallres", ROUTINE(xdr_rpcb_rmtcallres), &reply);
	result = 0, reply.addr = NULL, reply.results.results_val = (char *)&result;
	CHECK(decode(ROUTINE(xdr_rpcb_rmtcallres), &reply, length) && result == 7);
	printf("%s\n", reply.addr);
	free(reply.addr);
}

static void long_list(void)
{
	enum { COUNT = 200000, SIZE = COUNT * 20 + 4 };
	struct pmaplist *nodes = calloc(COUNT, sizeof *nodes), *copy = NULL;
	char *bytes = malloc(SIZE);
	XDR xdrs;

	for (int i = 1; i < COUNT; i++)
		nodes[i - 1].pml_next = &nodes[i];
	xdrmem_create(&xdrs, bytes, SIZE, XDR_ENCODE);
	CHECK(xdr_pmaplist(&xdrs, &nodes));
	xdrmem_create(&xdrs, bytes, SIZE, XDR_DECODE);
	CHECK(xdr_pmaplist(&xdrs, &copy) && xdr_getpos(&xdrs) == SIZE);
	for (struct pmaplist *next; copy; copy = next)
		next = copy->pml_next, free(copy);
	free(bytes), free(nodes);
}

static void longest_netid(void)
{
	static char netid[10000], bytes[11000];
	rpcb map = { 1, 2, netid, "", "" };
	XDR xdrs;

	do {
		netid[strlen(netid)] = 'x';
		xdrmem_create(&xdrs, bytes, sizeof bytes, XDR_ENCODE);
	} while (xdr_rpcb(&xdrs, &map) && strlen(netid) < sizeof netid - 1);
	SHOW(strlen(netid));
}

int main(void)
{
	struct pmaplist port2 = { { 5, 6, 17, 65535 }, NULL }, port1 = { { 1, 2, 6, 111 }, &port2 };
	rpcblist map2 = { { 3, 4, "udp6", "::.0.1", "" }, NULL };
	rpcblist map1 = { { 1, 2, "tcp", "1.2.3.4.5.6", "superuser" }, &map2 };
	rpcb_entry_list entry2 = { { "/x", "local", 3, "loopback", "-" }, NULL };
	rpcb_entry_list entry1 = { { "1.2.3.4.5.6", "udp", 1, "inet", "udp" }, &entry2 };
	rpcbs_addrlist lookup2 = { 5, 6, 7, -8, "udp", NULL }, lookup1 = { 1, 2, 3, 4, "tcp", &lookup2 };
	rpcbs_rmtcalllist call2 = { 7, 8, 9, 1, 2, 3, "udp6", NULL }, call1 = { 1, 2, 3, 4, 5, 6, "udp", &call2 };
	rpcb_stat_byvers stats = { { { 1, 2, [12] = 13 }, 14, 15, &lookup1, &call1 }, [2].setinfo = 9 };
	struct netbuf address = { 16, 5, "hello" };
	void *list;

	ROUND_TRIP(xdr_pmap, &port1.pml_map);
	list = &port1, ROUND_TRIP(xdr_pmaplist, &list), ROUND_TRIP(xdr_pmaplist_ptr, &list);
	ROUND_TRIP(xdr_rpcb, &map1.rpcb_map);
	list = &map1, ROUND_TRIP(xdr_rpcblist, &list), ROUND_TRIP(xdr_rpcblist_ptr, &list);
	list = NULL, ROUND_TRIP(xdr_rpcblist_ptr, &list);
	ROUND_TRIP(xdr_rpcb_entry, &entry1.rpcb_entry_map);
	list = &entry1, ROUND_TRIP(xdr_rpcb_entry_list_ptr, &list);
	ROUND_TRIP(xdr_rpcbs_addrlist, &lookup1);
	list = &lookup1, ROUND_TRIP(xdr_rpcbs_addrlist_ptr, &list);
	ROUND_TRIP(xdr_rpcbs_rmtcalllist, &call1);
	list = &call1, ROUND_TRIP(xdr_rpcbs_rmtcalllist_ptr, &list);
	ROUND_TRIP(xdr_rpcbs_proc, stats[0].info);
	ROUND_TRIP(xdr_rpcb_stat, &stats[0]);
	ROUND_TRIP(xdr_rpcb_stat_byvers, stats);
	ROUND_TRIP(xdr_netbuf, &address);
	for (address.maxlen = 4; address.maxlen < 20000; address.maxlen += 4498) {
		XDR xdrs;

		xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
		printf("netbuf of %u: %d\n", address.maxlen, xdr_netbuf(&xdrs, &address));
	}
	remote_calls();
	long_list();
	longest_netid();
	return 0;
}
