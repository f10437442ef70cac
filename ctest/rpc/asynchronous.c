/* rdmarpc_submit and its relatives. */
#include "../support/service.h"

#include <poll.h>
#include <rdmarpc.h>

/* More than any link has credits for. */
#define IN_FLIGHT 100

struct echo {
	rdmarpc_call *call;
	struct blob result;
	u_int len;
};

static void submit_all(CLIENT *client, struct echo *echoes, u_int count, u_int longest)
{
	for (u_int index = 0; index < count; index++) {
		struct blob blob = new_blob(longest >> index % 16, index);

		echoes[index] = (struct echo){ .len = blob.len };
		echoes[index].call = rdmarpc_submit(client, ECHO, XDRPROC(xdr_blob), &blob, XDRPROC(xdr_blob),
						    &echoes[index].result, patient);
		CHECK(echoes[index].call != NULL);
		memset(blob.bytes, 0, blob.len); /* ordinary arguments have been taken */
		free(blob.bytes);
	}
}

static void check_result(struct echo *echoes, u_int index)
{
	struct echo *echo = &echoes[index];

	CHECK(echo->result.seed == index && echo->result.len == echo->len && is_intact(&echo->result));
	xdr_free(XDRPROC(xdr_blob), &echo->result);
	echo->call = NULL;
}

static int is_readable(CLIENT *client, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = rdmarpc_clnt_fd(client), .events = POLLIN }, 1, milliseconds) == 1;
}

static void check_waiting(CLIENT *client, u_int count, u_int longest)
{
	struct echo echoes[IN_FLIGHT];

	submit_all(client, echoes, count, longest);
	ping(client); /* ordinary calls mix in */
	for (u_int index = count; index-- > 0;) {
		CHECK(succeeded(client, rdmarpc_wait(echoes[index].call)));
		check_result(echoes, index);
	}
}

static void check_event_loop(CLIENT *client, u_int count, u_int longest)
{
	struct echo echoes[IN_FLIGHT];

	CHECK(rdmarpc_clnt_fd(client) >= 0 && !is_readable(client, 0));
	submit_all(client, echoes, count, longest);
	for (u_int left = count; left > 0;) {
		CHECK(is_readable(client, 50000));
		for (u_int index = 0; index < count; index++) {
			enum clnt_stat status = echoes[index].call ? rdmarpc_poll(echoes[index].call) : RPC_INPROGRESS;

			if (status != RPC_INPROGRESS) {
				CHECK(succeeded(client, status));
				check_result(echoes, index);
				left--;
			}
		}
	}
	CHECK(!is_readable(client, 0));
}

static enum clnt_stat loop_until_finished(CLIENT *client, rdmarpc_call *call)
{
	enum clnt_stat status;

	do
		CHECK(is_readable(client, 50000));
	while ((status = rdmarpc_poll(call)) == RPC_INPROGRESS);
	return status;
}

static rdmarpc_call *submit_nap(CLIENT *client, u_int *nap, struct timeval timeout)
{
	rdmarpc_call *call = rdmarpc_submit(client, NAP, XDRPROC(xdr_u_int), nap, XDRPROC(xdr_u_int), nap, timeout);

	CHECK(call != NULL);
	return call;
}

static bool_t xdr_refuse(XDR *xdrs, void *nothing)
{
	(void)xdrs, (void)nothing;
	return FALSE;
}

int main(void)
{
	struct service service = start_service(standard_dispatch, svc_run);
	CLIENT *client = connect_to(service), *udp = udp_client_of(service);
	struct echo echoes[IN_FLIGHT];
	struct rpc_err error;
	rdmarpc_call *call;
	u_int nap = 300000;

	check_waiting(client, IN_FLIGHT, 200001);
	check_event_loop(client, IN_FLIGHT, 200001);
	check_waiting(udp, 8, 1001);
	check_event_loop(udp, 8, 1001);
	CHECK(tally->runs == 2 * IN_FLIGHT + 16);

	/* Cancelled calls leave their results alone, and give their credits back. */
	submit_all(client, echoes, IN_FLIGHT, 200001);
	for (u_int index = 0; index < IN_FLIGHT; index++)
		rdmarpc_cancel(echoes[index].call);
	rdmarpc_cancel(NULL);
	check_echo(client, 200001, 1);
	for (u_int index = 0; index < IN_FLIGHT; index++)
		CHECK(echoes[index].result.bytes == NULL);

	/* A timeout, an error and a server's death each wake the event loop. */
	call = submit_nap(client, &nap, (struct timeval){ 0, 20000 });
	CHECK(loop_until_finished(client, call) == RPC_TIMEDOUT);
	call = rdmarpc_submit(client, 999, XDRPROC(xdr_void), NULL, XDRPROC(xdr_void), NULL, patient);
	CHECK(call && loop_until_finished(client, call) == RPC_PROCUNAVAIL);
	CHECK(!rdmarpc_submit(client, ECHO, XDRPROC(xdr_refuse), NULL, XDRPROC(xdr_void), NULL, patient));
	clnt_geterr(client, &error);
	CHECK(error.re_status == RPC_CANTENCODEARGS && rdmarpc_counter("failovers") == 0);
	nap = 30000000;
	call = submit_nap(client, &nap, patient);
	stop_service(service);
	CHECK(loop_until_finished(client, call) == RPC_CANTRECV);

	clnt_destroy(udp);
	clnt_destroy(client);
	return 0;
}
