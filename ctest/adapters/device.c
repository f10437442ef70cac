/* What a device says of itself, and its table of operations. */
#include "layer.h"

/* A guest's devices all have one provider. */
struct ibv_context_ops device_ops;

/* As libibverbs answers for a provider that has no such function. */
static struct ibv_mw *no_window(struct ibv_pd *pd, enum ibv_mw_type type)
{
	(void)pd, (void)type;
	return refuse(EOPNOTSUPP);
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = NEXT(ibv_open_device)(device);

	if (!context)
		return NULL;
	if ((device->transport_type == IBV_TRANSPORT_IWARP) != is_iwarp())
		violation("setup", "this profile needs LAB_DEVICE=%s", profile->device);
	lock();
	if (!device_ops.post_send)
		device_ops = context->ops;
	unlock();
	context->ops.post_send = post_send;
	context->ops.post_recv = post_receive;
	context->ops.post_srq_recv = post_shared_receive;
	context->ops.poll_cq = poll_completions;
	if (!profile->makes_windows)
		context->ops.alloc_mw = no_window;
	return context;
}

static void lower(int *limit, int most)
{
	*limit = MIN(*limit, most);
}

EXPORTED int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	int error = NEXT(ibv_query_device)(context, attributes);

	if (error)
		return error;
	attributes->vendor_id = profile->vendor;
	attributes->device_cap_flags &=
		~(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
	attributes->device_cap_flags |= profile->window_flags;
	if (profile->lacks_shared_receives)
		attributes->max_srq = attributes->max_srq_wr = 0;
	lower(&attributes->max_sge, MIN(profile->send_sges, profile->receive_sges));
	lower(&attributes->max_sge_rd, profile->read_sges);
	lower(&attributes->max_qp_rd_atom, profile->reads);
	lower(&attributes->max_qp_init_rd_atom, profile->reads);
	return 0;
}
