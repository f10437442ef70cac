/* What a process holds, from /proc. */
#ifndef CTEST_USAGE_H
#define CTEST_USAGE_H

#include "check.h"

#include <dirent.h>
#include <string.h>
#include <time.h>

static inline double seconds_of(clockid_t clock)
{
	struct timespec time;

	CHECK(clock_gettime(clock, &time) == 0);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static inline double seconds_now(void)
{
	return seconds_of(CLOCK_MONOTONIC);
}

static inline double cpu_seconds(pid_t pid)
{
	clockid_t clock;

	CHECK(clock_getcpuclockid(pid, &clock) == 0);
	return seconds_of(clock);
}

/* A line of /proc/PID/status, such as "Threads:" or "VmHWM:". Sizes are in KiB. */
static inline long status_field(pid_t pid, const char *name)
{
	char line[256];
	FILE *file;

	snprintf(line, sizeof line, "/proc/%d/status", pid);
	CHECK((file = fopen(line, "re")) != NULL);
	do
		CHECK(fgets(line, sizeof line, file) != NULL);
	while (strncmp(line, name, strlen(name)));
	fclose(file);
	return atol(line + strlen(name));
}

static inline int open_descriptors(pid_t pid)
{
	char path[64];
	int count = -2;
	DIR *directory;

	snprintf(path, sizeof path, "/proc/%d/fd", pid);
	CHECK((directory = opendir(path)) != NULL);
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

#define EVENTUALLY(...)                                                                            \
	for (double end_ = seconds_now() + 40; !(__VA_ARGS__); usleep(1000))                       \
		if (seconds_now() > end_)                                                          \
	CHECK(__VA_ARGS__)

#endif
