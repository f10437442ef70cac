/* The corners of XDR: limits, the program's own buffers and streams, positions and records. */
#include <rpc/rpc.h>
#include <string.h>

#include "check.h"

#define SHOW(value) printf("%s = %ld\n", #value, (long)(value))

static _Alignas(4) char wire[16384];
static XDR xdrs;

static XDR *stream(enum xdr_op op, u_int length)
{
	xdrmem_create(&xdrs, wire, length, op);
	return &xdrs;
}

/* A stream that starts with this word, followed by letters. */
static XDR *claiming(u_int word, u_int length)
{
	memset(wire, 'x', sizeof wire);
	CHECK(xdr_u_int(stream(XDR_ENCODE, 4), &word));
	return stream(XDR_DECODE, length);
}

static void limits(void)
{
	char own[16] = "", *data = NULL, *text = "seven..";
	u_int length = 0;
	netobj object = { 0 };
	enum_t arm = 0;
	const struct xdr_discrim no_arms[] = { { 0, NULL } };

	SHOW(xdr_bytes(claiming(9, 64), &data, &length, 8));
	SHOW(length);
	SHOW(xdr_bytes(claiming(5, 9), &data, &length, 8));
	SHOW(xdr_bytes(claiming(0, 4), &data, &length, 8));
	SHOW(xdr_string(claiming(9, 64), &data, 8));
	SHOW(xdr_string(claiming(~0u, 64), &data, ~0u));
	SHOW(xdr_string(claiming(5, 9), &data, 8));
	SHOW(xdr_array(claiming(9, 64), &data, &length, 8, 4, (xdrproc_t)xdr_int));
	SHOW(length);
	SHOW(xdr_array(claiming(1 << 30, 64), &data, &length, ~0u, 4, (xdrproc_t)xdr_int));
	SHOW(xdr_array(claiming(0, 4), &data, &length, 8, 4, (xdrproc_t)xdr_int));
	SHOW(xdr_netobj(claiming(MAX_NETOBJ_SZ + 1, sizeof wire), &object));
	SHOW(xdr_string(stream(XDR_ENCODE, 64), &data, 8));
	SHOW(xdr_string(stream(XDR_ENCODE, 64), &text, 6));
	SHOW(xdr_getpos(&xdrs));
	SHOW(xdr_union(claiming(3, 64), &arm, own, no_arms, NULL));
	SHOW(arm);
	CHECK(!data && !object.n_bytes);

	SHOW(xdr_string(claiming(0, 4), &data, 0) && !*data);
	xdr_free((xdrproc_t)xdr_wrapstring, &data);
	for (u_int size = 9000; size <= 9001; size++) {
		SHOW(xdr_wrapstring(claiming(size, sizeof wire), &data));
		xdr_free((xdrproc_t)xdr_wrapstring, &data);
	}
	SHOW(xdr_array(claiming(5000, 4), &data, &length, ~0u, 8, (xdrproc_t)xdr_void));
	SHOW(length);
	free(data);

	data = own;
	SHOW(xdr_string(claiming(3, 64), &data, 8) && !strcmp(own, "xxx"));
	SHOW(xdr_bytes(claiming(5, 64), &data, &length, 8) && !strcmp(own, "xxxxx"));
	SHOW(xdr_bytes(claiming(7, 8), &data, &length, 8));
	SHOW(xdr_array(claiming(2, 64), &data, &length, 2, 8, (xdrproc_t)xdr_int));
	SHOW(own[7] * 256 + own[8]);
	CHECK(data == own);
	SHOW(xdr_pointer(claiming(0, 4), &data, 4, (xdrproc_t)xdr_int) && !data);
}

/* GlusterFS reads the fields of a memory stream to find the payload that follows a header. */
static void memory_fields(void)
{
	u_int word;

	xdrs.x_public = wire + 1;
	CHECK(xdr_u_int(claiming(7, 64), &word) && xdr_opaque(&xdrs, (char *)&word, 3));
	CHECK(xdrs.x_base == wire && xdrs.x_private == wire + 8 && xdrs.x_handy == 56);
	CHECK(xdrs.x_public == wire + 1);
	CHECK((char *)XDR_INLINE(&xdrs, 12) == wire + 8 && xdrs.x_handy == 44);
	CHECK(!XDR_INLINE(&xdrs, 48) && xdr_getpos(&xdrs) == 20);
	CHECK(xdr_setpos(&xdrs, 64) && xdrs.x_handy == 0 && !xdr_setpos(&xdrs, 65));
	CHECK(xdr_setpos(&xdrs, 4) && xdrs.x_private == wire + 4 && xdrs.x_handy == 60);
	xdrmem_create(&xdrs, wire + 2, 64, XDR_DECODE);
	CHECK(!XDR_INLINE(&xdrs, 4));
}

