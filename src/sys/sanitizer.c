/* ThreadSanitizer's hooks, which are null unless the program was built with it. Stable Rust has
 * no weak references. */
#define HIDDEN __attribute__((visibility("hidden")))

__attribute__((weak)) void __tsan_acquire(void *), __tsan_release(void *);
__attribute__((weak)) void __tsan_ignore_thread_begin(void), __tsan_ignore_thread_end(void);

HIDDEN void (*const rdmarpc_tsan_acquire)(void *) = __tsan_acquire;
HIDDEN void (*const rdmarpc_tsan_release)(void *) = __tsan_release;
HIDDEN void (*const rdmarpc_tsan_ignore_begin)(void) = __tsan_ignore_thread_begin;
HIDDEN void (*const rdmarpc_tsan_ignore_end)(void) = __tsan_ignore_thread_end;
