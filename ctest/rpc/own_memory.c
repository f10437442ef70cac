/* rdmarpc_buf_register and rdmarpc_buf_deregister. */
#include "../support/callers.h"
#include "../support/cut.h"

#include <sys/resource.h>

enum { GET_CACHED = FIRST_FREE_PROCEDURE, /* -> the blob in the cache, by a deferred reply */
       COPIED,				  /* -> the server's count of copied bytes */
       DEREGISTER,
       LEN = 400000 };

static struct blob cached;
static char *range;
static struct service service;

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	switch (request->rq_proc) {
	case GET_CACHED:
		CHECK(svc_sendreply(xprt = rdmarpc_svc_defer(xprt), XDRPROC(xdr_blob), &cached));
		rdmarpc_svc_release(xprt);
		break;
	case COPIED:
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ rdmarpc_counter("copied_bytes") });
		break;
	case DEREGISTER:
		/* A worker may still be leaving svc_sendreply. */
		EVENTUALLY(rdmarpc_buf_deregister(range) == 0);
		svc_sendreply(xprt, XDRPROC(xdr_void), NULL);
		break;
	default:
		standard_dispatch(request, xprt);
	}
}

/* A blob in a range that both ends have registered before they have a connection. */
static CLIENT *begin_in(char *memory, size_t size, int access)
{
	CHECK((range = memory) != MAP_FAILED);
	cached = blob_in(range + 1001, LEN, 7);
	CHECK(access & PROT_WRITE || mprotect(range, size, access) == 0);
	CHECK(rdmarpc_buf_register(range, size) == 0);
	service = start_service(dispatch, svc_run);
	return link_to(service);
}

static CLIENT *begin(size_t size, int access)
{
	return begin_in(shared_memory(size), size, access);
}

static void put(CLIENT *client)
{
	bool_t intact = FALSE;

	CHECK_CALL(client, PUT, xdr_blob, &cached, xdr_bool, &intact);
	CHECK(intact);
}

static void get(CLIENT *client)
{
	struct blob blob = { 0 };

	CHECK_CALL(client, GET_CACHED, xdr_void, NULL, xdr_blob, &blob);
	CHECK(blob.len == LEN && is_intact(&blob));
	free(blob.bytes);
}

static u_int copied_by_server(CLIENT *client)
{
	u_int bytes;

	CHECK_CALL(client, COPIED, xdr_void, NULL, xdr_u_int, &bytes);
	return bytes;
}

/* A sealed link copies all that it sends. */
static int is_given_to_device(void)
{
	return runs_on("rdma") && !runs_under_tls();
}

/* Over verbs, whether each sender copies the data. */
static void check_copies(CLIENT *client, int copies)
{
	/* The client learns how long the replies are. */
	get(client);
	u_int there = copied_by_server(client);
	get(client);
	there = copied_by_server(client) - there;
	uint64_t here = rdmarpc_counter("copied_bytes");
	put(client);
	here = rdmarpc_counter("copied_bytes") - here;
	if (!is_given_to_device())
		return;
	const char *reason = rdmarpc_buf_reason(cached.bytes);
	CHECK(copies ? there > LEN / 2 : there < 1000);
	CHECK(copies || reason ? here > LEN / 2 && reason : here < 1000);
	CHECK(copies || !reason || strstr(reason, "memory windows"));
}

static void end(CLIENT *client)
{
	finish_with(client);
	stop_service(service);
}

static void sent_in_place(void)
{
	CLIENT *client = begin(1 << 20, PROT_READ | PROT_WRITE);

	check_copies(client, 0);
	CHECK(rdmarpc_buf_deregister(range) == 0);
	CHECK_CALL(client, DEREGISTER, xdr_void, NULL, xdr_void, NULL);
	check_copies(client, 1);
	end(client);
}

/* Initialized data is a mapping of the program's own file. */
static void static_data(void)
{
	static char data[LEN + 2000] = { 1 };
	CLIENT *client = begin_in(data, sizeof data, PROT_READ | PROT_WRITE);

	check_copies(client, 0);
	end(client);
}

/* Truncation takes the pages of both kinds of mapping away. The first page is anonymous. */
static void rewrite_mapped_file(int kind)
{
	enum { SIZE = 1 << 20 };
	int file = memfd_create("cache", MFD_CLOEXEC), page = getpagesize();
	char *memory = shared_memory(SIZE);

	CHECK(ftruncate(file, SIZE) == 0);
	struct blob first = new_blob(LEN, 7);
	CHECK(pwrite(file, first.bytes, LEN, 1001) == LEN);
	CHECK(mmap(memory + page, SIZE - page, PROT_READ | PROT_WRITE, kind | MAP_FIXED, file, page) != MAP_FAILED);
	CLIENT *client = begin_in(memory, SIZE, PROT_READ | PROT_WRITE);
	get(client);
	put(client);
	CHECK(ftruncate(file, 0) == 0 && ftruncate(file, SIZE) == 0 && pwrite(file, "new", 3, LEN / 2) == 3);
	struct blob got = { 0 }, echoed = { 0 };
	CHECK_CALL(client, GET_CACHED, xdr_void, NULL, xdr_blob, &got);
	CHECK_CALL(client, ECHO, xdr_blob, &cached, xdr_blob, &echoed);
	CHECK(!memcmp(range + LEN / 2, "new", 4));
	CHECK(got.len == LEN && !memcmp(got.bytes, cached.bytes, LEN));
	CHECK(echoed.len == LEN && !memcmp(echoed.bytes, cached.bytes, LEN));
	/* The simulated device reads by address, so there only the copies tell. */
	CHECK(pwrite(file, first.bytes, LEN, 1001) == LEN);
	check_copies(client, 1);
	const char *reason = rdmarpc_buf_reason(range);
	CHECK(!is_given_to_device() || strstr(reason, "maps the file /memfd:cache") || strstr(reason, "memory windows"));
	free(first.bytes);
	free(got.bytes);
	free(echoed.bytes);
	end(client);
}

