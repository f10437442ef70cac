/*
 * block-server FILE: serves a file as a block device, to anyone who can reach it.
 *
 * One thread receives calls, and answers those that the cache can. It defers the others to a pool of
 * disk threads. The cache is registered, so over RDMA the data travels to and from it without a copy.
 * A client's leases are the context of its connection, and end with that.
 */
#include "block.h"
#include "checksum.h"

#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdmarpc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SLOTS = 32, DISK_THREADS = 4, EMPTY = -1 };

/* Block N can only be in slot N % SLOTS. */
static char cache[SLOTS][BLOCK_SIZE];
static struct slot {
	pthread_mutex_t lock;
	long long number;
} slots[SLOTS];

struct job {
	SVCXPRT *call;
	rpcproc_t procedure;
	u_int number;
	struct job *next;
};

static struct {
	pthread_mutex_t lock;
	pthread_cond_t has_jobs;
	struct job *first, **end;
} queue = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, &queue.first };

static struct client {
	CLIENT *callbacks;
	long long leases[LEASES];
	/* Its connection, and the threads that are calling it. */
	int users;
	struct client *next;
} *clients;
/* Comes after a slot's lock. */
static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;

static int disk;

static void release(struct client *client)
{
	pthread_mutex_lock(&clients_lock);
	int users = --client->users;
	pthread_mutex_unlock(&clients_lock);
	if (users == 0) {
		clnt_destroy(client->callbacks);
		free(client);
	}
}

/* The client's connection has ended. */
static void closed(void *context)
{
	struct client *client = context, **link = &clients;
	int leases = 0;

	pthread_mutex_lock(&clients_lock);
	while (*link != client)
		link = &(*link)->next;
	*link = client->next;
	for (int i = 0; i < LEASES; i++)
		leases += client->leases[i] != EMPTY;
	pthread_mutex_unlock(&clients_lock);
	printf("freed %d leases of a client that has gone\n", leases);
	release(client);
}

/* In a handler: makes the connection's context, unless it has one. */
static int admit(SVCXPRT *xprt)
{
	if (rdmarpc_svc_context(xprt))
		return 1;
	struct client *client = malloc(sizeof *client);

	if (!client || !(client->callbacks = rdmarpc_svc_callback(xprt, BLOCK_CALLBACK, BLOCK_CALLBACK_V1))) {
		free(client);
		return 0;
	}
	client->users = 1;
	for (int i = 0; i < LEASES; i++)
		client->leases[i] = EMPTY;
	if (rdmarpc_svc_set_context(xprt, client, closed) != 0) {
		release(client);
		return 0;
	}
	pthread_mutex_lock(&clients_lock);
	client->next = clients;
	clients = client;
	pthread_mutex_unlock(&clients_lock);
	return 1;
}

/* The block's slot must be locked. The client of a deferred call may have gone. */
static void grant_lease(SVCXPRT *call, u_int number)
{
	pthread_mutex_lock(&clients_lock);
	struct client *client = rdmarpc_svc_context(call);
	if (client)
		client->leases[number % LEASES] = number;
	pthread_mutex_unlock(&clients_lock);
}

/* Ends one lease on the block. Returns its client, which is to be released, or NULL if there was none. */
static struct client *take_lease(u_int number)
{
	pthread_mutex_lock(&clients_lock);
	struct client *client = clients;
	while (client && client->leases[number % LEASES] != number)
		client = client->next;
	if (client) {
		client->leases[number % LEASES] = EMPTY;
		client->users++;
	}
	pthread_mutex_unlock(&clients_lock);
	return client;
}

/* The block's slot must be locked. Returns when each client has dropped its copy, or has had time to. */
static void recall_leases(u_int number)
{
	const struct timeval timeout = { 10, 0 };

	for (struct client *client; (client = take_lease(number)); release(client))
		if (clnt_call(client->callbacks, BLOCK_RECALL, (xdrproc_t)xdr_u_int, &number, (xdrproc_t)xdr_void, NULL,
			      timeout) != RPC_SUCCESS)
			warnx("%s", clnt_sperror(client->callbacks, "recall"));
}

/* The block's slot must be locked. */
static void send_block(SVCXPRT *call, u_int number)
{
	block_data data = { BLOCK_SIZE, cache[number % SLOTS] };

	grant_lease(call, number);
	svc_sendreply(call, (xdrproc_t)xdr_block_data, &data);
}

/* The same. Returns 0 if the disk fails. */
static int load_block(u_int number)
{
	struct slot *slot = &slots[number % SLOTS];
	char *bytes = cache[number % SLOTS];

	if (slot->number == number)
		return 1;
	ssize_t len = pread(disk, bytes, BLOCK_SIZE, (off_t)number * BLOCK_SIZE);

	slot->number = len < 0 ? EMPTY : (long long)number;
	if (len >= 0)
		memset(bytes + len, 0, BLOCK_SIZE - len);
	return len >= 0;
}

