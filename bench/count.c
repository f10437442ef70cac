/* rpcbench count: the calls whose instructions bench/instructions counts. */
#include "client.h"
#include "turns.h"

#include <err.h>
#include <rdmarpc.h>

/* A library that polls as bench/turns.c expects misses a turn only if the machine stalls. */
enum { WARM_UP = 512, ONE_MISS_IN = 20 };
enum { WINDOW = 32 };

static CLIENT *client;
static struct block block;

bool_t xdr_file_handle(XDR *xdrs, struct file_handle *handle)
{
	char *bytes = handle->bytes;

	return xdr_bytes(xdrs, &bytes, &handle->length, sizeof handle->bytes);
}

bool_t xdr_attributes(XDR *xdrs, struct attributes *attributes)
{
	bool_t is_good = xdr_enum(xdrs, &attributes->status) && xdr_enum(xdrs, &attributes->type);

	for (int i = 0; i < 4; i++)
		is_good = is_good && xdr_u_int(xdrs, &attributes->mode_links_owners[i]);
	for (int i = 0; i < 2; i++)
		is_good = is_good && xdr_uint64_t(xdrs, &attributes->sizes[i]);
	for (int i = 0; i < 2; i++)
		is_good = is_good && xdr_u_int(xdrs, &attributes->device[i]);
	is_good = is_good && xdr_uint64_t(xdrs, &attributes->file_system) && xdr_uint64_t(xdrs, &attributes->file);
	for (int i = 0; i < 6; i++)
		is_good = is_good && xdr_u_int(xdrs, &attributes->times[i]);
	return is_good;
}

static void call(rpcproc_t procedure, void *encode, void *arguments, void *decode, void *results)
{
	if (clnt_call(client, procedure, (xdrproc_t)encode, arguments, (xdrproc_t)decode, results, patience))
		errx(1, "%s", clnt_sperror(client, "call"));
}

static void call_null(void)
{
	call(BENCH_NULL, xdr_void, NULL, xdr_void, NULL);
}

static void call_getattr(void)
{
	static struct file_handle handle = { .length = 32 };
	struct attributes attributes;

	handle.bytes[0] = (handle.bytes[0] + 1) % 100;
	call(BENCH_GETATTR, xdr_file_handle, &handle, xdr_attributes, &attributes);
	if (attributes.file != (uint64_t)handle.bytes[0])
		errx(1, "the attributes are of another file");
}

static void call_read(void)
{
	struct block result = { 0 };

	block.stamp += 65537;
	call(BENCH_READ, xdr_block, &block, xdr_block, &result);
	if (result.length != block.size)
		errx(1, "%u bytes came, not %u", result.length, block.size);
	check_payload(result.data, block.size, block.stamp, false);
	clnt_freeres(client, (xdrproc_t)xdr_block, (char *)&result);
}

static void call_write(void)
{
	stamp_payload(block.data, block.size, block.stamp += 65537);
	call(BENCH_WRITE, xdr_block, &block, xdr_void, NULL);
}

/* Waits for the oldest call in flight, and submits another. */
static void call_async(void)
{
	static typeof(&rdmarpc_submit) submit;
	static typeof(&rdmarpc_wait) finish;
	static rdmarpc_call *in_flight[WINDOW];
	static unsigned made;
	rdmarpc_call **slot = &in_flight[made++ % WINDOW];

	if (!submit)
		submit = extension("rdmarpc_submit"), finish = extension("rdmarpc_wait");
	if ((*slot && finish(*slot)) ||
	    !(*slot = submit(client, BENCH_NULL, (xdrproc_t)xdr_void, NULL, (xdrproc_t)xdr_void, NULL, patience)))
		errx(1, "%s", clnt_sperror(client, "an asynchronous call"));
}

static struct turns advance(enum stage stage)
{
	call(BENCH_STAGE, xdr_enum, &(enum_t){ stage }, xdr_void, NULL);
	return ((typeof(&turns_advance))extension("turns_advance"))(stage);
}

void run_count(void)
{
	void (*step)(void) = is("work", "null")    ? call_null :
			     is("work", "getattr") ? call_getattr :
			     is("work", "read")    ? call_read :
			     is("work", "async")   ? call_async :
			     is("work", "write")   ? call_write :
						     NULL;
	unsigned calls = number("calls", NULL);

	if (!step)
		errx(2, "no such work: %s", text("work", NULL));
	block.size = number("size", "0");
	if (step == call_write)
		block.data = new_payload(block.length = block.size);
	await_transport(client = open_client());
	if (step == call_getattr && !(client->cl_auth = authunix_create("client.example", 1000, 1000, 3, (gid_t[]){ 4, 24, 1000 })))
		errx(1, "no credentials");
	/* By then the connection is with the thread that keeps it. */
	for (int i = 0; i < 16; i++)
		step();
	advance(TAKE_TURNS);
	for (int i = 0; i < WARM_UP; i++)
		step();
	advance(COUNT);
	for (unsigned i = 0; i < calls; i++)
		step();
	struct turns turns = advance(STOP);
	require_transport(client);
	if (turns.missed > calls / ONE_MISS_IN)
		errx(1, "the server missed %u turns in %u calls", turns.missed, calls);
	/* One call's worth of the change of stage is counted. */
	report("calls", calls + 1);
	report("turns", turns.taken);
	end_report();
}
