/* rdmarpc_xdr_file. */
#include "../support/callers.h"
#include "../support/cut.h"

#include <fcntl.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <valgrind/valgrind.h>

enum { LOAD = FIRST_FREE_PROCEDURE, /* struct range -> those bytes, in the shape of a blob */
       STORE,			    /* struct range, and such a blob -> its length, or -1 if it is wrong */
       COPIED };
/* How the server answers LOAD. */
enum { AT_ONCE, BY_PREAD, BY_A_THREAD, BY_A_CHILD, THEN_OVERWRITTEN, AFTER_A_CUT, COUNT_FIRST, TWICE };
enum { LEN = 700003, LARGE = 300000, AFTER = 0x12345678 };

struct range {
	u_int manner, offset, len;
	int fd;
};

static struct service service;
static char contents[LEN];
static int file;
static struct {
	/* When a read reaches `trigger`, the file is first cut to `cut`, or fails if that is negative. */
	_Atomic off_t trigger, cut;
	_Atomic size_t block;
	_Atomic int error;
} *faults;

/* Stands before the C library's. It holds O_DIRECT to a device's rules, which not every file system does. */
ssize_t pread(int fd, void *to, size_t len, off_t offset)
{
	if (faults && faults->trigger && offset + (off_t)len > faults->trigger) {
		faults->trigger = 0;
		if (faults->cut < 0)
			return errno = EIO, -1;
		CHECK(ftruncate(fd, faults->cut) == 0);
	}
	if (faults && faults->block && fcntl(fd, F_GETFL) & O_DIRECT && ((len | offset) % faults->block || (uintptr_t)to % 4096))
		return errno = EINVAL, -1;
	return syscall(SYS_pread64, fd, to, len, offset);
}

static void restore_file(void)
{
	CHECK(pwrite(file, contents, LEN, 0) == LEN);
}

static void make_file(void)
{
	blob_in(contents, LEN, 7);
	faults = shared_memory(sizeof *faults);
	CHECK((file = memfd_create("file", 0)) >= 0);
	restore_file();
}

static bool_t xdr_range(XDR *xdrs, struct range *range)
{
	return xdr_u_int(xdrs, &range->manner) && xdr_u_int(xdrs, &range->offset) && xdr_u_int(xdrs, &range->len) &&
	       xdr_int(xdrs, &range->fd);
}

/* The word before the data is the length that was asked for, or with COUNT_FIRST the real one. */
static bool_t xdr_result(XDR *xdrs, struct range *range)
{
	u_int len = range->len, start = range->manner == COUNT_FIRST ? xdr_getpos(xdrs) : 0;

	if (!xdr_u_int(xdrs, &len) || !rdmarpc_xdr_file(xdrs, range->fd, range->offset, &len)) {
		faults->error = errno;
		return FALSE;
	}
	if (range->manner == COUNT_FIRST) {
		u_int end = xdr_getpos(xdrs);

		CHECK(end == start + 8 + RNDUP(len) && xdr_setpos(xdrs, start) && xdr_u_int(xdrs, &len) && xdr_setpos(xdrs, end));
	}
	return xdr_u_int(xdrs, &(u_int){ AFTER }) &&
	       (range->manner != TWICE || xdr_result(xdrs, &(struct range){ AT_ONCE, range->offset + 1, range->len, range->fd }));
}

static bool_t xdr_store(XDR *xdrs, struct range *range)
{
	return xdr_range(xdrs, range) && xdr_result(xdrs, range);
}

static bool_t xdr_two_blobs(XDR *xdrs, struct blob *blobs)
{
	return xdr_blob(xdrs, blobs) && xdr_blob(xdrs, blobs + 1);
}

static int holds(const struct blob *blob, u_int offset, u_int len)
{
	return blob->len == len && blob->after == AFTER && (!len || !memcmp(blob->bytes, contents + offset, len));
}

static u_int within_file(u_int offset, u_int len)
{
	return offset < LEN ? MIN(len, LEN - offset) : 0;
}

