/* Locked memory, counted as core/umem.c, ib_umem_get, counts it: whole pages for each buffer, against
 * RLIMIT_MEMLOCK unless the thread has CAP_IPC_LOCK in the first user namespace. The lab's devices count
 * registrations alone. TEST_PAGE_SIZE=65536 gives the pages of many arm64 hosts. */
#include "layer.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static size_t page_size(void)
{
	const char *setting = getenv("TEST_PAGE_SIZE") ?: "4096";
	size_t size = strtoul(setting, NULL, 10);

	if (size < 4096 || !powerof2(size))
		violation("setup", "TEST_PAGE_SIZE is '%s', which is no size of a page", setting);
	return size;
}

size_t pages_under(uint64_t start, size_t len)
{
	size_t page = page_size();

	return roundup(start % page + len, page);
}

/* Every adapter's rings are sized as in providers/mlx5/verbs.c, mlx5_calc_sq_size. */
size_t pair_rings(const struct ibv_qp_cap *cap)
{
	size_t data = MAX(cap->max_send_sge * sizeof(struct ibv_sge),
			  profile->inline_policy == INLINE_IGNORED ? 0 : cap->max_inline_data);
	size_t sends = power_of_two((cap->max_send_wr + profile->spare_slots) * roundup(profile->slot_overhead + data, 64));
	size_t receives = power_of_two(cap->max_recv_wr * cap->max_recv_sge * sizeof(struct ibv_sge));

	if (profile->rings < 2)
		return profile->rings * pages_under(0, sends + receives);
	return pages_under(0, sends) + pages_under(0, receives) + (profile->rings - 2) * page_size();
}

/* As in providers/mlx5/srq.c, mlx5_alloc_srq_buf: twice the entries, of 32 bytes each. */
size_t shared_ring(unsigned depth)
{
	return profile->rings ? pages_under(0, power_of_two(2 * depth + 1) * 32) : 0;
}

/* With the spare entry of providers/mlx5/verbs.c, create_cq, and 64 bytes for each. */
size_t completion_ring(unsigned entries)
{
	return profile->rings ? pages_under(0, power_of_two(entries + 1) * 64) : 0;
}

static bool may_exceed_limit(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
	struct stat namespace;

	if (!stat("/proc/self/ns/user", &namespace) && namespace.st_ino != 0xeffffffd)
		return false;
	return !syscall(SYS_capget, &header, sets) &&
	       sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK);
}

bool pin(size_t bytes)
{
	struct rlimit limit;

	getrlimit(RLIMIT_MEMLOCK, &limit);
	lock();
	bool fits = !bytes || state.locked + bytes <= limit.rlim_cur || may_exceed_limit();
	if (fits)
		state.locked += bytes;
	unlock();
	return fits;
}

void unpin(size_t bytes)
{
	lock();
	state.locked -= bytes;
	unlock();
}
