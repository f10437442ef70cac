/* An NFS version 3 server for libtirpc: start-up, who may call, and the MOUNT protocol. */
#include "caller.h"
#include "export.h"
#include <arpa/inet.h>
#include <err.h>
#include <netdb.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* From rpcgen. */
void nfs_program_3(struct svc_req *, SVCXPRT *);
void mount_program_3(struct svc_req *, SVCXPRT *);

static struct addrinfo *clients;

void *mount_null_3_svc(void *args, struct svc_req *request)
{
	(void)args;
	return request;
}

mountres *mount_mnt_3_svc(text *path, struct svc_req *request)
{
	static int flavors[] = { AUTH_SYS, AUTH_NONE };
	mountres *result = temporary(sizeof *result);
	nfs_fh *root = strcmp(*path, "/") ? NULL : root_handle();

	(void)request;
	if (root)
		result->mountres_u.ok = (mountok){ *root, { 2, flavors } };
	else
		result->status = NFSERR_NOENT;
	return result;
}

exports *mount_export_3_svc(void *args, struct svc_req *request)
{
	static exportnode root = { .directory = "/" };
	static exports list = &root;

	(void)args, (void)request;
	return &list;
}

/* The list of mounts is only advice, and none is kept. */
mountlist *mount_dump_3_svc(void *args, struct svc_req *request)
{
	(void)args, (void)request;
	return temporary(sizeof(mountlist));
}

void *mount_umnt_3_svc(text *path, struct svc_req *request)
{
	return mount_null_3_svc(path, request);
}

void *mount_umntall_3_svc(void *args, struct svc_req *request)
{
	return mount_null_3_svc(args, request);
}

static struct in6_addr as_ipv6(const struct sockaddr *address)
{
	struct in6_addr mapped = { .s6_addr[10] = 0xff, .s6_addr[11] = 0xff };

	if (address->sa_family == AF_INET6)
		return ((const struct sockaddr_in6 *)address)->sin6_addr;
	memcpy(&mapped.s6_addr[12], &((const struct sockaddr_in *)address)->sin_addr, 4);
	return mapped;
}

static void serve(struct svc_req *request, SVCXPRT *transport)
{
	struct in6_addr caller = as_ipv6(svc_getrpccaller(transport)->buf);
	struct addrinfo *client = clients;

	for (; client; client = client->ai_next) {
		struct in6_addr allowed = as_ipv6(client->ai_addr);

		if (IN6_ARE_ADDR_EQUAL(&caller, &allowed))
			break;
	}
	if (!client) {
		svcerr_weakauth(transport);
	} else if (!become_caller(request)) {
		svcerr_auth(transport, AUTH_BADCRED);
	} else {
		begin_call();
		if (request->rq_prog == NFS_PROGRAM)
			nfs_program_3(request, transport);
		else
			mount_program_3(request, transport);
		end_call();
		become_server();
	}
}

static SVCXPRT *listen_on(const char *port)
{
	struct addrinfo hints = { .ai_flags = AI_PASSIVE, .ai_family = clients->ai_family }, *any;
	int on = 1, fd = socket(hints.ai_family, SOCK_STREAM, 0);

	if (getaddrinfo(NULL, port, &hints, &any))
		errx(2, "%s is not a port", port);
	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0 ||
	    bind(fd, any->ai_addr, any->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
		err(1, "cannot listen on port %s", port);
	freeaddrinfo(any);
	return svc_vc_create(fd, 0, 0);
}

int main(int argc, char **argv)
{
	const char *port = "2049";
	int option, as_callers = 0, background = 0, error;
	SVCXPRT *transport;

	while ((option = getopt(argc, argv, "cdp:")) != -1 && option != '?')
		if (option == 'c')
			as_callers = 1;
		else if (option == 'd')
			background = 1;
		else
			port = optarg;
	if (option != -1 || argc - optind != 2)
		errx(2, "usage: nfs-server [-c] [-d] [-p PORT] DIRECTORY CLIENT\n"
			"Exports DIRECTORY as / to the host CLIENT, with the rights of this user.\n"
			"  -c  with the rights of each caller instead, and root as nobody; needs root\n"
			"  -d  go into the background\n"
			"  -p  the TCP port of NFS and MOUNT (2049)");
	if ((error = getaddrinfo(argv[optind + 1], NULL, NULL, &clients)))
		errx(2, "%s: %s", argv[optind + 1], gai_strerror(error));
	if (as_callers)
		act_as_callers();
	export_directory(argv[optind]);
	signal(SIGPIPE, SIG_IGN);
	transport = listen_on(port);
	if (!transport || !svc_reg(transport, NFS_PROGRAM, NFS_V3, serve, NULL) ||
	    !svc_reg(transport, MOUNT_PROGRAM, MOUNT_V3, serve, NULL))
		errx(1, "cannot serve on port %s", port);
	if (background && daemon(1, 1) < 0)
		err(1, "cannot go into the background");
	svc_run();
	errx(1, "svc_run returned");
}
