/* The library on adapters that differ from what they advertise, or from the lab's devices. Needs the
 * adapter layer before the simulated device: see system/adapters.sh. */
#include "../support/cases.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>

#define NEXT(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))
#define HOOK(type, name) ((type)dlsym(RTLD_DEFAULT, #name))

enum { COUNTER = FIRST_FREE_PROCEDURE, /* a counter's name -> its value at the server */
       MELLANOX = 0x02c9, NOBODY = 65534 };

/* For the processes that are started from now on: their adapter, and a vendor that it is to claim. */
static unsigned claimed_vendor;

static void choose(const char *adapter, unsigned vendor)
{
	HOOK(void (*)(const char *), adapter_choose)(adapter);
	claimed_vendor = vendor;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	int error = NEXT(ibv_query_device)(context, attributes);

	attributes->vendor_id = claimed_vendor ?: attributes->vendor_id;
	return error;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	char name[64], *start = name;

	if (request->rq_proc != COUNTER)
		return standard_dispatch(request, xprt);
	CHECK(svc_getargs(xprt, XDRPROC(xdr_wrapstring), &start));
	svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ rdmarpc_counter(name) });
}

static u_int servers_count(CLIENT *client, const char *name)
{
	u_int count;

	CHECK_CALL(client, COUNTER, xdr_wrapstring, &name, xdr_u_int, &count);
	return count;
}

static struct service start_standard(dispatch_t dispatcher)
{
	setenv("RDMARPC_LISTEN", "20049", 1);
	return start_service(dispatcher, svc_run);
}

static CLIENT *standard_client(size_t largest_reply)
{
	CLIENT *client;

	EVENTUALLY((client = rdmarpc_clnt_create(getenv("TEST_HOST"), 0, TEST_PROGRAM, TEST_VERSION, largest_reply)));
	return client;
}

/* A client with windows asks for remote invalidation, as Linux's does. Returns how many it got. */
static u_int invalidations_by(const char *adapter, unsigned vendor)
{
	choose(adapter, vendor);
	struct service service = start_standard(dispatch);
	choose("mlx5", 0);
	CLIENT *client = standard_client(2 * LONG);

	for (int i = 0; i < 3; i++)
		check_get(client, LONG);
	u_int count = servers_count(client, "remote_invalidations");
	clnt_destroy(client);
	stop_service(service);
	return count;
}

static void send_with_invalidate(void)
{
	CHECK(invalidations_by("mlx5", 0) >= 3);
	CHECK(invalidations_by("bnxt_re", 0) == 0);
	/* A provider that takes it, of a vendor that is not known; and a known one's that refuses it. */
	CHECK(invalidations_by("mlx5", 0x15ad) == 0);
	CHECK(invalidations_by("bnxt_re", MELLANOX) == 0);
}

static void limit_locked_memory(void)
{
	CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 << 20, 8 << 20 }) == 0);
}

