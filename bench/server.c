/* rpcbench server: prints its port, then serves with svc_run. */
#include "rpcbench.h"
#include "turns.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static enum buffers buffers;
static size_t size;
/* NULL on libtirpc. */
static SVCXPRT *(*defer)(SVCXPRT *);
static void (*release)(SVCXPRT *);
static bool_t (*xdr_file)(XDR *, int, off_t, u_int *);

/* Each worker has its own. */
static char *payload(void)
{
	static __thread char *data;

	return data ? data : (data = new_payload(size));
}

static void reply(SVCXPRT *transport, xdrproc_t encode, void *result)
{
	if (!svc_sendreply(transport, encode, result))
		errx(1, "svc_sendreply failed");
}

static void get_block(SVCXPRT *transport, struct block *block)
{
	if (!svc_getargs(transport, (xdrproc_t)xdr_block, (char *)block) || block->size != size)
		errx(1, "bad arguments");
}

static void serve_read(SVCXPRT *transport)
{
	struct block block = { 0 };

	get_block(transport, &block);
	block.data = payload();
	block.length = size;
	stamp_payload(block.data, size, block.stamp);
	reply(transport, (xdrproc_t)xdr_block, &block);
}

static int file;

static void make_file(void)
{
	FILE *stream = tmpfile();

	for (u_int block = 0; stream && block < 2; block++) {
		stamp_payload(payload(), size, block);
		fwrite(payload(), 1, size, stream);
	}
	if (!stream || fflush(stream) || ferror(stream))
		err(1, "a temporary file");
	file = fileno(stream);
}

static bool_t xdr_block_of_file(XDR *xdrs, struct block *block)
{
	return xdr_u_int(xdrs, &block->size) && xdr_u_int(xdrs, &block->stamp) && xdr_bool(xdrs, &block->check_every_byte) &&
	       xdr_file(xdrs, file, file_block(block->stamp) * size, &block->length);
}

static void serve_file(SVCXPRT *transport, bool by_pread)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct block block = { 0 };

	pthread_once(&once, make_file);
	get_block(transport, &block);
	block.length = size;
	if (!by_pread && !xdr_file)
		errx(1, "the library has no rdmarpc_xdr_file");
	if (by_pread && pread(file, block.data = payload(), size, file_block(block.stamp) * size) != (ssize_t)size)
		err(1, "pread");
	reply(transport, (xdrproc_t)(by_pread ? xdr_block : xdr_block_of_file), &block);
}

static void serve_write(SVCXPRT *transport)
{
	struct block block = { .data = buffers == REUSED || buffers == OWN ? payload() : NULL };

	get_block(transport, &block);
	if (block.length != size)
		errx(1, "%u bytes came, not %zu", block.length, size);
	check_payload(block.data, size, block.stamp, block.check_every_byte);
	reply(transport, (xdrproc_t)xdr_void, NULL);
	if (buffers != REUSED && buffers != OWN && !svc_freeargs(transport, (xdrproc_t)xdr_block, (char *)&block))
		errx(1, "svc_freeargs failed");
}

static void serve_getattr(struct svc_req *request, SVCXPRT *transport)
{
	const struct authunix_parms *caller = (void *)request->rq_clntcred;
	struct file_handle handle;

	if (request->rq_cred.oa_flavor != AUTH_SYS || !svc_getargs(transport, (xdrproc_t)xdr_file_handle, (char *)&handle))
		errx(1, "bad credentials or arguments");
	struct attributes attributes = {
		.type = 1, .mode_links_owners = { 0644, 1, caller->aup_uid, caller->aup_gid }, .file = handle.bytes[0]
	};
	reply(transport, (xdrproc_t)xdr_attributes, &attributes);
}

static void change_stage(SVCXPRT *transport)
{
	enum_t stage;

	if (!svc_getargs(transport, (xdrproc_t)xdr_enum, (char *)&stage))
		errx(1, "bad arguments");
	((typeof(&turns_advance))extension("turns_advance"))(stage);
	reply(transport, (xdrproc_t)xdr_void, NULL);
}

/* The reads that a disk has under way, oldest first. */
static struct {
	pthread_mutex_t lock;
	pthread_cond_t has_reads;
	unsigned begun, ended;
	struct disk_read {
		SVCXPRT *call;
		double due;
	} reads[MAX_WINDOW];
} disk = { .lock = PTHREAD_MUTEX_INITIALIZER, .has_reads = PTHREAD_COND_INITIALIZER };

