/* Completion queues, shared receive queues and queue pairs. */
#include "fabric.h"

#include <unistd.h>

/* Takes the entries that `is_of` picks out of the list. Returns how many. */
static unsigned discard(struct list *list, bool (*is_of)(const struct entry *, const void *), const void *object)
{
	struct list all = *list;

	*list = (struct list){ 0 };
	unsigned before = all.len;
	for (struct entry *entry; (entry = pop(&all));)
		if (!is_of || is_of(entry, object))
			free_entry(entry);
		else
			push(list, entry);
	return before - list->len;
}

EXPORTED struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct local_channel *local = local_zeroes(sizeof *local);

	enter(false);
	local->channel = (struct ibv_comp_channel){ .context = context, .fd = open_channel(&local->shared) };
	leave();
	if (local->channel.fd >= 0)
		return &local->channel;
	free(local);
	return NULL;
}

EXPORTED int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	close(channel->fd);
	free(channel);
	return 0;
}

EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cookie,
				      struct ibv_comp_channel *channel, int vector)
{
	struct local_cq *local = local_zeroes(sizeof *local);

	(void)vector;
	local->cq = (struct ibv_cq){ .context = context, .channel = channel, .cq_context = cookie, .cqe = entries };
	enter(false);
	local->shared = shared_zeroes(sizeof *local->shared);
	*local->shared = (struct completions){
		.host = self, .cq = &local->cq, .channel = channel ? SHARED(channel, channel) : NULL, .size = entries
	};
	leave();
	return &local->cq;
}

EXPORTED int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
	enter(false);
	SHARED(cq, cq)->size = cq->cqe = entries;
	leave();
	return 0;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
	enter(false);
	self->pending -= discard(&SHARED(cq, cq)->list, NULL, NULL);
	leave();
	free(cq);
	return 0;
}

struct entry *complete(struct completions *queue, struct ibv_wc completion, instant due)
{
	struct entry *entry = new_entry();

	if (queue->has_failed) {
		static struct entry lost;

		free_entry(entry);
		return &lost;
	}
	if (queue->list.len == queue->size)
		fatal("a completion queue of %u entries has overrun", queue->size);
	entry->completion = completion;
	entry->place = NULL;
	entry->due = due;
	push(&queue->list, entry);
	queue->host->pending++;
	if (queue->is_armed && queue->channel) {
		struct entry *event = new_entry();

		event->notified = queue->cq;
		announce(queue->channel, event);
	}
	queue->is_armed = false;
	return entry;
}

int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *batch)
{
	struct completions *queue = SHARED(cq, cq);
	int count = 0;

	enter(true);
	while (count < most && (count ? queue->list.first && (self->is_asleep || queue->list.first->due <= self->clock) :
					is_due(queue))) {
		struct entry *entry = pop(&queue->list);

		if (entry->place)
			memcpy(entry->place, entry->bytes, entry->completion.byte_len);
		batch[count++] = entry->completion;
		self->clock = MAX(self->clock, entry->due);
		free_entry(entry);
	}
	self->pending -= count;
	self->usage.completions += count;
	self->empty_polls = count ? 0 : self->empty_polls + 1;
	self->is_asleep &= !count;
	leave();
	return count;
}

int notify_cq(struct ibv_cq *cq, int solicited)
{
	(void)solicited;
	enter(true);
	SHARED(cq, cq)->is_armed = self->is_asleep = true;
	leave();
	return 0;
}

EXPORTED int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cookie)
{
	enter(true);
	struct entry *event = take_event(SHARED(channel, channel), channel->fd);
	if (event) {
		*cq = event->notified;
		*cookie = (*cq)->cq_context;
		free_entry(event);
	}
	leave();
	return event ? 0 : -1;
}

EXPORTED void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
	(void)cq, (void)count;
}

EXPORTED struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted)
{
	struct local_srq *local = local_zeroes(sizeof *local);

	local->srq = (struct ibv_srq){ .context = pd->context, .pd = pd, .srq_context = wanted->srq_context };
	local->size = wanted->attr.max_wr;
	enter(false);
	local->shared = shared_zeroes(sizeof *local->shared);
	leave();
	return &local->srq;
}

EXPORTED int ibv_destroy_srq(struct ibv_srq *srq)
{
	enter(false);
	discard(SHARED(srq, srq), NULL, NULL);
	leave();
	free(srq);
	return 0;
}

/* TEST_ECE has the options of this host's adapter. Without it, the provider has no such verbs. */
static uint32_t supported_options(void)
{
	return atoi(getenv("TEST_ECE") ?: "0");
}

