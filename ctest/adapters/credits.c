/* Receives behind credits (RFC 8166 section 3.3.1), judged from the headers of RPC-over-RDMA. This does
 * not depend on a Send's winning a race, and works on iWARP, where one that finds no receive only
 * ends the connection. Other messages are left alone, and so are those of the reverse direction
 * (RFC 8167), whose credits are apart. */
#include "layer.h"

#include <arpa/inet.h>

enum { RDMA_MSG = 0, RDMA_ERROR = 4, REVERSE_TAKEN = 0x52520005, CALL = 0, REPLY = 1 };

/* Such a message has no chunks, so the RPC message's direction is its ninth word. */
static bool is_reverse(const void *message, size_t len, bool is_from_requester)
{
	uint32_t words[9] = { 0 };

	memcpy(words, message, MIN(len, sizeof words));
	if (ntohl(words[3]) != RDMA_MSG)
		return is_from_requester && (ntohl(words[3]) == RDMA_ERROR || ntohl(words[3]) == REVERSE_TAKEN);
	return len >= sizeof words && !(words[4] | words[5] | words[6]) &&
	       ntohl(words[8]) == (is_from_requester ? REPLY : CALL);
}

/* The first message tells the two ends apart. */
static bool read_credits(struct pair *pair, const struct ibv_sge *start, size_t len, bool is_sent,
			 unsigned *credits)
{
	struct { uint32_t xid, version, credits, procedure; } header;

	if (MIN(start->length, len) < sizeof header)
		return false;
	memcpy(&header, (void *)start->addr, sizeof header);
	if (ntohl(header.version) != 1)
		return false;
	if (pair->credits.role == UNDECIDED)
		pair->credits.role = is_sent ? REQUESTER : RESPONDER;
	*credits = ntohl(header.credits);
	return !is_reverse((void *)start->addr, MIN(start->length, len), is_sent == (pair->credits.role == REQUESTER));
}

/* A call that awaits its reply holds a credit, and needs no receive until then. */
static void check_shared_grants(const struct shared_receives *shared)
{
	unsigned unspent = 0;

	for (const struct pair *pair = state.pairs; pair; pair = pair->next)
		if (pair->shared == shared && pair->health == LIVE && pair->credits.granted > pair->credits.unanswered)
			unspent += pair->credits.granted - pair->credits.unanswered;
	if (unspent > shared->posted)
		violation("credits", "%u are granted and not in use, with %u shared receives posted", unspent,
			  shared->posted);
}

void credits_on_send(struct pair *pair, const struct ibv_send_wr *request)
{
	struct credits *account = &pair->credits;
	unsigned receives = pair->receives.posted - pair->receives.retired, credits;

	if (pair->health != LIVE || !request->num_sge ||
	    !read_credits(pair, request->sg_list, SIZE_MAX, true, &credits))
		return;
	if (account->role == RESPONDER) {
		account->unanswered -= account->unanswered > 0;
		account->granted = credits;
		if (pair->shared)
			check_shared_grants(pair->shared);
		else if (credits > receives + account->unanswered)
			violation("credits", "a reply grants %u, with %u receives posted and %u calls unanswered",
				  credits, receives, account->unanswered);
		return;
	}
	if (++account->unanswered > receives)
		violation("credits", "%u calls await replies, with %u receives posted", account->unanswered, receives);
	/* Before the first reply, the ends may have agreed on more than one in the handshake. A test whose
	 * server also grants on the TCP connection, which cannot be seen from here, says so. */
	if (account->granted && account->unanswered > account->granted && !getenv("TEST_GRANTS_ON_STREAM"))
		violation("credits", "%u calls await replies, with %u granted", account->unanswered, account->granted);
}

void credits_on_receive(struct pair *pair, const struct work *work, unsigned len)
{
	struct credits *account = &pair->credits;
	unsigned credits;

	if (pair->health != LIVE || !work->count || !read_credits(pair, work->elements, len, false, &credits))
		return;
	if (account->role == RESPONDER) {
		account->unanswered++;
		return;
	}
	account->unanswered -= account->unanswered > 0;
	/* The application may not have read a reply that it has polled. */
	account->granted = MAX(account->granted, credits);
}
