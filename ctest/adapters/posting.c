/* The rules for work requests. */
#include "layer.h"

/* A failure flushes every request, signalled or not, so each needs a place in the completion queue. */
void expect_completion(const struct ibv_cq *cq)
{
	struct completions *completions = completions_of(cq);

	if (++completions->outstanding > completions->size)
		violation("overrun", "%u requests may complete in a queue of %u", completions->outstanding,
			  completions->size);
}

static struct work *take_slot(struct queue *queue, const char *rule, uint64_t wr_id)
{
	if (queue->posted - queue->retired == queue->depth)
		violation(rule, "all %u slots are held until a completion is polled", queue->depth);
	expect_completion(queue->cq);
	struct work *work = slot(queue, queue->posted++);
	work->wr_id = wr_id;
	work->is_read = work->is_watched = work->is_silent = false;
	work->count = 0;
	return work;
}

static void give_back(struct queue *queue, unsigned count)
{
	queue->posted -= count;
	completions_of(queue->cq)->outstanding -= count;
}

static void check_count(int count, unsigned most)
{
	if ((unsigned)count > most)
		violation("elements", "%d in one request, of at most %u", count, most);
}

static void name_memory(const struct pair *pair, struct work *work, const struct ibv_sge *elements, int count,
			unsigned access)
{
	for (int i = 0; i < count; i++) {
		if (elements[i].length == 0)
			continue;
		check_element(pair->qp->pd, &elements[i], access);
		work->elements[work->count++] = elements[i];
	}
}

/* FNV-1a. */
uint64_t digest_of(const struct work *work)
{
	uint64_t digest = 0xcbf29ce484222325;

	for (int i = 0; i < work->count; i++)
		for (uint32_t at = 0; at < work->elements[i].length; at++)
			digest = (digest ^ ((uint8_t *)work->elements[i].addr)[at]) * 0x100000001b3;
	return digest;
}

static void send_inline(const struct pair *pair, struct ibv_send_wr *request, struct ibv_sge *spare)
{
	size_t len = 0;

	for (int i = 0; i < request->num_sge; i++)
		len += request->sg_list[i].length;
	if (len > pair->cap.max_inline_data)
		violation("inline", "%zu bytes, of %u granted", len, pair->cap.max_inline_data);
	if (len <= pair->device_inline)
		return;
	size_t index = (pair->sends.posted - 1) % pair->sends.depth;
	char *copy = (char *)pair->inlined->addr + index * pair->cap.max_inline_data;
	*spare = (struct ibv_sge){ .addr = (uintptr_t)copy, .length = len, .lkey = pair->inlined->lkey };
	for (int i = 0; i < request->num_sge; i++)
		copy = mempcpy(copy, (void *)request->sg_list[i].addr, request->sg_list[i].length);
	request->sg_list = spare;
	request->num_sge = 1;
	request->send_flags &= ~IBV_SEND_INLINE;
}

static bool has_reads(const struct queue *queue)
{
	for (uint64_t serial = queue->retired; serial < queue->posted; serial++)
		if (slot(queue, serial)->is_read)
			return true;
	return false;
}

/* sw/siw/siw_qp_tx.c, siw_try_1seg, can fetch so few bytes from the wrong address space. */
static void check_short_write(const struct pair *pair, const struct ibv_send_wr *request)
{
	uint32_t len = request->num_sge == 1 ? request->sg_list->length : 0;

	if (is_iwarp() && request->opcode == IBV_WR_RDMA_WRITE && len && len <= MIN(32, pair->cap.max_inline_data))
		violation("short-write", "%u bytes are not inline", len);
}

