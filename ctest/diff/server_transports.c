/* Transports against a client that is played by hand: fields, requests, replies and registration. */
#include "wire.h"

#include <rpc/rpc_com.h>
#include <rpc/svc_dg.h>

#define CALL_OF(xid, program, version, procedure) xid, CALL, RPC_MSG_VERSION, program, version, procedure
#define NO_AUTH AUTH_NONE, 0, AUTH_NONE, 0
#define PLAIN_CALL(xid, procedure) CALL_OF(xid, TEST_PROGRAM, TEST_VERSION, procedure), NO_AUTH

enum { DOUBLE = 1, DESCRIBE, SILENT, TWICE, UNENCODABLE, OVERSIZED, NO_PROGRAM, OTHER_VERSION, BROKEN, REFUSED, WEAK, STOP };

static unsigned runs;

static void describe(const char *label, SVCXPRT *xprt)
{
	int value = 77;

	printf("%s: port %s, addrlen %d, raddr %d, tp %s, netid %s, rtaddr %u, verifier %d/%u, p3 %d\n",
	       label, xprt->xp_port == 0 ? "0" : xprt->xp_port == 0xffff ? "-1" : "set", xprt->xp_addrlen,
	       xprt->xp_raddr.sin6_family, xprt->xp_tp ?: "none", xprt->xp_netid ?: "none",
	       xprt->xp_rtaddr.len, xprt->xp_verf.oa_flavor, xprt->xp_verf.oa_length, xprt->xp_p3 != NULL);
	printf("  requests:");
	for (u_int request = 0; request < 6; request++)
		printf(" %d", SVC_CONTROL(xprt, request, &value));
	printf(" %d\n", value);
}

static bool_t xdr_failing(XDR *xdrs, void *unused)
{
	(void)unused;
	return xdrs->x_op == XDR_FREE;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	u_int number = 0;
	struct blob blob;

	runs++;
	switch (request->rq_proc) {
	case DOUBLE:
		if (svc_getargs(xprt, XDRPROC(xdr_u_int), &number))
			SHOW(svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ 2 * number }));
		else
			svcerr_decode(xprt);
		break;
	case DESCRIBE:
		describe("in a handler", xprt);
		SHOW(request->rq_xprt == xprt && FD_ISSET(xprt->xp_fd, &svc_fdset));
		SHOW(SVC_STAT(xprt));
		break;
	case SILENT: break;
	case TWICE:
		svcerr_systemerr(xprt);
		SHOW(svc_sendreply(xprt, XDRPROC(xdr_void), NULL));
		break;
	case UNENCODABLE: SHOW(svc_sendreply(xprt, XDRPROC(xdr_failing), NULL)); break;
	case OVERSIZED:
		blob = new_blob(9000, 0);
		SHOW(svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
		svcerr_systemerr(xprt);
		free(blob.bytes);
		break;
	case NO_PROGRAM: svcerr_noprog(xprt); break;
	case OTHER_VERSION: svcerr_progvers(xprt, 3, 8); break;
	case BROKEN: svcerr_systemerr(xprt); break;
	case REFUSED: svcerr_auth(xprt, AUTH_REJECTEDCRED); break;
	case WEAK: svcerr_weakauth(xprt); break;
	case STOP: svc_exit(); break;
	default: svcerr_noproc(xprt);
	}
}

static void other_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	(void)request;
	svcerr_weakauth(xprt);
}

static void serve_what_waits(void)
{
	for (;;) {
		fd_set ready = svc_fdset;

		if (select(FD_SETSIZE, &ready, NULL, NULL, &(struct timeval){ 0, 1000 }) <= 0)
			return;
		svc_getreqset(&ready);
	}
}

static struct sockaddr_in address;
static int type;

static void exchange_on(int fd, const char *label, const uint32_t *words, size_t count)
{
	runs = 0;
	send_words(fd, words, count);
	serve_what_waits();
	printf("%u runs, ", runs);
	show_arrivals(label, fd, 0);
}

static void exchange(const char *label, const uint32_t *words, size_t count)
{
	int fd = connected_socket(type, &address);

	exchange_on(fd, label, words, count);
	close(fd);
	serve_what_waits();
}

static SVCXPRT *open_transport(void)
{
	int fd = bound_socket(type, &address);
	SVCXPRT *xprt = type == SOCK_STREAM ? svc_vc_create(fd, 0, 0) : svc_dg_create(fd, 0, 0);

	CHECK(xprt && xprt->xp_fd == fd && FD_ISSET(fd, &svc_fdset));
	return xprt;
}

