/* AUTH_NONE, AUTH_SYS and programs' own flavours, from the client's handle to the server's check. */
#include <rpc/rpc.h>
#include <rpc/svc_mt.h>
#include <string.h>
#include <time.h>

#include "check.h"

#define OWN_FLAVOUR 390003

static _Alignas(4) char wire[1024];
static struct rpc_msg call;

/* Marshals the handle, and decodes the result into `call`. */
static void send_credential(AUTH *auth)
{
	static char credential[MAX_AUTH_BYTES], verifier[MAX_AUTH_BYTES];
	XDR xdrs;

	xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
	CHECK(AUTH_MARSHALL(auth, &xdrs));
	printf("%u bytes, flavour %d\n", xdr_getpos(&xdrs), auth->ah_cred.oa_flavor);
	xdrmem_create(&xdrs, wire, xdr_getpos(&xdrs), XDR_DECODE);
	call.rm_call.cb_cred.oa_base = credential;
	call.rm_call.cb_verf.oa_base = verifier;
	CHECK(xdr_opaque_auth(&xdrs, &call.rm_call.cb_cred) && xdr_opaque_auth(&xdrs, &call.rm_call.cb_verf));
	CHECK(call.rm_call.cb_cred.oa_length == auth->ah_cred.oa_length);
	CHECK(!auth->ah_cred.oa_length || !memcmp(credential, auth->ah_cred.oa_base, auth->ah_cred.oa_length));
}

static enum auth_stat receive_credential(void)
{
	_Alignas(8) char area[MAX_AUTH_BYTES], verifier[MAX_AUTH_BYTES];
	SVCXPRT_EXT extension = { 0 };
	SVCXPRT xprt = { .xp_p3 = &extension, .xp_verf = { 77, verifier, 77 } };
	struct svc_req request = { .rq_xprt = &xprt, .rq_clntcred = area };
	struct authunix_parms *parms = (void *)area;
	enum auth_stat status = _authenticate(&request, &call);

	printf("status %d, flavour %d, verifier %d of %u", status, request.rq_cred.oa_flavor,
	       xprt.xp_verf.oa_flavor, xprt.xp_verf.oa_length);
	if (status == AUTH_OK && request.rq_cred.oa_flavor == AUTH_SYS) {
		CHECK(labs((long)parms->aup_time - time(NULL)) < 600);
		printf(", %s %u:%u", parms->aup_machname, parms->aup_uid, parms->aup_gid);
		for (u_int i = 0; i < parms->aup_len; i++)
			printf(" %u", parms->aup_gids[i]);
	}
	CHECK(SVCAUTH_UNWRAP(&extension.xp_auth, NULL, (xdrproc_t)xdr_void, NULL));
	putchar('\n');
	return status;
}

static void present(AUTH *auth)
{
	CHECK(auth);
	send_credential(auth);
	CHECK(receive_credential() == AUTH_OK);
	CHECK(AUTH_VALIDATE(auth, &_null_auth) && !AUTH_REFRESH(auth, NULL));
	AUTH_DESTROY(auth);
}

static void short_credentials(AUTH *auth)
{
	uint32_t body[] = { htonl(AUTH_SHORT), htonl(4), 0x01020304 };
	struct opaque_auth verifier = { AUTH_SHORT, (char *)body, sizeof body };

	CHECK(AUTH_VALIDATE(auth, &verifier));
	send_credential(auth);
	CHECK(receive_credential() == AUTH_REJECTEDCRED && AUTH_REFRESH(auth, NULL));
	send_credential(auth);
	CHECK(receive_credential() == AUTH_OK && AUTH_VALIDATE(auth, &verifier));
	verifier.oa_length = 8;
	CHECK(AUTH_VALIDATE(auth, &verifier));
	present(auth);
}

static enum auth_stat too_weak(struct svc_req *request, struct rpc_msg *message)
{
	CHECK(request->rq_cred.oa_flavor == OWN_FLAVOUR && message == &call);
	return AUTH_TOOWEAK;
}

int main(void)
{
	gid_t groups[NGRPS + 1] = { 5, 6, -7 };
	char name[MAX_MACHINE_NAME + 2] = "";

	present(authnone_create());
	present(authunix_create_default());
	present(authunix_create("", 0, 0, 0, NULL));
	short_credentials(authunix_create("short", 1, 2, 3, groups));
	memset(name, 'n', sizeof name - 1);
	present(authunix_create(name + 1, -2, -3, NGRPS, groups));

	AUTH *auth = authunix_create("damaged", 1, 2, 3, groups);
	send_credential(auth);
	CHECK(receive_credential() == AUTH_OK);
	call.rm_call.cb_cred.oa_base[27] = NGRPS + 1;
	CHECK(receive_credential() == AUTH_BADCRED);
	call.rm_call.cb_cred.oa_base[6] = 1; /* in the name's length */
	CHECK(receive_credential() == AUTH_BADCRED);
	call.rm_call.cb_cred.oa_flavor = AUTH_DES;
	CHECK(receive_credential() != AUTH_OK);
	AUTH_DESTROY(auth);

	for (int flavour = 0; flavour <= RPCSEC_GSS; flavour++)
		printf("registering %d: %d\n", flavour, svc_auth_reg(flavour, too_weak));
	call.rm_call.cb_cred.oa_flavor = OWN_FLAVOUR;
	CHECK(receive_credential() == AUTH_REJECTEDCRED);
	CHECK(svc_auth_reg(OWN_FLAVOUR, too_weak) == 0 && svc_auth_reg(OWN_FLAVOUR, too_weak) == 1);
	CHECK(receive_credential() == AUTH_TOOWEAK);
	return 0;
}
