/* What the kernel and the hardware do whatever state a process is in: move its bytes when it has
 * changed user, end its connections when it is killed, and serve others while it is stopped. */
#include "fabric.h"

#include <glob.h>
#include <linux/futex.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { IDLE, ASKED, COPIED, FAILED };

static bool move(pid_t pid, void *here, uint64_t there, size_t len, bool is_read)
{
	struct iovec local = { here, len }, remote = { (void *)there, len };

	return (is_read ? process_vm_readv : process_vm_writev)(pid, &local, 1, &remote, 1, 0) == (ssize_t)len;
}

static void set_copy_state(unsigned state)
{
	fabric->copy.state = state;
	syscall(SYS_futex, &fabric->copy.state, FUTEX_WAKE, INT32_MAX);
}

static void await_copy_state(bool is_asked)
{
	for (unsigned state; ((state = fabric->copy.state) == ASKED) != is_asked;)
		syscall(SYS_futex, &fabric->copy.state, FUTEX_WAIT, state, NULL);
}

bool copy(const struct host *peer, struct ibv_sge local, uint64_t address, bool is_read)
{
	struct place here = { self->pid, local.addr }, there = { peer->pid, address };

	if (move(peer->pid, (void *)local.addr, address, local.length, is_read))
		return true;
	if (errno != EPERM || !fabric->has_kernel)
		return false;
	/* The last to ask may have been killed meanwhile. */
	await_copy_state(false);
	fabric->copy.from = is_read ? there : here;
	fabric->copy.to = is_read ? here : there;
	fabric->copy.len = local.length;
	set_copy_state(ASKED);
	await_copy_state(false);
	return fabric->copy.state == COPIED;
}

static void *copy_for_others(void *unused)
{
	for (;;) {
		await_copy_state(true);
		struct place from = fabric->copy.from, to = fabric->copy.to;
		size_t len = fabric->copy.len;
		void *bytes = local_zeroes(len);
		bool is_copied = move(from.pid, bytes, from.address, len, true) && move(to.pid, bytes, to.address, len, false);

		free(bytes);
		set_copy_state(is_copied ? COPIED : FAILED);
	}
	return unused;
}

/* A process that has no memory is dead, even if nobody has waited for it. */
static void *end_the_dead(void *unused)
{
	for (;; usleep(2000)) {
		for (struct host *host = fabric->hosts; host < fabric->hosts + fabric->host_count; host++) {
			if (host->pid && !host->has_ended && !move(host->pid, &(char){ 0 }, (uint64_t)fabric, 1, true)) {
				enter(false);
				end_host(host);
				leave();
			}
		}
	}
	return unused;
}

static bool has_running_thread(pid_t pid)
{
	char pattern[40], state;
	bool is_running = false;
	glob_t threads = { 0 };

	sprintf(pattern, "/proc/%d/task/*/stat", pid);
	glob(pattern, 0, NULL, &threads);
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		FILE *file = fopen(threads.gl_pathv[i], "re");

		is_running |= file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && !strchr("TtZX", state);
		if (file)
			fclose(file);
	}
	globfree(&threads);
	return is_running;
}

/* A process that was stopped or killed inside the device would take the device with it. */
EXPORTED int kill(pid_t pid, int signal)
{
	if ((signal != SIGSTOP && signal != SIGKILL) || pid <= 0 || pid == getpid())
		return syscall(SYS_kill, pid, signal);
	enter(false);
	int result = syscall(SYS_kill, pid, signal);
	while (result == 0 && has_running_thread(pid))
		usleep(100);
	leave();
	return result;
}

/* For ctest/tools/simulated-kernel.c. Returns an exit status. */
EXPORTED int simulated_kernel(char **command)
{
	double doorbells = 0;
	pthread_t thread;
	pid_t child;
	int status;

	fabric->has_kernel = true;
	if ((errno = pthread_create(&thread, NULL, copy_for_others, NULL)) ||
	    (errno = pthread_create(&thread, NULL, end_the_dead, NULL)) ||
	    (errno = posix_spawnp(&child, command[0], NULL, NULL, command, environ)) || waitpid(child, &status, 0) < 0)
		fatal("cannot run %s: %m", command[0]);
	if (status)
		return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
	for (unsigned i = 0; i < fabric->host_count; i++)
		doorbells += fabric->hosts[i].usage.doorbells;
	if (!doorbells)
		fatal("%s sent nothing", command[0]);
	return 0;
}