static void read_block(SVCXPRT *call, u_int number)
{
	if (load_block(number))
		send_block(call, number);
	else
		svcerr_systemerr(call);
}

/* The number has been decoded. */
static void reclaim_lease(SVCXPRT *call, u_int number)
{
	uint64_t expected;
	bool_t is_unchanged = svc_getargs(call, (xdrproc_t)xdr_uint64_t, &expected) && load_block(number) &&
			      checksum(cache[number % SLOTS], BLOCK_SIZE) == expected;

	if (is_unchanged)
		grant_lease(call, number);
	svc_sendreply(call, (xdrproc_t)xdr_bool, &is_unchanged);
}

/* The number has been decoded. The data is still with the client, and is read into its slot here. */
static void write_block(SVCXPRT *call, u_int number)
{
	block_data data = { 0, cache[number % SLOTS] };
	int is_written = svc_getargs(call, (xdrproc_t)xdr_block_data, &data) &&
			 data.block_data_len == BLOCK_SIZE &&
			 pwrite(disk, data.block_data_val, BLOCK_SIZE, (off_t)number * BLOCK_SIZE) == BLOCK_SIZE;

	slots[number % SLOTS].number = is_written ? (long long)number : EMPTY;
	recall_leases(number);
	if (is_written)
		svc_sendreply(call, (xdrproc_t)xdr_void, NULL);
	else
		svcerr_systemerr(call);
}

static void *work_on_disk(void *unused)
{
	for (;;) {
		pthread_mutex_lock(&queue.lock);
		while (!queue.first)
			pthread_cond_wait(&queue.has_jobs, &queue.lock);
		struct job *job = queue.first;
		if (!(queue.first = job->next))
			queue.end = &queue.first;
		pthread_mutex_unlock(&queue.lock);

		pthread_mutex_lock(&slots[job->number % SLOTS].lock);
		if (job->procedure == BLOCK_RECLAIM)
			reclaim_lease(job->call, job->number);
		else if (job->procedure == BLOCK_READ)
			read_block(job->call, job->number);
		else
			write_block(job->call, job->number);
		pthread_mutex_unlock(&slots[job->number % SLOTS].lock);
		rdmarpc_svc_release(job->call);
		free(job);
	}
	return unused;
}

static void defer(SVCXPRT *xprt, rpcproc_t procedure, u_int number)
{
	struct job *job = malloc(sizeof *job);

	if (!job) {
		svcerr_systemerr(xprt);
		return;
	}
	*job = (struct job){ rdmarpc_svc_defer(xprt), procedure, number, NULL };
	pthread_mutex_lock(&queue.lock);
	*queue.end = job;
	queue.end = &job->next;
	pthread_mutex_unlock(&queue.lock);
	pthread_cond_signal(&queue.has_jobs);
}

static int answer_from_cache(SVCXPRT *xprt, u_int number)
{
	struct slot *slot = &slots[number % SLOTS];

	if (pthread_mutex_trylock(&slot->lock) != 0)
		return 0;
	int is_cached = slot->number == number;
	if (is_cached)
		send_block(xprt, number);
	pthread_mutex_unlock(&slot->lock);
	return is_cached;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	rpcproc_t procedure = request->rq_proc;
	u_int number = 0;

	if (procedure == NULLPROC)
		svc_sendreply(xprt, (xdrproc_t)xdr_void, NULL);
	else if (procedure > BLOCK_WRITE)
		svcerr_noproc(xprt);
	else if (!svc_getargs(xprt, (xdrproc_t)xdr_u_int, &number))
		svcerr_decode(xprt);
	else if (procedure != BLOCK_WRITE && !admit(xprt))
		svcerr_systemerr(xprt);
	else if (procedure != BLOCK_READ || !answer_from_cache(xprt, number))
		defer(xprt, procedure, number);
}

int main(int argc, char **argv)
{
	pthread_t thread;

	if (argc != 2)
		errx(2, "usage: block-server FILE");
	if ((disk = open(argv[1], O_RDWR | O_CREAT, 0600)) < 0)
		err(1, "%s", argv[1]);
	if (rdmarpc_buf_register(cache, sizeof cache) != 0)
		err(1, "the cache");
	for (int i = 0; i < SLOTS; i++)
		slots[i] = (struct slot){ PTHREAD_MUTEX_INITIALIZER, EMPTY };
	for (int i = 0; i < DISK_THREADS; i++)
		if (pthread_create(&thread, NULL, work_on_disk, NULL) != 0)
			errx(1, "cannot start a thread");

	setlinebuf(stdout);
	rpc_control(RDMARPC_SVC_OVERLAP_SET, &(int){ 1 });
	rdmarpc_svc_place(BLOCK_PROG, BLOCK_V1, BLOCK_WRITE);
	rpcb_unset(BLOCK_PROG, BLOCK_V1, NULL);
	if (svc_create(dispatch, BLOCK_PROG, BLOCK_V1, "tcp") == 0)
		errx(1, "cannot register the service: is rpcbind running?");
	svc_run();
	return 1;
}
