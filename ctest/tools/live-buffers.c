/* live-buffers COUNT SIZE: has callgrind count the freeing of 500 buffers, spread among COUNT that stay.
 * Needs librdmarpc preloaded. */
#include "check.h"

#include <rdmarpc.h>
#include <valgrind/callgrind.h>

#pragma weak rdma_buf_alloc
#pragma weak rdma_buf_free

enum { FREED = 500 };

int main(int argc, char **argv)
{
	void *freed[FREED];

	CHECK(argc == 3);
	size_t count = atoi(argv[1]), size = atoi(argv[2]);
	for (size_t i = 0; i < FREED; i++) {
		CHECK(freed[i] = rdma_buf_alloc(size));
		for (size_t kept = 0; kept < count / FREED; kept++)
			CHECK(rdma_buf_alloc(size));
	}
	CALLGRIND_START_INSTRUMENTATION;
	for (size_t i = 0; i < FREED; i++)
		rdma_buf_free(freed[i]);
	CALLGRIND_STOP_INSTRUMENTATION;
	return 0;
}
