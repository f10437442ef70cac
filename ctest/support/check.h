/* The one assertion of the C tests. Unlike assert, it is always evaluated. */
#ifndef CTEST_CHECK_H
#define CTEST_CHECK_H

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Leaves by _exit, so that a failure in a forked child or a thread runs no exit handlers. */
__attribute__((noreturn)) static inline void check_failed(const char *file, int line,
							  const char *condition)
{
	int error = errno;

	fflush(stdout);
	fprintf(stderr, "%s:%d: failed: %s (errno %d)\n", file, line, condition, error);
	_exit(1);
}

#define CHECK(...) ((__VA_ARGS__) ? (void)0 : check_failed(__FILE__, __LINE__, #__VA_ARGS__))

#endif
