/* The making, changing and destruction of queue pairs and completion queues. Each is held to the size
 * that was asked for, though the lab's devices round it up. */
#include "layer.h"

/* SIW_MAX_INLINE. Soft-RoCE allows more. */
#define DEVICE_INLINE (is_iwarp() ? 80u : 512u)

struct pair *pair_of(const struct ibv_qp *qp)
{
	struct pair *pair = state.pairs;

	while (pair && pair->qp != qp)
		pair = pair->next;
	return pair;
}

struct completions *completions_of(const struct ibv_cq *cq)
{
	struct completions *queue = state.queues;

	while (queue && queue->cq != cq)
		queue = queue->next;
	return queue;
}

EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cookie,
				      struct ibv_comp_channel *channel, int vector)
{
	size_t locked = completion_ring(MAX(entries, 0));

	if (!pin(locked))
		return refuse(ENOMEM);
	struct ibv_cq *cq = NEXT(ibv_create_cq)(context, entries, cookie, channel, vector);
	if (!cq) {
		unpin(locked);
		return NULL;
	}
	struct completions *queue = zeroes(1, sizeof *queue);
	lock();
	*queue = (struct completions){ .next = state.queues, .cq = cq, .size = entries, .locked = locked };
	state.queues = queue;
	unlock();
	return cq;
}

/* Most providers cannot. providers/bnxt_re/verbs.c, bnxt_re_resize_cq, polls for up to two seconds, and
 * can then fail with the adapter already on the new ring. */
EXPORTED int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
	violation("resize", "a completion queue of %d entries was to have %d", cq->cqe, entries);
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
	lock();
	struct completions *queue = completions_of(cq), **link = &state.queues;
	unlock();
	int error = NEXT(ibv_destroy_cq)(cq);
	if (error || !queue)
		return error;
	lock();
	while (*link != queue)
		link = &(*link)->next;
	*link = queue->next;
	state.locked -= queue->locked;
	unlock();
	free(queue);
	return 0;
}

/* Turns what is asked for into what the adapter grants. Returns an error number. */
static int grant(struct ibv_qp_cap *cap)
{
	if (cap->max_send_sge > (unsigned)profile->send_sges || cap->max_recv_sge > (unsigned)profile->receive_sges)
		return EINVAL;
	if (profile->inline_policy == INLINE_LOWERED && cap->max_inline_data)
		cap->max_inline_data = MIN(power_of_two(cap->max_inline_data), profile->most_inline);
	return profile->inline_policy == INLINE_REFUSED && cap->max_inline_data > profile->most_inline ? EINVAL : 0;
}

static struct queue new_queue(unsigned depth, struct ibv_cq *cq)
{
	return (struct queue){ .slots = zeroes(depth, sizeof(struct work)), .depth = depth, .cq = cq };
}

/* Registered behind the layer's back: it stands for a part of the ring, which is already counted. */
static struct ibv_mr *new_inline_slots(struct ibv_pd *pd, const struct ibv_qp_cap *cap)
{
	void *slots = zeroes(cap->max_send_wr, cap->max_inline_data);
	struct ibv_mr *mr = NEXT(ibv_reg_mr_iova2)(pd, slots, (size_t)cap->max_send_wr * cap->max_inline_data,
						   (uintptr_t)slots, 0);

	if (!mr)
		free(slots);
	return mr;
}

static void free_pair(struct pair *pair)
{
	int error = errno;

	if (pair->inlined) {
		void *slots = pair->inlined->addr;

		NEXT(ibv_dereg_mr)(pair->inlined);
		free(slots);
	}
	unpin(pair->locked);
	free(pair->sends.slots);
	free(pair->receives.slots);
	free(pair->chain);
	free(pair->withheld);
	free(pair);
	errno = error;
}

