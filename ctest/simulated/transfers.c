/* Work requests. Bytes move when they are posted, and completions come when the model says. A Send
 * that finds no receive is not retried. */
#include "fabric.h"

static int post_receives(struct list *list, unsigned most, const struct pair *pair, struct ibv_recv_wr *request,
			 struct ibv_recv_wr **bad)
{
	enter(false);
	self->usage.receive_posts++;
	for (; request && list->len < most; request = request->next) {
		if (pair && pair->has_failed) {
			struct ibv_wc flushed = { .wr_id = request->wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair->number };

			complete(pair->receive_cq, flushed, pair->all_done);
			continue;
		}
		struct entry *entry = new_entry();
		entry->receive.wr_id = request->wr_id;
		entry->receive.element = request->num_sge ? *request->sg_list : (struct ibv_sge){ 0 };
		push(list, entry);
	}
	leave();
	return (*bad = request) ? ENOMEM : 0;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
	struct pair *pair = fabric->pairs[qp->qp_num];

	if (qp->srq)
		return *bad = request, EINVAL;
	return post_receives(pair->receives, ~0u, pair, request, bad);
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
	return post_receives(SHARED(srq, srq), ((struct local_srq *)srq)->size, NULL, request, bad);
}

static bool allows(const struct pair *pair, uint32_t value, uint64_t start, uint64_t len, unsigned access)
{
	const struct key *key = key_of(value);

	return !len || (key->is_valid && key->value == value && key->host == pair->host && key->pd == pair->pd &&
			(!key->is_window || key->pair == pair) && !(access & ~key->access) && start >= key->start &&
			len <= key->len && start - key->start <= key->len - len);
}

static bool invalidate(const struct pair *pair, uint32_t value)
{
	struct key *key = key_of(value);
	bool is_bound = key->is_window && key->is_valid && key->value == value && key->pair == pair;

	if (is_bound)
		key->is_valid = false;
	return is_bound;
}

static enum ibv_wc_status bind_window(const struct pair *pair, const struct ibv_send_wr *request)
{
	const struct ibv_mw_bind_info *info = &request->bind_mw.bind_info;
	struct key *key = key_of(request->bind_mw.rkey);

	self->usage.binds++;
	if (key != key_of(request->bind_mw.mw->handle) || key->is_valid ||
	    !allows(pair, info->mr->lkey, info->addr, info->length, IBV_ACCESS_MW_BIND))
		return IBV_WC_MW_BIND_ERR;
	*key = (struct key){ .host = self, .pd = pair->pd, .pair = pair, .start = info->addr, .len = info->length,
			     .value = request->bind_mw.rkey, .access = info->mw_access_flags, .is_valid = true,
			     .is_window = true };
	return IBV_WC_SUCCESS;
}

static enum ibv_wc_status deliver(struct pair *peer, const struct ibv_send_wr *request, struct ibv_sge from,
				  instant arrival)
{
	struct entry *entry = pop(peer->receives);

	if (!entry)
		return IBV_WC_RNR_RETRY_EXC_ERR;
	struct ibv_sge to = entry->receive.element;
	struct ibv_wc completion = { .wr_id = entry->receive.wr_id, .opcode = IBV_WC_RECV, .byte_len = from.length,
				     .qp_num = peer->number };
	bool is_short = from.length <= sizeof entry->bytes;

	free_entry(entry);
	if (request->opcode == IBV_WR_SEND_WITH_INV) {
		completion.wc_flags = IBV_WC_WITH_INV;
		completion.invalidated_rkey = request->invalidate_rkey;
	}
	if (from.length > to.length)
		completion.status = IBV_WC_LOC_LEN_ERR;
	else if (completion.wc_flags && !invalidate(peer, request->invalidate_rkey))
		completion.status = IBV_WC_LOC_ACCESS_ERR;
	else if (!is_short && !copy(peer->host, from, to.addr, false))
		completion.status = IBV_WC_LOC_PROT_ERR;
	entry = complete(peer->receive_cq, completion, arrival);
	if (completion.status)
		return fail_pair(peer), IBV_WC_REM_INV_REQ_ERR;
	if (is_short && from.length)
		entry->place = (void *)to.addr, memcpy(entry->bytes, (void *)from.addr, from.length);
	return IBV_WC_SUCCESS;
}

static enum ibv_wc_status perform(struct pair *pair, const struct ibv_send_wr *request, struct ibv_sge local,
				  instant arrival)
{
	bool is_read = request->opcode == IBV_WR_RDMA_READ;
	struct pair *peer = pair->peer;

	if (pair->has_failed)
		return IBV_WC_WR_FLUSH_ERR;
	if (request->opcode == IBV_WR_BIND_MW)
		return bind_window(pair, request);
	if (request->opcode == IBV_WR_LOCAL_INV) {
		self->usage.invalidations++;
		return invalidate(pair, request->invalidate_rkey) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
	}
	if (!(request->send_flags & IBV_SEND_INLINE) &&
	    !allows(pair, local.lkey, local.addr, local.length, is_read ? IBV_ACCESS_LOCAL_WRITE : 0))
		return IBV_WC_LOC_PROT_ERR;
	if (!peer || peer->has_failed)
		return IBV_WC_RETRY_EXC_ERR;
	if (request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_INV)
		return deliver(peer, request, local, arrival);
	if (!is_read && request->opcode != IBV_WR_RDMA_WRITE)
		return IBV_WC_LOC_QP_OP_ERR;
	if (!allows(peer, request->wr.rdma.rkey, request->wr.rdma.remote_addr, local.length,
		    is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE))
		return fail_pair(peer), IBV_WC_REM_ACCESS_ERR;
	return copy(peer->host, local, request->wr.rdma.remote_addr, is_read) ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
	struct pair *pair = fabric->pairs[qp->qp_num];

	enter(false);
	charge_doorbell();
	for (; request && request->num_sge <= 1; request = request->next) {
		struct ibv_sge local = request->num_sge ? *request->sg_list : (struct ibv_sge){ 0 };
		instant arrival = 0, done = schedule(pair, request, local.length, &arrival);
		struct ibv_wc completion = { .wr_id = request->wr_id, .qp_num = pair->number,
					     .status = perform(pair, request, local, arrival) };

		self->usage.work_requests++;
		if (completion.status || request->send_flags & IBV_SEND_SIGNALED)
			complete(pair->send_cq, completion, done);
		if (completion.status)
			fail_pair(pair);
	}
	leave();
	return (*bad = request) ? EINVAL : 0;
}
