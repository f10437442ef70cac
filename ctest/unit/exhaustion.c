/* A server that runs out of descriptors or memory serves whom it can, does not spin, and recovers. */
#include "../support/service.h"
#include "../support/usage.h"

#include <rdmarpc.h>
#include <sys/resource.h>

static struct service service;

static void limit(pid_t pid, int resource, rlim_t soft)
{
	struct rlimit limits;

	CHECK(prlimit(pid, resource, NULL, &limits) == 0);
	limits.rlim_cur = soft < limits.rlim_max ? soft : limits.rlim_max;
	CHECK(prlimit(pid, resource, &limits, NULL) == 0);
}

static void rests(void)
{
	double before = cpu_seconds(service.pid);

	usleep(120000);
	CHECK(cpu_seconds(service.pid) - before < 0.02);
}

/* Enough calls for an upgrade, which may fail at any of its steps. */
static void use(CLIENT *client)
{
	for (int i = 0; i < 10; i++)
		check_echo(client, 20000, i);
}

static CLIENT *start(void)
{
	service = start_service(standard_dispatch, svc_run);
	CLIENT *client = connect_to(service);

	ping(client);
	return client;
}

static void out_of_descriptors(int spare)
{
	CLIENT *first = start(), *late[10];

	limit(service.pid, RLIMIT_NOFILE, open_descriptors(service.pid) + spare);
	use(first);
	for (int i = 0; i < 10; i++)
		late[i] = connect_to(service);
	use(first);
	rests();
	limit(service.pid, RLIMIT_NOFILE, RLIM_INFINITY);
	for (int i = 0; i < 10; i++) {
		use(late[i]);
		clnt_destroy(late[i]);
	}
	clnt_destroy(first);
	stop_service(service);
}

static void client_out_of_descriptors(int spare)
{
	CLIENT *client = start();

	limit(0, RLIMIT_NOFILE, open_descriptors(getpid()) - 1 + spare);
	use(client);
	limit(0, RLIMIT_NOFILE, RLIM_INFINITY);
	clnt_destroy(client);
	stop_service(service);
}

static void out_of_memory(int upgraded)
{
	CLIENT *greedy = start(), *modest = connect_to(service);
	struct blob blob = new_blob(32 << 20, 0);

	if (upgraded)
		EVENTUALLY(ping(greedy), !strcmp(rdmarpc_clnt_transport(greedy), "shm"));
	limit(service.pid, RLIMIT_AS, (status_field(service.pid, "VmSize:") << 10) + (8 << 20));
	enum clnt_stat status = CALL_WITHIN(patient, greedy, PUT, xdr_blob, &blob, xdr_void, NULL);

	CHECK(status != RPC_SUCCESS && status != RPC_TIMEDOUT);
	use(modest);
	CHECK(!strcmp(rdmarpc_clnt_transport(modest), "tcp"));
	rests();
	limit(service.pid, RLIMIT_AS, RLIM_INFINITY);
	check_put(modest, blob.len);
	free(blob.bytes);
	clnt_destroy(greedy);
	clnt_destroy(modest);
	stop_service(service);
}

int main(void)
{
	for (int spare = 0; spare <= 8; spare++)
		out_of_descriptors(spare);
	for (int spare = 0; spare <= 3; spare++)
		client_out_of_descriptors(spare);
	out_of_memory(0);
	out_of_memory(1);
	return 0;
}
