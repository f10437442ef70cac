/* The simulated device's model gives the times of its source: ib_send_lat, one way. No clock is read. */
#include "../simulated/clock.c"
#include "check.h"

#include <math.h>

static struct host sender, *current = &sender;
struct host **own_host = &current;
struct fabric *fabric;

void fatal(const char *format, ...)
{
	check_failed(__FILE__, __LINE__, format);
}

void pause_briefly(void)
{
	fatal("the model has waited");
}

static void check_send(size_t len, unsigned flags, double microseconds)
{
	struct pair peer = { 0 }, pair = { .host = &sender, .peer = &peer };
	instant arrival;

	sender = (struct host){ 0 };
	charge_doorbell();
	schedule(&pair, &(struct ibv_send_wr){ .opcode = IBV_WR_SEND, .send_flags = flags }, len, &arrival);
	printf("%zu bytes take %.3f µs, and in the source %.2f\n", len, arrival / 1000, microseconds);
	CHECK(fabs(arrival / 1000 / microseconds - 1) < 0.01);
}

int main(void)
{
	timing = TIMED;
	check_send(32, IBV_SEND_INLINE, 0.83);
	check_send(1024, 0, 1.61);
	check_send(4096, 0, 2.28);
	/* The model is not fitted to this one. */
	check_send(32768, 0, 4.57);
	return 0;
}