static void *answer(void *transport)
{
	SVCXPRT *call = transport;
	struct range range;

	CHECK(svc_getargs(call, XDRPROC(xdr_range), &range) && svc_sendreply(call, XDRPROC(xdr_result), &range));
	rdmarpc_svc_release(call);
	return NULL;
}

static void load_for(SVCXPRT *xprt)
{
	static const char zeros[LEN];
	static char buffer[LEN];
	struct range range;

	if (tally->flag == BY_A_THREAD) {
		pthread_t thread;

		CHECK(!pthread_create(&thread, NULL, answer, rdmarpc_svc_defer(xprt)) && !pthread_join(thread, NULL));
		return;
	}
	CHECK(svc_getargs(xprt, XDRPROC(xdr_range), &range));
	if (range.manner == BY_PREAD) {
		struct blob blob = { range.len, pread(range.fd, buffer, range.len, range.offset), buffer, AFTER };

		CHECK(svc_sendreply(xprt, XDRPROC(xdr_blob), &blob));
	} else if (range.manner == BY_A_CHILD) {
		pid_t child = fork();

		if (child == 0) {
			/* What the other threads had is out of any child's reach. */
			if (setup == WORKERS)
				VALGRIND_CLO_CHANGE("--leak-check=no");
			_exit(!svc_sendreply(xprt, XDRPROC(xdr_result), &range));
		}
		await_success(child);
	} else {
		if (range.manner == AFTER_A_CUT)
			tally->flag = AFTER_A_CUT;
		EVENTUALLY(tally->flag != AFTER_A_CUT);
		if (!svc_sendreply(xprt, XDRPROC(xdr_result), &range))
			svcerr_systemerr(xprt);
		if (range.manner == THEN_OVERWRITTEN)
			CHECK(pwrite(file, zeros, LEN, 0) == LEN && ftruncate(file, 1) == 0);
	}
	tally->counted++;
}

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	struct blob blob = { 0 };
	struct range range;

	if (request->rq_proc == LOAD) {
		load_for(xprt);
	} else if (request->rq_proc == COPIED) {
		svc_sendreply(xprt, XDRPROC(xdr_u_int), &(u_int){ rdmarpc_counter("copied_bytes") });
	} else if (request->rq_proc != STORE) {
		standard_dispatch(request, xprt);
	} else if (svc_getargs(xprt, XDRPROC(xdr_range), &range) && svc_getargs(xprt, XDRPROC(xdr_blob), &blob)) {
		svc_sendreply(xprt, XDRPROC(xdr_int), &(int){ holds(&blob, range.offset, blob.len) ? (int)blob.len : -1 });
		svc_freeargs(xprt, XDRPROC(xdr_blob), &blob);
	} else {
		svcerr_decode(xprt);
	}
}

static CLIENT *begin(void)
{
	if (!faults)
		make_file();
	service = start_service(dispatch, svc_run);
	return link_to(service);
}

static void end(CLIENT *client)
{
	finish_with(client);
	stop_service(service);
}

static enum clnt_stat load(CLIENT *client, struct range range, u_int expected)
{
	struct blob blob = { 0 };
	enum clnt_stat status = CALL_WITHIN(GENEROUS, client, LOAD, xdr_range, &range, xdr_blob, &blob);

	CHECK(status != RPC_SUCCESS || holds(&blob, range.offset, expected));
	CHECK(status != RPC_SUCCESS || blob.seed == (range.manner == COUNT_FIRST ? expected : range.len));
	clnt_freeres(client, XDRPROC(xdr_blob), &blob);
	return status;
}

static enum clnt_stat store(CLIENT *client, struct range range, u_int expected)
{
	int len;
	enum clnt_stat status = CALL_WITHIN(GENEROUS, client, STORE, xdr_store, &range, xdr_int, &len);

	CHECK(status != RPC_SUCCESS || len == (int)expected);
	return status;
}

static void check_both_ways(CLIENT *client, struct range range)
{
	CHECK(succeeded(client, load(client, range, within_file(range.offset, range.len))));
	CHECK(succeeded(client, store(client, range, within_file(range.offset, range.len))));
}

