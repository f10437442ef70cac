/*
 * A service that needs Kerberos, and its clients. ctest/support/kerberos.sh sets up the realm.
 *
 *   kerberos serve
 *   kerberos TEST NETTYPE [SERVICE [SIZE...]]    SERVICE is 1 (none), 2 (integrity) or 3 (privacy)
 */
#include <gssapi/gssapi_krb5.h>
#include <pthread.h>
#include <rdmarpc.h>
#include <rpc/rpc.h>
#include <rpc/auth_gss.h>
#include <rpc/rpcsec_gss.h>
#include <rpc/svc_auth_gss.h>
#include <rpc/svc_mt.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>

#include "check.h"

#pragma weak rdmarpc_clnt_notify
#pragma weak rdmarpc_submit
#pragma weak rdmarpc_svc_defer
#pragma weak rdmarpc_svc_release
#pragma weak rdmarpc_wait
#pragma weak rdmarpc_xdr_file

#define PROGRAM 0x20002203
#define SERVER "echo@server.test"
#define X(name) ((xdrproc_t)xdr_##name)

/* The callback of the second version turns everyone away, and that of the third locks the service. */
enum { OPEN = 1, CLOSED, LOCKED };
enum { ECHO_BYTES = 1, IDENTIFY, COUNT_ECHOES, RESTART, ECHO_IN_PAIRS };

static struct timeval patience = { 60, 0 };

static bool_t xdr_blob(XDR *xdrs, netobj *blob)
{
	return xdr_bytes(xdrs, &blob->n_bytes, &blob->n_len, ~0u);
}

static bool_t admit(struct svc_req *request, gss_cred_id_t delegated, gss_ctx_id_t context,
		    rpc_gss_lock_t *lock, void **cookie)
{
	(void)delegated;
	CHECK(context && lock->raw_cred->client_principal);
	lock->locked = request->rq_vers == LOCKED;
	*cookie = "cookie";
	return request->rq_vers != CLOSED;
}

static void identify(struct svc_req *request, SVCXPRT *xprt)
{
	char *text, *name = svcauth_gss_get_principal(&SVC_XP_AUTH(xprt));
	struct rpc_gss_cred *sent = request->rq_clntcred;
	rpc_gss_rawcred_t *raw;
	rpc_gss_ucred_t *local;
	void *cookie;

	CHECK(name && rpc_gss_getcred(request, &raw, &local, &cookie));
	CHECK(raw->client_principal->len == (int)strlen(name));
	CHECK(!memcmp(raw->client_principal->name, name, strlen(name)));
	CHECK(asprintf(&text, "%s is %u:%u to %s by %s, service %d, %s, room for %d", name, local->uid,
		       local->gid, raw->svc_principal, raw->mechanism, raw->service, (char *)cookie,
		       rpc_gss_svc_max_data_length(request, 1000)) > 0);
	CHECK(sent->gc_v == 1 && request->rq_clntname && request->rq_svcname);
	CHECK(svc_sendreply(xprt, X(wrapstring), &text));
	free(text);
	free(name);
}

/* Each call waits for the next, and is decoded and answered after it. */
static void echo_in_pairs(SVCXPRT *xprt)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static SVCXPRT *calls[2];
	static int count;

	pthread_mutex_lock(&lock);
	CHECK((calls[count++] = rdmarpc_svc_defer(xprt)) != NULL);
	for (int is_pair = count == 2; is_pair && count > 0;) {
		SVCXPRT *call = calls[--count];
		netobj blob = { 0 };

		CHECK(svc_getargs(call, X(blob), &blob) && svc_sendreply(call, X(blob), &blob));
		CHECK(svc_freeargs(call, X(blob), &blob));
		rdmarpc_svc_release(call);
	}
	pthread_mutex_unlock(&lock);
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static atomic_int echoes;
	netobj blob = { 0 };

	if (request->rq_proc == NULLPROC || request->rq_proc == RESTART) {
		CHECK(svc_sendreply(xprt, X(void), NULL));
		if (request->rq_proc == RESTART)
			_exit(0);
	} else if (request->rq_cred.oa_flavor != RPCSEC_GSS) {
		svcerr_weakauth(xprt);
	} else if (request->rq_proc == IDENTIFY) {
		identify(request, xprt);
	} else if (request->rq_proc == ECHO_IN_PAIRS) {
		echo_in_pairs(xprt);
	} else if (request->rq_proc == COUNT_ECHOES) {
		CHECK(svc_sendreply(xprt, X(int), &(int){ echoes }));
	} else if (svc_getargs(xprt, X(blob), &blob)) {
		echoes++;
		CHECK(svc_sendreply(xprt, X(blob), &blob) && svc_freeargs(xprt, X(blob), &blob));
	} else {
		svcerr_decode(xprt);
	}
}

