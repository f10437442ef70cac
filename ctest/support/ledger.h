/* A procedure that is not idempotent, so that its caller sees any call that is lost or repeated. */
#ifndef CTEST_LEDGER_H
#define CTEST_LEDGER_H

#include "service.h"
#include "usage.h"

#include <pthread.h>

enum {
	OPEN_ACCOUNT = FIRST_FREE_PROCEDURE, /* -> a new account */
	APPEND, /* entry -> a blob whose seed is the number of earlier entries */
	LAST_LEDGER_PROCEDURE = APPEND
};

struct entry {
	u_int account, reply_len;
	struct blob blob;
};

static inline bool_t xdr_entry(XDR *xdrs, struct entry *entry)
{
	return xdr_u_int(xdrs, &entry->account) && xdr_u_int(xdrs, &entry->reply_len) &&
	       xdr_blob(xdrs, &entry->blob);
}

static inline void ledger_dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static _Atomic u_int entries[UINT16_MAX + 1], accounts;
	struct entry entry = { 0 };

	if (request->rq_proc == OPEN_ACCOUNT) {
		entry.account = (uint16_t)accounts++;
		entries[entry.account] = 0;
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &entry.account);
	} else if (request->rq_proc != APPEND) {
		standard_dispatch(request, xprt);
	} else {
		if (svc_getargs(xprt, XDRPROC(xdr_entry), &entry) && is_intact(&entry.blob)) {
			struct blob reply =
				new_blob(entry.reply_len, entries[(uint16_t)entry.account]++);

			svc_sendreply(xprt, XDRPROC(xdr_blob), &reply);
			free(reply.bytes);
		} else {
			svcerr_decode(xprt);
		}
		svc_freeargs(xprt, XDRPROC(xdr_entry), &entry);
	}
}

struct account {
	CLIENT *client;
	u_int number;
	_Atomic u_int entries;
	_Atomic double longest; /* call, in seconds */
};

static inline struct account open_account(CLIENT *client)
{
	struct account account = { .client = client };

	CHECK_CALL(client, OPEN_ACCOUNT, xdr_void, NULL, xdr_u_int, &account.number);
	return account;
}

static inline void append(struct account *account, u_int len, u_int reply_len)
{
	struct entry entry = { account->number, reply_len, new_blob(len, account->entries) };
	struct blob reply = { 0 };
	double began = seconds_now(), took;

	CHECK_CALL(account->client, APPEND, xdr_entry, &entry, xdr_blob, &reply);
	if ((took = seconds_now() - began) > account->longest)
		account->longest = took;
	CHECK(reply.seed == account->entries && reply.len == reply_len && is_intact(&reply));
	account->entries++;
	free(entry.blob.bytes);
	free(reply.bytes);
}

/* Threads that share a handle and keep appending: inline, in chunks, and outgrowing offers. */
#define MOST_THREADS 8
struct load {
	int threads;
	struct loader {
		struct account account;
		pthread_t thread;
		_Atomic int stop;
	} loaders[MOST_THREADS];
};

static inline void *keep_appending(void *argument)
{
	static const u_int lengths[] = { 0, 33, 500, 5001, 9000, 30002, 100003 };
	struct loader *loader = argument;
	unsigned seed = loader->account.number;

	while (!loader->stop)
		append(&loader->account, lengths[rand_r(&seed) % 7], lengths[rand_r(&seed) % 7]);
	/* It shows a repeat of the call before it. */
	append(&loader->account, 0, 0);
	return NULL;
}

static inline void start_load(struct load *load, CLIENT *client, int threads)
{
	CHECK(threads <= MOST_THREADS);
	*load = (struct load){ .threads = threads };
	for (struct loader *loader = load->loaders; loader < load->loaders + threads; loader++) {
		loader->account = open_account(client);
		CHECK(pthread_create(&loader->thread, NULL, keep_appending, loader) == 0);
	}
}

/* Returns when every thread has made a whole call that began after this. */
static inline void await_progress(struct load *load)
{
	u_int before[MOST_THREADS];

	for (int i = 0; i < load->threads; i++)
		before[i] = load->loaders[i].account.entries;
	for (int i = 0; i < load->threads; i++)
		EVENTUALLY(load->loaders[i].account.entries >= before[i] + 2);
}

/* Returns the longest call, in seconds. */
static inline double stop_load(struct load *load)
{
	double longest = 0;
	u_int calls = 0;

	for (struct loader *loader = load->loaders; loader < load->loaders + load->threads; loader++) {
		loader->stop = 1;
		CHECK(pthread_join(loader->thread, NULL) == 0);
		calls += loader->account.entries;
		if (loader->account.longest > longest)
			longest = loader->account.longest;
	}
	printf("%u calls, the longest %.2f s\n", calls, longest);
	return longest;
}

#endif