static void any_range_in_calls_and_replies(void)
{
	static const u_int ranges[][2] = {
		{ 0, 0 }, { 5, 1 }, { 1, 4097 }, { 0, 8150 }, { 3, 8191 }, { 0, 8192 }, { 9, 8195 }, { 4096, 65538 }, { 1, LARGE },
		{ 0, ~0u }, { LEN - 2, LARGE }, { LEN - 9001, LARGE }, { LEN - 70, 100 }, { LEN, LARGE }, { LEN + 9, 1 },
	};
	CLIENT *client = begin(), *datagrams = udp_client_of(service);
	struct blob two[2] = { 0 };

	for (size_t i = 0; i < sizeof ranges / sizeof *ranges; i++) {
		struct range range = { AT_ONCE, ranges[i][0], ranges[i][1], file };

		check_both_ways(client, range);
		if (within_file(range.offset, range.len) < 8500)
			check_both_ways(datagrams, range);
		range.manner = COUNT_FIRST;
		check_both_ways(client, range);
	}
	for (int i = 0; i < 2; i++) {
		CHECK_CALL(client, LOAD, xdr_range, (&(struct range){ TWICE, 2, LARGE + 1, file }), xdr_two_blobs, two);
		CHECK(holds(two, 2, LARGE + 1) && holds(two + 1, 3, LARGE + 1) && clnt_freeres(client, XDRPROC(xdr_two_blobs), two));
	}
	CHECK(store(datagrams, (struct range){ AT_ONCE, 0, LARGE, file }, 0) == RPC_CANTENCODEARGS && faults->error == EMSGSIZE);
	CHECK(load(datagrams, (struct range){ AT_ONCE, 0, 20000, file }, 0) == RPC_SYSTEMERROR);
	clnt_destroy(datagrams);
	end(client);
}

static void from_other_threads_and_processes(void)
{
	CLIENT *client = begin();

	for (u_int len = SHORT; len <= LEN; len *= 80) {
		CHECK(load(client, (struct range){ BY_A_CHILD, 1, len, file }, len) == RPC_SUCCESS);
		tally->flag = BY_A_THREAD;
		CHECK(load(client, (struct range){ AT_ONCE, 2, len, file }, len) == RPC_SUCCESS);
		tally->flag = 0;
	}
	end(client);
}

static void the_bytes_are_those_of_the_moment(void)
{
	CLIENT *client = begin();

	/* The second reply has room, and so is not read until the file has changed. */
	CHECK(load(client, (struct range){ AT_ONCE, 0, 20000, file }, 20000) == RPC_SUCCESS);
	struct blob blob = { 0 };
	rdmarpc_call *call = SUBMIT(client, LOAD, xdr_range, (&(struct range){ THEN_OVERWRITTEN, 0, 20000, file }), xdr_blob, &blob);

	EVENTUALLY(tally->counted == 2);
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS && holds(&blob, 0, 20000));
	free(blob.bytes);
	end(client);
}

static void the_link_fails(void)
{
	CLIENT *client = begin();

	CHECK(load(client, (struct range){ AT_ONCE, 0, LARGE, file }, LARGE) == RPC_SUCCESS);
	struct blob blob = { 0 };
	rdmarpc_call *call = SUBMIT(client, LOAD, xdr_range, (&(struct range){ AFTER_A_CUT, 1, LARGE, file }), xdr_blob, &blob);

	EVENTUALLY(rdmarpc_poll(call) == RPC_INPROGRESS && tally->flag == AFTER_A_CUT);
	if (!runs_on("tcp"))
		cut_link(rdmarpc_clnt_transport(client));
	EVENTUALLY(rdmarpc_poll(call) == RPC_INPROGRESS && rdmarpc_counter("failovers") == (uint64_t)!runs_on("tcp"));
	tally->flag = 0;
	CHECK(rdmarpc_wait(call) == RPC_SUCCESS && holds(&blob, 1, LARGE));
	EVENTUALLY(tally->counted == 2);
	free(blob.bytes);
	clnt_destroy(client);
	stop_service(service);
}