/* Each child starts with the same sockets, and no contexts. */
static void serve(void)
{
	int status = 0;

	for (u_int version = OPEN; version <= LOCKED; version++) {
		CHECK(rpc_gss_set_svc_name(SERVER, "kerberos_v5", 0, PROGRAM, version));
		CHECK(rpc_gss_set_callback(&(rpc_gss_callback_t){ PROGRAM, version, admit }));
		CHECK(svc_create(dispatch, PROGRAM, version, "udp"));
		CHECK(svc_create(dispatch, PROGRAM, version, "tcp"));
	}
	while (status == 0) {
		if (fork() == 0)
			svc_run();
		CHECK(wait(&status) > 0);
	}
	exit(1);
}

static char *nettype, **sizes;
static int service = rpcsec_gss_svc_none;

static CLIENT *connect_to(u_int version)
{
	CLIENT *client = clnt_create(getenv("TEST_HOST"), PROGRAM, version, nettype);

	CHECK(client);
	return client;
}

static CLIENT *secure_client(u_int version)
{
	CLIENT *client = connect_to(version);
	rpc_gss_options_ret_t granted;
	AUTH *auth = rpc_gss_seccreate(client, SERVER, "kerberos_v5", service, NULL, NULL, &granted);

	if (!auth) {
		clnt_pcreateerror("no context");
		exit(2);
	}
	CHECK(client->cl_auth != auth && granted.rpcsec_version == 1 && granted.gss_context);
	CHECK(!strcmp(granted.actual_mechanism, "kerberos_v5") && granted.ret_flags & GSS_C_MUTUAL_FLAG);
	client->cl_auth = auth;
	return client;
}

static void finish(CLIENT *client)
{
	auth_destroy(client->cl_auth);
	clnt_destroy(client);
}

static enum clnt_stat echo(CLIENT *client, u_int size)
{
	netobj sent = { size, malloc(size) }, received = { 0 };

	for (u_int i = 0; i < size; i++)
		sent.n_bytes[i] = i % 251;
	enum clnt_stat status = clnt_call(client, ECHO_BYTES, X(blob), &sent, X(blob), &received, patience);
	CHECK(status || (received.n_len == size && !memcmp(sent.n_bytes, received.n_bytes, size)));
	free(sent.n_bytes);
	free(received.n_bytes);
	return status;
}

static bool_t xdr_rest_of_file(XDR *xdrs, FILE *file)
{
	return rdmarpc_xdr_file(xdrs, fileno(file), 1, &(u_int){ ~0u });
}

static void test_file(void)
{
	CLIENT *client = secure_client(OPEN);
	FILE *file = tmpfile();

	for (u_int size = 5; size < 200000; size *= 31) {
		netobj received = { 0 };

		while (ftell(file) <= size)
			CHECK(fputc(ftell(file) % 251, file) != EOF);
		CHECK(fflush(file) == 0);
		CHECK(clnt_call(client, ECHO_BYTES, X(rest_of_file), file, X(blob), &received, patience) == RPC_SUCCESS);
		CHECK(received.n_len == size);
		for (u_int i = 0; i < size; i++)
			CHECK(received.n_bytes[i] == (char)((i + 1) % 251));
		free(received.n_bytes);
	}
	finish(client);
}

static void print_identity(CLIENT *client)
{
	char *text = NULL;

	CHECK(clnt_call(client, IDENTIFY, X(void), NULL, X(wrapstring), &text, patience) == RPC_SUCCESS);
	printf("%s and %d\n", text, rpc_gss_max_data_length(client->cl_auth, 1000));
	free(text);
}

static void test_echo(void)
{
	CLIENT *client = secure_client(OPEN);

	for (char **size = sizes; *size; size++)
		if (echo(client, atoi(*size)) != RPC_SUCCESS) {
			clnt_perror(client, *size);
			exit(1);
		}
	print_identity(client);
	finish(client);
}

