/* Clients that fill the memory budget and then do nothing lose it after 35 seconds, as libtirpc would have
 * dropped them. One that holds none of it stays. time-limit: 90 */
#include "../support/usage.h"
#include "../support/wire.h"

static int begin_record(const struct service *service, uint32_t claimed, size_t sent)
{
	static uint32_t bytes[50000];
	int fd = connected_socket(SOCK_STREAM, &service->address);
	uint32_t words[] = { LAST_FRAGMENT | claimed, 1, CALL, 2, TEST_PROGRAM, TEST_VERSION, NULLPROC };

	for (size_t index = 0; index < sizeof words / 4; index++)
		bytes[index] = htonl(words[index]);
	CHECK(sent <= sizeof bytes && write(fd, bytes, sent) == (ssize_t)sent);
	return fd;
}

int main(void)
{
	struct pollfd holders[6];

	CHECK(setenv("RDMARPC_MEMORY", "1M", 1) == 0);
	struct service service = start_service(standard_dispatch, svc_run);
	int harmless = begin_record(&service, 100, 50);
	double began = seconds_now();

	for (int index = 0; index < 6; index++)
		holders[index] = (struct pollfd){ begin_record(&service, 60000, 30000), POLLRDHUP, 0 };
	CHECK(poll(holders, 6, 60000) > 0 && seconds_now() - began >= 35 && !is_readable(harmless, 0));
	stop_service(service);
	return 0;
}
