/* The NFS procedures. They run with the rights that the thread has been given for the call. */
#include "export.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

/*
 * Defines a procedure whose body fills `result`, and returns true, or false with errno. `how` it
 * holds the export is SHARED or ALONE. No hold lasts into the reply, which may wait for the client.
 */
#define PROCEDURE(name, Arguments, Result, how)                              \
	static int do_##name(Arguments *args, Result *result);               \
	Result *nfs_##name##_3_svc(Arguments *args, struct svc_req *request) \
	{                                                                    \
		Result *result = temporary(sizeof *result);                  \
                                                                             \
		(void)request;                                               \
		hold_export(how);                                            \
		if (!do_##name(args, result))                                \
			*result = (Result){ .status = nfs_error(errno) };    \
		release_holds();                                             \
		return result;                                               \
	}                                                                    \
	static int do_##name(Arguments *args, Result *result)

/* On the wire: an entry without its name, and what READDIRPLUS adds to it. */
enum { ENTRY_BYTES = 24, PLUS_BYTES = 112, LIST_BYTES = 108, LARGEST_LIST = 1 << 16 };

static nfsstat nfs_error(int error)
{
	switch (error) {
	case EPERM: return NFSERR_PERM;
	case ENOENT: return NFSERR_NOENT;
	case EACCES: return NFSERR_ACCES;
	case EEXIST: return NFSERR_EXIST;
	case EXDEV: return NFSERR_XDEV;
	case ENOTDIR: return NFSERR_NOTDIR;
	case EISDIR: return NFSERR_ISDIR;
	case EINVAL: return NFSERR_INVAL;
	case EFBIG: return NFSERR_FBIG;
	case ENOSPC: return NFSERR_NOSPC;
	case EROFS: return NFSERR_ROFS;
	case EMLINK: return NFSERR_MLINK;
	case ENAMETOOLONG: return NFSERR_NAMETOOLONG;
	case ENOTEMPTY: return NFSERR_NOTEMPTY;
	case EDQUOT: return NFSERR_DQUOT;
	case ESTALE: return NFSERR_STALE;
	case EBADF: return NFSERR_BADHANDLE;
	case EAGAIN: return NFSERR_NOT_SYNC;
	case EOPNOTSUPP: return NFSERR_NOTSUPP;
	case ERANGE: return NFSERR_TOOSMALL;
	default: return NFSERR_IO;
	}
}

static struct timespec start;

static void note_start(void)
{
	clock_gettime(CLOCK_REALTIME, &start);
}

/* Differs in each run of the server, so that clients send uncommitted writes again. */
static uint64_t write_verifier(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, note_start);
	return (uint64_t)start.tv_sec << 30 | start.tv_nsec;
}

static nfstime nfs_time(struct statx_timestamp time)
{
	return (nfstime){ time.tv_sec, time.tv_nsec };
}

static fattr *describe(const struct statx *s)
{
	static const ftype types[16] = {
		[DT_REG] = NF_REG, [DT_DIR] = NF_DIR, [DT_BLK] = NF_BLK, [DT_CHR] = NF_CHR,
		[DT_LNK] = NF_LNK, [DT_SOCK] = NF_SOCK, [DT_FIFO] = NF_FIFO,
	};
	fattr *attributes = temporary(sizeof *attributes);

	*attributes = (fattr){
		types[IFTODT(s->stx_mode)], s->stx_mode & ALLPERMS, s->stx_nlink, s->stx_uid, s->stx_gid,
		s->stx_size, s->stx_blocks * 512, s->stx_rdev_major, s->stx_rdev_minor, 1, s->stx_ino,
		nfs_time(s->stx_atime), nfs_time(s->stx_mtime), nfs_time(s->stx_ctime),
	};
	return attributes;
}

static fattr *now(struct file *file)
{
	return status_at(file->fd, "", &file->status) < 0 ? NULL : describe(&file->status);
}

