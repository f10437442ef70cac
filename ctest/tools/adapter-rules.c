/* Tries the layer of ctest/adapters, on two queue pairs that are joined through $TEST_HOST.
 *
 *   adapter-rules CASE
 *
 * A case either breaks one rule, so that the layer must end the process, or shows a quirk.
 */
#include "../support/check.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define DEPTH 4
#define NOBODY 65534
#define LOCAL IBV_ACCESS_LOCAL_WRITE
#define EVERY_ACCESS (LOCAL | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

static struct rdma_event_channel *events;
static struct rdma_cm_id *near, *far;
static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_mr *outbox, *inbox;

/* What a case may change before it joins the pairs. */
static struct ibv_qp_cap cap = { DEPTH, DEPTH, 1, 1, 32 };
static int completion_entries = 2 * DEPTH;

static struct ibv_mr *region(struct ibv_pd *pd, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, calloc(1, 1024), 1024, access);

	CHECK(mr != NULL);
	return mr;
}

static struct rdma_cm_id *await_event(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	CHECK(rdma_get_cm_event(events, &event) == 0 && event->event == type);
	struct rdma_cm_id *id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

/* siw binds a TCP socket to the port, and the connection manager would choose one that TCP may hold. */
static struct sockaddr_in free_address(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	socklen_t len = sizeof address;
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	CHECK(getenv("TEST_HOST") && inet_aton(getenv("TEST_HOST"), &address.sin_addr));
	CHECK(bind(fd, (struct sockaddr *)&address, len) == 0);
	CHECK(getsockname(fd, (struct sockaddr *)&address, &len) == 0 && close(fd) == 0);
	return address;
}

static void open_device(void)
{
	struct sockaddr_in address = free_address(), source;
	struct rdma_cm_id *listener;

	CHECK((events = rdma_create_event_channel()) && rdma_create_id(events, &listener, NULL, RDMA_PS_TCP) == 0);
	CHECK(rdma_bind_addr(listener, (struct sockaddr *)&address) == 0 && rdma_listen(listener, 1) == 0);
	CHECK(rdma_create_id(events, &near, NULL, RDMA_PS_TCP) == 0);
	do
		source = free_address();
	while (source.sin_port == address.sin_port);
	CHECK(rdma_resolve_addr(near, (struct sockaddr *)&source, rdma_get_local_addr(listener), 10000) == 0);
	context = await_event(RDMA_CM_EVENT_ADDR_RESOLVED)->verbs;
	CHECK((domain = ibv_alloc_pd(context)) != NULL);
}

static void equip(struct rdma_cm_id *id)
{
	struct ibv_cq *cq = ibv_create_cq(context, completion_entries, NULL, ibv_create_comp_channel(context), 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_RC };

	CHECK(cq && rdma_create_qp(id, domain, &wanted) == 0);
}

static void join(void)
{
	struct rdma_conn_param terms = { .responder_resources = 1, .initiator_depth = 1, .retry_count = 5,
					 .rnr_retry_count = 7 };

	outbox = region(domain, LOCAL);
	inbox = region(domain, EVERY_ACCESS);
	CHECK(rdma_resolve_route(near, 10000) == 0);
	equip(await_event(RDMA_CM_EVENT_ROUTE_RESOLVED));
	CHECK(rdma_connect(near, &terms) == 0);
	equip(far = await_event(RDMA_CM_EVENT_CONNECT_REQUEST));
	CHECK(rdma_accept(far, &terms) == 0);
	await_event(RDMA_CM_EVENT_ESTABLISHED);
	await_event(RDMA_CM_EVENT_ESTABLISHED);
}

static struct ibv_sge part(const struct ibv_mr *mr, uint32_t len)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr, len, mr->lkey };
}

/* Reads and Writes are of the inbox. */
static int try_post(struct rdma_cm_id *id, enum ibv_wr_opcode opcode, unsigned flags, struct ibv_sge *elements,
		    int count)
{
	struct ibv_send_wr *bad, request = { .wr_id = opcode, .sg_list = elements, .num_sge = count, .opcode = opcode,
					     .send_flags = flags, .wr.rdma = { (uintptr_t)inbox->addr, inbox->rkey } };

	return ibv_post_send(id->qp, &request, &bad);
}

