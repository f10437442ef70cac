/* Serves two versions of a small program on every visible transport, in the background. */
#include "binding.h"

int main(void)
{
	CHECK(svc_create(doubler, DOUBLER, 2, "visible") == 4);
	CHECK(svc_create(doubler, DOUBLER, 3, "visible") == 4);
	CHECK(daemon(1, 0) == 0);
	svc_run();
	return 1;
}
