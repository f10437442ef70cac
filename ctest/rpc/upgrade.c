/* Who gets which transport, and the reason that is given. */
#include "../support/service.h"

#include <dirent.h>
#include <rdmarpc.h>

static const char *fabric;

static int count_entries(const char *path)
{
	DIR *directory = opendir(path);
	int count = 0;

	CHECK(directory != NULL);
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	tally->flag = !strcmp(rdmarpc_svc_transport(xprt), fabric);
	standard_dispatch(request, xprt);
}

static struct service server_with(const char *transport)
{
	CHECK(setenv("RDMARPC_TRANSPORT", transport, 1) == 0);
	return start_service(dispatch, svc_run);
}

/* Settings are read once, so each client is a process. */
static void client_with(const char *transport, struct service service, void (*check)(CLIENT *))
{
	pid_t child = fork();

	if (child == 0) {
		CLIENT *client;

		CHECK(setenv("RDMARPC_TRANSPORT", transport, 1) == 0);
		check(client = connect_to(service));
		clnt_destroy(client);
		exit(0);
	}
	await_success(child);
}

/* Makes calls until the upgrade has been decided. The first two must have cost nothing. */
static void call_until_decided(CLIENT *client)
{
	int descriptors = count_entries("/proc/self/fd");
	unsigned before = tally->runs, calls = 2;

	check_echo(client, 10, 1);
	check_echo(client, 100000, 2);
	CHECK(count_entries("/proc/self/fd") == descriptors && rdmarpc_counter("pool_bytes") == 0);
	CHECK(strstr(rdmarpc_clnt_reason(client), "too few calls"));
	do
		check_echo(client, 20000, calls++);
	while (strstr(rdmarpc_clnt_reason(client), "not finished") && calls < 20000);
	check_echo(client, 100000, calls++);
	CHECK(tally->runs == before + calls && count_entries("/proc/self/task") == 3);
}

static void expect_upgrade(CLIENT *client)
{
	call_until_decided(client);
	CHECK(!strcmp(rdmarpc_clnt_transport(client), fabric) && tally->flag);
}

static void expect_fall_back(CLIENT *client)
{
	call_until_decided(client);
	CHECK(!strcmp(rdmarpc_clnt_transport(client), "tcp") && !tally->flag);
	CHECK(strstr(rdmarpc_clnt_reason(client), "at the server, RDMARPC_TRANSPORT=tcp"));
}

static void expect_refusal(CLIENT *client)
{
	unsigned before = tally->runs;
	u_int len = 1;

	CHECK(CALL_WITHIN(patient, client, GET, xdr_u_int, &len, xdr_void, NULL) == RPC_CANTSEND);
	CHECK(strstr(clnt_sperror(client, "call"), "at the server, RDMARPC_TRANSPORT=tcp"));
	CHECK(tally->runs == before);
}

static void expect_tcp(CLIENT *client)
{
	for (int call = 0; call < 10; call++)
		ping(client);
	CHECK(!strcmp(rdmarpc_clnt_transport(client), "tcp"));
	CHECK(!strcmp(rdmarpc_clnt_reason(client), "RDMARPC_TRANSPORT=tcp"));
}

/* Batched calls on the stream must not be overtaken by calls on the new link. */
static void expect_order(CLIENT *client)
{
	for (u_int number = 0; number < 300; number++) {
		CHECK(CALL_WITHIN((struct timeval){ 0 }, client, COUNT, xdr_u_int, &number, NULL, NULL) == RPC_SUCCESS);
		if (number % 7 == 0) {
			ping(client);
			CHECK(tally->counted == number + 1);
		}
	}
}

int main(void)
{
	struct service service;

	/* In `auto`, one host gets shared memory; a server that refuses it leaves RDMA. */
	fabric = runs_on("rdma") ? "rdma" : "shm";
	service = server_with(runs_on("tcp") ? "auto" : fabric);
	client_with("auto", service, expect_upgrade);
	client_with("auto", service, expect_order);
	client_with("tcp", service, expect_tcp);
	stop_service(service);

	service = server_with("tcp");
	client_with("auto", service, expect_fall_back);
	client_with(fabric, service, expect_refusal);
	stop_service(service);
	return 0;
}
