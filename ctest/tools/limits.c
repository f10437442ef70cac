/* Plain TI-RPC programs that come near a limit of their process.
 *
 *   limits TRANSPORT CASE
 *
 * TRANSPORT is what a connection must use while there is room.
 */
#include "../support/cases.h"
#include "../support/usage.h"

#include <fcntl.h>
#include <pthread.h>
#include <rdmarpc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#pragma weak rdmarpc_clnt_transport

enum { OPEN_FILES = FIRST_FREE_PROCEDURE /* a count -> how many of them could be opened, and are kept */ };
enum { DESCRIPTORS = 128, SPARE = 12, MIB = 1 << 20, SMALL_STACK = 16 << 10 };

static const char *expected;

static void set_limit(pid_t pid, int resource, rlim_t value)
{
	CHECK(prlimit(pid, resource, &(struct rlimit){ value, value }, NULL) == 0);
}

static u_int open_files(u_int count)
{
	u_int opened = 0;

	while (opened < count && open("/dev/null", O_RDONLY) >= 0)
		opened++;
	return opened;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	u_int count;

	if (request->rq_proc != OPEN_FILES)
		return standard_dispatch(request, xprt);
	CHECK(svc_getargs(xprt, XDRPROC(xdr_u_int), &count));
	count = open_files(count);
	svc_sendreply(xprt, XDRPROC(xdr_u_int), &count);
}

static int is_on(CLIENT *client, const char *transport)
{
	ping(client);
	return !strcmp(rdmarpc_clnt_transport ? rdmarpc_clnt_transport(client) : "tcp", transport);
}

static CLIENT *upgraded_client(struct service service)
{
	CLIENT *client = connect_to(service);

	EVENTUALLY(is_on(client, expected));
	return client;
}

/* It has asked for an upgrade, and had the answer. */
static CLIENT *busy_client(struct service service)
{
	CLIENT *client = connect_to(service);

	for (int i = 0; i < 8; i++)
		ping(client);
	return client;
}

static void connect_up_to_the_limit(struct service service)
{
	CLIENT *clients[DESCRIPTORS - 2 * SPARE] = { upgraded_client(service) };

	for (int i = 1; i < DESCRIPTORS - 2 * SPARE; i++)
		clients[i] = busy_client(service);
	for (int i = 0; i < DESCRIPTORS - 2 * SPARE; i++)
		check_echo(clients[i], 100, i);
}

static void server_connections(void)
{
	struct service service = start_service(dispatch, svc_run);

	set_limit(service.pid, RLIMIT_NOFILE, DESCRIPTORS);
	connect_up_to_the_limit(service);
}

static void client_connections(void)
{
	struct service service = start_service(dispatch, svc_run);

	set_limit(0, RLIMIT_NOFILE, DESCRIPTORS);
	connect_up_to_the_limit(service);
}

/* Some fall idle in the middle of an attempt at a link. */
static void brief_clients(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *clients[DESCRIPTORS - 2 * SPARE];

	set_limit(0, RLIMIT_NOFILE, DESCRIPTORS);
	for (int i = 0; i < DESCRIPTORS - 2 * SPARE; i++) {
		clients[i] = connect_to(service);
		for (int calls = 3 + i % 2; calls > 0; calls--)
			ping(clients[i]);
	}
	for (int i = 0; i < DESCRIPTORS - 2 * SPARE; i++)
		check_echo(clients[i], 100, i);
}

/* Both ends have links, and then want nearly all their descriptors for files. */
static void files(void)
{
	enum { CLIENTS = 12, FIRST = 66, REST = DESCRIPTORS - 2 * SPARE - CLIENTS - FIRST };
	struct service service = start_service(dispatch, svc_run);
	CLIENT *clients[CLIENTS];
	u_int opened, here = 0, there = 0;

	set_limit(service.pid, RLIMIT_NOFILE, DESCRIPTORS);
	set_limit(0, RLIMIT_NOFILE, DESCRIPTORS);
	for (int i = 0; i < CLIENTS; i++)
		clients[i] = i < 8 ? upgraded_client(service) : busy_client(service);
	for (u_int count = FIRST; here < FIRST + REST; count = 2, usleep(200000)) {
		CHECK_CALL(clients[0], OPEN_FILES, xdr_u_int, &count, xdr_u_int, &opened);
		CHECK((there += opened) == (here += count) && open_files(count) == count);
	}
	for (int i = 0; i < CLIENTS; i++)
		check_echo(clients[i], 100, i);
}

/* The few descriptors that stay open have the highest numbers. */
static void after_a_burst(void)
{
	enum { BURST = DESCRIPTORS * 3 / 4, KEPT = 20 };
	struct service service = start_service(dispatch, svc_run);
	CLIENT *clients[BURST];

	set_limit(service.pid, RLIMIT_NOFILE, DESCRIPTORS);
	set_limit(0, RLIMIT_NOFILE, DESCRIPTORS);
	for (int i = 0; i < BURST; i++)
		ping(clients[i] = connect_to(service));
	for (int i = 0; i < BURST - KEPT; i++)
		clnt_destroy(clients[i]);
	await_rest(service.pid);
	check_echo(upgraded_client(service), 100, 1);
}