/* Checks and records a request, and makes it the one that the lab's device is to get. */
static void admit(struct pair *pair, struct ibv_send_wr *request, struct ibv_sge *spare)
{
	struct work *work = take_slot(&pair->sends, "send-depth", request->wr_id);
	bool asks_inline = request->send_flags & IBV_SEND_INLINE;

	request->wr_id = tag(pair, &pair->sends, pair->sends.posted - 1);
	check_count(request->num_sge, pair->cap.max_send_sge);
	if (request->opcode == IBV_WR_RDMA_READ) {
		check_count(request->num_sge, profile->read_sges);
		/* iWARP delivers a Read's data as it does a Write's. */
		name_memory(pair, work, request->sg_list, request->num_sge,
			    IBV_ACCESS_LOCAL_WRITE | (is_iwarp() ? IBV_ACCESS_REMOTE_WRITE : 0));
		work->is_read = true;
		return;
	}
	if (request->opcode == IBV_WR_BIND_MW) {
		check_bind(pair, &request->bind_mw.bind_info);
		work->elements[work->count++].lkey = request->bind_mw.bind_info.mr->lkey;
		if (profile->rewrites_window_keys)
			request->bind_mw.mw->rkey = request->bind_mw.rkey;
	} else if (asks_inline && profile->inline_policy != INLINE_IGNORED) {
		send_inline(pair, request, spare);
	} else {
		name_memory(pair, work, request->sg_list, request->num_sge, 0);
		check_short_write(pair, request);
		request->send_flags &= ~IBV_SEND_INLINE;
		if ((work->is_watched = asks_inline))
			work->digest = digest_of(work);
	}
	if (request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_INV)
		credits_on_send(pair, request);
	if (!is_iwarp() || !(request->send_flags & IBV_SEND_SIGNALED) || !has_reads(&pair->sends))
		return;
	/*
	 * Hardware completes in order. sw/siw/siw_qp_tx.c, siw_qp_sq_process, lets this pass a Read. A fence
	 * stops that, but siw answers no Read while it waits at one, so two peers could wait for each other.
	 * A completion with no identifier tells the library nothing, and is left out instead.
	 */
	if (!(work->is_silent = work->wr_id == 0))
		request->send_flags |= IBV_SEND_FENCE;
}

static struct pair *find(const struct ibv_qp *qp)
{
	lock();
	struct pair *pair = pair_of(qp);
	unlock();
	if (!pair)
		violation("owner", "this process did not make queue pair %u", qp->qp_num);
	return pair;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	struct pair *pair = find(qp);
	struct ibv_send_wr *refused = NULL, *unknown = first;
	unsigned count = 0, taken = 0;

	pthread_mutex_lock(&pair->posting);
	lock();
	if (profile->posts_only_when_ready && (pair->health == FAILED || qp->state < IBV_QPS_RTS)) {
		unlock();
		pthread_mutex_unlock(&pair->posting);
		*bad = first;
		return EINVAL;
	}
	while (unknown && !(profile->lacks_send_with_invalidate && unknown->opcode == IBV_WR_SEND_WITH_INV))
		unknown = unknown->next;
	for (const struct ibv_send_wr *request = first; request != unknown; request = request->next) {
		struct ibv_send_wr copy = *request;

		/* No more are admitted than the chain has room for. */
		admit(pair, &copy, &pair->chain[count].element);
		copy.next = request->next != unknown ? &pair->chain[count + 1].request : NULL;
		pair->chain[count++].request = copy;
	}
	unlock();
	int error = count || !unknown ? device_ops.post_send(qp, first ? &pair->chain->request : NULL, &refused) : 0;
	*bad = unknown;
	/* When only the doorbell fails, as with EACCES after a change of user, all are in the ring. */
	if (error && error != EACCES && refused) {
		for (*bad = first; refused != &pair->chain[taken].request; taken++)
			*bad = (*bad)->next;
		lock();
		give_back(&pair->sends, count - taken);
		unlock();
	}
	pthread_mutex_unlock(&pair->posting);
	return error ?: unknown ? EINVAL : 0;
}

static int post_one_receive(struct pair *pair, struct ibv_recv_wr request)
{
	struct ibv_recv_wr *refused;

	if (profile->posts_only_when_ready && (pair->health == FAILED || pair->qp->state == IBV_QPS_RESET))
		return EINVAL;
	struct work *work = take_slot(&pair->receives, "receive-depth", request.wr_id);
	check_count(request.num_sge, pair->cap.max_recv_sge);
	name_memory(pair, work, request.sg_list, request.num_sge, IBV_ACCESS_LOCAL_WRITE);
	request.wr_id = tag(pair, &pair->receives, pair->receives.posted - 1);
	request.next = NULL;
	int error = device_ops.post_recv(pair->qp, &request, &refused);
	if (error)
		give_back(&pair->receives, 1);
	return error;
}

int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
	struct pair *pair = find(qp);
	int error = 0;

	lock();
	while (request && !(error = post_one_receive(pair, *request)))
		request = request->next;
	unlock();
	*bad = request;
	return error;
}