static bool_t show_long(XDR *unused, const long *value)
{
	(void)unused;
	return printf("putlong %lx\n", *value) > 0;
}

/* A program may copy a stream's operations and replace some, and then sees every word. */
static void own_stream(void)
{
	struct xdr_ops ops = *stream(XDR_ENCODE, 64)->x_ops;
	int64_t values[2] = { -2, 1L << 40 };

	ops.x_putlong = show_long;
	xdrs.x_ops = &ops;
	CHECK(xdr_int(&xdrs, (int *)values) && xdr_u_int(&xdrs, (u_int *)values));
	CHECK(xdr_short(&xdrs, (short *)values) && xdr_bool(&xdrs, (int *)values));
	CHECK(xdr_vector(&xdrs, (char *)values, 2, 8, (xdrproc_t)xdr_int64_t));
	CHECK(xdr_vector(&xdrs, (char *)values, 2, 8, (xdrproc_t)xdr_long));

	FILE *file = tmpfile();
	xdrstdio_create(&xdrs, file, XDR_ENCODE);
	SHOW(xdr_long(&xdrs, &values[0]));
	SHOW(xdr_long(&xdrs, &values[1]));
	SHOW(xdr_setpos(&xdrs, 0) && !XDR_INLINE(&xdrs, 4));
	fclose(file);
}

static bool_t xdr_inlined(XDR *sizing, bool_t *result)
{
	int32_t *words = XDR_INLINE(sizing, 8);

	CHECK(words && xdr_getpos(sizing) == 8 && !xdr_setpos(sizing, 0));
	words[0] = words[1] = 0;
	return *result;
}

static u_int written, consumed;

static int put(void *handle, void *bytes, int length)
{
	printf("write of %d\n", length);
	memcpy((char *)handle + written, bytes, length);
	written += length;
	return length;
}

static int get(void *handle, void *bytes, int room)
{
	int length = MIN((u_int)room, written - consumed);

	printf("read of %d\n", room);
	memcpy(bytes, (char *)handle + consumed, length);
	consumed += length;
	return length ? length : -1;
}

static void records(void)
{
	int word = 0;

	xdrrec_create(&xdrs, 100, 0, wire, get, put);
	xdrs.x_op = XDR_ENCODE;
	for (int record = 0; record < 30; record++) {
		for (int i = 0; i <= record; i++, word++)
			CHECK(xdr_int(&xdrs, &word));
		SHOW(xdr_getpos(&xdrs));
		CHECK(xdrrec_endofrecord(&xdrs, record == 29));
	}
	CHECK(xdr_int(&xdrs, &word) && xdr_int(&xdrs, &word));
	SHOW(xdr_setpos(&xdrs, 200));
	SHOW(xdr_setpos(&xdrs, 0) && xdr_bool(&xdrs, &word) && xdr_setpos(&xdrs, 8));
	SHOW(XDR_INLINE(&xdrs, 92) != NULL);
	CHECK(xdrrec_endofrecord(&xdrs, TRUE));

	xdrs.x_op = XDR_DECODE;
	SHOW(xdr_int(&xdrs, &word));
	for (int record = 0; record <= 30; record++) {
		CHECK(xdrrec_skiprecord(&xdrs) && xdr_int(&xdrs, &word));
		SHOW(word);
		SHOW(xdr_getpos(&xdrs));
		SHOW(XDR_INLINE(&xdrs, 8) != NULL);
		SHOW(xdr_int(&xdrs, &word));
		if (record % 5 == 0)
			SHOW(xdrrec_eof(&xdrs));
	}
	SHOW(xdrrec_skiprecord(&xdrs));
	SHOW(xdr_int(&xdrs, &word));
	SHOW(xdrrec_eof(&xdrs));

	/* An empty fragment that is not the last. */
	memset(wire, 0, written = 16);
	consumed = 0;
	SHOW(xdr_int(&xdrs, &word));
	xdr_destroy(&xdrs);
}

int main(void)
{
	limits();
	memory_fields();
	own_stream();
	SHOW(xdr_sizeof((xdrproc_t)xdr_inlined, &(bool_t){ TRUE }));
	SHOW(xdr_sizeof((xdrproc_t)xdr_inlined, &(bool_t){ FALSE }));
	records();
	return 0;
}
