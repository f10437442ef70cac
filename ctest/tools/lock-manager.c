/* Plays the kernel's lock manager to rpc.statd: asks it to watch a host, has sm-notify or the like
 * report that host's restart, and waits to be called back.
 *
 *   lock-manager tcp|udp HOST COMMAND
 */
#include "binding.h"

enum { STATUS = 100024, MONITOR = 2, UNMONITOR = 3, LOCK_MANAGER = 100021, CALLBACK = 16, COOKIE = 16 };

static char *watched, cookie[COOKIE] = "a cookie";

static bool_t xdr_identity(XDR *xdrs)
{
	char *self = "localhost";
	int callback[] = { LOCK_MANAGER, 1, CALLBACK };

	return xdr_wrapstring(xdrs, &watched) && xdr_wrapstring(xdrs, &self) &&
	       xdr_vector(xdrs, (char *)callback, 3, sizeof(int), ROUTINE(xdr_int));
}

static bool_t xdr_monitor(XDR *xdrs)
{
	return xdr_identity(xdrs) && xdr_opaque(xdrs, cookie, COOKIE);
}

static bool_t xdr_restart(XDR *xdrs)
{
	char *host = NULL, returned[COOKIE];
	int state;

	CHECK(xdr_wrapstring(xdrs, &host) && xdr_int(xdrs, &state) && xdr_opaque(xdrs, returned, COOKIE));
	printf("%s restarted, with %.*s\n", host, COOKIE, returned);
	free(host);
	return TRUE;
}

static void called_back(struct svc_req *request, SVCXPRT *xprt)
{
	CHECK(request->rq_proc == CALLBACK && svc_getargs(xprt, ROUTINE(xdr_restart), NULL));
	CHECK(svc_sendreply(xprt, ROUTINE(xdr_void), NULL));
	svc_exit();
}

int main(int argc, char **argv)
{
	struct timeval timeout = { 30, 0 };
	CLIENT *statd;
	int refused, state;

	CHECK(argc == 4 && (statd = clnt_create("127.0.0.1", STATUS, 1, argv[1])) != NULL);
	watched = argv[2];
	CHECK(svc_create(called_back, LOCK_MANAGER, 1, "udp") > 0);
	for (int i = 0; i < 5; i++)
		CHECK(rpc_nullproc(statd) != NULL);
	CHECK(clnt_call(statd, MONITOR, ROUTINE(xdr_monitor), NULL, ROUTINE(xdr_int), &refused, timeout) == RPC_SUCCESS);
	CHECK(!refused && system(argv[3]) == 0);
	svc_run();
	CHECK(clnt_call(statd, UNMONITOR, ROUTINE(xdr_identity), NULL, ROUTINE(xdr_int), &state, timeout) == RPC_SUCCESS);
	clnt_destroy(statd);
	return 0;
}
