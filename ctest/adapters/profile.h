/* What sets an adapter apart. */
#ifndef CTEST_ADAPTERS_PROFILE_H
#define CTEST_ADAPTERS_PROFILE_H

#include <stdbool.h>

/* What becomes of a request for more inline bytes than the adapter has. */
enum inline_policy { INLINE_REFUSED, INLINE_LOWERED, INLINE_IGNORED };

struct profile {
	const char *name, *device;
	/* By which the library knows the optional verbs. */
	unsigned vendor;
	unsigned window_flags;
	bool makes_windows, rewrites_window_keys;
	enum inline_policy inline_policy;
	unsigned most_inline;
	int send_sges, receive_sges, read_sges, reads;
	/* The buffers that a queue pair pins, and the bytes in a send slot besides its data. */
	unsigned rings, slot_overhead;
	/* The slots that the provider adds to a send queue. */
	unsigned spare_slots;
	bool flushes_on_event, posts_only_when_ready, lacks_connections;
	bool lacks_shared_receives, lacks_last_wqe_event, lacks_send_with_invalidate;
};

const struct profile *profile_named(const char *name);

#endif
