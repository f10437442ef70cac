/* What programs' XDR routines and handlers do with a call, beyond one request and one reply. */
#include "../support/cases.h"

#include <rpc/svc_dg.h>
#include <rpc/svc_mt.h>

enum { STREAM = FIRST_FREE_PROCEDURE, PEEK, PATCHED, HOLD, RELEASE, GET_LATER, HOLD_UDP, RELEASE_UDP };

/* Rows that are made and checked on the way, in one buffer, as from a database. */
struct rows {
	u_int count, len;
	unsigned passes;
};

static bool_t xdr_rows(XDR *xdrs, struct rows *rows)
{
	bool_t fine = xdr_u_int(xdrs, &rows->count) && xdr_u_int(xdrs, &rows->len);
	char *buffer = malloc(rows->len);

	rows->passes++;
	for (u_int i = 0; fine && i < rows->count; i++) {
		struct blob row = blob_in(buffer, rows->len, i);
		/* Either way is right, and each must agree with the other. */
		int32_t *word = XDR_INLINE(xdrs, BYTES_PER_XDR_UNIT);

		if (!word)
			fine = xdr_u_int(xdrs, &row.seed);
		else if (xdrs->x_op == XDR_ENCODE)
			IXDR_PUT_U_INT32(word, row.seed);
		else
			row.seed = IXDR_GET_U_INT32(word);
		if (xdrs->x_op == XDR_DECODE)
			memset(buffer, 0, rows->len);
		fine = fine && xdr_opaque(xdrs, buffer, rows->len) && is_intact(&row);
	}
	free(buffer);
	return fine;
}

/* A blob after its length in bytes, which the encoder writes last. */
static bool_t xdr_patched(XDR *xdrs, struct blob *blob)
{
	if (xdrs->x_op == XDR_FREE)
		return xdr_blob(xdrs, blob);
	u_int start = xdr_getpos(xdrs), len = 0;
	if (!xdr_u_int(xdrs, &len) || !xdr_blob(xdrs, blob))
		return FALSE;
	u_int end = xdr_getpos(xdrs);
	if (xdrs->x_op == XDR_DECODE)
		return len == end - start && len == RNDUP(blob->len) + 16;
	return xdr_setpos(xdrs, start) && xdr_u_int(xdrs, &(u_int){ end - start }) && xdr_setpos(xdrs, end);
}

static SVCXPRT *_Atomic held;
static u_int held_len;

/* What rpcbind keeps of a call that it has forwarded. */
static struct {
	u_int32_t xid;
	struct sockaddr_in caller;
	SVCAUTH auth;
} forwarded;

static void answer_forwarded_call(SVCXPRT *xprt)
{
	struct svc_dg_data *data = xprt->xp_p2;
	struct blob blob = new_blob(SHORT, SHORT);

	free(xprt->xp_rtaddr.buf);
	xprt->xp_rtaddr.buf = memcpy(malloc(sizeof forwarded.caller), &forwarded.caller, sizeof forwarded.caller);
	xprt->xp_rtaddr.len = xprt->xp_rtaddr.maxlen = sizeof forwarded.caller;
	free(xprt->xp_netid);
	xprt->xp_netid = strdup("udp");
	data->su_xid = forwarded.xid;
	SVC_XP_AUTH(xprt) = forwarded.auth;
	CHECK(svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
	free(blob.bytes);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct rows rows = { 0 };
	struct blob blob = { 0 };

	switch (request->rq_proc) {
	case STREAM:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_rows), &rows) && rows.passes == 1);
		CHECK(svc_sendreply(xprt, XDRPROC(xdr_rows), &rows) && rows.passes == 2);
		break;
	case PEEK:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &blob.seed));
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &blob.seed);
		break;
	case PATCHED:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_patched), &blob));
		CHECK(svc_sendreply(xprt, XDRPROC(xdr_patched), &blob));
		svc_freeargs(xprt, XDRPROC(xdr_patched), &blob);
		break;
	case HOLD:
		CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &held_len));
		held = xprt;
		tally->flag++;
		break;
	case RELEASE:
		blob = new_blob(held_len, 1);
		CHECK(svc_sendreply(held, XDRPROC(xdr_blob), &blob));
		free(blob.bytes);
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		break;
	case HOLD_UDP:
		forwarded.xid = *__rpcb_get_dg_xidp(xprt);
		forwarded.caller = *(struct sockaddr_in *)xprt->xp_rtaddr.buf;
		forwarded.auth = SVC_XP_AUTH(xprt);
		tally->flag++;
		break;
	case RELEASE_UDP:
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		answer_forwarded_call(xprt);
		break;
	case GET_LATER:
		EVENTUALLY(tally->flag);
		tally->flag = 0;
		request->rq_proc = GET;
		/* fall through */
	default:
		standard_dispatch(request, xprt);
	}
}

static struct service service;
static CLIENT *client;

static void begin(void)
{
	service = start_service(dispatch, svc_run);
	client = link_to(service);
}

static void end(void)
{
	finish_with(client);
	stop_service(service);
}

static void routines_run_once_and_reuse_their_buffers(void)
{
	struct rows shapes[] = { { 3, 5, 0 }, { 3000, 61, 0 }, { 30, 5001, 0 }, { 12, VAST / 12, 0 } };

	begin();
	for (struct rows *sent = shapes; sent < shapes + 4; sent++) {
		struct rows received = { 0 };

		CHECK_CALL(client, STREAM, xdr_rows, sent, xdr_rows, &received);
		CHECK(sent->passes == 1 && received.passes == 1 && received.count == sent->count);
	}
	end();
}

