/* Calls that rpcbind forwards, to one host and by broadcast, on the sandbox's own network. */
#include "binding.h"

static int value = 21, result;

static void setup(void)
{
	CHECK(svc_create(doubler, DOUBLER, 1, "udp") == 2);
}

static void forwarded(const char *netid, const char *host, rpcprog_t program, struct timeval timeout)
{
	struct netconfig *entry = getnetconfigent(netid);
	struct sockaddr_storage storage;
	struct netbuf address = { sizeof storage, 0, &storage };
	enum clnt_stat status;

	result = 0;
	status = rpcb_rmtcall(entry, host, program, 1, DOUBLE, ROUTINE(xdr_int), (caddr_t)&value,
			      ROUTINE(xdr_int), (caddr_t)&result, timeout, &address);
	printf("%s %s %x: status %d, result %d, address of %u\n", netid, host, program, status, result, address.len);
	freenetconfigent(entry);
}

static void forwarded_by_portmap(rpcprog_t program, struct timeval timeout)
{
	struct sockaddr_in address = loopback(0);
	u_long port = 0;
	enum clnt_stat status;

	result = 0;
	status = pmap_rmtcall(&address, program, 1, DOUBLE, ROUTINE(xdr_int), (caddr_t)&value, ROUTINE(xdr_int),
			      (caddr_t)&result, timeout, &port);
	printf("portmap %x: status %d, result %d, left %u\n", program, status, result, address.sin_port);
	CHECK(status != RPC_SUCCESS || port == pmap_getport(&address, program, 1, IPPROTO_UDP));
}

static bool_t first_answer(caddr_t answer, struct netbuf *address, struct netconfig *entry)
{
	struct sockaddr_in host = loopback(0), *from = address->buf;

	printf("  %d over %s, address of %u\n", *(int *)answer, entry->nc_netid, address->len);
	CHECK(from->sin_family != AF_INET || ntohs(from->sin_port) == pmap_getport(&host, DOUBLER, 1, IPPROTO_UDP));
	return TRUE;
}

static bool_t first_old_answer(caddr_t answer, struct sockaddr_in *from)
{
	printf("  %d from %s\n", *(int *)answer, inet_ntoa(from->sin_addr));
	return TRUE;
}

static bool_t second_answer(void)
{
	static int answers;

	return ++answers == 2;
}

static void broadcast(rpcprog_t program, void *each, int first_wait, int last_wait, const char *nettype)
{
	enum clnt_stat status = rpc_broadcast_exp(program, 1, DOUBLE, ROUTINE(xdr_int), (caddr_t)&value,
						  ROUTINE(xdr_int), (caddr_t)&result, (resultproc_t)each,
						  first_wait, last_wait, nettype);

	printf("broadcast to %x over %s: status %d\n", program, text(nettype), status);
}

int main(void)
{
	struct timeval patient = { 20, 0 }, brief = { 0, 100000 };
	void *first = first_answer, *first_old = first_old_answer;
	pid_t server = serve_in_child(setup);

	forwarded("udp", "127.0.0.1", DOUBLER, patient);
	forwarded("udp6", "::1", DOUBLER, patient);
	forwarded("udp", "127.0.0.1", UNREGISTERED, brief);
	forwarded("udp", "no such host", DOUBLER, brief);
	forwarded_by_portmap(DOUBLER, patient);
	forwarded_by_portmap(UNREGISTERED, brief);

	broadcast(DOUBLER, first, 20, 40, "udp");
	CHECK(system("ip link add name near type veth peer name far && ip link set far addrgenmode none up &&"
		     "ip link set near addrgenmode none up &&"
		     "ip address add 192.0.2.1/24 broadcast + dev near") == 0);
	broadcast(DOUBLER, first, 4000, 8000, "udp");
	broadcast(DOUBLER, first, 4000, 8000, NULL);
	broadcast(DOUBLER, second_answer, 50, 20000, "udp");
	broadcast(UNREGISTERED, first, 20, 40, "udp");
	broadcast(DOUBLER, first, 20, 40, "tcp");
	broadcast(DOUBLER, first, 20, 40, "nonesuch");
	broadcast(DOUBLER, NULL, 20, 40, "udp");
	SHOW(rpc_broadcast(DOUBLER, 1, DOUBLE, ROUTINE(xdr_int), (caddr_t)&value, ROUTINE(xdr_int),
			   (caddr_t)&result, (resultproc_t)first, "datagram_v"));
	SHOW(clnt_broadcast(DOUBLER, 1, DOUBLE, ROUTINE(xdr_int), &value, ROUTINE(xdr_int), &result,
			    (resultproc_t)first_old));
	stop_child(server);
	return 0;
}
