/* One program, linked with libtirpc, that bench/run runs with and without librdmarpc preloaded. */
#include "rpcbench.h"

#include <dlfcn.h>
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define USAGE \
	"usage: rpcbench server address=IP size=BYTES [buffers=plain|reused|zerocopy|own] [rpcbind=1]\n" \
	"       rpcbench client address=IP port=N work=null|read|write|sleep|compute|create|async|defer|disk|file|pread\n" \
	"                       [size=] [buffers=] [clients=] [expect=TRANSPORT] [seconds=]\n" \
	"                       [window=CALLS_IN_FLIGHT | threads=ON_ONE_HANDLE | pace=CALLS_A_SECOND]\n" \
	"       rpcbench idle address=IP port=N connections=N [expect=] [seconds=]\n" \
	"       rpcbench cost address=IP port=N work=null|read|write calls=N [size=] [window=] [links=]\n" \
	"       rpcbench count address=IP port=N work=null|getattr|read|write|async calls=N [size=] [expect=]\n" \
	"       rpcbench links address=IP port=N links=AT_MOST expect=TRANSPORT [patience=SECONDS]\n" \
	"       rpcbench busy processes=N\n" \
	"       rpcbench xdr work=integers|listing [seconds=]\n" \
	"       rpcbench limit work=roundtrip|copy [seconds=]"

const char *const counter_names[] = COUNTERS;

bool_t xdr_block(XDR *xdrs, struct block *block)
{
	return xdr_u_int(xdrs, &block->size) && xdr_u_int(xdrs, &block->stamp) &&
	       xdr_bool(xdrs, &block->check_every_byte) &&
	       xdr_bytes(xdrs, &block->data, &block->length, block->size);
}

bool_t xdr_usage(XDR *xdrs, struct usage *usage)
{
	return xdr_double(xdrs, &usage->cpu_seconds) && xdr_double(xdrs, &usage->resident_bytes) &&
	       xdr_vector(xdrs, (char *)usage->counters, COUNTER_COUNT, sizeof(double),
			  (xdrproc_t)xdr_double);
}

struct usage own_usage(void)
{
	uint64_t (*counter)(const char *) = dlsym(RTLD_DEFAULT, "rdmarpc_counter");
	struct usage usage = { .resident_bytes = resident_bytes() };

	for (int i = 0; counter && i < COUNTER_COUNT; i++)
		usage.counters[i] = counter(counter_names[i]);
	usage.cpu_seconds = cpu_seconds();
	return usage;
}

void *extension(const char *name)
{
	void *function = dlsym(RTLD_DEFAULT, name);

	if (!function)
		errx(1, "the library has no %s", name);
	return function;
}

enum buffers chosen_buffers(void)
{
	return is("buffers", "zerocopy") ? ZEROCOPY : is("buffers", "reused") ? REUSED : is("buffers", "own") ? OWN : PLAIN;
}

char *new_payload(size_t size)
{
	void *(*allocate)(size_t) = malloc;
	char *data;

	if (chosen_buffers() == ZEROCOPY)
		allocate = extension("rdma_buf_alloc");
	if (!(data = allocate(size ? size : 1)))
		err(1, "a payload of %zu bytes", size);
	if (chosen_buffers() == OWN && ((int (*)(void *, size_t))extension("rdmarpc_buf_register"))(data, size))
		err(1, "rdmarpc_buf_register");
	fill_payload(data, size);
	return data;
}

/* Prints a line once its processes spin, and keeps them at it until standard input ends. */
void run_busy(void)
{
	int processes = number("processes", NULL);
	pid_t parent = getpid(), children[processes + 1];

	for (int i = 0; i < processes; i++) {
		if ((children[i] = fork()) < 0)
			err(1, "fork");
		if (children[i] == 0) {
			if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
				_exit(1);
			for (;;)
				;
		}
	}
	puts("busy");
	fflush(stdout);
	while (getchar() != EOF)
		;
	for (int i = 0; i < processes; i++)
		kill(children[i], SIGKILL);
	while (wait(NULL) > 0)
		;
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} commands[] = {
		{ "server", run_server }, { "client", run_client }, { "idle", run_idle },
		{ "xdr", run_xdr },       { "limit", run_limit },   { "busy", run_busy },
		{ "cost", run_cost },     { "links", run_links },   { "count", run_count },
	};
	struct rlimit files;

	getrlimit(RLIMIT_NOFILE, &files);
	/* Enough for the idle connections, and not so many that libtirpc's tables grow huge. */
	files.rlim_cur = files.rlim_max < 16384 ? files.rlim_max : 16384;
	setrlimit(RLIMIT_NOFILE, &files);
	for (size_t i = 0; argc > 1 && i < sizeof commands / sizeof *commands; i++) {
		if (!strcmp(argv[1], commands[i].name)) {
			use_arguments(argv + 2);
			commands[i].run();
			return 0;
		}
	}
	errx(2, USAGE);
}