static void post(struct rdma_cm_id *id, enum ibv_wr_opcode opcode, unsigned flags, struct ibv_sge element)
{
	CHECK(try_post(id, opcode, flags, &element, 1) == 0);
}

static void receive(struct rdma_cm_id *id, const struct ibv_mr *mr, int count)
{
	struct ibv_sge element = part(mr, mr->length);
	struct ibv_recv_wr *bad, request = { .wr_id = 77, .sg_list = &element, .num_sge = 1 };

	while (count--)
		CHECK(ibv_post_recv(id->qp, &request, &bad) == 0);
}

static struct ibv_wc completion(struct rdma_cm_id *id)
{
	struct ibv_wc wc;

	for (int turn = 0; ibv_poll_cq(id->qp->send_cq, 1, &wc) != 1; turn++)
		CHECK(turn < 20000 && usleep(1000) == 0);
	return wc;
}

static int becomes_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

static void send_depth(void)
{
	join();
	for (int i = 0; i <= DEPTH; i++)
		post(near, IBV_WR_RDMA_WRITE, 0, part(outbox, 64));
}

static void receive_depth(void)
{
	join();
	receive(near, inbox, DEPTH + 1);
}

static void overrun(void)
{
	completion_entries = DEPTH;
	join();
	receive(near, inbox, DEPTH);
	post(near, IBV_WR_RDMA_WRITE, 0, part(outbox, 64));
}

static void stale_key(void)
{
	join();
	struct ibv_sge element = part(outbox, 1);
	CHECK(ibv_dereg_mr(outbox) == 0);
	post(near, IBV_WR_RDMA_WRITE, 0, element);
}

static void other_domain(void)
{
	join();
	receive(near, region(ibv_alloc_pd(context), LOCAL), 1);
}

static void past_the_end(void)
{
	join();
	post(near, IBV_WR_RDMA_WRITE, 0, part(outbox, outbox->length + 1));
}

static void read_only_receive(void)
{
	join();
	receive(near, region(domain, 0), 1);
}

static void read_only_sink(void)
{
	join();
	post(near, IBV_WR_RDMA_READ, 0, part(region(domain, 0), 1));
}

/* This breaks a rule on iWARP alone. */
static void local_sink(void)
{
	join();
	post(near, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, part(outbox, 1));
	CHECK(completion(near).status == IBV_WC_SUCCESS);
}

static void bind_without_right(void)
{
	join();
	struct ibv_mw *window = ibv_alloc_mw(domain, IBV_MW_TYPE_2);
	CHECK(window != NULL);
	struct ibv_send_wr *bad, request = {
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = { window, ibv_inc_rkey(window->rkey), { outbox, (uintptr_t)outbox->addr, 1, 0 } },
	};
	ibv_post_send(near->qp, &request, &bad);
}

static void two_elements(void)
{
	join();
	try_post(near, IBV_WR_RDMA_WRITE, 0, (struct ibv_sge[]){ part(outbox, 1), part(outbox, 1) }, 2);
}

static void scattered_read(void)
{
	cap.max_send_sge = 2;
	join();
	try_post(near, IBV_WR_RDMA_READ, 0, (struct ibv_sge[]){ part(inbox, 1), part(inbox, 1) }, 2);
}

/* Sends with no key, and changes the bytes at once, as real inlining allows. */
static void send_inline(uint32_t len)
{
	char bytes[256];

	receive(far, inbox, 1);
	post(near, IBV_WR_SEND, IBV_SEND_INLINE, (struct ibv_sge){ (uintptr_t)memset(bytes, 'a', len), len, 0 });
	explicit_bzero(bytes, len);
	CHECK(completion(far).byte_len == len && strspn(inbox->addr, "a") == len);
}

static void inline_96(void)
{
	cap.max_inline_data = 96;
	join();
	send_inline(96);
}

static void inline_too_long(void)
{
	join();
	send_inline(cap.max_inline_data + 1);
}