/* Reports how `file` has changed since it was found. */
static int changed(struct file *file, wcc_data *wcc)
{
	wcc->before = temporary(sizeof *wcc->before);
	*wcc->before = (wcc_attr){ file->status.stx_size, nfs_time(file->status.stx_mtime),
				   nfs_time(file->status.stx_ctime) };
	wcc->after = now(file);
	return 1;
}

static struct timespec new_time(const set_time *set)
{
	if (set->how == SET_TO_CLIENT_TIME)
		return (struct timespec){ set->set_time_u.time.seconds, set->set_time_u.time.nseconds };
	return (struct timespec){ .tv_nsec = set->how == DONT_CHANGE ? UTIME_OMIT : UTIME_NOW };
}

static int resize(const struct file *file, uint64_t size)
{
	int fd = contents(file, O_WRONLY);

	return fd >= 0 && ftruncate(fd, size) == 0;
}

/* Clients get no set-user-ID or set-group-ID bits. */
static int apply(const struct file *file, const sattr *set)
{
	struct timespec times[2] = { new_time(&set->atime), new_time(&set->mtime) };
	uid_t uid = set->uid ? *set->uid : (uid_t)-1;
	gid_t gid = set->gid ? *set->gid : (gid_t)-1;

	/* Resizing sets this time, for any writer. Only the owner could set it by itself. */
	if (set->size && set->mtime.how == SET_TO_SERVER_TIME && set->atime.how == DONT_CHANGE)
		times[1].tv_nsec = UTIME_OMIT;
	return (!set->size || resize(file, *set->size)) &&
	       (!(set->uid || set->gid) || fchownat(file->fd, "", uid, gid, AT_EMPTY_PATH) == 0) &&
	       (!set->mode || S_ISLNK(file->status.stx_mode) || chmod(file->self, *set->mode & 01777) == 0) &&
	       utimensat(AT_FDCWD, file->self, times, 0) == 0;
}

void *nfs_null_3_svc(void *args, struct svc_req *request)
{
	(void)args;
	return request;
}

PROCEDURE(getattr, nfs_fh, getattrres, SHARED)
{
	struct file *file = by_handle(args);

	if (file)
		result->getattrres_u.ok = *describe(&file->status);
	return file != NULL;
}

PROCEDURE(setattr, setattrargs, wccres, ALONE)
{
	struct file *file = by_handle(&args->object);

	if (file && args->guard && memcmp(args->guard, &describe(&file->status)->ctime, sizeof(nfstime)))
		return errno = EAGAIN, 0;
	return file && apply(file, &args->attributes) && changed(file, &result->wcc);
}

PROCEDURE(lookup, diropargs, lookupres, SHARED)
{
	struct file *dir = by_handle(&args->dir), *file = dir ? by_name(dir, args->name) : NULL;

	if (file)
		result->lookupres_u.ok =
			(lookupok){ *handle_of(file), describe(&file->status), describe(&dir->status) };
	return file != NULL;
}

PROCEDURE(access, accessargs, accessres, SHARED)
{
	/* READ, LOOKUP, MODIFY, EXTEND, DELETE and EXECUTE. */
	static const int needs[] = { R_OK, X_OK, W_OK, W_OK, W_OK, X_OK };
	struct file *file = by_handle(&args->object);
	accessok *ok = &result->accessres_u.ok;

	for (size_t bit = 0; file && bit < sizeof needs / sizeof *needs; bit++)
		if (args->access & 1u << bit && permits(file, needs[bit]))
			ok->access |= 1u << bit;
	return file && (ok->attributes = describe(&file->status));
}

PROCEDURE(readlink, nfs_fh, readlinkres, SHARED)
{
	struct file *file = by_handle(args);
	readlinkok *ok = &result->readlinkres_u.ok;

	ok->target = temporary(PATH_MAX + 1);
	if (file && !S_ISLNK(file->status.stx_mode))
		return errno = EINVAL, 0;
	return file && readlinkat(file->fd, "", ok->target, PATH_MAX) >= 0 && (ok->attributes = now(file));
}

