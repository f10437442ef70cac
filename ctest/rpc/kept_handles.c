/* What a program keeps beyond a handler's return or a fork still works: handles, arguments, sockets. */
#include "../support/callers.h"
#include "../support/waiting.h"

enum {
	KEEP = FIRST_OWN_PROCEDURE, /* notes its own handle, and replies */
	UNREGISTER_KEPT,
	REGISTER_KEPT,
	DESTROY_KEPT,
};

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static SVCXPRT *_Atomic kept;

	switch (request->rq_proc) {
	case KEEP:
		kept = xprt;
		break;
	case UNREGISTER_KEPT:
		xprt_unregister(kept);
		break;
	case REGISTER_KEPT:
		xprt_register(kept);
		break;
	case DESTROY_KEPT:
		svc_destroy(kept);
		break;
	default:
		waiting_dispatch(request, xprt);
		return;
	}
	svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
}

static void ask(CLIENT *client, rpcproc_t procedure)
{
	CHECK_CALL(client, procedure, xdr_void, NULL, xdr_void, NULL);
}

/* The unanswered call gives the next a handle of its own even without workers. */
static CLIENT *client_with_kept_handle(void)
{
	CLIENT *client = link_to(service);

	let_time_out(client, SILENT, SHORT);
	ask(client, KEEP);
	ping(client);
	return client;
}

static void an_answered_handle_destroys_its_connection(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = client_with_kept_handle();

	ask(control, DESTROY_KEPT);
	enum clnt_stat status = CALL_WITHIN(patient, client, NULLPROC, xdr_void, NULL, xdr_void, NULL);
	CHECK(status == RPC_CANTRECV || status == RPC_CANTSEND);
	clnt_destroy(client);
	end();
}

static void an_answered_handle_unregisters_and_registers(void)
{
	begin_with(dispatch, svc_run);
	CLIENT *client = client_with_kept_handle();

	ask(control, UNREGISTER_KEPT);
	struct echo *echo = start_echo(client, ECHO, SHORT);
	usleep(100000);
	CHECK(tally->runs == 0);
	ask(control, REGISTER_KEPT);
	finish_echo(echo);
	finish_with(client);
	end();
}

int main(void)
{
	return RUN_CASES(CASE(an_answered_handle_destroys_its_connection),
			 CASE(an_answered_handle_unregisters_and_registers));
}
