/* While a setting is bad, every creation function fails and names it. */
#include "binding.h"

static void blamed(const void *made)
{
	CHECK(made == NULL && rpc_createerr.cf_stat == RPC_SYSTEMERROR);
	CHECK(rpc_createerr.cf_error.re_errno == EINVAL);
	CHECK(strstr(clnt_spcreateerror(""), "RDMARPC_TRANSPORT=\"rmda\"") != NULL);
	rpc_createerr.cf_stat = RPC_SUCCESS;
}

int main(void)
{
	struct sockaddr_in address = loopback(PMAPPORT);
	rpcvers_t version;
	int fd = RPC_ANYSOCK;

	setenv("RDMARPC_TRANSPORT", "rmda", 1);
	blamed(clnt_create("localhost", RPCBPROG, RPCBVERS, "tcp"));
	blamed(clnt_create_vers("localhost", RPCBPROG, &version, 2, 4, "udp"));
	blamed(clnttcp_create(&address, RPCBPROG, RPCBVERS, &fd, 0, 0));
	blamed(svctcp_create(RPC_ANYSOCK, 0, 0));
	CHECK(svc_create(NULL, DOUBLER, 1, "tcp") == 0);
	blamed(NULL);
	return 0;
}