static void serve_as_nobody(void)
{
	limit_locked_memory();
	CHECK(setuid(NOBODY) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
	svc_run();
}

/* More links than the first completion queue holds, on the adapter with the largest send queues. */
static void queues_keep_their_size(void)
{
	enum { PROCESSES = 4, LINKS = 20 };
	choose("bnxt_re", 0);
	struct service service = start_service(dispatch, serve_as_nobody);
	pid_t children[PROCESSES];

	for (int i = 0; i < PROCESSES; i++) {
		if ((children[i] = spawn()) != 0)
			continue;
		CLIENT *clients[LINKS];
		for (int j = 0; j < LINKS; j++)
			clients[j] = link_to(service);
		tally->flag++;
		EVENTUALLY(tally->flag == PROCESSES);
		for (int j = 0; j < LINKS; j++) {
			check_echo(clients[j], 3000, j);
			finish_with(clients[j]);
		}
		exit(0);
	}
	for (int i = 0; i < PROCESSES; i++)
		await_success(children[i]);
	stop_service(service);
}

static int switches_user;

/* As unfs3 does, it stays its last caller until the next call. Linux pings as root. */
static void dispatch_as_caller(struct svc_req *request, SVCXPRT *xprt)
{
	if (switches_user)
		CHECK(seteuid(0) == 0 && seteuid(request->rq_proc == NULLPROC ? 0 : NOBODY) == 0);
	dispatch(request, xprt);
	/* The library has kept no capability that the server gave up. */
	CHECK(geteuid() == 0 || status_field(getpid(), "CapEff:") == 0);
}

/* Beside idle clients that have asked for many credits, as Linux's do. */
static u_int writes_for_replies(int switches)
{
	enum { IDLE = 24, PINGS = 64, LEN = 512 << 10 };
	switches_user = switches;
	struct service service = start_standard(dispatch_as_caller);
	CLIENT *client = standard_client(LEN + 1000);
	pid_t idlers[IDLE];

	for (int i = 0; i < IDLE; i++) {
		if ((idlers[i] = spawn()) != 0)
			continue;
		CLIENT *idle = standard_client(900);
		rdmarpc_call *calls[PINGS];
		for (int j = 0; j < PINGS; j++)
			CHECK((calls[j] = rdmarpc_submit(idle, NULLPROC, NULL, NULL, NULL, NULL, patient)));
		for (int j = 0; j < PINGS; j++)
			CHECK(rdmarpc_wait(calls[j]) == RPC_SUCCESS);
		tally->flag++;
		pause();
	}
	EVENTUALLY(tally->flag == IDLE);
	for (int i = 0; i < 8; i++)
		check_get(client, LEN);
	u_int writes = servers_count(client, "writes");
	CLIENT *late = standard_client(LONG + 1000);
	check_get(late, LONG);
	clnt_destroy(late);
	clnt_destroy(client);
	for (int i = 0; i < IDLE; i++)
		stop_service((struct service){ .pid = idlers[i] });
	stop_service(service);
	return writes;
}

static void server_changes_user(void)
{
	limit_locked_memory();
	u_int keeping = writes_for_replies(0);
	CHECK_AT_MOST(writes_for_replies(1), keeping);
}

/* Root of a user namespace has every capability, and the limit all the same. */
static void capability_of_a_namespace(void)
{
	struct service service = start_service(dispatch, svc_run);

	limit_locked_memory();
	CHECK(unshare(CLONE_NEWUSER) == 0);
	CLIENT *client = link_to(service);
	for (int i = 0; i < 2; i++)
		check_echo(client, 12 << 20, i);
	/* An eighth of the limit is the most for one chunk. */
	CHECK(servers_count(client, "reads") >= 2 * 11);
	finish_with(client);
	stop_service(service);
}

static _Atomic unsigned *looks_for_events;

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	if (looks_for_events)
		++*looks_for_events;
	return NEXT(ibv_get_async_event)(context, event);
}

/* A server that waits for the event looks for it over a thousand times. */
static void no_last_wqe_event(void)
{
	choose("bnxt_re", 0);
	looks_for_events = shared_memory(sizeof *looks_for_events);
	struct service service = start_service(dispatch, svc_run);
	CLIENT *staying = link_to(service), *leaving = link_to(service);
	int descriptors = open_descriptors(service.pid);

	clnt_destroy(leaving);
	EVENTUALLY(open_descriptors(service.pid) < descriptors);
	finish_with(staying);
	CHECK_AT_MOST(*looks_for_events, 100);
	stop_service(service);
}

/* Standing buffers give out their window's key for each call. */
static void provider_rewrites_window_keys(void)
{
	choose("irdma_roce", MELLANOX);
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	for (int i = 0; i < 5; i++)
		check_echo(client, LONG, i);
	CHECK(rdmarpc_counter("binds") > 0);
	finish_with(client);
	stop_service(service);
}

