/* simulated-kernel COMMAND...: with the simulated device preloaded, runs a command beside
 * ctest/simulated/kernel.c. It fails if the command sends nothing through the device. */
#include "../support/check.h"

#include <dlfcn.h>

int main(int argc, char **argv)
{
	int (*run)(char **) = dlsym(RTLD_DEFAULT, "simulated_kernel");

	CHECK(run && argc > 1);
	return run(argv + 1);
}
