/* Serves one directory, for reading and writing, to anyone who can reach this machine. */
#define _GNU_SOURCE
#include "file.h"

#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef ZEROCOPY
#include <rdmarpc.h>
#define block_alloc rdma_buf_alloc /* sent in place; xdr_free releases it */
#else
#define block_alloc malloc
#endif

void file_prog_1(struct svc_req *, SVCXPRT *);

static int root;

/* The kernel refuses whatever would leave the directory: "..", an absolute name or a link. */
static int open_beneath(const char *name, int flags)
{
	struct open_how how = {
		.flags = flags | O_CLOEXEC,
		.mode = flags & O_CREAT ? 0644 : 0,
		.resolve = RESOLVE_BENEATH,
	};

	return syscall(SYS_openat2, root, name, &how, sizeof how);
}

bool_t file_stat_1_svc(file_name *name, stat_result *result, struct svc_req *request)
{
	int fd = open_beneath(*name, O_PATH);
	struct stat status;

	(void)request;
	if (fd < 0 || fstat(fd, &status) < 0)
		*result = (stat_result){ .error = errno };
	else
		*result = (stat_result){ 0, status.st_mode, status.st_size, status.st_mtime };
	if (fd >= 0)
		close(fd);
	return TRUE;
}

/* O_NONBLOCK, here and in writing, keeps a named pipe from stopping the server. */
bool_t file_read_1_svc(read_args *args, read_result *result, struct svc_req *request)
{
	int fd = open_beneath(args->name, O_RDONLY | O_NONBLOCK);
	size_t count = MIN(args->count, FILE_BLOCK);
	ssize_t length = -1;

	(void)request;
	*result = (read_result){ 0 };
	if (fd >= 0 && (result->data.data_val = block_alloc(MAX(count, 1))))
		length = pread(fd, result->data.data_val, count, args->offset);
	if (length < 0)
		result->error = errno;
	else
		result->data.data_len = length;
	if (fd >= 0)
		close(fd);
	return TRUE;
}

static int write_block(int fd, const write_args *args)
{
	size_t done = 0;

	while (done < args->data.data_len) {
		ssize_t length = pwrite(fd, args->data.data_val + done, args->data.data_len - done,
					args->offset + done);

		if (length < 0)
			return errno;
		done += length;
	}
	return args->last && ftruncate(fd, args->offset + done) < 0 ? errno : 0;
}

bool_t file_write_1_svc(write_args *args, int *error, struct svc_req *request)
{
	int fd = open_beneath(args->name, O_WRONLY | O_CREAT | O_NONBLOCK);

	(void)request;
	*error = fd < 0 ? errno : write_block(fd, args);
	if (fd >= 0 && close(fd) < 0 && !*error)
		*error = errno;
	return TRUE;
}

static int list_names(DIR *directory, size_t room, list_result *result)
{
	/* An encoded name takes 8 bytes at least, and at most 8 more than its length. */
	file_name *names = result->names.names_val = calloc(room / 8 + 1, sizeof *names);

	if (!names)
		return errno;
	for (size_t used = 0; used <= room;) {
		struct dirent *entry;

		errno = 0;
		if (!(entry = readdir(directory)))
			return errno;
		result->cookie = telldir(directory);
		if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
			continue;
		if (!(names[result->names.names_len] = strdup(entry->d_name)))
			return errno;
		result->names.names_len++;
		used += 8 + strlen(entry->d_name);
	}
	return 0;
}

bool_t file_list_1_svc(list_args *args, list_result *result, struct svc_req *request)
{
	int fd = open_beneath(args->name, O_RDONLY | O_DIRECTORY);
	DIR *directory = fd < 0 ? NULL : fdopendir(fd);

	(void)request;
	*result = (list_result){ .error = directory ? 0 : errno };
	if (directory) {
		seekdir(directory, args->cookie);
		result->error = list_names(directory, MIN(args->count, FILE_BLOCK), result);
		closedir(directory);
	} else if (fd >= 0) {
		close(fd);
	}
	return TRUE;
}

int file_prog_1_freeresult(SVCXPRT *transport, xdrproc_t xdr_result, caddr_t result)
{
	(void)transport;
	xdr_free(xdr_result, result);
	return 1;
}

static void register_with_rpcbind(void)
{
	rpcb_unset(FILE_PROG, FILE_VERS, NULL);
	if (!svc_create(file_prog_1, FILE_PROG, FILE_VERS, "tcp") ||
	    !svc_create(file_prog_1, FILE_PROG, FILE_VERS, "udp"))
		errx(1, "cannot register the service: is rpcbind running?");
}

static void print_port_instead(void)
{
	SVCXPRT *transport = svctcp_create(RPC_ANYSOCK, 0, 0);
	struct sockaddr_in address;
	socklen_t length = sizeof address;

	if (!transport || !svc_reg(transport, FILE_PROG, FILE_VERS, file_prog_1, NULL) ||
	    getsockname(transport->xp_fd, (struct sockaddr *)&address, &length) < 0)
		errx(1, "cannot listen on TCP");
	printf("%d\n", ntohs(address.sin_port));
	fflush(stdout);
}

int main(int argc, char **argv)
{
	int without_rpcbind = argc == 3 && !strcmp(argv[1], "-p");

	if (!without_rpcbind && (argc != 2 || argv[1][0] == '-'))
		errx(2, "usage: file-server [-p] DIRECTORY\n"
			"  -p  do without rpcbind: print the TCP port, for file-client -p");
	if ((root = open(argv[argc - 1], O_PATH | O_DIRECTORY)) < 0)
		err(1, "%s", argv[argc - 1]);
	signal(SIGPIPE, SIG_IGN);
#ifdef ZEROCOPY
	rdmarpc_svc_lend(NULL, 1); /* blocks to write stay where they arrived */
#endif
	if (without_rpcbind)
		print_port_instead();
	else
		register_with_rpcbind();
	svc_run();
	errx(1, "svc_run returned");
}