static void shared_file_is_rewritten(void)
{
	rewrite_mapped_file(MAP_SHARED);
}

static void private_file_is_rewritten(void)
{
	rewrite_mapped_file(MAP_PRIVATE);
}

static void read_only_and_in_a_child(void)
{
	CLIENT *client = begin(1 << 20, PROT_READ);

	check_copies(client, 0);
	pid_t child = spawn();
	if (child == 0) {
		CLIENT *own = link_to(service);

		check_copies(own, 0);
		CHECK(rdmarpc_buf_deregister(range) == 0);
		finish_with(own);
		clnt_destroy(client);
		exit(0);
	}
	await_success(child);
	check_copies(client, 0);
	end(client);
}

static void too_large_to_pin(void)
{
	/* Root has no limit. */
	CHECK(!is_given_to_device() || (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 << 20, 8 << 20 }) == 0 && setuid(65534) == 0));
	CLIENT *client = begin(6 << 20, PROT_READ | PROT_WRITE);

	check_copies(client, 1);
	const char *reason = rdmarpc_buf_reason(range + 5);
	CHECK(is_given_to_device() ? strstr(reason, "ulimit -l") || strstr(reason, "memory windows") : !reason);
	end(client);
}

static void in_flight_and_through_failures(void)
{
	CLIENT *client = begin(1 << 20, PROT_READ | PROT_WRITE);
	bool_t intact = FALSE;
	int status;

	put(client);
	CHECK(kill(service.pid, SIGSTOP) == 0 && waitpid(service.pid, &status, WUNTRACED) == service.pid);
	rdmarpc_call *call = SUBMIT(client, PUT, xdr_blob, &cached, xdr_bool, &intact);
	if (is_given_to_device() && !rdmarpc_buf_reason(range))
		CHECK(rdmarpc_buf_deregister(range) == -1 && errno == EBUSY);
	if (is_given_to_device() || !strcmp(rdmarpc_clnt_transport(client), "shm"))
		cut_link(rdmarpc_clnt_transport(client));
	CHECK(kill(service.pid, SIGCONT) == 0 && rdmarpc_wait(call) == RPC_SUCCESS && intact);
	upgraded(client);
	CHECK(kill(service.pid, SIGSTOP) == 0 && waitpid(service.pid, &status, WUNTRACED) == service.pid);
	CHECK(CALL_WITHIN(BRIEFLY, client, PUT, xdr_blob, &cached, xdr_bool, &intact) == RPC_TIMEDOUT);
	CHECK(rdmarpc_buf_deregister(range) == 0 && munmap(range, 1 << 20) == 0 && kill(service.pid, SIGCONT) == 0);
	check_echo(client, LONG, 1);
	clnt_destroy(client);
	stop_service(service);
}

#define FAILS_WITH(error, call) CHECK((call) == -1 && errno == (error))

static void misuse(void)
{
	char *pooled = rdma_buf_alloc(100), *pages = shared_memory(1 << 20);

	FAILS_WITH(EINVAL, rdmarpc_buf_register(NULL, 1));
	FAILS_WITH(EINVAL, rdmarpc_buf_register(pages, 0));
	FAILS_WITH(EINVAL, rdmarpc_buf_register(pages, SIZE_MAX));
	FAILS_WITH(EEXIST, rdmarpc_buf_register(pooled, 100));
	CHECK(rdmarpc_buf_register(pages + 100, 100) == 0 && !rdmarpc_buf_reason(pages + 199));
	CHECK(strstr(rdmarpc_buf_reason(pages + 200), "not been registered"));
	FAILS_WITH(EEXIST, rdmarpc_buf_register(pages, 101));
	FAILS_WITH(EEXIST, rdmarpc_buf_register(pages + 199, 9));
	FAILS_WITH(EEXIST, rdmarpc_buf_register(pages, 1000));
	FAILS_WITH(EINVAL, rdmarpc_buf_deregister(pages + 101));
	CHECK(rdmarpc_buf_register(pages, 100) == 0 && rdmarpc_buf_register(pages + 200, 100) == 0);
	CHECK(rdmarpc_buf_deregister(pages + 100) == 0);
	FAILS_WITH(EINVAL, rdmarpc_buf_deregister(pages + 100));
	CHECK(munmap(pages + (1 << 19), 1 << 19) == 0);
	if (!getenv("TEST_VALGRIND")) /* which reports the hole itself */
		FAILS_WITH(ENOMEM, rdmarpc_buf_register(pages + 1000, 1 << 19));
	rdma_buf_free(pooled);
}

int main(void)
{
	return RUN_CASES(CASE(sent_in_place), CASE(read_only_and_in_a_child), CASE(too_large_to_pin),
			 CASE(in_flight_and_through_failures), SERIAL_CASE(misuse), CASE(static_data),
			 CASE(shared_file_is_rewritten), CASE(private_file_is_rewritten));
}
