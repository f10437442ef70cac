/* RDMARPC_MAX_MESSAGE at either end: a longer message fails its call, and runs no handler. */
#include "../support/service.h"

#define LIMIT 1000000

static enum clnt_stat put(CLIENT *client, u_int len)
{
	struct blob blob = new_blob(len, 1);
	bool_t intact;
	enum clnt_stat status = CALL_WITHIN(patient, client, PUT, xdr_blob, &blob, xdr_bool, &intact);

	free(blob.bytes);
	return status;
}

/* The library reads its settings once, so each end's are made before its first use. */
static void check_limit(const char *at_server, const char *at_client)
{
	setenv("RDMARPC_MAX_MESSAGE", at_server, 1);
	struct service service = start_service(standard_dispatch, svc_run);
	setenv("RDMARPC_MAX_MESSAGE", at_client, 1);
	CLIENT *client = connect_to(service), *other = connect_to(service);

	CHECK(put(client, LIMIT - 100) == RPC_SUCCESS);
	enum clnt_stat status = put(client, LIMIT);
	if (atol(at_client) == LIMIT)
		CHECK(status == RPC_CANTENCODEARGS && strstr(clnt_sperror(client, ""), "limit of 1000000"));
	else
		CHECK(status == RPC_CANTSEND || status == RPC_CANTRECV);
	check_echo(other, LIMIT - 100, 2);
	CHECK(tally->runs == 2);
	clnt_destroy(client);
	clnt_destroy(other);
	stop_service(service);
}

int main(void)
{
	pid_t child = fork();

	if (child == 0) {
		check_limit("1000000", "2000000");
		return 0;
	}
	await_success(child);
	check_limit("2000000", "1000000");
	return 0;
}
