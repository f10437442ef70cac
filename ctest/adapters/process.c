/* The layer's state in each process, and the end of a process that breaks a rule. */
#include "layer.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

struct state state = { .lock = PTHREAD_MUTEX_INITIALIZER };
const struct profile *profile;

/* A server's end may go unnoticed, as its client falls back to TCP, so the runner reads the log. */
void violation(const char *rule, const char *format, ...)
{
	const char *log = getenv("TEST_ADAPTER_LOG");
	char detail[256], line[512];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(detail, sizeof detail, format, arguments);
	va_end(arguments);
	snprintf(line, sizeof line, "adapter %s: %s: %s (process %d)\n", profile ? profile->name : "layer", rule,
		 detail, getpid());
	/* The process may have no descriptor to spare. */
	close(STDIN_FILENO);
	if (log)
		dprintf(open(log, O_WRONLY | O_APPEND | O_CREAT, 0666), "%s", line);
	dprintf(STDERR_FILENO, "%s", line);
	_exit(1);
}

void *zeroes(size_t count, size_t size)
{
	void *memory = calloc(count ?: 1, size);

	if (!memory)
		violation("setup", "the layer is out of memory");
	return memory;
}

/* A child owns none of its parent's queues, and starts with no memory pinned. */
static void forget_parent(void)
{
	state = (struct state){ .lock = PTHREAD_MUTEX_INITIALIZER };
}

/* For a test whose processes have different adapters, before each opens its device. */
EXPORTED void adapter_choose(const char *name)
{
	if (!(profile = profile_named(name)) || setenv("TEST_ADAPTER", name, 1))
		violation("setup", "'%s' is no profile", name);
}

__attribute__((constructor)) static void begin(void)
{
	const char *name = getenv("TEST_ADAPTER") ?: "";

	if (!(profile = profile_named(name)))
		violation("setup", "TEST_ADAPTER is '%s', which is no profile", name);
	pthread_atfork(NULL, NULL, forget_parent);
}