static void replies(void)
{
	SVCXPRT *xprt = open_transport();

	describe("new", xprt);
	CHECK(xprt->xp_ltaddr.len >= sizeof address && !memcmp(xprt->xp_ltaddr.buf, &address, sizeof address));
	CHECK(svc_reg(xprt, TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
	CHECK(svc_reg(xprt, TEST_PROGRAM, 4, dispatch, NULL));
	describe("registered", xprt);
	SHOW(SVC_STAT(xprt));
	exchange("double", WORDS(PLAIN_CALL(1, DOUBLE), 21));
	exchange("double with more", WORDS(PLAIN_CALL(1, DOUBLE), 21, 22));
	exchange("describe", WORDS(PLAIN_CALL(1, DESCRIBE)));
	exchange("silent", WORDS(PLAIN_CALL(1, SILENT)));
	exchange("twice", WORDS(PLAIN_CALL(1, TWICE)));
	for (uint32_t procedure = NO_PROGRAM; procedure <= WEAK; procedure++)
		exchange("error", WORDS(PLAIN_CALL(procedure, procedure)));
	exchange("procedure", WORDS(PLAIN_CALL(1, 99)));
	exchange("version", WORDS(CALL_OF(1, TEST_PROGRAM, 2, 0), NO_AUTH));
	exchange("program", WORDS(CALL_OF(1, TEST_PROGRAM + 1, 1, 0), NO_AUTH));
	exchange("flavour", WORDS(CALL_OF(1, TEST_PROGRAM, 1, 99), 77, 0, AUTH_NONE, 0));
	exchange("short flavour", WORDS(CALL_OF(1, TEST_PROGRAM, 1, 99), AUTH_SHORT, 0, AUTH_NONE, 0));
	exchange("AUTH_SYS", WORDS(CALL_OF(1, TEST_PROGRAM, 1, 99), AUTH_SYS, 20, 1, 0, 2, 3, 0, AUTH_NONE, 0));
	exchange("bad AUTH_SYS", WORDS(CALL_OF(1, TEST_PROGRAM, 1, 99), AUTH_SYS, 20, 1, 0, 2, 3, 17, AUTH_NONE, 0));
	exchange("RPC version", WORDS(1, CALL, 3, TEST_PROGRAM, 1, 99, NO_AUTH));
	exchange("a reply", WORDS(1, REPLY, RPC_MSG_VERSION, TEST_PROGRAM, 1, 99, NO_AUTH));
	exchange("long credential", WORDS(CALL_OF(1, TEST_PROGRAM, 1, 99), AUTH_NONE, 404, 0, 0));
	exchange("tiny", WORDS(1, CALL));
	if (type == SOCK_STREAM) {
		exchange("no arguments", WORDS(PLAIN_CALL(1, DOUBLE)));
		exchange("half a header", WORDS(CALL_OF(1, TEST_PROGRAM, 1, 99)));
	} else {
		SHOW(((struct svc_dg_data *)xprt->xp_p2)->su_iosz);
		exchange("unencodable", WORDS(PLAIN_CALL(1, UNENCODABLE)));
		exchange("oversized", WORDS(PLAIN_CALL(1, OVERSIZED)));
	}
	svc_unreg(TEST_PROGRAM, 4);
	svc_unreg(TEST_PROGRAM, TEST_VERSION);
	svc_destroy(xprt);
}

static void reply_cache(void)
{
	SVCXPRT *xprt = open_transport();
	int fd = connected_socket(type, &address);

	CHECK(svc_reg(xprt, TEST_PROGRAM, TEST_VERSION, dispatch, NULL));
	exchange_on(fd, "uncached", WORDS(PLAIN_CALL(1, DOUBLE), 1));
	exchange_on(fd, "uncached again", WORDS(PLAIN_CALL(1, DOUBLE), 2));
	SHOW(svc_dg_enablecache(xprt, 2));
	exchange_on(fd, "first", WORDS(PLAIN_CALL(1, DOUBLE), 3));
	exchange_on(fd, "again", WORDS(PLAIN_CALL(1, DOUBLE), 4));
	exchange_on(fd, "another procedure", WORDS(PLAIN_CALL(1, BROKEN)));
	exchange_on(fd, "its error again", WORDS(PLAIN_CALL(1, BROKEN)));
	exchange_on(fd, "unanswered", WORDS(PLAIN_CALL(2, SILENT)));
	exchange_on(fd, "unanswered again", WORDS(PLAIN_CALL(2, SILENT)));
	exchange_on(fd, "still there", WORDS(PLAIN_CALL(1, DOUBLE), 5));
	exchange("another caller", WORDS(PLAIN_CALL(1, DOUBLE), 6));
	exchange_on(fd, "evicted", WORDS(PLAIN_CALL(1, DOUBLE), 7));
	close(fd);
	svc_unreg(TEST_PROGRAM, TEST_VERSION);
	svc_destroy(xprt);
}

static void registration(void)
{
	type = SOCK_STREAM;
	SVCXPRT *tcp = open_transport();
	type = SOCK_DGRAM;
	SVCXPRT *udp = open_transport();
	struct netconfig *config = getnetconfigent("udp");

	SHOW(svc_reg(tcp, TEST_PROGRAM, 1, dispatch, NULL));
	SHOW(svc_reg(tcp, TEST_PROGRAM, 1, dispatch, NULL));
	SHOW(svc_reg(tcp, TEST_PROGRAM, 1, other_dispatch, NULL));
	exchange("on a transport that was not named", WORDS(PLAIN_CALL(1, 99)));
	SHOW(svc_reg(udp, TEST_PROGRAM, 1, other_dispatch, NULL));
	exchange("with two routines", WORDS(PLAIN_CALL(1, 99)));
	SHOW(svc_register(udp, TEST_PROGRAM, 1, dispatch, 0));
	SHOW(svc_register(udp, TEST_PROGRAM, 1, other_dispatch, 0));
	svc_unregister(TEST_PROGRAM, 1);
	svc_unreg(TEST_PROGRAM, 1);
	exchange("with none", WORDS(PLAIN_CALL(1, 99)));

	SHOW(svc_register(udp, TEST_PROGRAM, 1, dispatch, 0));
	SHOW(svc_register(udp, TEST_PROGRAM, 1, other_dispatch, 0));
	SHOW(svc_reg(udp, TEST_PROGRAM, 1, other_dispatch, NULL));
	SHOW(svc_reg(udp, TEST_PROGRAM, 1, dispatch, config));
	SHOW(svc_reg(udp, TEST_PROGRAM, 1, dispatch, config));
	SHOW(pmap_getport(&(struct sockaddr_in){ AF_INET, 0, address.sin_addr, { 0 } }, TEST_PROGRAM, 1, IPPROTO_UDP) == ntohs(address.sin_port));
	svc_unregister(TEST_PROGRAM, 1);
	SHOW(pmap_getport(&(struct sockaddr_in){ AF_INET, 0, address.sin_addr, { 0 } }, TEST_PROGRAM, 1, IPPROTO_UDP));
	exchange("after svc_unregister", WORDS(PLAIN_CALL(1, 99)));

	CHECK(svc_reg(udp, TEST_PROGRAM, 1, dispatch, NULL));
	xprt_unregister(udp);
	SHOW(FD_ISSET(udp->xp_fd, &svc_fdset) + 2 * (svc_maxfd == tcp->xp_fd));
	xprt_register(udp);
	SHOW(svc_maxfd == udp->xp_fd);
	for (int slot = 0; slot < svc_max_pollfd; slot++)
		if (svc_pollfd[slot].fd == udp->xp_fd)
			SHOW(svc_pollfd[slot].events);
	exchange("registered again", WORDS(PLAIN_CALL(1, 99)));
	freenetconfigent(config);
	svc_destroy(tcp);
	svc_destroy(udp);
}

static void record_limit(void)
{
	int value = 77;

	SHOW(rpc_control(RPC_SVC_CONNMAXREC_GET, &value) ? value : -1);
	SHOW(rpc_control(RPC_SVC_CONNMAXREC_SET, &(int){ 0 }));
	SHOW(rpc_control(RPC_SVC_CONNMAXREC_SET, &(int){ -1 }));
	SHOW(rpc_control(2, &value));
	SHOW(rpc_control(RPC_SVC_CONNMAXREC_SET, &(int){ 64 }));
	SHOW(rpc_control(RPC_SVC_CONNMAXREC_GET, &value) ? value : -1);
	type = SOCK_STREAM;
	SVCXPRT *xprt = open_transport();
	SHOW(SVC_CONTROL(xprt, SVCGET_CONNMAXREC, &value) ? value : -1);
	exchange("at the limit", WORDS(PLAIN_CALL(1, DOUBLE), 1, 2, 3, 4, 5, 6));
	exchange("over it", WORDS(PLAIN_CALL(1, DOUBLE), 1, 2, 3, 4, 5, 6, 7));
	SHOW(SVC_CONTROL(xprt, SVCSET_CONNMAXREC, &(int){ 68 }));
	exchange("raised", WORDS(PLAIN_CALL(1, DOUBLE), 1, 2, 3, 4, 5, 6, 7));
	svc_destroy(xprt);
}

static void stopping(void)
{
	type = SOCK_DGRAM;
	SVCXPRT *xprt = open_transport();
	int fd = connected_socket(type, &address);

	send_words(fd, WORDS(PLAIN_CALL(1, STOP)));
	svc_run();
	SHOW(svc_pollfd == NULL && svc_max_pollfd == 0);
	svc_run();
	xprt_register(xprt);
	send_words(fd, WORDS(PLAIN_CALL(2, DOUBLE), 4));
	send_words(fd, WORDS(PLAIN_CALL(3, STOP)));
	svc_run();
	show_arrivals("in a second svc_run", fd, 0);
	close(fd);
	svc_destroy(xprt);
}

int main(void)
{
	setlinebuf(stdout);
	for (type = SOCK_STREAM; type <= SOCK_DGRAM; type++) {
		printf("== socket type %d\n", type);
		replies();
	}
	type = SOCK_DGRAM;
	reply_cache();
	registration();
	record_limit();
	stopping();
	return 0;
}