/* From rdmarpc.h. It is null on libtirpc, so one binary serves with the library preloaded or without. */
__attribute__((weak)) bool_t rdmarpc_xdr_file(XDR *, int fd, off_t, u_int *size);

static int open_to_read(rangeargs *args, struct file **file)
{
	*file = by_handle(&args->file);
	return *file && hold_file(*file, SHARED) ? contents(*file, O_RDONLY) : -1;
}

/* Another program may just have cut the file short, and no data without an end is an error. */
static bool_t is_at_end(rangeargs *args, struct file *file, u_int count)
{
	return args->offset + count >= file->status.stx_size || (count == 0 && args->count > 0);
}

PROCEDURE(copying_read, rangeargs, readres, SHARED)
{
	size_t wanted = MIN(args->count, NFS_BLOCK);
	char *block = temporary_buffer(wanted);
	struct file *file;
	int fd = open_to_read(args, &file);
	ssize_t count = fd < 0 ? -1 : pread(fd, block, wanted, args->offset);

	if (count >= 0)
		result->readres_u.ok = (readok){ describe(&file->status), count, is_at_end(args, file, count), { count, block } };
	return count >= 0;
}

/* Encodes a successful readres. Its count and eof precede the data, so they are filled in afterwards. */
static int read_into(XDR *xdrs, rangeargs *args)
{
	u_int count = MIN(args->count, NFS_BLOCK), end;
	struct file *file;
	int fd = open_to_read(args, &file);
	fattr *attributes = fd < 0 ? NULL : describe(&file->status);

	if (fd < 0 || !xdr_nfsstat(xdrs, &(nfsstat){ NFS_OK }) ||
	    !xdr_pointer(xdrs, (char **)&attributes, sizeof *attributes, (xdrproc_t)xdr_fattr))
		return 0;
	u_int count_at = xdr_getpos(xdrs);
	if (!xdr_setpos(xdrs, count_at + 2 * BYTES_PER_XDR_UNIT) || !rdmarpc_xdr_file(xdrs, fd, args->offset, &count))
		return 0;
	end = xdr_getpos(xdrs);
	return xdr_setpos(xdrs, count_at) && xdr_u_int(xdrs, &count) &&
	       xdr_bool(xdrs, &(bool_t){ is_at_end(args, file, count) }) && xdr_setpos(xdrs, end);
}

/* Nothing leaves after xdr_getpos until the whole reply is encoded, so no hold waits for the client. */
static bool_t xdr_read_from_file(XDR *xdrs, rangeargs *args)
{
	u_int start = xdr_getpos(xdrs);

	hold_export(SHARED);
	nfsstat status = read_into(xdrs, args) ? NFS_OK : nfs_error(errno);
	release_holds();
	return status == NFS_OK || (xdr_setpos(xdrs, start) && xdr_readres(xdrs, &(readres){ .status = status }));
}

readres *nfs_read_3_svc(rangeargs *args, struct svc_req *request)
{
	if (!rdmarpc_xdr_file)
		return nfs_copying_read_3_svc(args, request);
	if (!svc_sendreply(request->rq_xprt, (xdrproc_t)xdr_read_from_file, args))
		svcerr_systemerr(request->rq_xprt);
	return NULL;
}

PROCEDURE(write, writeargs, writeres, SHARED)
{
	struct file *file = by_handle(&args->range.file);
	int flags = O_WRONLY | (args->stable == UNSTABLE ? 0 : O_SYNC);
	int fd = file && hold_file(file, ALONE) ? contents(file, flags) : -1;
	size_t wanted = MIN(args->range.count, args->data.data_len);
	ssize_t count = fd < 0 ? -1 : pwrite(fd, args->data.data_val, wanted, args->range.offset);
	writeok *ok = &result->writeres_u.ok;

	*ok = (writeok){ .count = count, .committed = args->stable, .verifier = write_verifier() };
	return count >= 0 && changed(file, &ok->wcc);
}

