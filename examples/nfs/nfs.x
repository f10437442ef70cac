/*
 * NFS version 3 and its MOUNT protocol, as RFC 1813 puts them on the wire. Arguments and results
 * of the same shape share a type, and what both arms of a result begin with precedes its union.
 */

const NFS_BLOCK = 1048576; /* the most data in one READ or WRITE */

enum nfsstat {
	NFS_OK = 0, NFSERR_PERM = 1, NFSERR_NOENT = 2, NFSERR_IO = 5, NFSERR_ACCES = 13,
	NFSERR_EXIST = 17, NFSERR_XDEV = 18, NFSERR_NOTDIR = 20, NFSERR_ISDIR = 21, NFSERR_INVAL = 22,
	NFSERR_FBIG = 27, NFSERR_NOSPC = 28, NFSERR_ROFS = 30, NFSERR_MLINK = 31,
	NFSERR_NAMETOOLONG = 63, NFSERR_NOTEMPTY = 66, NFSERR_DQUOT = 69, NFSERR_STALE = 70,
	NFSERR_BADHANDLE = 10001, NFSERR_NOT_SYNC = 10002, NFSERR_NOTSUPP = 10004,
	NFSERR_TOOSMALL = 10005
};
enum ftype { NF_REG = 1, NF_DIR = 2, NF_BLK = 3, NF_CHR = 4, NF_LNK = 5, NF_SOCK = 6, NF_FIFO = 7 };

struct nfs_fh { opaque data<64>; };
typedef string text<4096>;
struct nfstime { unsigned seconds; unsigned nseconds; };
struct fattr {
	ftype type; unsigned mode; unsigned nlink; unsigned uid; unsigned gid;
	unsigned hyper size; unsigned hyper used; unsigned major; unsigned minor;
	unsigned hyper fsid; unsigned hyper fileid; nfstime atime; nfstime mtime; nfstime ctime;
};
struct wcc_attr { unsigned hyper size; nfstime mtime; nfstime ctime; };
struct wcc_data { wcc_attr *before; fattr *after; };

enum time_how { DONT_CHANGE = 0, SET_TO_SERVER_TIME = 1, SET_TO_CLIENT_TIME = 2 };
union set_time switch (time_how how) { case SET_TO_CLIENT_TIME: nfstime time; default: void; };
struct sattr {
	unsigned *mode; unsigned *uid; unsigned *gid; unsigned hyper *size;
	set_time atime; set_time mtime;
};

enum stable_how { UNSTABLE = 0, DATA_SYNC = 1, FILE_SYNC = 2 };
enum createmode { UNCHECKED = 0, GUARDED = 1, EXCLUSIVE = 2 };
union createhow switch (createmode mode) {
case UNCHECKED:
case GUARDED: sattr attributes;
case EXCLUSIVE: unsigned verifier[2];
};

struct diropargs { nfs_fh dir; text name; };
struct setattrargs { nfs_fh object; sattr attributes; nfstime *guard; };
struct accessargs { nfs_fh object; unsigned access; };
struct rangeargs { nfs_fh file; unsigned hyper offset; unsigned count; };
struct writeargs { rangeargs range; stable_how stable; opaque data<NFS_BLOCK>; };
struct createargs { diropargs where; createhow how; };
struct mkdirargs { diropargs where; sattr attributes; };
struct symlinkargs { diropargs where; sattr attributes; text target; };
struct renameargs { diropargs from; diropargs to; };
struct linkargs { nfs_fh file; diropargs link; };
struct readdirargs { nfs_fh dir; unsigned hyper cookie; unsigned hyper verifier; unsigned count; };
struct readdirplusargs { readdirargs list; unsigned maxcount; };

struct wccres { nfsstat status; wcc_data wcc; };
struct renameres { nfsstat status; wcc_data from; wcc_data to; };
struct linkres { nfsstat status; fattr *attributes; wcc_data dir; };
union getattrres switch (nfsstat status) { case NFS_OK: fattr ok; default: void; };

struct lookupok { nfs_fh object; fattr *attributes; fattr *dir; };
union lookupres switch (nfsstat status) { case NFS_OK: lookupok ok; default: fattr *dir; };
struct accessok { fattr *attributes; unsigned access; };
union accessres switch (nfsstat status) { case NFS_OK: accessok ok; default: fattr *attributes; };
struct readlinkok { fattr *attributes; text target; };
union readlinkres switch (nfsstat status) { case NFS_OK: readlinkok ok; default: fattr *attributes; };
struct readok { fattr *attributes; unsigned count; bool eof; opaque data<NFS_BLOCK>; };
union readres switch (nfsstat status) { case NFS_OK: readok ok; default: fattr *attributes; };
struct writeok { wcc_data wcc; unsigned count; stable_how committed; unsigned hyper verifier; };
union writeres switch (nfsstat status) { case NFS_OK: writeok ok; default: wcc_data wcc; };
struct createok { nfs_fh *object; fattr *attributes; wcc_data dir; };
union createres switch (nfsstat status) { case NFS_OK: createok ok; default: wcc_data dir; };
struct commitok { wcc_data wcc; unsigned hyper verifier; };
union commitres switch (nfsstat status) { case NFS_OK: commitok ok; default: wcc_data wcc; };