/* After its clients have come, a server can still have most of what `ulimit -v` allows. */
static void address_space(void)
{
	struct service service = start_service(dispatch, svc_run);
	long before = status_field(service.pid, "VmSize:");

	set_limit(service.pid, RLIMIT_AS, (before << 10) + 300 * MIB);
	CLIENT *first = upgraded_client(service);
	for (int i = 0; i < 20; i++)
		check_echo(busy_client(service), 100000, i);
	check_get(first, getenv("LAB_IP") ? MIB : 100 * MIB);
}

/* The program's own copies leave little of it. */
static void long_echo(void)
{
	struct service service = start_service(dispatch, svc_run);

	await_rest(service.pid);
	set_limit(service.pid, RLIMIT_AS, (status_field(service.pid, "VmSize:") << 10) + 90 * MIB);
	CLIENT *client = upgraded_client(service);
	for (int i = 0; i < 3; i++)
		check_echo(client, 30000000, i);
}

/* Leaves room for one copy of `len` bytes, and little more. */
static void leave_room(pid_t pid, int resource, u_int len)
{
	long used = status_field(pid, resource == RLIMIT_AS ? "VmSize:" : "VmData:");

	set_limit(pid, resource, (used << 10) + len + 8 * MIB);
}

/* The limit is high, but the program has used nearly all of it. */
static void room_for_one_copy(void)
{
	CHECK(mmap(NULL, 500 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
	for (int round = 0; round < 8; round++) {
		int resource = round & 1 ? RLIMIT_AS : RLIMIT_DATA, is_server = round & 2;
		u_int len = round & 4 ? 30 * MIB : 10 * MIB;
		pid_t child = spawn();

		if (child == 0) {
			struct service service = start_service(dispatch, svc_run);

			await_rest(service.pid);
			leave_room(is_server ? service.pid : getpid(), resource, len);
			CLIENT *client = busy_client(service);
			for (int i = 0; i < 3; i++)
				is_server ? check_echo(client, len, i) : check_get(client, len);
			_exit(0);
		}
		await_success(child);
	}
}

static long shared_memory_after_small_call(struct service service, CLIENT *client)
{
	check_put(client, 10000);
	usleep(50000);
	return status_field(service.pid, "RssShmem:");
}

static void small_calls_after_a_large_one(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = upgraded_client(service);

	check_put(client, 24 * MIB);
	EVENTUALLY(shared_memory_after_small_call(service, client) < 4096);
	check_echo(client, 8 * MIB, 1);
}

static void idle_memory(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *clients[4];

	for (int i = 0; i < 4; i++)
		check_echo(clients[i] = upgraded_client(service), 32 * MIB, i);
	EVENTUALLY(status_field(service.pid, "RssShmem:") < 4096 && status_field(getpid(), "RssShmem:") < 4096);
	for (int i = 0; i < 4; i++)
		check_echo(clients[i], 8 * MIB, i);
}

static void on_small_stack(void *(*work)(void *), void *argument)
{
	pthread_attr_t attributes;
	pthread_t thread;

	CHECK(pthread_attr_init(&attributes) == 0 && pthread_attr_setstacksize(&attributes, SMALL_STACK) == 0);
	CHECK(pthread_create(&thread, &attributes, work, argument) == 0 && pthread_join(thread, NULL) == 0);
}

static void *call_in_all_sizes(void *client)
{
	for (u_int len = 1; len <= 1000000; len *= 10)
		check_echo(client, len, len);
	return NULL;
}

static void *create_and_call(void *unused)
{
	CLIENT *tcp = clnt_create(getenv("TEST_HOST"), TEST_PROGRAM, TEST_VERSION, "tcp");
	CLIENT *udp = clnt_create(getenv("TEST_HOST"), TEST_PROGRAM, TEST_VERSION, "udp");

	CHECK(tcp && udp);
	for (int i = 0; i < 3; i++)
		call_in_all_sizes(tcp);
	check_echo(udp, 1000, 1);
	clnt_destroy(tcp);
	clnt_destroy(udp);
	return unused;
}

static void *destroy(void *client)
{
	clnt_destroy((CLIENT *)client);
	return NULL;
}

static void *serve(void *unused)
{
	svc_run();
	return unused;
}

static void serve_on_small_stack(void)
{
	on_small_stack(serve, NULL);
}

static void small_stacks(void)
{
	struct service service = start_service(dispatch, svc_run);
	int port = ntohs(service.address.sin_port);

	pmap_unset(TEST_PROGRAM, TEST_VERSION);
	CHECK(pmap_set(TEST_PROGRAM, TEST_VERSION, IPPROTO_TCP, port));
	CHECK(pmap_set(TEST_PROGRAM, TEST_VERSION, IPPROTO_UDP, port));
	on_small_stack(create_and_call, NULL);
	CLIENT *client = upgraded_client(service);
	on_small_stack(call_in_all_sizes, client);
	CHECK(is_on(client, expected));
	on_small_stack(destroy, client);
	call_in_all_sizes(busy_client(start_service(dispatch, serve_on_small_stack)));
}

int main(int argc, char **argv)
{
#define NAMED(function) { #function, function }
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = { NAMED(server_connections), NAMED(client_connections), NAMED(files),
		      NAMED(address_space),	 NAMED(idle_memory),	    NAMED(small_stacks),
		      NAMED(after_a_burst),	 NAMED(long_echo),	    NAMED(small_calls_after_a_large_one),
		      NAMED(room_for_one_copy),  NAMED(brief_clients) };

	CHECK(argc == 3);
	expected = argv[1];
	for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
		if (!strcmp(cases[i].name, argv[2]))
			return cases[i].run(), 0;
	CHECK(!"a known case");
}
