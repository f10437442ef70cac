/* The reply cache, and datagrams that are repeated while their first copy awaits a late reply. */
#include "../support/cases.h"
#include "../support/wire.h"

#include <pthread.h>

enum {
	DEFER = FIRST_FREE_PROCEDURE, /* by rdmarpc_svc_defer */
	KEEP,			      /* keeps the handler's SVCXPRT */
	DROP_THEN_DEFER,	      /* ignores the first copy */
	ANSWER,			      /* the call that is held */
	RELEASE,		      /* the same, unanswered */
};

static struct service service;
static SVCXPRT *_Atomic held;
static _Atomic int is_deferred;
static CLIENT *control;
static int fd;

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == ANSWER || request->rq_proc == RELEASE) {
		CHECK(request->rq_proc == RELEASE || svc_sendreply(held, XDRPROC(xdr_void), NULL));
		if (is_deferred)
			rdmarpc_svc_release(held);
	} else if (request->rq_proc != NULLPROC) {
		is_deferred = request->rq_proc == DEFER || (request->rq_proc == DROP_THEN_DEFER && tally->runs > 0);
		held = is_deferred ? rdmarpc_svc_defer(xprt) : xprt;
		tally->runs++;
		return;
	}
	CHECK(svc_sendreply(xprt, XDRPROC(xdr_void), NULL));
}

static void serve(int listener)
{
	int datagrams = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in address;

	CHECK(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){ sizeof address }) == 0);
	address.sin_port = 0;
	CHECK(bind(datagrams, (struct sockaddr *)&address, sizeof address) == 0);
	SVCXPRT *xprt = svc_dg_create(datagrams, 0, 0);
	CHECK(xprt && svc_dg_enablecache(xprt, 64));
	CHECK(getsockname(datagrams, (struct sockaddr *)&address, &(socklen_t){ sizeof address }) == 0);
	tally->flag = address.sin_port;
	offer(listener, dispatch);
	svc_run();
}

static void send_call(uint32_t xid, uint32_t procedure)
{
	send_words(fd, WORDS(xid, CALL, 2, TEST_PROGRAM, TEST_VERSION, procedure, 0, 0, 0, 0));
}

static void expect_reply(uint32_t xid)
{
	uint32_t words[16];

	CHECK(is_readable(fd, 30000) && recv(fd, words, sizeof words, 0) == 24 && ntohl(words[0]) == xid);
}

static void begin(void)
{
	service = start_own(serve);
	control = link_to(service);
	struct sockaddr_in address = service.address;
	address.sin_port = tally->flag;
	fd = connected_socket(SOCK_DGRAM, &address);
	send_call(1, NULLPROC);
	expect_reply(1);
}

static void end(unsigned most_runs)
{
	finish_with(control);
	CHECK(tally->runs <= most_runs);
	stop_service(service);
}

static void tell(rpcproc_t procedure)
{
	CHECK_CALL(control, procedure, xdr_void, NULL, xdr_void, NULL);
}

/* The cache answers the last datagram, so the others have been read by then, and no SVCXPRT is disturbed. */
static void repeat(uint32_t xid, uint32_t procedure)
{
	for (int i = 0; i < 4; i++)
		send_call(xid, procedure);
	send_call(1, NULLPROC);
	expect_reply(1);
}

static int has_run(uint32_t xid, uint32_t procedure, unsigned runs)
{
	if (tally->runs < runs) {
		send_call(xid, procedure);
		usleep(50000);
	}
	return tally->runs >= runs;
}

static void answer_and_repeat(uint32_t xid, uint32_t procedure)
{
	tell(ANSWER);
	expect_reply(xid);
	send_call(xid, procedure);
	expect_reply(xid);
}

static void a_deferred_call_runs_once_unless_it_is_released(void)
{
	begin();
	repeat(2, DEFER);
	EVENTUALLY(tally->runs >= 1);
	repeat(2, DEFER);
	answer_and_repeat(2, DEFER);
	CHECK(tally->runs == 1);

	repeat(3, DEFER);
	EVENTUALLY(tally->runs >= 2);
	tell(RELEASE);
	repeat(3, DEFER);
	EVENTUALLY(tally->runs >= 3);
	answer_and_repeat(3, DEFER);
	end(3);
}

/* The second copy takes the first one's SVCXPRT, which must not end its own wait. */
static void a_dropped_call_runs_again(void)
{
	begin();
	EVENTUALLY(has_run(2, DROP_THEN_DEFER, 2));
	repeat(2, DROP_THEN_DEFER);
	answer_and_repeat(2, DROP_THEN_DEFER);
	end(2);
}

static void a_kept_call_runs_once_if_its_procedure_has_answered_late(void)
{
	begin();
	send_call(2, KEEP);
	EVENTUALLY(tally->runs == 1);
	sleep(1);
	answer_and_repeat(2, KEEP);
	double start = seconds_now();
	repeat(3, KEEP);
	EVENTUALLY(tally->runs >= 2);
	repeat(3, KEEP);
	/* It may run again after each two seconds. */
	unsigned most_runs = 2 + (seconds_now() - start) / 2;
	answer_and_repeat(3, KEEP);
	end(most_runs);
}

static void with_workers_a_kept_call_is_awaited_from_the_first(void)
{
	begin();
	double start = seconds_now();
	send_call(2, KEEP);
	EVENTUALLY(tally->runs == 1);
	repeat(2, KEEP);
	/* It may run again after each second. */
	unsigned most_runs = 1 + (seconds_now() - start);
	answer_and_repeat(2, KEEP);
	end(most_runs);
}

int main(void)
{
	return RUN_CASES(CASE(a_deferred_call_runs_once_unless_it_is_released), CASE(a_dropped_call_runs_again),
			 SERIAL_CASE(a_kept_call_runs_once_if_its_procedure_has_answered_late),
			 WORKER_CASE(with_workers_a_kept_call_is_awaited_from_the_first));
}
