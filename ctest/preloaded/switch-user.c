/* Makes a root server stay another user from each reply to the next call, as unfs3 does with seteuid.
 * It answers NULL calls as root, and all calls while /run/keep-user exists. The example itself uses
 * setfsuid, which keeps CAP_IPC_LOCK. */
#include "check.h"

#include <dlfcn.h>
#include <rpc/rpc.h>

#define NEXT(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

enum { NOBODY = 65534 };

bool_t svc_sendreply(SVCXPRT *transport, xdrproc_t encode, void *results)
{
	int stays_root = encode == (xdrproc_t)xdr_void || access("/run/keep-user", F_OK) == 0;

	CHECK(seteuid(0) == 0 && (stays_root || seteuid(NOBODY) == 0));
	return NEXT(svc_sendreply)(transport, encode, results);
}