static void the_file_shrinks_or_fails_in_mid_read(void)
{
	static const off_t cuts[] = { LARGE - 1, 200002, 200000, 131072 };
	CLIENT *client = begin();
	struct range range = { AT_ONCE, 0, LARGE + 2, file };

	check_both_ways(client, range);
	for (size_t i = 0; i < 2 * sizeof cuts / sizeof *cuts; i++) {
		for (range.manner = AT_ONCE; range.manner <= COUNT_FIRST; range.manner += COUNT_FIRST) {
			faults->cut = cuts[i / 2];
			faults->trigger = cuts[i / 2];
			CHECK((i % 2 ? load : store)(client, range, cuts[i / 2]) == RPC_SUCCESS && !faults->trigger);
			restore_file();
		}
	}
	range.manner = AT_ONCE;
	for (off_t cut = 0; cut <= 3; cut += 3) {
		faults->cut = cut;
		faults->trigger = 1;
		CHECK(load(client, range, cut) == RPC_SUCCESS);
		restore_file();
	}
	faults->cut = -1;
	faults->trigger = 200000;
	CHECK(load(client, range, 0) == RPC_SYSTEMERROR && faults->error == EIO);
	faults->trigger = 200000;
	CHECK(store(client, range, 0) == RPC_CANTENCODEARGS);
	CHECK(load(client, (struct range){ AT_ONCE, 0, LARGE, -1 }, 0) == RPC_SYSTEMERROR && faults->error == EBADF);
	check_both_ways(client, range);
	end(client);
}

static u_int piece_len;

static bool_t xdr_length_only(XDR *xdrs, u_int *len)
{
	static char piece[1 << 20];
	u_int after;

	if (!xdr_u_int(xdrs, len) || !xdr_u_int(xdrs, len))
		return FALSE;
	for (u_int at = 0; at < *len; at += sizeof piece) {
		if (!xdr_opaque(xdrs, piece, MIN(sizeof piece, *len - at)))
			return FALSE;
		CHECK(at % piece_len || !memcmp(piece, contents, LEN));
	}
	return xdr_u_int(xdrs, &after) && after == AFTER;
}

static void check_two_pieces(void)
{
	CLIENT *client = begin();
	struct range range = { AT_ONCE, 0, ~0u, file };
	u_int len;

	CHECK(pwrite(file, contents, LEN, piece_len) == LEN);
	CHECK_CALL(client, LOAD, xdr_range, &range, xdr_length_only, &len);
	CHECK(len == piece_len + LEN);
	faults->cut = piece_len + 5;
	faults->trigger = piece_len + 5;
	enum clnt_stat status = CALL_WITHIN(GENEROUS, client, LOAD, xdr_range, &range, xdr_length_only, &len);
	CHECK((status == RPC_CANTDECODERES || status == RPC_SYSTEMERROR) && faults->error == ENODATA);
	check_both_ways(client, (struct range){ AT_ONCE, 0, LARGE, file });
	end(client);
}

static void an_item_too_long_to_hold(void)
{
	piece_len = 64 << 20;
	check_two_pieces();
}

static void an_item_too_long_for_the_memory_budget(void)
{
	setenv("RDMARPC_MEMORY", "4194304", 1);
	piece_len = 2 << 20;
	check_two_pieces();
}

static u_int copied_by_server(CLIENT *client)
{
	u_int bytes;

	CHECK_CALL(client, COPIED, xdr_void, NULL, xdr_u_int, &bytes);
	return bytes;
}

/* What the library copies for a reply. The read itself is no copy of the library's. */
static u_int copied_for(CLIENT *client, struct range range)
{
	CHECK(load(client, range, range.len) == RPC_SUCCESS);
	u_int before = copied_by_server(client);
	CHECK(load(client, range, range.len) == RPC_SUCCESS);
	return copied_by_server(client) - before;
}

static void one_copy_fewer(void)
{
	UNLESS_UNDER_TLS("sealing copies");
	CLIENT *client = begin();

	CHECK(copied_for(client, (struct range){ BY_PREAD, 0, LARGE, file }) == (runs_on("tcp") ? 0 : LARGE));
	CHECK(copied_for(client, (struct range){ AT_ONCE, 0, LARGE, file }) == 0);
	CHECK(copied_for(client, (struct range){ COUNT_FIRST, 1, LARGE + 1, file }) == 0);
	uint64_t before = rdmarpc_counter("copied_bytes");
	CHECK(store(client, (struct range){ AT_ONCE, 0, LARGE, file }, LARGE) == RPC_SUCCESS);
	CHECK(rdmarpc_counter("copied_bytes") == before);
	end(client);
}

