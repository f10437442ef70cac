/* The memory that the hosts share, its lock, and the channels by which they wake each other. */
#include "fabric.h"

#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#define ADDRESS ((void *)0x2000000000)
#define SIZE ((size_t)1 << 30)

struct fabric *fabric;
struct host **own_host;

void fatal(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	dprintf(STDERR_FILENO, "simulated device: ");
	vdprintf(STDERR_FILENO, format, arguments);
	dprintf(STDERR_FILENO, "\n");
	va_end(arguments);
	_exit(1);
}

/* An exec has closed all that the process had. */
static void end_earlier_program(void)
{
	for (struct host *host = fabric->hosts; host < fabric->hosts + fabric->host_count; host++) {
		if (host->pid == getpid() && !host->has_ended && host != self) {
			enter(false);
			end_host(host);
			leave();
		}
	}
}

__attribute__((constructor)) static void attach(void)
{
	const char *path = getenv("TEST_FABRIC") ?: "";
	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
	pthread_mutexattr_t attributes;

	if (fd < 0 || flock(fd, LOCK_EX) || ftruncate(fd, SIZE) ||
	    (fabric = mmap(ADDRESS, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) != ADDRESS)
		fatal("cannot map TEST_FABRIC, which is '%s': %m", path);
	if (!fabric->unused) {
		pthread_mutexattr_init(&attributes);
		pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
		pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
		pthread_mutex_init(&fabric->lock, &attributes);
		if (getrandom(&fabric->nonce, sizeof fabric->nonce, 0) < 0)
			fatal("getrandom: %m");
		fabric->unused = (char *)(fabric + 1);
	}
	flock(fd, LOCK_UN);
	close(fd);
	choose_timing();
	own_host = mmap(NULL, sizeof *own_host, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (own_host == MAP_FAILED || madvise(own_host, sizeof *own_host, MADV_WIPEONFORK))
		fatal("cannot map a page: %m");
	end_earlier_program();
}

/* A sleep would cool the caches, and slow the code that is timed. */
static void lock(void)
{
	int error;

	for (unsigned tries = 1; (error = pthread_mutex_trylock(&fabric->lock)) == EBUSY; tries++)
		if (timing != TIMED || tries % 4096 == 0)
			sched_yield();
	if (error == EOWNERDEAD)
		pthread_mutex_consistent(&fabric->lock);
}

__attribute__((tls_model("initial-exec"))) _Thread_local volatile bool is_inside;

void enter(bool to_poll)
{
	CALLGRIND_TOGGLE_COLLECT;
	is_inside = true;
	stop_clock(to_poll);
	lock();
	if (!self) {
		if (fabric->host_count == MOST_HOSTS)
			fatal("more than %d processes", MOST_HOSTS);
		self = &fabric->hosts[fabric->host_count++];
		self->pid = getpid();
	}
	self->is_asleep &= to_poll;
	self->empty_polls *= to_poll;
}

void leave(void)
{
	pthread_mutex_unlock(&fabric->lock);
	is_inside = false;
	start_clock();
	CALLGRIND_TOGGLE_COLLECT;
}

/* Lets the other hosts in. */
void pause_briefly(void)
{
	pthread_mutex_unlock(&fabric->lock);
	sched_yield();
	lock();
}

void *shared_zeroes(size_t size)
{
	char *memory = fabric->unused;

	if ((fabric->unused += roundup(size, 64)) > (char *)fabric + SIZE)
		fatal("the fabric is full");
	return memory;
}

void *local_zeroes(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		fatal("out of memory");
	return memory;
}

struct entry *new_entry(void)
{
	struct entry *entry = fabric->free_entries ?: shared_zeroes(sizeof *entry);

	fabric->free_entries = entry->next;
	entry->due = 0;
	return entry;
}

void free_entry(struct entry *entry)
{
	entry->next = fabric->free_entries;
	fabric->free_entries = entry;
}

/* Behind all that is due no later. */
void push(struct list *list, struct entry *entry)
{
	struct entry **link = list->first && list->last->due <= entry->due ? &list->last->next : &list->first;

	while (*link && (*link)->due <= entry->due)
		link = &(*link)->next;
	if (!(entry->next = *link))
		list->last = entry;
	*link = entry;
	list->len++;
}

struct entry *pop(struct list *list)
{
	struct entry *entry = list->first;

	if (entry)
		list->first = entry->next, list->len--;
	return entry;
}

static socklen_t name_of(const struct channel *channel, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){ .sun_family = AF_UNIX };
	return offsetof(struct sockaddr_un, sun_path) + 1 +
	       sprintf(name->sun_path + 1, "simulated-%lx-%p", fabric->nonce, (void *)channel);
}

int open_channel(struct channel **channel)
{
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	struct sockaddr_un name;

	*channel = shared_zeroes(sizeof **channel);
	if (fd >= 0 && bind(fd, (struct sockaddr *)&name, name_of(*channel, &name)))
		fatal("cannot name a channel: %m");
	return fd;
}

/* A socket is charged for its unread datagrams, so each has a new one. The owner may have gone. */
void announce(struct channel *channel, struct entry *event)
{
	struct sockaddr_un name;
	int fd;

	push(&channel->events, event);
	if (channel->events.len > 1)
		return;
	if ((fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) < 0)
		fatal("no descriptor to wake a channel with: %m");
	sendto(fd, "", 1, 0, (struct sockaddr *)&name, name_of(channel, &name));
	close(fd);
}

/* Must follow the removal of events. */
void settle(const struct channel *channel, int fd)
{
	if (!channel->events.len)
		recv(fd, &(char){ 0 }, 1, MSG_DONTWAIT);
}

/* It never waits. */
struct entry *take_event(struct channel *channel, int fd)
{
	struct entry *event = pop(&channel->events);

	if (event)
		settle(channel, fd);
	else
		errno = EAGAIN;
	return event;
}

EXPORTED struct simulated_usage simulated_usage(void)
{
	struct simulated_usage usage;

	if (is_counting)
		CALLGRIND_DUMP_STATS;
	else
		CALLGRIND_START_INSTRUMENTATION;
	is_counting = true;
	enter(false);
	usage = self->usage;
	leave();
	return usage;
}

EXPORTED double simulated_now(void)
{
	enter(false);
	instant now = self->clock;
	leave();
	return now;
}
