/* Prints the netconfig database, and tries to use its TCP entry. */
#include "binding.h"

int main(void)
{
	void *walk = setnetconfig();
	struct netconfig *entry;
	CLIENT *client;

	while (walk && (entry = getnetconfig(walk)))
		printf("%s %lu %lu %s %s %s %lu\n", entry->nc_netid, entry->nc_semantics, entry->nc_flag,
		       entry->nc_protofmly, entry->nc_proto, entry->nc_device, entry->nc_nlookups);
	if (walk)
		endnetconfig(walk);
	if (!(entry = getnetconfigent("tcp")))
		nc_perror("getnetconfigent");
	freenetconfigent(entry);
	if (!(client = clnt_create("127.0.0.1", RPCBPROG, RPCBVERS, "tcp"))) {
		clnt_pcreateerror("clnt_create");
		return 1;
	}
	CHECK(rpc_nullproc(client) != NULL);
	clnt_destroy(client);
	printf("%d transports\n", svc_create(doubler, DOUBLER, 1, "visible"));
	svc_unreg(DOUBLER, 1);
	return 0;
}
