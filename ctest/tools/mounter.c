/* Asks rpc.mountd for a directory's file handle (RFC 1813, appendix I), and prints the answer.
 *
 *   mounter tcp|udp HOST DIRECTORY
 */
#include "binding.h"

enum { MOUNT = 100005, MNT = 1, MAX_HANDLE = 64 };

static bool_t xdr_answer(XDR *xdrs)
{
	char handle[MAX_HANDLE], *at = handle;
	unsigned status, length = 0;

	CHECK(xdr_u_int(xdrs, &status) && (status != 0 || xdr_bytes(xdrs, &at, &length, MAX_HANDLE)));
	printf("status %u, handle ", status);
	for (unsigned i = 0; i < length; i++)
		printf("%02x", (unsigned char)handle[i]);
	printf("\n");
	return TRUE;
}

int main(int argc, char **argv)
{
	struct timeval timeout = { 60, 0 };
	CLIENT *mountd;

	CHECK(argc == 4 && (mountd = clnt_create(argv[2], MOUNT, 3, argv[1])) != NULL);
	mountd->cl_auth = authunix_create_default();
	CHECK(clnt_call(mountd, MNT, ROUTINE(xdr_wrapstring), &argv[3], ROUTINE(xdr_answer), NULL, timeout) ==
	      RPC_SUCCESS);
	auth_destroy(mountd->cl_auth);
	clnt_destroy(mountd);
	return 0;
}