static void inline_reused(void)
{
	join();
	post(near, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE | IBV_SEND_SIGNALED, part(outbox, 1));
	++*(char *)outbox->addr;
	CHECK(completion(near).status == IBV_WC_SUCCESS);
}

static void short_write(void)
{
	join();
	post(near, IBV_WR_RDMA_WRITE, 0, part(outbox, 32));
}

static void early_deregistration(void)
{
	join();
	post(near, IBV_WR_RDMA_WRITE, 0, part(outbox, 64));
	ibv_dereg_mr(outbox);
}

/* With no retry on either device, the connection ends. Only on RoCE can the layer tell why. */
static void no_receive(void)
{
	join();
	receive(near, inbox, 1);
	post(near, IBV_WR_SEND, 0, part(outbox, 1));
	CHECK(completion(near).status != IBV_WC_SUCCESS);
}

static void send_header(struct rdma_cm_id *id, uint32_t credits)
{
	uint32_t header[] = { 0, htonl(1), htonl(credits), 0 };

	post(id, IBV_WR_SEND, IBV_SEND_INLINE, (struct ibv_sge){ (uintptr_t)header, sizeof header, 0 });
}

/* One call and its reply, after which each end has two receives. */
static void exchange(uint32_t granted)
{
	join();
	receive(near, inbox, 3);
	receive(far, inbox, 3);
	send_header(near, DEPTH);
	CHECK(completion(far).status == IBV_WC_SUCCESS);
	send_header(far, granted);
	CHECK(completion(near).status == IBV_WC_SUCCESS);
}

static void grant_too_many(void)
{
	exchange(3);
}

static void call_without_credit(void)
{
	exchange(1);
	send_header(near, DEPTH);
	send_header(near, DEPTH);
}

static void call_without_receive(void)
{
	join();
	send_header(near, DEPTH);
}

/* The parent succeeds, so only the log can tell. */
static void inherited_pair(void)
{
	join();
	if (fork() == 0)
		receive(near, inbox, 1);
	else
		CHECK(wait(NULL) > 0);
}

/* Goes to the edge of each rule. A Write of nothing needs no key. */
static void lawful(void)
{
	exchange(2);
	send_header(near, DEPTH);
	post(near, IBV_WR_RDMA_WRITE, 0, part(outbox, outbox->length));
	CHECK(try_post(near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, NULL, 0) == 0);
	struct ibv_wc wc = completion(near);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == IBV_WR_RDMA_WRITE && ibv_dereg_mr(outbox) == 0);
	send_header(near, DEPTH);
	for (int i = 1; i < DEPTH; i++)
		post(near, IBV_WR_RDMA_READ, 0, part(inbox, 1));
}

/* A Write that the far end refuses fails that end's pair, and no request of its own. */
static void flush(void)
{
	struct ibv_async_event event;
	struct ibv_cq *cq;
	struct ibv_wc wc;

	join();
	receive(far, inbox, 1);
	CHECK(ibv_req_notify_cq(far->qp->recv_cq, 0) == 0);
	inbox = outbox;
	post(near, IBV_WR_RDMA_WRITE, 0, part(outbox, 64));
	CHECK(completion(near).status == IBV_WC_REM_ACCESS_ERR);
	CHECK(ibv_get_cq_event(far->qp->recv_cq->channel, &cq, &(void *){ NULL }) == 0);
	CHECK(ibv_req_notify_cq(cq, 0) == 0);
	if (ibv_poll_cq(cq, 1, &wc) == 0) {
		CHECK(becomes_readable(context->async_fd, 20000) && ibv_poll_cq(cq, 1, &wc) == 0);
		CHECK(!becomes_readable(cq->channel->fd, 0) && ibv_get_async_event(context, &event) == 0);
		CHECK(event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == far->qp);
		ibv_ack_async_event(&event);
		CHECK(becomes_readable(cq->channel->fd, 20000) && ibv_poll_cq(cq, 1, &wc) == 1);
		CHECK(try_post(far, IBV_WR_SEND, 0, NULL, 0) == EINVAL);
		puts("flushed after the event");
	} else {
		puts("flushed at once");
	}
	CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == 77 && ibv_destroy_qp(far->qp) == 0);
}