PROCEDURE(commit, rangeargs, commitres, SHARED)
{
	struct file *file = by_handle(&args->file);
	int fd = file ? contents(file, permits(file, R_OK) ? O_RDONLY : O_WRONLY) : -1;

	result->commitres_u.ok.verifier = write_verifier();
	return fd >= 0 && fsync(fd) == 0 && hold_file(file, SHARED) &&
	       changed(file, &result->commitres_u.ok.wcc);
}

static int created(struct file *dir, const char *name, const sattr *set, createres *result)
{
	struct file *file = by_name(dir, name);
	createok *ok = &result->createres_u.ok;

	return file && apply(file, set) && (ok->attributes = now(file)) &&
	       (ok->object = handle_of(file)) && changed(dir, &ok->dir);
}

/* An exclusive create keeps its verifier in the file's times, to recognise a repeated call. */
PROCEDURE(create, createargs, createres, ALONE)
{
	struct file *dir = parent_of(&args->where), *old;
	const unsigned *verifier = args->how.createhow_u.verifier;
	sattr set = args->how.createhow_u.attributes;

	if (args->how.mode == EXCLUSIVE)
		set = (sattr){ .atime = { SET_TO_CLIENT_TIME, { { verifier[0] & INT_MAX, 0 } } },
			       .mtime = { SET_TO_CLIENT_TIME, { { verifier[1] & INT_MAX, 0 } } } };
	if (!dir)
		return 0;
	if (mknodat(dir->fd, args->where.name, S_IFREG | 0600, 0) < 0) {
		if (errno != EEXIST || !(old = by_name(dir, args->where.name)))
			return 0;
		if (!S_ISREG(old->status.stx_mode) || args->how.mode == GUARDED ||
		    (args->how.mode == EXCLUSIVE && (old->status.stx_atime.tv_sec != (verifier[0] & INT_MAX) ||
						     old->status.stx_mtime.tv_sec != (verifier[1] & INT_MAX))))
			return errno = EEXIST, 0;
		set = (sattr){ .size = set.size };
	}
	return created(dir, args->where.name, &set, result);
}

PROCEDURE(mkdir, mkdirargs, createres, ALONE)
{
	struct file *dir = parent_of(&args->where);

	return dir && mkdirat(dir->fd, args->where.name, 0700) == 0 &&
	       created(dir, args->where.name, &args->attributes, result);
}

PROCEDURE(symlink, symlinkargs, createres, ALONE)
{
	struct file *dir = parent_of(&args->where);

	return dir && symlinkat(args->target, dir->fd, args->where.name) == 0 &&
	       created(dir, args->where.name, &(sattr){ 0 }, result);
}

PROCEDURE(mknod, diropargs, createres, SHARED)
{
	(void)args, (void)result;
	return errno = EOPNOTSUPP, 0;
}

PROCEDURE(remove, diropargs, wccres, ALONE)
{
	struct file *dir = parent_of(args);

	return dir && unlinkat(dir->fd, args->name, 0) == 0 && changed(dir, &result->wcc);
}

PROCEDURE(rmdir, diropargs, wccres, ALONE)
{
	struct file *dir = parent_of(args);

	return dir && unlinkat(dir->fd, args->name, AT_REMOVEDIR) == 0 && changed(dir, &result->wcc);
}

PROCEDURE(rename, renameargs, renameres, ALONE)
{
	struct file *from = parent_of(&args->from), *to = from ? parent_of(&args->to) : NULL, *moved;

	if (!to || renameat(from->fd, args->from.name, to->fd, args->to.name) < 0)
		return 0;
	if ((moved = by_name(to, args->to.name)))
		handle_of(moved); /* notes its new place */
	return changed(from, &result->from) && changed(to, &result->to);
}

PROCEDURE(link, linkargs, linkres, ALONE)
{
	struct file *file = by_handle(&args->file), *dir = file ? parent_of(&args->link) : NULL;

	return dir && linkat(AT_FDCWD, file->self, dir->fd, args->link.name, AT_SYMLINK_FOLLOW) == 0 &&
	       (result->attributes = now(file)) && changed(dir, &result->dir);
}

