/*
 * nfs4-relay PORT: an NFS version 4 server in plain TI-RPC, which passes each COMPOUND to the
 * server on that port of this host. It acts as root there.
 */
#include "check.h"
#include <arpa/inet.h>
#include <rpc/rpc.h>
#include <stdlib.h>

enum { NFS = 100003, VERSION = 4, MOST_WORDS = 300000 };

struct words {
	unsigned count;
	uint32_t word[MOST_WORDS];
};

static CLIENT *upstream;

/* Only for a stream whose record ends where the words do. */
static bool_t xdr_words(XDR *xdrs, struct words *words)
{
	if (xdrs->x_op != XDR_DECODE)
		return xdr_opaque(xdrs, (char *)words->word, 4 * words->count);
	for (words->count = 0; words->count < MOST_WORDS; words->count++)
		if (!XDR_GETBYTES(xdrs, (char *)&words->word[words->count], 4))
			return TRUE;
	return FALSE;
}

static void relay(struct svc_req *request, SVCXPRT *transport)
{
	static struct words call, reply;

	CHECK(svc_getargs(transport, (xdrproc_t)xdr_words, &call));
	CHECK(clnt_call(upstream, request->rq_proc, (xdrproc_t)xdr_words, &call, (xdrproc_t)xdr_words,
			&reply, ((struct timeval){ 60, 0 })) == RPC_SUCCESS);
	svc_sendreply(transport, (xdrproc_t)xdr_words, &reply);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	int fd = RPC_ANYSOCK;

	CHECK(argc == 2);
	address.sin_port = htons(atoi(argv[1]));
	CHECK(upstream = clnttcp_create(&address, NFS, VERSION, &fd, 0, 0));
	upstream->cl_auth = authunix_create_default();
	CHECK(svc_reg(svctcp_create(RPC_ANYSOCK, 0, 0), NFS, VERSION, relay, NULL));
	svc_run();
	return 1;
}