/* Whether the queues of a link can be made. `wanted` becomes what they were granted. */
static int can_make(struct ibv_qp_cap *wanted)
{
	struct ibv_cq *cq = ibv_create_cq(context, wanted->max_send_wr + wanted->max_recv_wr, NULL, NULL, 0);
	struct ibv_qp_init_attr attributes = { .send_cq = cq, .recv_cq = cq, .cap = *wanted, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = cq ? ibv_create_qp(domain, &attributes) : NULL;
	int error = errno;

	CHECK((!qp || ibv_destroy_qp(qp) == 0) && (!cq || ibv_destroy_cq(cq) == 0));
	*wanted = attributes.cap;
	errno = error;
	return qp != NULL;
}

/* What one field of the capacity is granted, at the most that is not refused. */
static unsigned most(uint32_t *field, unsigned start)
{
	for (*field = start; !can_make(&cap); --*field)
		CHECK(errno == EINVAL && *field > 0);
	return *field;
}

static void limits(void)
{
	struct ibv_device_attr has;

	CHECK(ibv_query_device(context, &has) == 0);
	printf("windows %s, %s; ", has.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B ? "advertised" : "not advertised",
	       ibv_alloc_mw(domain, IBV_MW_TYPE_2) ? "made" : "not made");
	printf("inline %u; ", most(&cap.max_inline_data, 300));
	printf("elements %d, %d; reads %d\n", has.max_sge, has.max_sge_rd, has.max_qp_init_rd_atom);
	CHECK(most(&cap.max_recv_sge, has.max_sge + 1) == (unsigned)has.max_sge);
}

static void limit_locked_memory(rlim_t bytes)
{
	CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ bytes, RLIM_INFINITY }) == 0);
}

/* Prints the least limit under which a user can make a link's queues. Root needs none. */
static void rings(void)
{
	struct ibv_qp_cap link = { 64, 64, 1, 1, context->device->transport_type == IBV_TRANSPORT_IWARP ? 64 : 256 };
	rlim_t limit = 0;

	limit_locked_memory(0);
	while (!can_make(&link))
		CHECK(errno == EINVAL && (link.max_inline_data -= 32) > 0);
	CHECK(setuid(NOBODY) == 0);
	while (!can_make(&link)) {
		CHECK(errno == ENOMEM && limit < 1 << 20);
		limit_locked_memory(limit += 4096);
	}
	printf("%lu KiB\n", limit >> 10);
}

/* Prints how many single bytes a user can register in 128 KiB. */
static void registrations(void)
{
	int count = 0;

	limit_locked_memory(128 << 10);
	CHECK(setuid(NOBODY) == 0);
	while (ibv_reg_mr(domain, &count, 1, 0))
		count++;
	CHECK(errno == ENOMEM);
	printf("%d\n", count);
}

static void no_connections(void)
{
	CHECK(!can_make(&cap) && errno == EOPNOTSUPP);
}

#define CASE(function) { #function, function }

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(send_depth), CASE(receive_depth), CASE(overrun), CASE(stale_key), CASE(other_domain),
	CASE(past_the_end), CASE(read_only_receive), CASE(read_only_sink), CASE(local_sink),
	CASE(bind_without_right), CASE(two_elements), CASE(scattered_read), CASE(inline_96),
	CASE(inline_too_long), CASE(inline_reused), CASE(early_deregistration), CASE(no_receive),
	CASE(grant_too_many), CASE(call_without_credit), CASE(call_without_receive), CASE(inherited_pair),
	CASE(lawful), CASE(flush), CASE(limits), CASE(rings), CASE(registrations), CASE(no_connections),
	CASE(short_write),
};

int main(int argc, char **argv)
{
	size_t i = 0;

	CHECK(argc == 2);
	while (strcmp(cases[i].name, argv[1]))
		CHECK(++i < sizeof cases / sizeof *cases);
	open_device();
	cases[i].run();
	return 0;
}