/* Lists what fits in `room` bytes of a reply whose entries each take `extra` more. */
static int list(readdirargs *args, size_t room, size_t extra, plusok *ok)
{
	struct file *dir = by_handle(&args->dir);
	int fd = dir ? contents(dir, O_RDONLY | O_DIRECTORY) : -1;
	size_t batch = MAX(MIN(room, LARGEST_LIST), sizeof(struct dirent64));
	char *found = temporary_buffer(batch);
	entryplus **tail = &ok->entries;
	size_t used = LIST_BYTES;
	ssize_t size;

	if (fd < 0 || lseek(fd, args->cookie, SEEK_SET) < 0)
		return 0;
	ok->attributes = describe(&dir->status);
	while ((size = getdents64(fd, found, batch)) > 0) {
		for (char *at = found; at < found + size;) {
			struct dirent64 *name = (struct dirent64 *)at;
			entryplus *entry = temporary(sizeof *entry);
			struct statx status;

			at += name->d_reclen;
			used += ENTRY_BYTES + RNDUP(strlen(name->d_name)) + extra;
			if (used > MIN(room, LARGEST_LIST))
				return errno = ERANGE, ok->entries != NULL;
			entry->name = (dirname){ name->d_ino, temporary(name->d_reclen), name->d_off };
			strcpy(entry->name.name, name->d_name);
			if (extra && strcmp(name->d_name, "..") && status_at(fd, name->d_name, &status) == 0 &&
			    !(status.stx_attributes & STATX_ATTR_MOUNT_ROOT)) {
				entry->attributes = describe(&status);
				entry->object = handle_for(dir, name->d_name, &status);
			}
			*tail = entry;
			tail = &entry->next;
		}
	}
	return ok->eof = size == 0;
}

PROCEDURE(readdirplus, readdirplusargs, plusres, SHARED)
{
	return list(&args->list, args->maxcount, PLUS_BYTES, &result->plusres_u.ok);
}

PROCEDURE(readdir, readdirargs, readdirres, SHARED)
{
	readdirok *ok = &result->readdirres_u.ok;
	direntry **tail = &ok->entries;
	plusok all = { 0 };

	if (!list(args, args->count, 0, &all))
		return 0;
	*ok = (readdirok){ .attributes = all.attributes, .eof = all.eof };
	for (entryplus *entry = all.entries; entry; entry = entry->next, tail = &(*tail)->next) {
		*tail = temporary(sizeof **tail);
		(*tail)->name = entry->name;
	}
	return 1;
}

PROCEDURE(fsstat, nfs_fh, fsstatres, SHARED)
{
	struct file *file = by_handle(args);
	struct statvfs s;

	if (!file || fstatvfs(file->fd, &s) < 0)
		return 0;
	result->fsstatres_u.ok = (fsstatok){ now(file), s.f_blocks * s.f_frsize, s.f_bfree * s.f_frsize,
					     s.f_bavail * s.f_frsize, s.f_files, s.f_ffree, s.f_favail, 0 };
	return 1;
}

PROCEDURE(fsinfo, nfs_fh, fsinfores, SHARED)
{
	struct file *file = by_handle(args);

	if (file)
		result->fsinfores_u.ok = (fsinfook){
			now(file), NFS_BLOCK, NFS_BLOCK, 4096, NFS_BLOCK, NFS_BLOCK, 4096, LARGEST_LIST,
			INT64_MAX, { 0, 1 }, FSF_LINK | FSF_SYMLINK | FSF_HOMOGENEOUS | FSF_CANSETTIME,
		};
	return file != NULL;
}

PROCEDURE(pathconf, nfs_fh, pathconfres, SHARED)
{
	struct file *file = by_handle(args);

	if (file)
		result->pathconfres_u.ok = (pathconfok){ now(file), fpathconf(file->fd, _PC_LINK_MAX),
							 NAME_MAX, TRUE, TRUE, FALSE, TRUE };
	return file != NULL;
}