/* As rpc.gssd does: makes a context with the older interface, and takes it away for the kernel. */
static void test_authgss(void)
{
	struct rpc_gss_sec sec = { gss_mech_krb5, 0, service, NULL, GSS_C_MUTUAL_FLAG };
	struct authgss_private_data taken;
	CLIENT *client = connect_to(OPEN);
	AUTH *before = client->cl_auth, *auth = authgss_create_default(client, SERVER, &sec);

	CHECK(auth && client->cl_auth == before);
	client->cl_auth = auth;
	CHECK(echo(client, 100) == RPC_SUCCESS && authgss_get_private_data(auth, &taken));
	CHECK(taken.pd_ctx && taken.pd_ctx_hndl.length && taken.pd_seq_win);
	finish(client);
	for (int protection = 2; protection <= 3; protection++) {
		_Alignas(4) char wire[256];
		XDR xdrs;

		xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
		CHECK(xdr_rpc_gss_data(&xdrs, X(int), (char *)&service, taken.pd_ctx, 0, protection, 9));
		printf("a word takes %u bytes\n", xdr_getpos(&xdrs));
	}
	CHECK(authgss_free_private_data(&taken));
}

static void print_error(CLIENT *client, u_int size)
{
	echo(client, size);
	puts(clnt_sperror(client, "echo"));
}

static void test_refusal(void)
{
	CLIENT *client = secure_client(CLOSED);

	print_error(client, 1);
	finish(client);
}

static void test_lock(void)
{
	CLIENT *client = secure_client(LOCKED);

	print_error(client, 1);
	CHECK(rpc_gss_set_defaults(client->cl_auth, rpcsec_gss_svc_privacy, NULL));
	print_error(client, 1);
	finish(client);
}

static void test_change_service(void)
{
	CLIENT *client = secure_client(OPEN);

	for (int next = 1; next <= 3; next++) {
		CHECK(authgss_service(client->cl_auth, next) && echo(client, 100) == RPC_SUCCESS);
		print_identity(client);
	}
	finish(client);
}

static void restart(void)
{
	CLIENT *plain = connect_to(OPEN);

	CHECK(echo(plain, 100) == RPC_AUTHERROR);
	CHECK(clnt_call(plain, RESTART, X(void), NULL, X(void), NULL, patience) == RPC_SUCCESS);
	finish(plain);
}

static void test_refresh(void)
{
	CLIENT *client = secure_client(OPEN);

	CHECK(echo(client, 100) == RPC_SUCCESS);
	restart();
	CHECK(echo(client, 100) == RPC_SUCCESS);
	finish(client);
}

static void test_overlap(void)
{
	enum { CALLS = 20 };
	CLIENT *client = secure_client(OPEN);
	static char bytes[CALLS * 301];
	netobj received[CALLS] = { 0 };
	rdmarpc_call *calls[CALLS];

	for (u_int i = 0; i < sizeof bytes; i++)
		bytes[i] = i % 251;
	for (u_int i = 0; i < CALLS; i++) {
		netobj sent = { 300 * i, bytes + i };

		CHECK(authgss_service(client->cl_auth, 1 + i % 3));
		CHECK((calls[i] = rdmarpc_submit(client, ECHO_IN_PAIRS, X(blob), &sent, X(blob), received + i, patience)));
	}
	CHECK(echo(client, 100) == RPC_SUCCESS);
	for (u_int i = CALLS; i-- > 0; free(received[i].n_bytes)) {
		CHECK(rdmarpc_wait(calls[i]) == RPC_SUCCESS && received[i].n_len == 300 * i);
		CHECK(!i || !memcmp(received[i].n_bytes, bytes + i, 300 * i));
	}
	finish(client);
}

/* The call that finds the context lost fails, and the next has a new one. */
static void test_asynchronous_refresh(void)
{
	CLIENT *client = secure_client(OPEN);
	int count;

	restart();
	for (int i = 0; i < 2; i++) {
		rdmarpc_call *call = rdmarpc_submit(client, COUNT_ECHOES, X(void), NULL, X(int), &count, patience);

		CHECK(call && rdmarpc_wait(call) == (i ? RPC_SUCCESS : RPC_AUTHERROR));
	}
	finish(client);
}

static int echo_first(CLIENT *client, int event, void *count)
{
	if (event == RDMARPC_RECONNECTED) {
		CHECK(echo(client, 200) == RPC_SUCCESS);
		++*(atomic_int *)count;
	}
	return 0;
}