static void old_kernel(void)
{
	struct service service = start_service(dispatch, svc_run);

	setenv("TEST_OLD_KERNEL", "1", 1);
	CLIENT *client = connect_to(service);
	CHECK(CALL_WITHIN(patient, client, NULLPROC, xdr_void, NULL, xdr_void, NULL) != RPC_SUCCESS);
	CHECK(strstr(clnt_sperror(client, ""), "set RDMAV_FORK_SAFE=1"));
	clnt_destroy(client);
	stop_service(service);
}

static void old_kernel_made_safe(void)
{
	setenv("TEST_OLD_KERNEL", "1", 1);
	setenv("RDMAV_FORK_SAFE", "1", 1);
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	check_echo(client, LONG, 1);
	finish_with(client);
	stop_service(service);
}

static int (*next_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
static int watches_headers;
static uint32_t longest_segment, offered;

/* The calls have no other chunk, so their Reply chunk begins at the seventh word (RFC 8166, 4.2). */
static int post_watched(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	for (const struct ibv_send_wr *request = first; request; request = request->next) {
		if (request->opcode != IBV_WR_SEND)
			continue;
		const uint32_t *words = (const uint32_t *)request->sg_list->addr;
		CHECK(!words[4] && !words[5] && ntohl(words[6]) == 1);
		offered = 0;
		for (uint32_t i = 0; i < ntohl(words[7]); i++) {
			uint32_t len = ntohl(words[9 + 4 * i]);

			offered += len;
			longest_segment = len > longest_segment ? len : longest_segment;
		}
	}
	return next_post_send(pair, first, bad);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = NEXT(ibv_open_device)(device);

	if (context && watches_headers) {
		next_post_send = context->ops.post_send;
		context->ops.post_send = post_watched;
	}
	return context;
}

/* NFS-Ganesha ends at a segment of over 1 MiB: ntirpc's src/xdr_rdma.c, xdr_rdma_svc_reply. */
static void segments_of_a_standard_client(void)
{
	struct service service = start_standard(dispatch);

	watches_headers = 1;
	CLIENT *client = standard_client(0);
	check_get(client, LONG);
	check_get(client, 1 << 20);
	CHECK(offered > 1 << 20 && longest_segment <= 1 << 20);
	clnt_destroy(client);
	stop_service(service);
}

static struct ibv_qp *newest_pair;

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
	return newest_pair = NEXT(ibv_create_qp)(domain, attributes);
}

static enum { COMPLETION_QUEUE, SHARED_RECEIVE_QUEUE } failing;

static int has_failed_queue;

/* The other end may hear of the disconnection together with its reply, and destroy its pair too. */
int ibv_destroy_qp(struct ibv_qp *pair)
{
	tally->counted += has_failed_queue;
	return NEXT(ibv_destroy_qp)(pair);
}

static void fail_queue(void)
{
	CHECK(failing == COMPLETION_QUEUE || newest_pair->srq);
	has_failed_queue = 1;
	HOOK(void (*)(struct ibv_cq *, struct ibv_srq *), simulated_fail_queue)(
		failing == COMPLETION_QUEUE ? newest_pair->recv_cq : NULL, newest_pair->srq);
}

static void dispatch_and_fail(struct svc_req *request, SVCXPRT *xprt)
{
	u_int procedure = request->rq_proc;

	dispatch(request, xprt);
	if (procedure == NAP)
		fail_queue();
}

/* The event alone ends the server's link. Each call runs once, and the connection gets a new link. */
static void survive_queue_error(int at_server)
{
	struct service service = start_service(at_server ? dispatch_and_fail : dispatch, svc_run);
	CLIENT *client = link_to(service);
	struct timeval enough = { 20, 0 };
	u_int nap = 0;

	CHECK_CALL(client, NAP, xdr_u_int, &nap, xdr_u_int, &nap);
	if (!at_server)
		fail_queue();
	/* A Send would tell the client of a shared receive queue's failure. */
	if (failing == SHARED_RECEIVE_QUEUE)
		EVENTUALLY(tally->counted == 1);
	CHECK(succeeded(client, CALL_WITHIN(enough, client, GET, xdr_u_int, &nap, xdr_blob, &(struct blob){ 0 })));
	CHECK(tally->runs == 2 && rdmarpc_counter("failovers") == 1);
	check_echo(upgraded(client), LONG, 1);
	CHECK(is_upgraded(client) && rdmarpc_counter("failovers") == 1);
	clnt_destroy(client);
	stop_service(service);
}

