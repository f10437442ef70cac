/* A server with an open connection and no calls is never woken, and each end counts its calls. */
#include "../support/service.h"
#include "../support/usage.h"

#include <rdmarpc.h>

static int sleeps_for_a_while(pid_t pid)
{
	long wakes = status_field(pid, "voluntary_ctxt_switches:");
	double cpu = cpu_seconds(pid);

	usleep(1200000);
	return status_field(pid, "voluntary_ctxt_switches:") == wakes && cpu_seconds(pid) == cpu;
}

int main(void)
{
	struct service service = start_service(standard_dispatch, svc_run);
	CLIENT *client = connect_to(service);

	for (int i = 0; i < 20; i++)
		check_echo(client, 100000, i);
	EVENTUALLY(sleeps_for_a_while(service.pid));
	CHECK(rdmarpc_counter("calls") == 20 && rdmarpc_counter("latency_ns") > 0);
	ping(client);
	clnt_destroy(client);
	CHECK(rdmarpc_counter("calls") == 21 && rdmarpc_counter("latency_ns") == 0);
	stop_service(service);
	return 0;
}