/* The library's own file is sure to be on a real file system. */
static void direct_descriptors(void)
{
	static const u_int ranges[][2] = { { 0, 512 }, { 7, 100 }, { 4096, 8192 }, { 0, 131075 }, { 4099, LARGE }, { 512, 65536 } };
	int plain = open(getenv("LIBRDMARPC"), O_RDONLY), direct = open(getenv("LIBRDMARPC"), O_RDONLY | O_DIRECT);
	off_t size = lseek(plain, 0, SEEK_END);
	struct blob blob = { 0 };

	make_file();
	CHECK(direct >= 0 && pread(plain, contents, LEN, 0) == LEN);
	CLIENT *client = begin();
	for (faults->block = 16384; faults->block >= 4096; faults->block = faults->block / 4)
		for (size_t i = 0; i < sizeof ranges / sizeof *ranges; i++)
			check_both_ways(client, (struct range){ AT_ONCE, ranges[i][0], ranges[i][1], direct });
	faults->block = 4096;
	CHECK(copied_for(client, (struct range){ AT_ONCE, 8192, 262144, direct }) == 0 || runs_under_tls());
	CHECK(pread(plain, contents, LEN, size - 100001) == 100001);
	CHECK_CALL(client, LOAD, xdr_range, (&(struct range){ AT_ONCE, size - 100001, LARGE, direct }), xdr_blob, &blob);
	CHECK(holds(&blob, 0, 100001));
	free(blob.bytes);
	end(client);
}

static void serve_standard_peers_too(void)
{
	/* The simulated device frees a killed server's port a moment later. */
	EVENTUALLY(svc_create(dispatch, TEST_PROGRAM, TEST_VERSION, "rdma") == 1);
	tally->flag = 1;
	svc_run();
}

/* The client has no room for the reply but its Write chunk. */
static void a_standard_peers_write_chunk(void)
{
	struct blob blob = { .bytes = rdma_buf_alloc(LARGE + 1) };
	CLIENT *client = NULL;

	make_file();
	CHECK(rdmarpc_svc_eligible(TEST_PROGRAM, TEST_VERSION, LOAD, &(uint32_t){ 4 }, 1) == 0);
	service = start_service(dispatch, serve_standard_peers_too);
	EVENTUALLY(tally->flag && (client = rdmarpc_clnt_create(getenv("TEST_HOST"), 20049, TEST_PROGRAM, TEST_VERSION, 1000)));
	u_int before = copied_by_server(client);
	for (u_int offset = 0; offset < LEN; offset += LARGE) {
		CHECK(rdmarpc_clnt_place(client, &(struct iovec){ blob.bytes, LARGE + 1 }, 1) == 0);
		CHECK_CALL(client, LOAD, xdr_range, (&(struct range){ COUNT_FIRST, offset, LARGE + 1, file }), xdr_blob, &blob);
		CHECK(holds(&blob, offset, within_file(offset, LARGE + 1)));
	}
	CHECK(copied_by_server(client) == before);
	CHECK(store(client, (struct range){ AT_ONCE, 1, LARGE + 1, file }, LARGE + 1) == RPC_SUCCESS);
	rdma_buf_free(blob.bytes);
	clnt_destroy(client);
	stop_service(service);
}

static char written[LEN + 64];
static size_t written_len;

static int write_record(void *unused, void *bytes, int len)
{
	(void)unused;
	/* Without the fragment's header. */
	memcpy(written + written_len, (char *)bytes + 4, len - 4);
	written_len += len - 4;
	return len;
}

static bool_t put_own_bytes(XDR *xdrs, const char *bytes, u_int len)
{
	(void)xdrs;
	memcpy(written + written_len, bytes, len);
	written_len += len;
	return TRUE;
}

static bool_t put_own_long(XDR *xdrs, const long *value)
{
	return put_own_bytes(xdrs, (char *)&(uint32_t){ htonl(*value) }, 4);
}

