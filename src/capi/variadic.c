/* Stable Rust cannot define a function with variable arguments, so `gss_log_debug` jumps here. */
#include <stdarg.h>
#include <stdio.h>

#pragma GCC visibility push(hidden)

void rdmarpc_log_line(const char *line);

void rdmarpc_log_formatted(const char *format, ...)
{
	char line[1024];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof line, format, arguments);
	va_end(arguments);
	rdmarpc_log_line(line);
}
