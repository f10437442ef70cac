/* The command-line client of the file service. */
#define _GNU_SOURCE
#include "file.h"

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef ZEROCOPY
#include <rdmarpc.h>
#define block_alloc rdma_buf_alloc /* sent in place */
#define block_free rdma_buf_free
#else
#define block_alloc malloc
#define block_free free
#endif

#define USAGE \
	"usage: file-client [OPTIONS] HOST  get NAME FILE | put FILE NAME | stat NAME | list NAME\n" \
	"  -t NETTYPE  tcp (the default), udp, ...\n" \
	"  -p PORT     do without rpcbind; HOST is an IPv4 address\n" \
	"  -n COUNT    copy that many times, for a steadier speed"

static CLIENT *client;
static unsigned block_size = FILE_BLOCK;

/* Stops if either the call or the operation on the server failed. */
static void check(enum clnt_stat status, const int *error, const char *name)
{
	if (status != RPC_SUCCESS)
		errx(1, "%s", clnt_sperror(client, name));
	if (*error == EXDEV)
		errx(1, "%s: outside the served directory", name);
	if (*error)
		errx(1, "%s: %s", name, strerror(*error));
}

static uint64_t get(char *name, char *path)
{
	read_args args = { .name = name, .count = block_size };
	FILE *file = NULL;
	size_t length;

	do {
		read_result result = { 0 };

		check(file_read_1(&args, &result, client), &result.error, name);
		/* Opened only now, so that a misspelt name costs no local file. */
		if (!file && !(file = fopen(path, "r+")) && !(file = fopen(path, "w")))
			err(1, "%s", path);
		length = result.data.data_len;
		if (length && fwrite(result.data.data_val, length, 1, file) != 1)
			err(1, "%s", path);
		args.offset += length;
		clnt_freeres(client, (xdrproc_t)xdr_read_result, (char *)&result);
	} while (length == block_size);
	/* EINVAL: a device or a pipe, which has no length. */
	if ((ftruncate(fileno(file), args.offset) < 0 && errno != EINVAL) || fclose(file))
		err(1, "%s", path);
	return args.offset;
}

static uint64_t put(char *path, char *name)
{
	write_args args = { .name = name, .data.data_val = block_alloc(block_size) };
	FILE *file = fopen(path, "r");
	int error;

	if (!file || !args.data.data_val)
		err(1, "%s", path);
	while (!args.last) {
		args.data.data_len = fread(args.data.data_val, 1, block_size, file);
		if (ferror(file))
			err(1, "%s", path);
		args.last = args.data.data_len < block_size;
		check(file_write_1(&args, &error, client), &error, name);
		args.offset += args.data.data_len;
	}
	fclose(file);
	block_free(args.data.data_val);
	return args.offset;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void timed(uint64_t (*copy)(char *, char *), char *from, char *to, long count)
{
	double start = now(), bytes = 0, seconds;

	while (count--)
		bytes += copy(from, to);
	seconds = now() - start;
	fprintf(stderr, "%.0f bytes in %.6f s: %.1f MB/s\n", bytes, seconds, bytes / seconds / 1e6);
}

static void show_status(char *name)
{
	stat_result result;

	check(file_stat_1(&name, &result, client), &result.error, name);
	printf("%s, mode %o, %ju bytes, modified %jd\n", S_ISDIR(result.mode) ? "directory" : "file",
	       result.mode & 07777, (uintmax_t)result.size, (intmax_t)result.modified);
}

static void list(char *name)
{
	list_args args = { .name = name, .count = block_size };
	unsigned count;

	do {
		list_result result = { 0 };

		check(file_list_1(&args, &result, client), &result.error, name);
		count = result.names.names_len;
		for (unsigned i = 0; i < count; i++)
			puts(result.names.names_val[i]);
		args.cookie = result.cookie;
		clnt_freeres(client, (xdrproc_t)xdr_list_result, (char *)&result);
	} while (count);
}

static CLIENT *connect_to_port(const char *host, int port)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(port) };
	int fd = RPC_ANYSOCK;

	if (inet_pton(AF_INET, host, &address.sin_addr) != 1)
		errx(2, "%s: -p needs an IPv4 address", host);
	return clnttcp_create(&address, FILE_PROG, FILE_VERS, &fd, 0, 0);
}

static long number(const char *text, long most)
{
	char *end;
	long value = strtol(text, &end, 10);

	if (*end || value < 1 || value > most)
		errx(2, "%s: not a number from 1 to %ld", text, most);
	return value;
}

int main(int argc, char **argv)
{
	const char *nettype = "tcp", *host, *command;
	long port = 0, count = 1;

	for (int option; (option = getopt(argc, argv, "+t:p:n:")) != -1;) {
		if (option == 't')
			nettype = optarg;
		else if (option == 'p')
			port = number(optarg, 65535);
		else if (option == 'n')
			count = number(optarg, 1000000000);
		else
			errx(2, USAGE);
	}
	argc -= optind, argv += optind;
	if (argc < 3)
		errx(2, USAGE);
	host = argv[0], command = argv[1];

	client = port ? connect_to_port(host, port) : clnt_create(host, FILE_PROG, FILE_VERS, nettype);
	if (!client)
		errx(1, "%s", clnt_spcreateerror(host));
	/* A datagram holds about 8 KiB, headers and name included. */
	if (client->cl_netid && !strncasecmp(client->cl_netid, "udp", 3))
		block_size = 4096;
#ifdef ZEROCOPY
	rdmarpc_clnt_lend(client, 1); /* blocks that are read stay where they arrived */
#endif

	if (argc == 4 && !strcmp(command, "get"))
		timed(get, argv[2], argv[3], count);
	else if (argc == 4 && !strcmp(command, "put"))
		timed(put, argv[2], argv[3], count);
	else if (argc == 3 && !strcmp(command, "stat"))
		show_status(argv[2]);
	else if (argc == 3 && !strcmp(command, "list"))
		list(argv[2]);
	else
		errx(2, USAGE);
	clnt_destroy(client);
	return 0;
}