struct dirname { unsigned hyper fileid; text name; unsigned hyper cookie; };
struct direntry { dirname name; direntry *next; };
struct readdirok { fattr *attributes; unsigned hyper verifier; direntry *entries; bool eof; };
union readdirres switch (nfsstat status) { case NFS_OK: readdirok ok; default: fattr *attributes; };
struct entryplus { dirname name; fattr *attributes; nfs_fh *object; entryplus *next; };
struct plusok { fattr *attributes; unsigned hyper verifier; entryplus *entries; bool eof; };
union plusres switch (nfsstat status) { case NFS_OK: plusok ok; default: fattr *attributes; };

struct fsstatok {
	fattr *attributes; unsigned hyper tbytes; unsigned hyper fbytes; unsigned hyper abytes;
	unsigned hyper tfiles; unsigned hyper ffiles; unsigned hyper afiles; unsigned invarsec;
};
union fsstatres switch (nfsstat status) { case NFS_OK: fsstatok ok; default: fattr *attributes; };
const FSF_LINK = 1;
const FSF_SYMLINK = 2;
const FSF_HOMOGENEOUS = 8;
const FSF_CANSETTIME = 16;
struct fsinfook {
	fattr *attributes; unsigned rtmax; unsigned rtpref; unsigned rtmult;
	unsigned wtmax; unsigned wtpref; unsigned wtmult; unsigned dtpref;
	unsigned hyper maxfilesize; nfstime time_delta; unsigned properties;
};
union fsinfores switch (nfsstat status) { case NFS_OK: fsinfook ok; default: fattr *attributes; };
struct pathconfok {
	fattr *attributes; unsigned linkmax; unsigned name_max;
	bool no_trunc; bool chown_restricted; bool case_insensitive; bool case_preserving;
};
union pathconfres switch (nfsstat status) { case NFS_OK: pathconfok ok; default: fattr *attributes; };

program NFS_PROGRAM {
	version NFS_V3 {
		void NFS_NULL(void) = 0;
		getattrres NFS_GETATTR(nfs_fh) = 1;
		wccres NFS_SETATTR(setattrargs) = 2;
		lookupres NFS_LOOKUP(diropargs) = 3;
		accessres NFS_ACCESS(accessargs) = 4;
		readlinkres NFS_READLINK(nfs_fh) = 5;
		readres NFS_READ(rangeargs) = 6;
		writeres NFS_WRITE(writeargs) = 7;
		createres NFS_CREATE(createargs) = 8;
		createres NFS_MKDIR(mkdirargs) = 9;
		createres NFS_SYMLINK(symlinkargs) = 10;
		createres NFS_MKNOD(diropargs) = 11; /* refused, so the rest is not decoded */
		wccres NFS_REMOVE(diropargs) = 12;
		wccres NFS_RMDIR(diropargs) = 13;
		renameres NFS_RENAME(renameargs) = 14;
		linkres NFS_LINK(linkargs) = 15;
		readdirres NFS_READDIR(readdirargs) = 16;
		plusres NFS_READDIRPLUS(readdirplusargs) = 17;
		fsstatres NFS_FSSTAT(nfs_fh) = 18;
		fsinfores NFS_FSINFO(nfs_fh) = 19;
		pathconfres NFS_PATHCONF(nfs_fh) = 20;
		commitres NFS_COMMIT(rangeargs) = 21;
	} = 3;
} = 100003;

struct mountok { nfs_fh root; int flavors<>; };
union mountres switch (nfsstat status) { case NFS_OK: mountok ok; default: void; };
struct mountbody { text host; text directory; mountbody *next; };
typedef mountbody *mountlist;
struct groupnode { text name; groupnode *next; };
struct exportnode { text directory; groupnode *groups; exportnode *next; };
typedef exportnode *exports;

program MOUNT_PROGRAM {
	version MOUNT_V3 {
		void MOUNT_NULL(void) = 0;
		mountres MOUNT_MNT(text) = 1;
		mountlist MOUNT_DUMP(void) = 2;
		void MOUNT_UMNT(text) = 3;
		void MOUNT_UMNTALL(void) = 4;
		exports MOUNT_EXPORT(void) = 5;
	} = 3;
} = 100005;
