/* Ways to return a large reply, on raw verbs, so that the slower ones stay out of the library.
 *
 *   push      Send (call, with the client's buffer); RDMA Write and Send (reply), posted together
 *   pull      Send (call); Send (reply, with the server's buffer); RDMA Read; Send (done)
 *   register  push, with both sides registering the payload for each call
 */
#include "common.h"

#include <arpa/inet.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USAGE "usage: verbsbench server|client address=IP [port=N] model=push|pull|register size=BYTES [seconds=]"

enum { RECEIVES = 4 };

struct message {
	uint64_t address;
	uint32_t key, stamp;
};

static struct rdma_cm_id *id;
static struct message inbox[RECEIVES];
static struct ibv_mr *inbox_region, *payload_region;
static char *payload;
static size_t size;
static bool pulling, registering;

static void must(int failure, const char *what)
{
	if (failure)
		err(1, "%s", what);
}

static struct ibv_mr *register_memory(void *start, size_t length)
{
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
	struct ibv_mr *region = ibv_reg_mr(id->pd, start, length, access);

	must(!region, "ibv_reg_mr (is ulimit -l high enough?)");
	return region;
}

static void begin_using_payload(void)
{
	if (!payload_region)
		payload_region = register_memory(payload, size);
}

static void end_using_payload(void)
{
	if (registering) {
		must(ibv_dereg_mr(payload_region), "ibv_dereg_mr");
		payload_region = NULL;
	}
}

static uint64_t complete(struct ibv_cq *queue)
{
	struct ibv_wc completion;
	int count;

	/* Yielding lets a software device's kernel thread run. */
	while (!(count = ibv_poll_cq(queue, 1, &completion)))
		sched_yield();
	must(count < 0, "ibv_poll_cq");
	if (completion.status)
		errx(1, "%s", ibv_wc_status_str(completion.status));
	return completion.wr_id;
}

static void post_receive(uint64_t slot)
{
	struct ibv_sge piece = { (uintptr_t)&inbox[slot], sizeof *inbox, inbox_region->lkey };
	struct ibv_recv_wr request = { .wr_id = slot, .sg_list = &piece, .num_sge = 1 }, *refused;

	must(ibv_post_recv(id->qp, &request, &refused), "ibv_post_recv");
}

static struct message receive(void)
{
	uint64_t slot = complete(id->recv_cq);
	struct message message = inbox[slot];

	post_receive(slot);
	return message;
}

/* Moves the payload to or from `remote`, if given, then sends `message`, if given, and waits. */
static void post(enum ibv_wr_opcode move, const struct message *remote, const struct message *message)
{
	struct ibv_sge small = { (uintptr_t)message, sizeof *message, 0 }, large;
	struct ibv_send_wr transfer, *refused, send = {
		.sg_list = &small,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED,
	};

	if (remote) {
		large = (struct ibv_sge){ (uintptr_t)payload, size, payload_region->lkey };
		transfer = (struct ibv_send_wr){
			.next = message ? &send : NULL,
			.sg_list = &large,
			.num_sge = 1,
			.opcode = move,
			.send_flags = message ? 0 : IBV_SEND_SIGNALED,
			.wr.rdma = { remote->address, remote->key },
		};
	}
	must(ibv_post_send(id->qp, remote ? &transfer : &send, &refused), "ibv_post_send");
	complete(id->send_cq);
}

static void offer_payload(uint32_t stamp)
{
	post(IBV_WR_SEND, NULL, &(struct message){ (uintptr_t)payload, payload_region->rkey, stamp });
}

static void serve_call(void)
{
	struct message call = receive();

	stamp_payload(payload, size, call.stamp);
	begin_using_payload();
	if (pulling) {
		offer_payload(call.stamp);
		receive();
	} else {
		post(IBV_WR_RDMA_WRITE, &call, &call);
	}
	end_using_payload();
}

static void make_call(bool warming_up)
{
	static uint32_t stamp;
	struct message reply;

	begin_using_payload();
	offer_payload(stamp += 65537);
	reply = receive();
	if (pulling) {
		post(IBV_WR_RDMA_READ, &reply, NULL);
		post(IBV_WR_SEND, NULL, &reply);
	}
	end_using_payload();
	check_payload(payload, size, stamp, warming_up);
}

static void connect_hosts(bool serving)
{
	struct rdma_addrinfo *address, hints = { .ai_flags = serving ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr queues = {
		.cap = { .max_send_wr = 4, .max_recv_wr = RECEIVES, .max_send_sge = 1, .max_recv_sge = 1,
			 .max_inline_data = sizeof(struct message) },
		.qp_type = IBV_QPT_RC,
	};

	must(rdma_getaddrinfo(text("address", NULL), text("port", "0"), &hints, &address), "the address");
	must(rdma_create_ep(&id, address, NULL, &queues), "rdma_create_ep");
	if (serving) {
		must(rdma_listen(id, 1), "rdma_listen");
		printf("%d\n", ntohs(rdma_get_src_port(id)));
		fflush(stdout);
		must(rdma_get_request(id, &id), "rdma_get_request");
	}
	inbox_region = register_memory(inbox, sizeof inbox);
	for (int slot = 0; slot < RECEIVES; slot++)
		post_receive(slot);
	must(serving ? rdma_accept(id, NULL) : rdma_connect(id, NULL), "connecting");
}

int main(int argc, char **argv)
{
	bool serving = argc > 1 && !strcmp(argv[1], "server");
	double rate;

	if (!serving && (argc < 2 || strcmp(argv[1], "client")))
		errx(2, USAGE);
	use_arguments(argv + 2);
	size = number("size", NULL);
	pulling = is("model", "pull");
	registering = is("model", "register");
	must(!(payload = calloc(size, 1)), "the payload");
	connect_hosts(serving);
	if (serving)
		for (fill_payload(payload, size);;)
			serve_call();
	rate = rate_of(make_call);
	report("rate", rate);
	report("mb_per_s", rate * size / 1e6);
	end_report();
	return 0;
}
