/* An adapter that flushes a failed queue pair only once its provider has moved it to the error state:
 * when the application asks, polls a request that failed (providers/mana/cq.c), or reads the pair's
 * asynchronous event (providers/mana/mana.c, mana_async_event).
 *
 * Soft-RoCE flushes at once and raises no event. So its flushed completions are withheld, and a second
 * queue pair, the herald, makes the real async_fd readable: sw/rxe/rxe_resp.c, flush_recv_queue,
 * raises an event for a pair that fails while it has a shared receive queue. */
#include "layer.h"

static int fail(struct ibv_qp *qp)
{
	return NEXT(ibv_modify_qp)(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
}

/* For support/cut.h: a failure that the application has not asked for. */
EXPORTED int adapter_fail_pair(struct ibv_qp *qp)
{
	return fail(qp);
}

static void raise_event(struct pair *pair)
{
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = 1, .max_sge = 1 } };
	struct ibv_qp_init_attr attributes = {
		.send_cq = pair->sends.cq,
		.recv_cq = pair->receives.cq,
		.srq = NEXT(ibv_create_srq)(pair->qp->pd, &shared),
		.cap = { .max_send_wr = 1, .max_send_sge = 1 },
		.qp_type = IBV_QPT_RC,
	};
	/* A pair cannot fail from the state in which it is made. */
	struct ibv_qp_attr first = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;

	if (!attributes.srq || !(pair->herald = NEXT(ibv_create_qp)(pair->qp->pd, &attributes)) ||
	    NEXT(ibv_modify_qp)(pair->herald, &first, mask) || fail(pair->herald))
		violation("setup", "cannot raise an asynchronous event: %m");
}

bool withhold(struct pair *pair, const struct ibv_wc *completion)
{
	if (!profile->flushes_on_event || pair->health == FAILED || completion->status != IBV_WC_WR_FLUSH_ERR)
		return false;
	if (pair->health == LIVE)
		raise_event(pair);
	pair->health = SILENT;
	pair->withheld[pair->withheld_count++] = *completion;
	return true;
}

int release_withheld(const struct ibv_cq *cq, int most, struct ibv_wc *batch)
{
	int count = 0;

	for (struct pair *pair = state.pairs; pair && profile->flushes_on_event; pair = pair->next) {
		while (pair->health == FAILED && pair->withheld_given < pair->withheld_count && count < most) {
			const struct ibv_wc *next = &pair->withheld[pair->withheld_given];

			if ((next->wr_id & TAG_RECEIVE ? pair->receives.cq : pair->sends.cq) != cq)
				break;
			batch[count++] = *next;
			pair->withheld_given++;
		}
	}
	return count;
}

/* The flush must wake whoever waits on the completion channel. No pair has the tag of this receive. */
void wake_for_flush(const struct pair *pair)
{
	struct ibv_recv_wr *refused;

	if (pair->health == SILENT && !device_ops.post_recv(pair->qp, &(struct ibv_recv_wr){ 0 }, &refused))
		fail(pair->qp);
}

EXPORTED int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	int result = NEXT(ibv_get_async_event)(context, event);

	while (!result && profile->lacks_last_wqe_event && event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED) {
		NEXT(ibv_ack_async_event)(event);
		result = NEXT(ibv_get_async_event)(context, event);
	}
	if (result || event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED)
		return result;
	lock();
	for (struct pair *pair = state.pairs; pair; pair = pair->next) {
		if (pair->herald != event->element.qp)
			continue;
		*event = (struct ibv_async_event){ .element.qp = pair->qp, .event_type = IBV_EVENT_QP_FATAL };
		wake_for_flush(pair);
		pair->health = FAILED;
		break;
	}
	unlock();
	return 0;
}

EXPORTED void ibv_ack_async_event(struct ibv_async_event *event)
{
	struct ibv_async_event real = *event;

	lock();
	const struct pair *pair = event->event_type == IBV_EVENT_QP_FATAL ? pair_of(event->element.qp) : NULL;
	if (pair && pair->herald)
		real.element.qp = pair->herald;
	unlock();
	NEXT(ibv_ack_async_event)(&real);
}
