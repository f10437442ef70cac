/* The benchmark's RPC program, and the parts of rpcbench. */
#ifndef BENCH_RPCBENCH_H
#define BENCH_RPCBENCH_H

#include "common.h"

#include "../ctest/simulated/usage.h"

#include <rpc/rpc.h>

enum { BENCH_PROG = 0x20000f12, BENCH_VERS = 1, MAX_WINDOW = 1024 };

enum {
	BENCH_NULL,
	BENCH_READ,  /* struct block without data -> struct block */
	BENCH_WRITE, /* struct block -> nothing */
	BENCH_SLEEP, /* takes 1 ms */
	BENCH_USAGE, /* -> struct usage */
	BENCH_COMPUTE, /* takes 200 µs of its thread's CPU time */
	BENCH_MEMORY, /* -> struct cost, without the device's part */
	BENCH_COST,   /* -> struct cost */
	BENCH_DEFER,  /* as BENCH_NULL, through rdmarpc_svc_defer */
	BENCH_DISK,   /* as BENCH_READ, after a wait of 200 µs, for which the call is deferred if it can be */
	BENCH_GETATTR, /* struct file_handle -> struct attributes, under AUTH_SYS */
	BENCH_STAGE,   /* enum stage of turns.h -> nothing */
	BENCH_FILE,    /* as BENCH_READ, from a cached file by rdmarpc_xdr_file */
	BENCH_PREAD,   /* the same, by pread and xdr_bytes */
};

/* The file has two blocks, which calls take in turn. Each is stamped with its number. */
static inline u_int file_block(u_int stamp)
{
	return stamp % 2;
}

/* As in NFS version 3. */
struct file_handle {
	u_int length;
	char bytes[64];
};

struct attributes {
	enum_t status, type;
	u_int mode_links_owners[4], device[2], times[6];
	uint64_t sizes[2], file_system, file;
};

bool_t xdr_file_handle(XDR *, struct file_handle *);
bool_t xdr_attributes(XDR *, struct attributes *);

struct block {
	u_int size, stamp;
	bool_t check_every_byte;
	u_int length;
	char *data;
};

/* librdmarpc's counters that are reported for each call. */
#define COUNTERS { "registrations", "copied_bytes", "sends", "writes", "reads", "posts", "sleeps" }
extern const char *const counter_names[];
enum { COUNTER_COUNT = sizeof((const char *[])COUNTERS) / sizeof(char *) };

struct usage {
	double cpu_seconds, resident_bytes, counters[COUNTER_COUNT];
};

bool_t xdr_block(XDR *, struct block *);
bool_t xdr_usage(XDR *, struct usage *);
struct usage own_usage(void);

struct cost {
	struct simulated_usage device;
	/* What has been allocated from the heap and the pool, whether or not it is resident. */
	double memory;
};

bool_t xdr_cost(XDR *, struct cost *);
struct cost own_cost(bool of_device);

/* The setting `buffers`: where payloads live. */
enum buffers {
	PLAIN,    /* XDR allocates what it decodes, as with rpcgen's stubs */
	REUSED,   /* the program decodes into a buffer that it keeps */
	ZEROCOPY, /* rdma_buf_alloc and the lend extensions */
	OWN,      /* as REUSED, with the buffers registered and the place extensions */
};
enum buffers chosen_buffers(void);
char *new_payload(size_t size);

/* The program is linked with libtirpc, so it looks librdmarpc's additions up. This one exits if
 * the name is not there. */
void *extension(const char *name);

void run_server(void), run_client(void), run_idle(void), run_xdr(void), run_limit(void),
	run_busy(void), run_cost(void), run_links(void), run_count(void);

#endif
