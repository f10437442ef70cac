/* Runs a handler that may be left by a C++ exception or by pthread_exit.
 *
 * Either would abort the process at Rust's catch_unwind. So the unwind is stopped at this frame, by a
 * personality routine that makes the handler seem to return. The guard in guard.rs sends it on once
 * Rust's frames have been left. */
#include <stdbool.h>
#include <stddef.h>
#include <unwind.h>

#define HIDDEN __attribute__((visibility("hidden")))

static __thread struct unwind {
	struct _Unwind_Exception *exception;
	bool ends_thread;
} held;
/* How many there have been in all threads, which is quicker to read. */
static _Atomic unsigned long unwinds;

HIDDEN struct unwind *rdmarpc_held_unwind(void)
{
	return &held;
}

HIDDEN __attribute__((used)) _Unwind_Reason_Code
rdmarpc_personality(int version, _Unwind_Action actions, _Unwind_Exception_Class class,
		    struct _Unwind_Exception *exception, struct _Unwind_Context *context)
{
	(void)version, (void)class, (void)context;
	if (actions & _UA_SEARCH_PHASE)
		return _URC_HANDLER_FOUND;
	held = (struct unwind){ exception, actions & _UA_FORCE_UNWIND };
	unwinds++;
	return _URC_INSTALL_CONTEXT;
}

/* True if the handler was left by an unwind. */
HIDDEN bool rdmarpc_run_handler(void *request, void *transport, void (*handler)(void *, void *))
{
	handler(request, transport);
	/* 0x1b is a signed 32-bit offset from the entry. */
	__asm__ volatile(".cfi_personality 0x1b, rdmarpc_personality");
	return unwinds != 0 && held.exception != NULL;
}