EXPORTED struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
	struct ibv_qp_init_attr attributes = *wanted;
	struct ibv_qp_cap cap = wanted->cap;
	bool inlines = profile->inline_policy != INLINE_IGNORED;

	if (profile->lacks_connections && wanted->qp_type != IBV_QPT_UD)
		return refuse(EOPNOTSUPP);
	if (wanted->qp_type != IBV_QPT_RC)
		violation("setup", "the layer knows only reliable connections");
	if (wanted->srq)
		cap.max_recv_wr = cap.max_recv_sge = 0;
	if ((errno = grant(&cap)))
		return NULL;
	if (!pin(pair_rings(&cap)))
		return refuse(ENOMEM);

	struct pair *pair = zeroes(1, sizeof *pair);
	*pair = (struct pair){ .cap = cap, .locked = pair_rings(&cap), .posting = PTHREAD_MUTEX_INITIALIZER };
	pair->device_inline = attributes.cap.max_inline_data = inlines ? MIN(cap.max_inline_data, DEVICE_INLINE) : 0;
	bool needs_slots = inlines && cap.max_inline_data > pair->device_inline;
	if ((needs_slots && !(pair->inlined = new_inline_slots(pd, &cap))) ||
	    !(pair->qp = NEXT(ibv_create_qp)(pd, &attributes))) {
		free_pair(pair);
		return NULL;
	}
	pair->sends = new_queue(cap.max_send_wr, wanted->send_cq);
	pair->receives = new_queue(cap.max_recv_wr, wanted->recv_cq);
	pair->chain = zeroes(cap.max_send_wr, sizeof *pair->chain);
	if (profile->flushes_on_event)
		pair->withheld = zeroes(cap.max_send_wr + cap.max_recv_wr, sizeof *pair->withheld);
	wanted->cap = cap;
	lock();
	if ((pair->shared = shared_of(wanted->srq))) {
		if (pair->shared->cq && pair->shared->cq != wanted->recv_cq)
			violation("setup", "the layer knows only shared receives that have one completion queue");
		pair->shared->cq = wanted->recv_cq;
	}
	pair->number = ++state.pairs_made;
	pair->next = state.pairs;
	state.pairs = pair;
	unlock();
	return pair->qp;
}

EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
	struct ibv_qp_attr attributes = *wanted;

	if ((mask & IBV_QP_MAX_QP_RD_ATOMIC && wanted->max_rd_atomic > profile->reads) ||
	    (mask & IBV_QP_MAX_DEST_RD_ATOMIC && wanted->max_dest_rd_atomic > profile->reads))
		return errno = EINVAL;
	/* A retry would hide a Send that found no receive, which iWARP and Linux's RPC never forgive. */
	attributes.rnr_retry = 0;
	/* First, as another thread may poll the flushed work before the call returns. */
	lock();
	struct pair *pair = pair_of(qp);
	if (pair && mask & IBV_QP_STATE && wanted->qp_state == IBV_QPS_ERR) {
		wake_for_flush(pair);
		pair->health = FAILED;
	}
	unlock();
	return NEXT(ibv_modify_qp)(qp, &attributes, mask);
}

static void forget_work(const struct queue *queue)
{
	completions_of(queue->cq)->outstanding -= queue->posted - queue->retired;
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
	lock();
	struct pair *pair = pair_of(qp), **link = &state.pairs;
	if (pair)
		pair->health = FAILED;
	unlock();
	if (!pair)
		return NEXT(ibv_destroy_qp)(qp);
	/* This waits until the pair's event is acknowledged, as the destruction of the pair would. */
	struct ibv_srq *srq = pair->herald ? pair->herald->srq : NULL;
	if (srq)
		NEXT(ibv_destroy_qp)(pair->herald);
	lock();
	while (*link != pair)
		link = &(*link)->next;
	*link = pair->next;
	forget_work(&pair->sends);
	forget_work(&pair->receives);
	unlock();
	if (srq)
		NEXT(ibv_destroy_srq)(srq);
	int error = NEXT(ibv_destroy_qp)(qp);
	free_pair(pair);
	return error;
}
