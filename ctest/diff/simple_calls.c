/* The calls that need no handle: rpc_reg, registerrpc, rpc_call and callrpc. */
#include "binding.h"

enum { SHOUT = 2, NOTHING };

static char *twice(char *argument)
{
	static int result;

	result = *(int *)argument * 2;
	return (char *)&result;
}

static char *shout(char *argument)
{
	static char line[64], *result = line;

	snprintf(line, sizeof line, "%s!", *(char **)argument);
	return (char *)&result;
}

static char *nothing(char *argument)
{
	(void)argument;
	return NULL;
}

static void setup(void)
{
	xdrproc_t number = ROUTINE(xdr_int), string = ROUTINE(xdr_wrapstring);

	SHOW(rpc_reg(DOUBLER, 1, DOUBLE, twice, number, number, NULL));
	SHOW(rpc_reg(DOUBLER, 1, SHOUT, shout, string, string, "visible"));
	SHOW(rpc_reg(DOUBLER, 1, NOTHING, nothing, ROUTINE(xdr_void), ROUTINE(xdr_void), "tcp"));
	SHOW(rpc_reg(DOUBLER, 1, NULLPROC, twice, number, number, NULL));
	SHOW(rpc_reg(DOUBLER, 1, 9, twice, number, number, "nonesuch"));
	SHOW(registerrpc(DOUBLER, 2, DOUBLE, (char *(*)(char[UDPMSGSIZE]))twice, number, number));
}

static void call(const char *host, rpcprog_t program, rpcvers_t version, const char *nettype)
{
	int value = 4, result = 0;
	enum clnt_stat status = rpc_call(host, program, version, DOUBLE, ROUTINE(xdr_int), (char *)&value,
					 ROUTINE(xdr_int), (char *)&result, nettype);

	printf("%s %x %u %s: status %d, result %d\n", host, program, version, text(nettype), status, result);
}

int main(void)
{
	pid_t server = serve_in_child(setup), child;
	xdrproc_t none = ROUTINE(xdr_void), number = ROUTINE(xdr_int), string = ROUTINE(xdr_wrapstring);
	char *word = "hey", *answer = NULL;
	int value = 5, result = 0, status, lowest;

	call("localhost", DOUBLER, 1, NULL);
	call("localhost", DOUBLER, 1, "tcp");
	call("::1", DOUBLER, 1, "udp");
	call("localhost", DOUBLER, 2, "udp");
	call("localhost", DOUBLER, 3, "udp");
	call("localhost", UNREGISTERED, 1, "udp");
	call("no such host", DOUBLER, 1, "udp");
	call("localhost", DOUBLER, 1, "nonesuch");
	SHOW(rpc_call("localhost", DOUBLER, 1, SHOUT, string, (char *)&word, string, (char *)&answer, "tcp"));
	printf("%s\n", answer);
	free(answer);
	SHOW(rpc_call("localhost", DOUBLER, 1, NOTHING, none, NULL, none, NULL, "tcp"));
	SHOW(rpc_call("localhost", DOUBLER, 1, NULLPROC, none, NULL, none, NULL, "tcp"));
	SHOW(rpc_call("localhost", DOUBLER, 1, DOUBLE, none, NULL, none, NULL, "tcp"));
	SHOW(callrpc("localhost", DOUBLER, 2, DOUBLE, number, &value, number, &result));
	CHECK(result == 10);

	/* The handle is kept between calls, and a child makes its own. */
	call("localhost", DOUBLER, 1, "tcp");
	CHECK(close(lowest = dup(1)) == 0);
	call("localhost", DOUBLER, 1, "tcp");
	CHECK(dup(1) == lowest);
	fflush(stdout);
	if ((child = fork()) == 0) {
		call("localhost", DOUBLER, 1, "tcp");
		exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	call("localhost", DOUBLER, 1, "tcp");
	stop_child(server);
	CHECK(rpcb_unset(DOUBLER, 1, NULL) && rpcb_unset(DOUBLER, 2, NULL));
	return 0;
}