EXPORTED int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (!getenv("TEST_ECE"))
		return errno = EOPNOTSUPP;
	*ece = (struct ibv_ece){ .vendor_id = ECE_VENDOR, .options = fabric->pairs[qp->qp_num]->options };
	return 0;
}

EXPORTED int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	if (!getenv("TEST_ECE") || ece->vendor_id != ECE_VENDOR)
		return errno = EINVAL;
	fabric->pairs[qp->qp_num]->wanted_options = ece->options;
	return 0;
}

EXPORTED struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
	if (wanted->qp_type != IBV_QPT_RC || wanted->cap.max_inline_data > MOST_INLINE)
		return errno = EINVAL, NULL;

	struct ibv_qp *qp = local_zeroes(sizeof *qp);
	enter(false);
	if (++fabric->pair_count == MOST_OBJECTS)
		fatal("too many queue pairs");
	struct pair *pair = fabric->pairs[fabric->pair_count] = shared_zeroes(sizeof *pair);
	*pair = (struct pair){
		.host = self, .qp = qp, .pd = pd, .number = fabric->pair_count,
		.send_cq = SHARED(cq, wanted->send_cq), .receive_cq = SHARED(cq, wanted->recv_cq),
		.async = ((struct local_context *)pd->context)->async,
		.receives = wanted->srq ? SHARED(srq, wanted->srq) : &pair->own_receives,
		.options = supported_options(), .wanted_options = supported_options(),
	};
	*qp = (struct ibv_qp){
		.context = pd->context, .qp_context = wanted->qp_context, .pd = pd, .send_cq = wanted->send_cq,
		.recv_cq = wanted->recv_cq, .srq = wanted->srq, .qp_num = pair->number, .qp_type = IBV_QPT_RC,
	};
	leave();
	return qp;
}

void fail_pair(struct pair *pair)
{
	struct entry *entry;

	if (!pair || pair->has_failed)
		return;
	pair->has_failed = true;
	while ((entry = pop(&pair->own_receives))) {
		struct ibv_wc flushed = { .wr_id = entry->receive.wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair->number };

		free_entry(entry);
		complete(pair->receive_cq, flushed, pair->all_done);
	}
	if (pair->receives != &pair->own_receives) {
		entry = new_entry();
		entry->async_event =
			(struct ibv_async_event){ .element.qp = pair->qp, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED };
		announce(pair->async, entry);
	}
}

/* For tests: one of the two fails, and raises its event. A completion queue then loses all that comes,
 * and a shared receive queue takes no message. */
EXPORTED void simulated_fail_queue(struct ibv_cq *cq, struct ibv_srq *srq)
{
	enter(false);
	struct entry *entry = new_entry();
	if (cq) {
		SHARED(cq, cq)->has_failed = true;
		entry->async_event = (struct ibv_async_event){ .element.cq = cq, .event_type = IBV_EVENT_CQ_ERR };
	} else {
		discard(SHARED(srq, srq), NULL, NULL);
		((struct local_srq *)srq)->size = 0;
		entry->async_event = (struct ibv_async_event){ .element.srq = srq, .event_type = IBV_EVENT_SRQ_ERR };
	}
	announce(((struct local_context *)(cq ? cq->context : srq->context))->async, entry);
	leave();
}

EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	enter(false);
	fabric->pairs[qp->qp_num]->options = fabric->pairs[qp->qp_num]->wanted_options & supported_options();
	if (mask & IBV_QP_DEST_QPN)
		fabric->pairs[qp->qp_num]->peer = fabric->pairs[attributes->dest_qp_num % MOST_OBJECTS];
	if (mask & IBV_QP_STATE && (qp->state = attributes->qp_state) == IBV_QPS_ERR)
		fail_pair(fabric->pairs[qp->qp_num]);
	leave();
	return 0;
}

static bool is_completion_of(const struct entry *entry, const void *qp)
{
	return entry->completion.qp_num == ((const struct ibv_qp *)qp)->qp_num;
}

static bool is_event_of(const struct entry *entry, const void *qp)
{
	return entry->async_event.element.qp == qp;
}

/* As most providers do, it takes the pair's completions out of their queues. */
EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
	enter(false);
	struct pair *pair = fabric->pairs[qp->qp_num];
	pair->has_failed = true;
	discard(&pair->own_receives, NULL, NULL);
	self->pending -= discard(&pair->send_cq->list, is_completion_of, qp);
	self->pending -= discard(&pair->receive_cq->list, is_completion_of, qp);
	if (discard(&pair->async->events, is_event_of, qp))
		settle(pair->async, qp->context->async_fd);
	while (qp->events_completed)
		pause_briefly();
	leave();
	free(qp);
	return 0;
}
