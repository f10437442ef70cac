/* Seeded random values of every XDR type, on each kind of stream, whole and cut short. */
#include <rpc/rpc.h>
#include <string.h>

#include "check.h"

#define ROUNDS 300
#define ROOM (1 << 20)

static const struct {
	xdrproc_t routine;
	u_int size;
} numbers[] = {
#define NUMBER(name, type) { (xdrproc_t)xdr_##name, sizeof(type) }
#define FIXED(bits) NUMBER(int##bits##_t, int##bits##_t), \
	NUMBER(u_int##bits##_t, uint##bits##_t), NUMBER(uint##bits##_t, uint##bits##_t)
	NUMBER(char, char), NUMBER(u_char, char), NUMBER(short, short), NUMBER(u_short, short),
	NUMBER(int, int), NUMBER(u_int, int), NUMBER(long, long), NUMBER(u_long, long),
	NUMBER(bool, int), NUMBER(enum, int), NUMBER(float, float), NUMBER(double, double),
	NUMBER(hyper, int64_t), NUMBER(u_hyper, int64_t), NUMBER(quad_t, int64_t),
	NUMBER(u_quad_t, int64_t), NUMBER(longlong_t, int64_t), NUMBER(u_longlong_t, int64_t),
	FIXED(8), FIXED(16), FIXED(32), FIXED(64),
};
#define NUMBERS (sizeof numbers / sizeof *numbers)

enum kind { SCALAR, OPAQUE, BYTES, STRING, NETOBJ, VECTOR, ARRAY, CHILDREN, REFERENCE, KINDS };

struct node {
	enum_t kind;
	u_int number, count;
	uint64_t fixed[8];
	char *data;
	netobj object;
	struct node *next;
};

static uint64_t seed = 1;

static u_int below(u_int limit)
{
	seed = seed * 6364136223846793005u + 1442695040888963407u;
	return (seed >> 33) % limit;
}

static uint32_t mix(uint32_t hash, const void *start, size_t size)
{
	for (size_t i = 0; i < size; i++)
		hash = (hash ^ ((const u_char *)start)[i]) * 16777619;
	return hash;
}

static bool_t xdr_node(XDR *xdrs, struct node *n);

static bool_t xdr_scalar(XDR *xdrs, struct node *n)
{
	return numbers[n->number].routine(xdrs, n->fixed);
}

static bool_t xdr_other(XDR *xdrs, struct node *n)
{
	xdrproc_t number = numbers[n->number].routine, node = (xdrproc_t)xdr_node;
	u_int size = numbers[n->number].size;

	switch (n->kind) {
	case OPAQUE: return xdr_opaque(xdrs, (char *)n->fixed, n->number);
	case BYTES: return xdr_bytes(xdrs, &n->data, &n->count, ~0u);
	case STRING: return xdr_wrapstring(xdrs, &n->data);
	case NETOBJ: return xdr_netobj(xdrs, &n->object);
	case VECTOR: return xdr_vector(xdrs, (char *)n->fixed, 7, size, number);
	case ARRAY: return xdr_array(xdrs, &n->data, &n->count, ~0u, size, number);
	case CHILDREN: return xdr_array(xdrs, &n->data, &n->count, 4, sizeof *n, node);
	default: return xdr_reference(xdrs, &n->data, sizeof *n, node);
	}
}

static bool_t xdr_node(XDR *xdrs, struct node *n)
{
	static const struct xdr_discrim arms[] = { { SCALAR, (xdrproc_t)xdr_scalar }, { 0, NULL } };

	return xdr_u_int(xdrs, &n->number) &&
	       xdr_union(xdrs, &n->kind, (char *)n, arms, (xdrproc_t)xdr_other) &&
	       xdr_pointer(xdrs, (char **)&n->next, sizeof *n, (xdrproc_t)xdr_node);
}

/* A long is given a value that fits in a word, as the stdio stream refuses any other. */
static void *scramble(void *start, size_t size, xdrproc_t routine)
{
	for (size_t i = 0; i < size; i++)
		((char *)start)[i] = 1 + below(255);
	if (routine == (xdrproc_t)xdr_long || routine == (xdrproc_t)xdr_u_long)
		for (size_t i = 0; i < size / sizeof(long); i++)
			((long *)start)[i] = (int)((long *)start)[i];
	return start;
}

static void generate(struct node *n, int depth)
{
	n->kind = below(depth < 4 ? KINDS : CHILDREN);
	n->number = below(NUMBERS);

	xdrproc_t routine = numbers[n->number].routine;
	u_int length = below(below(4) ? 20 : 6000), size = length * numbers[n->number].size;

	scramble(n->fixed, sizeof n->fixed, routine);
	if (n->kind == BYTES || n->kind == STRING) {
		n->data = scramble(calloc(1, length + 1), n->count = length, NULL);
	} else if (n->kind == NETOBJ) {
		n->object.n_len = length % (MAX_NETOBJ_SZ + 1);
		n->object.n_bytes = scramble(malloc(length), length, NULL);
	} else if (n->kind == ARRAY) {
		n->count = length;
		n->data = scramble(malloc(size), size, routine);
	} else if (n->kind >= CHILDREN) {
		n->count = n->kind == CHILDREN ? below(5) : 1;
		n->data = calloc(n->count, sizeof *n);
		for (u_int i = 0; i < n->count; i++)
			generate((struct node *)n->data + i, depth + 1);
	}
	if (below(2))
		generate(n->next = calloc(1, sizeof *n), depth + 1);
}

/* Of what a decoder left in memory, which shows how it widens and narrows numbers. */
static uint32_t digest(uint32_t hash, const struct node *n)
{
	for (; n; n = n->next) {
		hash = mix(hash, n->fixed, sizeof n->fixed);
		hash = mix(hash, n->object.n_bytes, n->object.n_len);
		if (n->kind == BYTES || n->kind == ARRAY)
			hash = mix(hash, n->data, n->count * (n->kind == ARRAY ? numbers[n->number].size : 1));
		else if (n->kind == STRING)
			hash = mix(hash, n->data, strlen(n->data));
		else if (n->kind >= CHILDREN)
			for (u_int i = 0; i < (n->kind == CHILDREN ? n->count : 1); i++)
				hash = digest(hash, (struct node *)n->data + i);
	}
	return hash;
}

enum stream { MEMORY, UNALIGNED, STDIO, RECORD, STREAMS };

static _Alignas(4) char wire[ROOM + 1];
static u_int wire_length, wire_read, piece;
static uint32_t transfers;
static FILE *file;

static int put(void *handle, void *bytes, int length)
{
	CHECK(handle == wire && wire_length + length <= ROOM);
	memcpy(wire + wire_length, bytes, length);
	wire_length += length;
	transfers = mix(transfers, &length, sizeof length);
	return length;
}

static int get(void *handle, void *bytes, int room)
{
	u_int length = MIN(MIN((u_int)room, piece), wire_length - wire_read);

	memcpy(bytes, (char *)handle + wire_read, length);
	wire_read += length;
	return length ? (int)length : -1;
}

static void open_stream(XDR *xdrs, enum stream stream, enum xdr_op op, u_int length)
{
	if (stream == STDIO) {
		CHECK((file = fmemopen(wire, length, op == XDR_ENCODE ? "w" : "r")));
		xdrstdio_create(xdrs, file, op);
	} else if (stream == RECORD) {
		wire_length = op == XDR_ENCODE ? 0 : length;
		wire_read = 0;
		piece = 1 + below(5000);
		xdrrec_create(xdrs, piece % 700, piece % 900, wire, get, put);
		xdrs->x_op = op;
		CHECK(xdrrec_skiprecord(xdrs));
	} else {
		xdrmem_create(xdrs, wire + (stream == UNALIGNED), length, op);
	}
}

static void close_stream(XDR *xdrs, enum stream stream)
{
	xdr_destroy(xdrs);
	if (stream == STDIO)
		fclose(file);
}

static bool_t decode(enum stream stream, u_int length)
{
	struct node copy = { 0 };
	XDR xdrs;

	open_stream(&xdrs, stream, XDR_DECODE, length);
	bool_t decoded = xdr_node(&xdrs, &copy);
	if (decoded)
		printf(" -> %08x at %u", digest(0, &copy), xdr_getpos(&xdrs));
	close_stream(&xdrs, stream);
	xdr_free((xdrproc_t)xdr_node, &copy);
	CHECK(!copy.next && !copy.data && !copy.object.n_bytes);
	return decoded;
}

int main(void)
{
	for (int round = 0; round < ROUNDS; round++) {
		struct node value = { 0 };
		XDR xdrs;

		generate(&value, 0);
		u_int size = xdr_sizeof((xdrproc_t)xdr_node, &value);
		for (enum stream stream = 0; stream < STREAMS; stream++) {
			open_stream(&xdrs, stream, XDR_ENCODE, ROOM);
			CHECK(xdr_node(&xdrs, &value));
			CHECK(stream == RECORD ? xdrrec_endofrecord(&xdrs, TRUE) : xdr_getpos(&xdrs) == size);
			close_stream(&xdrs, stream);

			u_int length = stream == RECORD ? wire_length : size;
			printf("%d.%d: %u bytes %08x %08x", round, stream, length,
			       mix(0, wire + (stream == UNALIGNED), length), transfers);
			CHECK(decode(stream, length));
			for (int cut = 0; cut < 4; cut++)
				CHECK(!decode(stream, 1 + below(length - 1)));
			putchar('\n');
		}
		open_stream(&xdrs, MEMORY, XDR_ENCODE, below(size));
		CHECK(!xdr_node(&xdrs, &value));
		printf("full at %u\n", xdr_getpos(&xdrs));
		xdr_free((xdrproc_t)xdr_node, &value);
	}
	return 0;
}