static void what_is_not_read_is_discarded(void)
{
	begin();
	FOR_EACH_SIZE(len) {
		struct blob blob = new_blob(len, len + 1);
		u_int seed = 0;

		CHECK_CALL(client, PEEK, xdr_blob, &blob, xdr_u_int, &seed);
		CHECK(seed == len + 1);
		CHECK_CALL(client, NULLPROC, xdr_blob, &blob, xdr_void, NULL);
		CHECK_CALL(client, GET, xdr_u_int, &len, xdr_u_int, &seed);
		CHECK(seed == len);
		free(blob.bytes);
	}
	end();
}

static void encoders_patch_earlier_bytes(void)
{
	begin();
	FOR_EACH_SIZE(len) {
		struct blob sent = new_blob(len + 1, len), received = { 0 };

		CHECK_CALL(client, PATCHED, xdr_patched, &sent, xdr_patched, &received);
		CHECK(received.len == sent.len && is_intact(&received));
		free(sent.bytes);
		free(received.bytes);
	}
	end();
}

/* There are many more of them than a link has credits. COUNT checks their order. */
static void batched_calls_keep_their_order(void)
{
	u_int next = 0;

	service = start_service(dispatch, svc_run);
	client = connect_to(service);
	for (int round = 0; round < 4; round++) {
		for (int i = 0; i < (is_slow() ? 150 : 3000); i++, next++)
			CHECK(CALL_WITHIN(at_once, client, COUNT, xdr_u_int, &next, NULL, NULL) == RPC_SUCCESS);
		ping(client);
		CHECK(tally->counted == next);
	}
	upgraded(client);
	end();
}

static void zero_timeout_sends_at_once(void)
{
	begin();
	for (u_int next = 0; next < 3; next++) {
		CHECK(CALL_WITHIN(at_once, client, COUNT, xdr_u_int, &next, xdr_void, NULL) == RPC_TIMEDOUT);
		EVENTUALLY(tally->counted == next + 1);
	}
	/* These are answered, and nobody waits for the answers. */
	for (u_int len = 0; len < 200; len++)
		CHECK(CALL_WITHIN(at_once, client, GET, xdr_u_int, &(u_int){ len == 7 ? LONG : len }, xdr_void, NULL) == RPC_TIMEDOUT);
	check_echo(client, LONG, 1);
	EVENTUALLY(tally->runs == 204);
	end();
}

static void late_reply_is_skipped(void)
{
	struct timeval briefly = { 0, 10000 };

	begin();
	FOR_EACH_SIZE(len) {
		struct blob late = { 0 };

		/* So that the client has made room for the reply. */
		tally->flag = 1;
		check_get_by(client, GET_LATER, len);
		CHECK(CALL_WITHIN(briefly, client, GET_LATER, xdr_u_int, &len, xdr_blob, &late) == RPC_TIMEDOUT);
		tally->flag = 1;
		check_echo(client, LONG, len);
		EVENTUALLY(!tally->flag);
		CHECK(late.len == 0 && late.bytes == NULL);
	}
	EVENTUALLY(tally->runs == 9);
	end();
}

static void reply_comes_from_another_connections_handler(void)
{
	unsigned holds = 0;

	service = start_service(dispatch, svc_run);
	pid_t waiter = spawn();
	client = link_to(service);
	FOR_EACH_SIZE(len) {
		if (waiter == 0) {
			check_get_by(client, HOLD, len);
			continue;
		}
		holds++;
		EVENTUALLY(tally->flag == holds);
		ping(client);
		CHECK_CALL(client, RELEASE, xdr_void, NULL, xdr_void, NULL);
	}
	if (waiter == 0) {
		finish_with(client);
		exit(0);
	}
	await_success(waiter);
	end();
}

static void udp_reply_is_deferred_as_rpcbind_does(void)
{
	service = start_service(dispatch, svc_run);
	pid_t waiter = spawn();
	client = udp_client_of(service);
	if (waiter == 0) {
		check_get_by(client, HOLD_UDP, SHORT);
		clnt_destroy(client);
		exit(0);
	}
	EVENTUALLY(tally->flag);
	CHECK_CALL(client, RELEASE_UDP, xdr_void, NULL, xdr_void, NULL);
	await_success(waiter);
	check_echo(client, SHORT, 1);
	clnt_destroy(client);
	stop_service(service);
}

static void record_limit_ends_only_the_offender(void)
{
	struct blob blob = new_blob(LONG, 1);

	CHECK(rpc_control(RPC_SVC_CONNMAXREC_SET, &(int){ 9000 }));
	begin();
	CLIENT *offender = link_to(service);
	check_put(offender, 8900);
	check_get(offender, VAST);
	enum clnt_stat status = CALL_WITHIN(patient, offender, PUT, xdr_blob, &blob, xdr_void, NULL);
	CHECK((status == RPC_CANTRECV || status == RPC_CANTSEND) && tally->runs == 2);
	free(blob.bytes);
	clnt_destroy(offender);
	CHECK(is_upgraded(client));
	clnt_destroy(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(routines_run_once_and_reuse_their_buffers), CASE(what_is_not_read_is_discarded),
			 CASE(encoders_patch_earlier_bytes), SERIAL_CASE(batched_calls_keep_their_order),
			 CASE(zero_timeout_sends_at_once), CASE(late_reply_is_skipped),
			 CASE(reply_comes_from_another_connections_handler),
			 CASE(udp_reply_is_deferred_as_rpcbind_does), CASE(record_limit_ends_only_the_offender));
}