static void clients_completion_queue_fails(void)
{
	survive_queue_error(0);
}

static void servers_completion_queue_fails(void)
{
	survive_queue_error(1);
}

static void shared_receive_queue_fails(void)
{
	failing = SHARED_RECEIVE_QUEUE;
	survive_queue_error(1);
}

static void reject_reason_is_told(void)
{
	struct service service = start_standard(dispatch);
	CLIENT *client = standard_client(SHORT);

	ping(client);
	setenv("TEST_REJECT_REASON", "26", 1);
	CHECK(!rdmarpc_clnt_create(getenv("TEST_HOST"), 0, TEST_PROGRAM, TEST_VERSION, SHORT));
	CHECK(strstr(clnt_spcreateerror(""), "refused the RDMA connection: invalid path MTU (reject reason 26)"));
	clnt_destroy(client);
	stop_service(service);
}

static void add_port(int number, int speed, unsigned node)
{
	char *command;

	CHECK(asprintf(&command,
		       "set -e; n=%d; ip link add port$n up type veth peer name peer$n; ip link set peer$n up;"
		       "ip address add 198.51.$n.1/24 dev port$n; mkdir -p /sys/class/net/port$n/device;"
		       "cd /sys/class/net/port$n; echo %d >speed; echo %u >device/numa_node;"
		       "for i in $(seq 100); do ip link show port$n | grep -q 'state UP' && exit; sleep 0.1; done; false",
		       number, speed, node) > 0);
	CHECK(system(command) == 0);
	free(command);
}

/* A slow port, two fast ones on this NUMA node, and a fast one on another. */
static void links_take_the_best_ports(void)
{
	const struct sockaddr_in *peer = HOOK(struct sockaddr_in *, simulated_last_peer);
	unsigned cpu, node, links[5] = { 0 };
	cpu_set_t only = { 0 };

	CHECK(getcpu(&cpu, &node) == 0);
	CPU_SET(cpu, &only);
	CHECK(sched_setaffinity(0, sizeof only, &only) == 0);
	CHECK(unshare(CLONE_NEWNS | CLONE_NEWNET) == 0 && mount("tmpfs", "/sys/class/net", "tmpfs", 0, NULL) == 0);
	CHECK(system("ip link set lo up && ip address add $TEST_HOST dev lo") == 0);
	add_port(1, 25000, node);
	add_port(2, 200000, node);
	add_port(3, 200000, node + 1);
	add_port(4, 200000, node);
	setenv("RDMARPC_INTERFACES", "port1,port2,port3,port4", 1);
	struct service service = start_service(dispatch, svc_run);
	for (int i = 0; i < 8; i++) {
		finish_with(link_to(service));
		CHECK(ntohl(peer->sin_addr.s_addr) >> 24 == 198);
		links[(ntohl(peer->sin_addr.s_addr) >> 8 & 0xff) % 5]++;
	}
	CHECK(links[2] == 4 && links[4] == 4);
	stop_service(service);
}

static int refuses_relaxed;
static _Atomic unsigned relaxed_regions, strict_regions;

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t len, uint64_t iova, unsigned access)
{
	if (access & IBV_ACCESS_RELAXED_ORDERING && refuses_relaxed)
		return errno = EINVAL, NULL;
	++*(access & IBV_ACCESS_RELAXED_ORDERING ? &relaxed_regions : &strict_regions);
	return NEXT(ibv_reg_mr_iova2)(domain, start, len, iova, access);
}