/* The routine's call passes one that has its sequence number, and makes a new context for both. */
static void test_notification(void)
{
	CLIENT *client = secure_client(OPEN);
	atomic_int count = 0;
	int fd;

	CHECK(rdmarpc_clnt_notify(client, echo_first, &count) == 0 && clnt_control(client, CLGET_FD, &fd));
	for (int round = 1; round <= 2; round++) {
		if (round == 2)
			restart();
		CHECK(shutdown(fd, SHUT_RDWR) == 0 && usleep(1000) == 0);
		CHECK(echo(client, 100) == RPC_SUCCESS && count == round);
	}
	finish(client);
}

static void *echo_often(void *shared)
{
	CLIENT *own = secure_client(OPEN);

	for (int i = 0; i < 10; i++)
		CHECK(echo(own, i) == RPC_SUCCESS && echo(shared, 500 * i) == RPC_SUCCESS);
	finish(own);
	return NULL;
}

static void test_threads(void)
{
	CLIENT *shared = secure_client(OPEN);
	pthread_t threads[4];

	for (int i = 0; i < 4; i++)
		CHECK(!pthread_create(&threads[i], NULL, echo_often, shared));
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_join(threads[i], NULL));
	finish(shared);
}

static struct auth_ops *genuine;
static char recorded[1024];
static u_int recorded_length;

/* Keeps the credential and verifier of the first call, and sends them with every later one. */
static int marshal_once(AUTH *auth, XDR *xdrs)
{
	if (recorded_length)
		return XDR_PUTBYTES(xdrs, recorded, recorded_length);
	u_int start = xdr_getpos(xdrs);
	CHECK(genuine->ah_marshal(auth, xdrs));
	recorded_length = xdr_getpos(xdrs) - start;
	CHECK(xdr_setpos(xdrs, start));
	memcpy(recorded, XDR_INLINE(xdrs, recorded_length), recorded_length);
	return TRUE;
}

static int echo_count(CLIENT *client)
{
	int count;

	CHECK(clnt_call(client, COUNT_ECHOES, X(void), NULL, X(int), &count, patience) == RPC_SUCCESS);
	return count;
}

/* No handler runs for a call that is repeated, signed for another, or not protected as it says. */
static void test_guards(void)
{
	CLIENT *client = secure_client(OPEN);
	struct auth_ops faulty = *(genuine = client->cl_auth->ah_ops);
	struct timeval moment = { 0, 200000 };
	struct rpc_err error;
	int before = echo_count(client);
	uint32_t xid;

	client->cl_auth->ah_ops = &faulty;
	faulty.ah_refresh = authnone_create()->ah_ops->ah_refresh;
	faulty.ah_wrap = authnone_create()->ah_ops->ah_wrap;
	CHECK(echo(client, 100) == RPC_CANTDECODEARGS);

	faulty.ah_wrap = genuine->ah_wrap;
	faulty.ah_marshal = marshal_once;
	CHECK(echo(client, 100) == RPC_SUCCESS && clnt_control(client, CLGET_XID, &xid));
	CHECK(echo(client, 100) == RPC_AUTHERROR);
	clnt_geterr(client, &error);
	CHECK(error.re_why == RPCSEC_GSS_CREDPROBLEM && clnt_control(client, CLSET_XID, &xid));
	CHECK(clnt_control(client, CLSET_TIMEOUT, &moment));
	CHECK(echo(client, 100) == RPC_TIMEDOUT && clnt_control(client, CLSET_TIMEOUT, &patience));

	client->cl_auth->ah_ops = genuine;
	CHECK(echo_count(client) == before + 1);
	finish(client);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} modes[] = {
		{ "serve", serve }, { "restart", restart },
		{ "echo", test_echo }, { "file", test_file }, { "authgss", test_authgss },
		{ "refusal", test_refusal }, { "lock", test_lock },
		{ "change-service", test_change_service },
		{ "refresh", test_refresh }, { "threads", test_threads }, { "guards", test_guards },
		{ "overlap", test_overlap }, { "asynchronous-refresh", test_asynchronous_refresh },
		{ "notification", test_notification },
	};

	CHECK(argc > 1);
	nettype = argv[2];
	service = argc > 3 ? atoi(argv[3]) : service;
	sizes = argv + MIN(argc, 4);
	for (size_t i = 0; i < sizeof modes / sizeof *modes; i++)
		if (!strcmp(argv[1], modes[i].name)) {
			modes[i].run();
			return 0;
		}
	return 2;
}
