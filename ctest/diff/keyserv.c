/* The key functions against a key server of the test's own, which prints what it is sent. */
#include <rpc/rpc.h>
#include <rpc/key_prot.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "check.h"

/* libtirpc exports these, and no header declares them. */
int key_encryptsession_pk(char *, netobj *, des_block *);
int key_decryptsession_pk(char *, netobj *, des_block *);
int key_get_conv(char *, des_block *);
int key_setnet(key_netstarg *);
extern cryptkeyres *(*__key_encryptsession_pk_LOCAL)(uid_t, cryptkeyarg2 *);
extern cryptkeyres *(*__key_decryptsession_pk_LOCAL)(uid_t, cryptkeyarg2 *);
extern des_block *(*__key_gendes_LOCAL)(uid_t, void *);

#define X(name) ((xdrproc_t)xdr_##name)
#define CALLS_IN_A_ROUND 9

static void print(xdrproc_t routine, void *object)
{
	_Alignas(4) char wire[512];
	XDR xdrs;

	xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
	CHECK(routine(&xdrs, object));
	for (u_int i = 0; i < xdr_getpos(&xdrs); i++)
		printf("%02x", (u_char)wire[i]);
	putchar('\n');
}

/* Every call of the first round succeeds, and every later one fails. */
static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static int calls;
	keystatus status = calls++ < CALLS_IN_A_ROUND ? KEY_SUCCESS : KEY_NOSECRET;
	cryptkeyres key = { status, { { .key = { request->rq_proc, 7 } } } };
	key_netstres keys = { status, { { "secret", "public", "unix.0@example" } } };
	const struct {
		xdrproc_t argument, result;
		void *value;
	} procedures[] = {
		[KEY_SET] = { X(keybuf), X(keystatus), &status },
		[KEY_ENCRYPT] = { X(cryptkeyarg), X(cryptkeyres), &key },
		[KEY_DECRYPT] = { X(cryptkeyarg), X(cryptkeyres), &key },
		[KEY_GEN] = { X(void), X(des_block), &key.cryptkeyres_u },
		[KEY_ENCRYPT_PK] = { X(cryptkeyarg2), X(cryptkeyres), &key },
		[KEY_DECRYPT_PK] = { X(cryptkeyarg2), X(cryptkeyres), &key },
		[KEY_NET_PUT] = { X(key_netstarg), X(keystatus), &status },
		[KEY_NET_GET] = { X(void), X(key_netstres), &keys },
		[KEY_GET_CONV] = { X(keybuf), X(cryptkeyres), &key },
	}, *procedure = &procedures[request->rq_proc];
	struct authunix_parms *caller = request->rq_clntcred;
	key_netstarg argument = { 0 };

	CHECK(request->rq_cred.oa_flavor == AUTH_SYS && svc_getargs(xprt, procedure->argument, &argument));
	printf("procedure %u of version %u from %u: ", request->rq_proc, request->rq_vers, caller->aup_uid);
	print(procedure->argument, &argument);
	CHECK(svc_freeargs(xprt, procedure->argument, &argument));
	CHECK(svc_sendreply(xprt, procedure->result, procedure->value));
}

static des_block key = { .key = { 1, 2 } };
static netobj public = { 3, "pub" };

static void show(int result)
{
	printf("%d, key %u %u\n", result, key.key.high, key.key.low);
}

static void round_of_calls(void)
{
	key_netstarg keys = { "secret", "public", "unix.0@example" };

	show(key_setsecret(keys.st_priv_key));
	show(key_setnet(&keys));
	show(key_secretkey_is_set());
	show(key_encryptsession("unix.a@example", &key));
	show(key_decryptsession("unix.b@example", &key));
	show(key_encryptsession_pk("unix.c@example", &public, &key));
	show(key_decryptsession_pk("unix.d@example", &public, &key));
	show(key_get_conv(keys.st_pub_key, &key));
	show(key_gendes(&key));
}

static cryptkeyres *own_crypt(uid_t uid, cryptkeyarg2 *argument)
{
	static cryptkeyres reply;

	print(X(cryptkeyarg2), argument);
	reply.cryptkeyres_u.deskey.key.low += 100 + uid;
	return &reply;
}

static des_block *own_generate(uid_t uid, void *unused)
{
	static des_block made = { .key = { 8, 9 } };

	CHECK(uid == geteuid() && !unused);
	return &made;
}

static pid_t start_server(void)
{
	struct sockaddr_un address = { AF_LOCAL, "/run/keyservsock" };
	struct t_bind place = { { sizeof address, sizeof address, &address }, 8 };
	struct netconfig *local = getnetconfigent("local");
	int ready[2];
	char byte;

	CHECK(local && !pipe(ready));
	pid_t server = fork();
	if (server == 0) {
		SVCXPRT *xprt = svc_tli_create(RPC_ANYFD, local, &place, 0, 0);
		CHECK(xprt && svc_reg(xprt, KEY_PROG, KEY_VERS, dispatch, local));
		CHECK(svc_reg(xprt, KEY_PROG, KEY_VERS2, dispatch, local) && write(ready[1], "", 1) == 1);
		svc_run();
	}
	close(ready[1]);
	CHECK(read(ready[0], &byte, 1) == 1);
	freenetconfigent(local);
	return server;
}

int main(void)
{
	getcredres credential = { KEY_SUCCESS, { { 1, 2, { 2, (u_int[]){ 3, 4 } } } } };

	setlinebuf(stdout);
	print(X(getcredres), &credential);
	round_of_calls();
	pid_t server = start_server();
	round_of_calls();
	round_of_calls();
	CHECK(!kill(server, SIGKILL) && wait(NULL) == server);

	__key_encryptsession_pk_LOCAL = __key_decryptsession_pk_LOCAL = own_crypt;
	__key_gendes_LOCAL = own_generate;
	show(key_encryptsession_pk("unix.e@example", &public, &key));
	show(key_decryptsession_pk("unix.f@example", &public, &key));
	show(key_gendes(&key));
	return 0;
}
