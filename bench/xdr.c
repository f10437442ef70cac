/* rpcbench xdr: encodes into memory, decodes and frees, with routines as rpcgen writes them. */
#include "rpcbench.h"

#include <err.h>
#include <stdio.h>
#include <string.h>

enum { INTEGERS = 16384, ENTRIES = 1000 };

struct integers {
	u_int length;
	int *values;
};

/* As in the reply to NFS's READDIR. */
struct entry {
	u_quad_t file_id;
	char *name;
	u_quad_t cookie;
	struct entry *next;
};

static int values[INTEGERS];
static struct entry entries[ENTRIES];

static bool_t xdr_integers(XDR *xdrs, struct integers *array)
{
	return xdr_array(xdrs, (char **)&array->values, &array->length, ~0u, sizeof(int),
			 (xdrproc_t)xdr_int);
}

static bool_t xdr_entry(XDR *xdrs, struct entry *entry)
{
	return xdr_u_quad_t(xdrs, &entry->file_id) && xdr_string(xdrs, &entry->name, 255) &&
	       xdr_u_quad_t(xdrs, &entry->cookie) &&
	       xdr_pointer(xdrs, (char **)&entry->next, sizeof *entry, (xdrproc_t)xdr_entry);
}

static void there_and_back(xdrproc_t routine, void *from, void *to)
{
	static _Alignas(8) char wire[1 << 17];
	XDR encoder, decoder;

	xdrmem_create(&encoder, wire, sizeof wire, XDR_ENCODE);
	xdrmem_create(&decoder, wire, sizeof wire, XDR_DECODE);
	if (!routine(&encoder, from) || !routine(&decoder, to))
		errx(1, "XDR failed");
}

static void integers(bool warming_up)
{
	struct integers from = { INTEGERS, values }, to = { 0 };

	values[0]++;
	there_and_back((xdrproc_t)xdr_integers, &from, &to);
	if (to.length != INTEGERS || memcmp(values, to.values, warming_up ? sizeof values : sizeof(int)))
		errx(1, "the integers differ");
	xdr_free((xdrproc_t)xdr_integers, &to);
}

static void listing(bool warming_up)
{
	struct entry to = { 0 }, *got = &to;

	entries[0].cookie++;
	there_and_back((xdrproc_t)xdr_entry, entries, &to);
	for (struct entry *sent = entries; sent < entries + (warming_up ? ENTRIES : 1); sent++) {
		if (!got || got->file_id != sent->file_id || got->cookie != sent->cookie ||
		    strcmp(got->name, sent->name))
			errx(1, "the listings differ");
		got = got->next;
	}
	xdr_free((xdrproc_t)xdr_entry, &to);
}

void run_xdr(void)
{
	fill_payload((char *)values, sizeof values);
	for (int i = 0; i < ENTRIES; i++) {
		entries[i] = (struct entry){ i * 7919ull << 20, NULL, i, i + 1 < ENTRIES ? &entries[i + 1] : NULL };
		if (asprintf(&entries[i].name, "file-%0*d.txt", i % 16, i) < 0)
			err(1, "a name");
	}
	report("rate", rate_of(is("work", "integers") ? integers : listing));
	end_report();
}
