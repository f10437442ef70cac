/* The device, its protection domains, and their keys. */
#include "fabric.h"

#include "../adapters/profile.h"

#include <sys/mman.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_query_port

bool is_iwarp(void)
{
	const struct profile *adapter = profile_named(getenv("TEST_ADAPTER") ?: "");

	return adapter && !strcmp(adapter->device, "siw");
}

static bool is_fork_initialized;

EXPORTED struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device device = { .name = "simulated0" }, *list[] = { &device, NULL };

	/* As libibverbs/init.c, ibverbs_init. */
	is_fork_initialized |= getenv("RDMAV_FORK_SAFE") != NULL;
	device.transport_type = is_iwarp() ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
	if (count)
		*count = 1;
	return list;
}

EXPORTED void ibv_free_device_list(struct ibv_device **list)
{
	(void)list;
}

EXPORTED __be64 ibv_get_device_guid(struct ibv_device *device)
{
	return (void)device, GUID;
}

EXPORTED int ibv_get_device_index(struct ibv_device *device)
{
	return (void)device, 0;
}

/* TEST_OLD_KERNEL stands for one that does not copy pinned pages at a fork. */
EXPORTED enum ibv_fork_status ibv_is_fork_initialized(void)
{
	if (!getenv("TEST_OLD_KERNEL"))
		return IBV_FORK_UNNEEDED;
	return is_fork_initialized ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

/* A slot's keys differ in their last byte, so that an old one is not taken for the next. */
static uint32_t new_key(struct key wanted)
{
	struct key *key = fabric->free_keys;

	if (!key && ++fabric->key_count == MOST_OBJECTS)
		fatal("too many keys");
	key = key ?: &fabric->keys[fabric->key_count];
	fabric->free_keys = key->next_free;
	wanted.host = self;
	wanted.value = (key - fabric->keys) << 8 | (uint8_t)(key->value + 1);
	*key = wanted;
	return key->value;
}

static int free_key(uint32_t value, void *object)
{
	enter(false);
	struct key *key = key_of(value);
	self->usage.invalidations += key->is_window && key->is_valid;
	key->is_valid = false;
	key->next_free = fabric->free_keys;
	fabric->free_keys = key;
	free(object);
	leave();
	return 0;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	enter(false);
	struct ibv_mw *window = local_zeroes(sizeof *window);
	*window = (struct ibv_mw){ .context = pd->context, .pd = pd, .type = type };
	window->handle = window->rkey = new_key((struct key){ .pd = pd, .is_window = true });
	leave();
	return window;
}

static int dealloc_mw(struct ibv_mw *window)
{
	return free_key(window->handle, window);
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access)
{
	size_t offset = (uintptr_t)start % getpagesize();

	enter(false);
	/* Pinned pages are resident, and must allow the access. */
	if (madvise((char *)start - offset, offset + len, access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ)) {
		leave();
		return errno = EFAULT, NULL;
	}
	struct ibv_mr *mr = local_zeroes(sizeof *mr);
	*mr = (struct ibv_mr){ .context = pd->context, .pd = pd, .addr = start, .length = len };
	mr->lkey = mr->rkey =
		new_key((struct key){ .pd = pd, .start = iova, .len = len, .access = access, .is_valid = true });
	charge_registration(len);
	leave();
	return mr;
}

/* The adapter layer replaces the function above, and calls it. */
EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access)
{
	return ibv_reg_mr_iova2(pd, start, len, (uintptr_t)start, access);
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
	return free_key(mr->lkey, mr);
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct local_context *local = local_zeroes(sizeof *local);

	local->context = (struct ibv_context){
		.device = device,
		.cmd_fd = -1,
		.num_comp_vectors = 8,
		.ops = { .alloc_mw = alloc_mw, .dealloc_mw = dealloc_mw, .poll_cq = poll_cq, .req_notify_cq = notify_cq,
			 .post_send = post_send, .post_recv = post_recv, .post_srq_recv = post_srq_recv },
	};
	enter(false);
	local->context.async_fd = open_channel(&local->async);
	leave();
	if (local->context.async_fd >= 0)
		return &local->context;
	free(local);
	return NULL;
}

EXPORTED int ibv_close_device(struct ibv_context *context)
{
	close(context->async_fd);
	free(context);
	return 0;
}

EXPORTED int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	(void)context;
	*attributes = (struct ibv_device_attr){
		.node_guid = GUID, .vendor_id = profile_named("mlx5")->vendor,
		.device_cap_flags = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS,
		.max_qp = MOST_OBJECTS, .max_qp_wr = 1 << 15, .max_cqe = (1 << 22) - 1,
		.max_srq = MOST_OBJECTS, .max_srq_wr = (1 << 15) - 1,
		.max_sge = 1, .max_sge_rd = 1, .max_srq_sge = 1,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1,
	};
	return 0;
}

EXPORTED int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compatible)
{
	struct ibv_port_attr *attributes = (struct ibv_port_attr *)compatible;

	(void)context, (void)port;
	attributes->state = IBV_PORT_ACTIVE;
	attributes->active_mtu = attributes->max_mtu = IBV_MTU_4096;
	attributes->max_msg_sz = 1 << 30;
	return 0;
}

EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = local_zeroes(sizeof *pd);

	pd->context = context;
	return pd;
}

EXPORTED int ibv_dealloc_pd(struct ibv_pd *pd)
{
	free(pd);
	return 0;
}

EXPORTED int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	enter(false);
	struct entry *entry = take_event(((struct local_context *)context)->async, context->async_fd);
	if (entry) {
		*event = entry->async_event;
		if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
			event->element.qp->events_completed--;
		free_entry(entry);
	}
	leave();
	return entry ? 0 : -1;
}

/* A queue pair's count is here minus the events that await this. */
EXPORTED void ibv_ack_async_event(struct ibv_async_event *event)
{
	enter(false);
	if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
		event->element.qp->events_completed++;
	leave();
}