static void *complete_reads(void *unused)
{
	for (;;) {
		pthread_mutex_lock(&disk.lock);
		while (disk.begun == disk.ended)
			pthread_cond_wait(&disk.has_reads, &disk.lock);
		struct disk_read read = disk.reads[disk.ended++ % MAX_WINDOW];
		pthread_mutex_unlock(&disk.lock);
		if (now() < read.due)
			sleep_until(read.due);
		serve_read(read.call);
		release(read.call);
	}
	return unused;
}

static void read_from_disk(SVCXPRT *transport)
{
	static pthread_t thread;
	double due = now() + 200e-6;

	if (!defer) {
		sleep_until(due);
		return serve_read(transport);
	}
	if (!thread && pthread_create(&thread, NULL, complete_reads, NULL))
		errx(1, "no thread for the disk");
	struct disk_read read = { defer(transport), due };
	pthread_mutex_lock(&disk.lock);
	if (disk.begun - disk.ended == MAX_WINDOW)
		errx(1, "the disk takes only %d reads at once", MAX_WINDOW);
	disk.reads[disk.begun++ % MAX_WINDOW] = read;
	pthread_mutex_unlock(&disk.lock);
	pthread_cond_signal(&disk.has_reads);
}

/* By the thread's own clock, so that handlers that share a core do not seem to overlap. */
static void compute(void)
{
	for (double end = thread_cpu_seconds() + 200e-6; thread_cpu_seconds() < end;)
		for (volatile int i = 0; i < 200; i++)
			;
}

static void dispatch(struct svc_req *request, SVCXPRT *transport)
{
	struct usage usage;
	struct cost cost;

	switch (request->rq_proc) {
	case BENCH_SLEEP:
		usleep(1000);
		/* fall through */
	case BENCH_NULL:
		reply(transport, (xdrproc_t)xdr_void, NULL);
		break;
	case BENCH_COMPUTE:
		compute();
		reply(transport, (xdrproc_t)xdr_void, NULL);
		break;
	case BENCH_READ:
		serve_read(transport);
		break;
	case BENCH_FILE:
	case BENCH_PREAD:
		serve_file(transport, request->rq_proc == BENCH_PREAD);
		break;
	case BENCH_DEFER:
		if (!defer)
			errx(1, "the library cannot defer calls");
		reply(transport = defer(transport), (xdrproc_t)xdr_void, NULL);
		release(transport);
		break;
	case BENCH_DISK:
		read_from_disk(transport);
		break;
	case BENCH_WRITE:
		serve_write(transport);
		break;
	case BENCH_GETATTR:
		serve_getattr(request, transport);
		break;
	case BENCH_STAGE:
		change_stage(transport);
		break;
	case BENCH_USAGE:
		usage = own_usage();
		reply(transport, (xdrproc_t)xdr_usage, &usage);
		break;
	case BENCH_MEMORY:
	case BENCH_COST:
		cost = own_cost(request->rq_proc == BENCH_COST);
		reply(transport, (xdrproc_t)xdr_cost, &cost);
		break;
	default:
		svcerr_noproc(transport);
	}
}

void run_server(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	socklen_t length = sizeof address;
	struct netconfig *tcp = getnetconfigent("tcp");
	bool with_rpcbind = number("rpcbind", "0");
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	SVCXPRT *transport;

	size = number("size", "0");
	buffers = chosen_buffers();
	defer = dlsym(RTLD_DEFAULT, "rdmarpc_svc_defer");
	release = dlsym(RTLD_DEFAULT, "rdmarpc_svc_release");
	xdr_file = dlsym(RTLD_DEFAULT, "rdmarpc_xdr_file");
	if (inet_pton(AF_INET, text("address", NULL), &address.sin_addr) != 1)
		errx(2, "address= must be an IPv4 address");
	if (bind(fd, (struct sockaddr *)&address, length) || listen(fd, SOMAXCONN) ||
	    getsockname(fd, (struct sockaddr *)&address, &length))
		err(1, "%s", text("address", NULL));
	if (buffers == ZEROCOPY)
		((int (*)(SVCXPRT *, int))extension("rdmarpc_svc_lend"))(NULL, 1);
	if (buffers == OWN)
		((void (*)(rpcprog_t, rpcvers_t, rpcproc_t))extension("rdmarpc_svc_place"))(BENCH_PROG, BENCH_VERS, BENCH_WRITE);
	if (with_rpcbind)
		rpcb_unset(BENCH_PROG, BENCH_VERS, NULL);
	transport = svc_tli_create(fd, tcp, NULL, 0, 0);
	if (!transport || !svc_reg(transport, BENCH_PROG, BENCH_VERS, dispatch, with_rpcbind ? tcp : NULL))
		errx(1, "cannot create or register the transport");
	printf("%d\n", ntohs(address.sin_port));
	fflush(stdout);
	svc_run();
	errx(1, "svc_run returned");
}
