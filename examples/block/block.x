/*
 * A block device whose clients keep caches. A read gives its client a lease on the block, which the server
 * recalls when the block is written. It replaces the client's lease on any block of the same number % LEASES.
 */

const BLOCK_SIZE = 65536;
const LEASES = 8;

typedef opaque block_data<BLOCK_SIZE>;

struct write_args {
	unsigned number;
	block_data data;
};

struct reclaim_args {
	unsigned number;
	unsigned hyper checksum;
};

/* A disk that fails is reported as a system error. */
program BLOCK_PROG {
	version BLOCK_V1 {
		/* Gives a lease back to a client that has a new connection, unless the block has changed. */
		bool BLOCK_RECLAIM(reclaim_args) = 1;
		block_data BLOCK_READ(unsigned) = 2;
		void BLOCK_WRITE(write_args) = 3;
	} = 1;
} = 0x20000f13;

/* The clients serve this. */
program BLOCK_CALLBACK {
	version BLOCK_CALLBACK_V1 {
		void BLOCK_RECALL(unsigned) = 1;
	} = 1;
} = 0x40000f13;
