/* Calls and replies as structures: their bytes, damaged copies of them, and their errors in words. */
#include <rpc/rpc.h>
#include <string.h>

#include "check.h"

static _Alignas(4) char wire[1024];
static char filler[MAX_AUTH_BYTES + 1] = "a credential";

static u_int encode(xdrproc_t routine, struct rpc_msg *message)
{
	XDR xdrs;

	xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
	u_int length = routine(&xdrs, message) ? xdr_getpos(&xdrs) : 0;
	for (u_int i = 0; i < length; i++)
		printf("%02x", (u_char)wire[i]);
	printf(" (%u)\n", length);
	return length;
}

static void decode_call(u_int length)
{
	struct rpc_msg message = { 0 };
	XDR xdrs;

	xdrmem_create(&xdrs, wire, length, XDR_DECODE);
	if (xdr_callmsg(&xdrs, &message))
		encode((xdrproc_t)xdr_callmsg, &message);
	else
		puts("refused");
	free(message.rm_call.cb_cred.oa_base);
	free(message.rm_call.cb_verf.oa_base);
}

static void calls(void)
{
	struct rpc_msg call = { .rm_xid = 7, .rm_direction = REPLY };
	static const u_int lengths[] = { 0, 5, MAX_AUTH_BYTES + 1, MAX_AUTH_BYTES, 12 };
	u_int length = 0;

	call.rm_call = (struct call_body){ 3, 100003, 4, 1, { AUTH_SYS, filler, 0 }, { 9, filler, 4 } };
	CHECK(!encode((xdrproc_t)xdr_callmsg, &call));
	CHECK(encode((xdrproc_t)xdr_callhdr, &call) == 20);
	for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
		call.rm_call.cb_cred.oa_length = lengths[i];
		/* libtirpc does not always write the padding. */
		memset(wire, 0, sizeof wire);
		length = encode((xdrproc_t)xdr_callmsg, &call);
	}
	for (u_int at = 0; at < length; at += 4) {
		decode_call(at);
		wire[at] ^= 1;
		decode_call(length);
		encode((xdrproc_t)xdr_callmsg, &call);
	}
}

static struct rpc_err error;

static void get_error(CLIENT *client, struct rpc_err *to)
{
	(void)client;
	*to = error;
}

static CLIENT failed = { .cl_ops = &(struct clnt_ops){ .cl_geterr = get_error } };

static void reply(int status, int detail)
{
	int result = 42;
	struct rpc_msg sent = { .rm_xid = 7, .rm_direction = REPLY, .rm_reply.rp_stat = status };
	struct rpc_msg received = { 0 };
	XDR xdrs;

	if (status == MSG_ACCEPTED) {
		sent.acpted_rply = (struct accepted_reply){ { 9, filler, 6 }, detail, { { 2, 5 } } };
		if (detail == SUCCESS) {
			sent.acpted_rply.ar_results.where = (char *)&result;
			sent.acpted_rply.ar_results.proc = (xdrproc_t)xdr_int;
			received.acpted_rply.ar_results = sent.acpted_rply.ar_results;
		}
	} else {
		sent.rjcted_rply = (struct rejected_reply){ detail, { { 2, 5 } } };
	}
	memset(&error, 0xff, sizeof error);
	_seterr_reply(&sent, &error);
	printf("%d %d %s\n", error.re_lb.s1, error.re_lb.s2, clnt_sperror(&failed, "reply"));
	/* libtirpc aborts on such a rejection. */
	if (status == MSG_DENIED && detail > AUTH_ERROR)
		return;

	u_int length = encode((xdrproc_t)xdr_replymsg, &sent);
	xdrmem_create(&xdrs, wire, length, XDR_DECODE);
	if (length) {
		CHECK(xdr_replymsg(&xdrs, &received) && encode((xdrproc_t)xdr_replymsg, &received) == length);
		xdr_free((xdrproc_t)xdr_replymsg, &received);
	}
}

static void words(void)
{
	char prefix[300] = "";

	for (int status = -1; status < 30; status++) {
		error = (struct rpc_err){ status, { .RE_vers = { ECONNRESET, -3 } } };
		printf("%s|%s\n", clnt_sperrno(status), clnt_sperror(&failed, "call"));
		rpc_createerr.cf_stat = status;
		rpc_createerr.cf_error = error;
		puts(clnt_spcreateerror("create"));
		rpc_createerr.cf_stat = RPC_PMAPFAILURE;
		puts(clnt_spcreateerror("look-up"));
		error = (struct rpc_err){ RPC_AUTHERROR, { .RE_why = status } };
		puts(clnt_sperror(&failed, ""));
	}
	clnt_perrno(RPC_TIMEDOUT);
	clnt_perror(&failed, "call");
	clnt_pcreateerror("create");
	CHECK(!clnt_sperror(&failed, NULL) && !clnt_sperror(NULL, "") && !clnt_spcreateerror(NULL));
	memset(prefix, 'p', sizeof prefix - 1);
	puts(clnt_sperror(&failed, prefix));
	puts(clnt_spcreateerror(prefix));
}

int main(void)
{
	calls();
	for (int status = 0; status < 3; status++)
		for (int detail = 0; detail < 7; detail++)
			reply(status, detail);
	words();
	return 0;
}