static void check_other_streams(struct range range, char *bytes, u_int len)
{
	static const struct xdr_ops own = { .x_putlong = put_own_long, .x_putbytes = put_own_bytes };
	static char expected[sizeof written];
	XDR xdrs;

	xdrmem_create(&xdrs, expected, sizeof expected, XDR_ENCODE);
	CHECK(xdr_blob(&xdrs, &(struct blob){ range.len, len, bytes, AFTER }));
	u_int size = xdr_getpos(&xdrs);
	CHECK(xdr_sizeof(XDRPROC(xdr_result), &range) == size);

	xdrmem_create(&xdrs, memset(written, 1, sizeof written), size, XDR_ENCODE);
	CHECK(xdr_result(&xdrs, &range) && xdr_getpos(&xdrs) == size && !memcmp(written, expected, size));
	xdrmem_create(&xdrs, memset(written, 1, sizeof written), size - 8, XDR_ENCODE);
	CHECK(!xdr_result(&xdrs, &range) && written[size - 8] == 1);

	written_len = 0;
	xdrrec_create(&xdrs, 0, 0, NULL, NULL, write_record);
	xdrs.x_op = XDR_ENCODE;
	CHECK(xdr_result(&xdrs, &range) && xdrrec_endofrecord(&xdrs, TRUE));
	CHECK(written_len == size && !memcmp(written, expected, size));
	xdr_destroy(&xdrs);

	written_len = 0;
	CHECK(xdr_result(&(XDR){ .x_op = XDR_ENCODE, .x_ops = &own }, &range));
	CHECK(written_len == size && !memcmp(written, expected, size));
}

static void other_streams_and_other_files(void)
{
	static char zeros[LARGE];
	int version = open("/proc/version", O_RDONLY), zero = open("/dev/zero", O_RDONLY), ends[2];
	char text[1000], wire[16] = "";
	u_int len = 5;
	XDR xdrs;

	make_file();
	for (u_int most = 0; most < 10 * LEN; most = 21 * most + 1)
		check_other_streams((struct range){ AT_ONCE, 2, most, file }, contents + 2, within_file(2, most));
	check_other_streams((struct range){ AT_ONCE, 0, ~0u, version }, text, read(version, text, sizeof text));
	check_other_streams((struct range){ AT_ONCE, 0, LARGE, zero }, zeros, LARGE);

	xdrmem_create(&xdrs, wire, sizeof wire, XDR_ENCODE);
	CHECK(!rdmarpc_xdr_file(&xdrs, file, -1, &len) && errno == EINVAL);
	CHECK(pipe(ends) == 0 && !rdmarpc_xdr_file(&xdrs, ends[0], 0, &len) && errno == ESPIPE);
	CHECK(xdr_getpos(&xdrs) == 0 && len == 5);
	CHECK(rdmarpc_xdr_file(&xdrs, file, INT64_MAX - 1, &len) && len == 0 && lseek(file, 0, SEEK_CUR) == 0);
	xdrmem_create(&xdrs, wire, sizeof wire, XDR_DECODE);
	CHECK(!rdmarpc_xdr_file(&xdrs, file, 0, &len) && errno == EINVAL && xdr_getpos(&xdrs) == 0);
	CHECK(rdmarpc_xdr_file(&(XDR){ .x_op = XDR_FREE }, -1, 0, &len));
}

int main(void)
{
	return RUN_CASES(CASE(any_range_in_calls_and_replies), CASE(from_other_threads_and_processes),
			 CASE(the_bytes_are_those_of_the_moment), CASE(the_link_fails), CASE(one_copy_fewer),
			 CASE(the_file_shrinks_or_fails_in_mid_read), CASE(direct_descriptors),
			 SERIAL_CASE(other_streams_and_other_files), SERIAL_CASE(an_item_too_long_for_the_memory_budget)) |
	       (runs_on("rdma") ? RUN_CASES(CASE(a_standard_peers_write_chunk)) : 0) |
	       (is_slow() ? 0 : RUN_CASES(SERIAL_CASE(an_item_too_long_to_hold)));
}