static void echo_once(void)
{
	struct service service = start_service(dispatch, svc_run);
	CLIENT *client = link_to(service);

	check_echo(client, LONG, 1);
	finish_with(client);
	stop_service(service);
}

static void relaxed_ordering(void)
{
	echo_once();
	CHECK(relaxed_regions > 0 && strict_regions == 0);
}

static void relaxed_ordering_refused(void)
{
	refuses_relaxed = 1;
	echo_once();
	CHECK(strict_regions > 0);
}

static uint32_t options_in_force(void)
{
	struct ibv_ece ece = { 0 };

	NEXT(ibv_query_ece)(newest_pair, &ece);
	return ece.options;
}

static void dispatch_and_tell_options(struct svc_req *request, SVCXPRT *xprt)
{
	if (newest_pair)
		tally->flag = options_in_force();
	dispatch(request, xprt);
}

/* An adapter whose options are null has no such verbs. */
static void check_options(const char *clients, const char *servers, uint32_t agreed)
{
	newest_pair = NULL;
	servers ? setenv("TEST_ECE", servers, 1) : unsetenv("TEST_ECE");
	struct service service = start_service(dispatch_and_tell_options, svc_run);
	clients ? setenv("TEST_ECE", clients, 1) : unsetenv("TEST_ECE");
	CLIENT *client = link_to(service);

	ping(client);
	CHECK(options_in_force() == agreed && tally->flag == agreed);
	finish_with(client);
	stop_service(service);
}

static void enhanced_connection_establishment(void)
{
	check_options("3", "6", 2);
	check_options("3", NULL, 0);
	check_options(NULL, "6", 0);
}

static _Atomic unsigned *vectors_used;

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cookie, struct ibv_comp_channel *channel,
			     int vector)
{
	CHECK(vector >= 0 && vector < context->num_comp_vectors);
	if (vectors_used)
		*vectors_used |= 1u << vector;
	return NEXT(ibv_create_cq)(context, entries, cookie, channel, vector);
}

static void completion_vectors_spread(void)
{
	enum { REACTORS = 3 };
	_Atomic unsigned *servers = vectors_used = shared_memory(sizeof *vectors_used);
	CLIENT *clients[REACTORS];

	set_workers(REACTORS);
	struct service service = start_service(dispatch, svc_run);
	vectors_used = NULL;
	for (int i = 0; i < REACTORS; i++)
		clients[i] = link_to(service);
	/* A server has no more reactors than processors. */
	cpu_set_t usable;
	CHECK(sched_getaffinity(0, sizeof usable, &usable) == 0);
	CHECK(__builtin_popcount(*servers) >= MIN(CPU_COUNT(&usable), REACTORS));
	for (int i = 0; i < REACTORS; i++)
		finish_with(clients[i]);
	stop_service(service);
}

int main(void)
{
	return run_cases((struct test_case[]){
		SERIAL_CASE(send_with_invalidate),
		SERIAL_CASE(queues_keep_their_size),
		SERIAL_CASE(server_changes_user),
		SERIAL_CASE(capability_of_a_namespace),
		SERIAL_CASE(no_last_wqe_event),
		SERIAL_CASE(provider_rewrites_window_keys),
		SERIAL_CASE(old_kernel),
		SERIAL_CASE(old_kernel_made_safe),
		SERIAL_CASE(segments_of_a_standard_client),
		SERIAL_CASE(clients_completion_queue_fails),
		SERIAL_CASE(servers_completion_queue_fails),
		SERIAL_CASE(shared_receive_queue_fails),
		SERIAL_CASE(reject_reason_is_told),
		SERIAL_CASE(links_take_the_best_ports),
		SERIAL_CASE(relaxed_ordering),
		SERIAL_CASE(relaxed_ordering_refused),
		SERIAL_CASE(enhanced_connection_establishment),
		SERIAL_CASE(completion_vectors_spread),
		{ 0 },
	});
}
