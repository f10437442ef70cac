/* glibc ends the process if it has no memory to note the destructor of a thread-local value. So the
 * shared library is linked to come here first, and without memory the value merely outlives its thread. */
#include <stdlib.h>

int __real___cxa_thread_atexit_impl(void (*destructor)(void *), void *value, void *library);

__attribute__((visibility("hidden"))) int __wrap___cxa_thread_atexit_impl(void (*destructor)(void *), void *value,
									   void *library)
{
	/* Too large for the caches that calloc does not look in. */
	void *volatile room = malloc(4096);

	if (!room)
		return 0;
	free(room);
	return __real___cxa_thread_atexit_impl(destructor, value, library);
}
