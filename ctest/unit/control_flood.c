/* A client that reads nothing and sends control calls without end, while a handler waits for its answer
 * to a callback, loses its connection before it costs the server memory. */
#include "../support/cases.h"
#include "../support/wire.h"

enum { CALL_BACK = FIRST_FREE_PROCEDURE, CONTROL_PROGRAM = 0x3f52444d, CONTROL_VERSION = 2, FENCE = 5, BATCH = 1024 };

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc != CALL_BACK)
		return standard_dispatch(request, xprt);
	CLIENT *back = rdmarpc_svc_callback(xprt, 0x40000099, 1);

	tally->flag = CALL_WITHIN(patient, back, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	clnt_destroy(back);
}

/* Another version's calls are answered too, with the one that the server has. */
static void flood(uint32_t version)
{
	static uint32_t calls[BATCH][11];
	uint32_t words[] = { LAST_FRAGMENT | 40, 1, CALL, 2, CONTROL_PROGRAM, version, FENCE, 0, 0, 0, 0 };
	struct service service = start_service(dispatch, svc_run);
	int fd = connected_socket(SOCK_STREAM, &service.address);
	size_t sent = 0;

	for (size_t index = 0; index < BATCH * 11; index++)
		calls[index / 11][index % 11] = htonl(words[index % 11]);
	send_words(fd, WORDS(1, CALL, 2, TEST_PROGRAM, TEST_VERSION, CALL_BACK, 0, 0, 0, 0));
	CHECK(is_readable(fd, 10000));
	long before = status_field(service.pid, "VmHWM:");

	while (send(fd, calls, sizeof calls, MSG_NOSIGNAL) == sizeof calls)
		CHECK((sent += sizeof calls) < 256 << 20);
	EVENTUALLY(tally->flag == RPC_CANTRECV);
	CHECK_AT_MOST((status_field(service.pid, "VmHWM:") - before) / 1024.0, 8);
	close(fd);
	CLIENT *other = connect_to(service);

	ping(other);
	clnt_destroy(other);
	stop_service(service);
}

int main(void)
{
	flood(CONTROL_VERSION);
	flood(CONTROL_VERSION + 1);
	return 0;
}
