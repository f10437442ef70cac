/* dlopen-symbol LIBRARY SYMBOL: passes if the library, opened by name, has the symbol. */
#include "check.h"

#include <dlfcn.h>

int main(int argc, char **argv)
{
	void *library;

	CHECK(argc == 3);
	CHECK(library = dlopen(argv[1], RTLD_NOW));
	CHECK(dlsym(library, argv[2]));
	return 0;
}
