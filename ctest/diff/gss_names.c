/* The parts of RPCSEC_GSS that need no KDC: mechanisms, names, errors and XDR routines. */
#include <rpc/rpc.h>
#include <rpc/auth_gss.h>
#include <rpc/rpcsec_gss.h>

#include "check.h"

#define KERBEROS "kerberos_v5"
#define SHOW(call) show(#call, (call) != 0)

static void show(const char *call, int result)
{
	rpc_gss_error_t error;

	rpc_gss_get_error(&error);
	printf("%s: %d, error %d %d\n", call, result, error.rpc_gss_error, error.system_error);
}

static void print(const void *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		printf("%02x", ((const u_char *)bytes)[i]);
	putchar('\n');
}

static void round_trip(xdrproc_t routine, void *object)
{
	_Alignas(4) char wire[256];
	struct rpc_gss_init_res copy = { 0 };
	XDR xdrs;

	for (int pass = 0; pass < 2; pass++, object = &copy) {
		xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
		CHECK(routine(&xdrs, object));
		print(wire, xdr_getpos(&xdrs));
		xdrmem_create(&xdrs, wire, xdr_getpos(&xdrs), XDR_DECODE);
		CHECK(pass || routine(&xdrs, &copy));
	}
	xdr_free(routine, &copy);
}

int main(void)
{
	rpc_gss_principal_t principal;
	rpc_gss_service_t service;
	rpc_gss_OID oid;
	u_int high, low;

	for (char **mechanism = rpc_gss_get_mechanisms(); *mechanism; mechanism++) {
		CHECK(rpc_gss_is_installed(*mechanism) && rpc_gss_mech_to_oid(*mechanism, &oid));
		print(oid->elements, oid->length);
		for (char **qop = rpc_gss_get_mech_info(*mechanism, &service); *qop; qop++) {
			CHECK(rpc_gss_qop_to_num(*qop, *mechanism, &low));
			printf("%s up to %d: %s is %u\n", *mechanism, service, *qop, low);
		}
	}
	SHOW(rpc_gss_get_versions(&high, &low) && high == 1 && low == 1);
	SHOW(rpc_gss_get_versions(NULL, NULL));
	SHOW(rpc_gss_is_installed("other"));
	SHOW(rpc_gss_is_installed(NULL));
	SHOW(rpc_gss_mech_to_oid("other", &oid));
	SHOW(rpc_gss_mech_to_oid(KERBEROS, NULL));
	SHOW(rpc_gss_qop_to_num("other", KERBEROS, &low));
	SHOW(rpc_gss_qop_to_num(NULL, KERBEROS, &low));
	SHOW(rpc_gss_get_mech_info("other", &service));
	SHOW(rpc_gss_get_mech_info(KERBEROS, NULL));
	SHOW(rpc_gss_seccreate(NULL, "a@b", KERBEROS, rpcsec_gss_svc_none, NULL, NULL, NULL));
	SHOW(rpc_gss_set_defaults(NULL, rpcsec_gss_svc_none, NULL));
	SHOW(rpc_gss_max_data_length(NULL, 1));
	SHOW(rpc_gss_set_svc_name("a@b", "other", 0, 1, 1));
	SHOW(rpc_gss_set_svc_name("a@b", KERBEROS, 0, 1, 1));
	SHOW(rpc_gss_set_callback(NULL));
	SHOW(rpc_gss_getcred(NULL, NULL, NULL, NULL));
	SHOW(authgss_service(NULL, RPCSEC_GSS_SVC_NONE));
	SHOW(authgss_get_private_data(NULL, NULL));

	CHECK(rpc_gss_get_principal_name(&principal, KERBEROS, "ann", "admin", "EXAMPLE.TEST"));
	print(principal->name, principal->len);
	free(principal);

	gss_buffer_desc token = { 5, "token" };
	round_trip((xdrproc_t)xdr_rpc_gss_cred, &(struct rpc_gss_cred){ 1, 2, 77, 3, token });
	round_trip((xdrproc_t)xdr_rpc_gss_init_args, &token);
	round_trip((xdrproc_t)xdr_rpc_gss_init_res, &(struct rpc_gss_init_res){ token, 1, 2, 3, token });

	/* Nothing is logged unless asked for. */
	gss_log_debug("%s %d", "debug", 1);
	gss_log_hexdump(token.value, token.length, 0);
	gss_log_status("status", GSS_S_BAD_NAME, 0);
	return 0;
}
