/* Tells whether a block is still the one that a client has. This is FNV-1a. */
#include <stddef.h>
#include <stdint.h>

static inline uint64_t checksum(const char *bytes, size_t len)
{
	uint64_t sum = 0xcbf29ce484222325;

	while (len-- > 0)
		sum = (sum ^ (unsigned char)*bytes++) * 0x100000001b3;
	return sum;
}
