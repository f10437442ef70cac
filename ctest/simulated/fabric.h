/* A simulated RDMA device, preloaded in place of libibverbs' providers and the kernel's connection
 * manager. The processes that name one file in TEST_FABRIC are its hosts, each with a NIC of its own.
 * It counts what each asks of the device, and keeps a virtual clock for each (clock.c).
 *
 * It has generous limits and checks only what a peer could get wrong. With the adapter layer preloaded
 * before it, it has that adapter's limits and rules. */
#ifndef CTEST_SIMULATED_FABRIC_H
#define CTEST_SIMULATED_FABRIC_H

#include "usage.h"

#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <pthread.h>
#include <rdma/rdma_user_cm.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define NEXT(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))
#define EXPORTED __attribute__((visibility("default")))

enum { GUID = 0x51, ECE_VENDOR = 0x15b3, MOST_INLINE = 1024, MOST_OBJECTS = 1 << 20, MOST_HOSTS = 4096 };

/* In nanoseconds of virtual time. */
typedef double instant;

/* An element of any queue. */
struct entry {
	struct entry *next;
	instant due;
	union {
		struct {
			struct ibv_wc completion;
			/* A short message is placed when its completion is polled. */
			void *place;
			char bytes[256];
		};
		struct {
			uint64_t wr_id;
			struct ibv_sge element;
		} receive;
		struct rdma_ucm_event_resp cm_event;
		struct ibv_async_event async_event;
		struct ibv_cq *notified;
	};
};

struct list {
	struct entry *first, *last;
	unsigned len;
};

/* Events, and a descriptor that is readable while there are any. */
struct channel {
	struct list events;
};

struct host {
	pid_t pid;
	struct simulated_usage usage;
	instant clock, link_free;
	/* The polls in a row that have found nothing, and the completions in all its queues. */
	unsigned empty_polls, pending;
	bool is_asleep, has_ended;
};

struct completions {
	struct list list;
	struct host *host;
	struct ibv_cq *cq;
	struct channel *channel;
	unsigned size;
	bool is_armed, has_failed;
};

struct pair {
	struct host *host;
	struct ibv_qp *qp;
	const struct ibv_pd *pd;
	uint32_t number;
	struct pair *peer;
	struct completions *send_cq, *receive_cq;
	struct channel *async;
	struct list own_receives, *receives;
	/* When the next request may start, and when all so far will have been acknowledged. */
	instant next_start, all_done;
	bool has_failed;
	/* Enhanced connection establishment: the options in force, and those for the next change of state. */
	uint32_t options, wanted_options;
};

/* A registration, or a window. */
struct key {
	struct key *next_free;
	struct host *host;
	const struct ibv_pd *pd;
	/* The one pair that a window serves. */
	const struct pair *pair;
	uint64_t start, len;
	uint32_t value;
	unsigned access;
	bool is_valid, is_window;
};

struct identifier {
	uint32_t handle;
	uint64_t uid;
	struct host *host;
	struct channel *channel;
	struct sockaddr_in6 local, remote;
	struct identifier *peer, *next_listener;
	struct pair *pair;
	struct rdma_ucm_ece ece;
	bool has_device, is_connected;
};

struct place {
	pid_t pid;
	uint64_t address;
};

/* The shared file, which every process maps at one address. */
extern struct fabric {
	pthread_mutex_t lock;
	uint64_t nonce;
	char *unused;
	struct entry *free_entries;
	struct key *free_keys;
	struct identifier *listeners;
	unsigned host_count, pair_count, key_count, identifier_count, ports_given;
	/* What a process asks kernel.c to copy, when it may not reach its peer itself. */
	bool has_kernel;
	struct {
		_Atomic unsigned state;
		struct place from, to;
		size_t len;
	} copy;
	struct host hosts[MOST_HOSTS];
	struct pair *pairs[MOST_OBJECTS];
	struct identifier *identifiers[MOST_OBJECTS];
	struct key keys[MOST_OBJECTS];
} *fabric;

/* It is in a page that each kind of fork clears, since a child is another host. */
extern struct host **own_host;
#define self (*own_host)

/* What the application holds of an object, and the part that other hosts reach. */
struct local_context { struct ibv_context context; struct channel *async; };
struct local_channel { struct ibv_comp_channel channel; struct channel *shared; };
struct local_cq { struct ibv_cq cq; struct completions *shared; };
struct local_srq { struct ibv_srq srq; struct list *shared; unsigned size; };
#define SHARED(kind, object) (((struct local_##kind *)(object))->shared)

static inline struct key *key_of(uint32_t value)
{
	return &fabric->keys[(value >> 8) % MOST_OBJECTS];
}

/* fabric.c. All but `enter` are for use between `enter` and `leave`, which keeps errno. */
__attribute__((noreturn, format(printf, 1, 2))) void fatal(const char *format, ...);
void enter(bool to_poll), leave(void);
/* Whether this thread is between the two. */
extern _Thread_local volatile bool is_inside;
void pause_briefly(void);
void *shared_zeroes(size_t size);
void *local_zeroes(size_t size);
struct entry *new_entry(void), *pop(struct list *list);
void free_entry(struct entry *entry), push(struct list *list, struct entry *entry);
int open_channel(struct channel **channel);
void announce(struct channel *channel, struct entry *event);
struct entry *take_event(struct channel *channel, int fd);
void settle(const struct channel *channel, int fd);

/* clock.c */
enum timing { UNTIMED, TIMED, STEPPED };
/* The program has asked for its usage. */
extern bool is_counting;
extern enum timing timing;
void start_clock(void), stop_clock(bool to_poll), choose_timing(void);
bool is_due(const struct completions *queue);
void charge_doorbell(void), charge_registration(size_t len);
instant schedule(struct pair *pair, const struct ibv_send_wr *request, size_t len, instant *arrival);

/* device.c */
bool is_iwarp(void);

/* queues.c */
struct entry *complete(struct completions *queue, struct ibv_wc completion, instant due);
void fail_pair(struct pair *pair);
int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *batch), notify_cq(struct ibv_cq *cq, int solicited);

/* transfers.c */
int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **bad);

/* kernel.c */
bool copy(const struct host *peer, struct ibv_sge local, uint64_t address, bool is_read);

/* cm.c */
void end_host(struct host *host);
int run_command(struct channel *channel, int fd, const struct rdma_ucm_cmd_hdr *header);

/* files.c */
struct channel *channel_at(int fd);

#endif
