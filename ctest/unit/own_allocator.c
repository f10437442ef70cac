/* A program that brings malloc, calloc, realloc and free, and nothing else, is given only its own blocks. */
#include "../support/service.h"
#include "../support/usage.h"

#include <rdmarpc.h>

#define OURS 0x6f757273u

struct header {
	_Alignas(max_align_t) unsigned mark;
};

void *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), __libc_free(void *);

static void *marked(struct header *header)
{
	if (!header)
		return NULL;
	header->mark = OURS;
	return header + 1;
}

static struct header *header_of(void *block)
{
	if (!block)
		return NULL;
	struct header *header = (struct header *)((uintptr_t)block - sizeof *header);

	if (header->mark != OURS)
		abort();
	return header;
}

void *malloc(size_t size)
{
	return marked(__libc_calloc(1, sizeof(struct header) + size));
}

void *calloc(size_t count, size_t size)
{
	return marked(__libc_calloc(1, sizeof(struct header) + count * size));
}

void *realloc(void *block, size_t size)
{
	return marked(__libc_realloc(header_of(block), sizeof(struct header) + size));
}

void free(void *block)
{
	__libc_free(header_of(block));
}

static int is_on_shared_memory(CLIENT *client)
{
	ping(client);
	return !strcmp(rdmarpc_clnt_transport(client), "shm");
}

int main(void)
{
	for (int workers = 0; workers <= 2; workers += 2) {
		CHECK(rpc_control(RDMARPC_SVC_THREADS_SET, &workers));
		struct service service = start_service(standard_dispatch, svc_run);
		CLIENT *staying = connect_to(service);

		EVENTUALLY(is_on_shared_memory(staying));
		int descriptors = open_descriptors(service.pid);
		for (u_int len = 100; len <= 40000000; len *= 70) {
			CLIENT *client = connect_to(service);

			EVENTUALLY(is_on_shared_memory(client));
			check_echo(client, len, len);
			clnt_destroy(client);
		}
		/* The server has freed those connections. A worker that starts takes two descriptors. */
		EVENTUALLY(open_descriptors(service.pid) <= descriptors + 2);
		ping(staying);
		clnt_destroy(staying);
		stop_service(service);
	}
	return 0;
}
