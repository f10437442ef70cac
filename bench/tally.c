#include "tally.h"

#include <dlfcn.h>
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static void report_latency(const struct tallies *shared, int clients)
{
	double *all = malloc(clients * SAMPLES * sizeof *all);
	size_t count = 0;

	if (!all)
		err(1, "latencies");
	for (const struct tally *tally = shared->tallies; tally < shared->tallies + clients; tally++)
		for (size_t i = 0; i < MIN(tally->samples, SAMPLES); i++)
			all[count++] = tally->latency[i];
	report("p50_us", median(all, count) * 1e6);
	report("p99_us", all[count * 99 / 100] * 1e6);
	free(all);
}

void report_tallies(const struct tallies *shared, struct workload work)
{
	int clients = work.clients;
	const struct usage *before = &shared->server_before, *after = &shared->server_after;
	double calls = 0, seconds = 0, cpu = 0, longest_wait = 0, on_time = 0;
	double counts[COUNTER_COUNT] = { 0 };

	for (const struct tally *tally = shared->tallies; tally < shared->tallies + clients; tally++) {
		calls += tally->calls;
		on_time += tally->on_time;
		longest_wait = MAX(longest_wait, tally->longest_wait);
		seconds = MAX(seconds, tally->seconds);
		cpu += tally->after.cpu_seconds - tally->before.cpu_seconds;
		for (int i = 0; i < COUNTER_COUNT; i++)
			counts[i] += tally->after.counters[i] - tally->before.counters[i];
	}
	if (!calls)
		errx(1, "no call finished within the sample");
	report("rate", calls / seconds);
	report("mean_us", seconds * clients / calls * 1e6);
	report("mb_per_s", calls / seconds * work.size / 1e6);
	if (work.pace)
		report("on_time_percent", on_time / calls * 100);
	if (work.threads)
		report("longest_wait_us", longest_wait * 1e6);
	/* A step of asynchronous work is not one call from start to end. */
	if (!work.window && !work.threads)
		report_latency(shared, clients);
	report("client_cpu_us", cpu / calls * 1e6);
	report("server_cpu_us", (after->cpu_seconds - before->cpu_seconds) / calls * 1e6);
	report("client_mib", shared->tallies->after.resident_bytes / (1 << 20));
	report("server_mib", after->resident_bytes / (1 << 20));
	for (int i = 0; dlsym(RTLD_DEFAULT, "rdmarpc_counter") && i < COUNTER_COUNT; i++) {
		double by_server = after->counters[i] - before->counters[i];

		report(counter_names[i], (counts[i] + by_server) / calls);
		if (strcmp(counter_names[i], "posts") == 0)
			report("server_posts", by_server / calls);
		if (strcmp(counter_names[i], "copied_bytes") == 0)
			report("server_copied_bytes", by_server / calls);
	}
	end_report();
}
