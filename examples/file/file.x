/* A small file service. Each `error` is 0 or a Linux errno value. */

const FILE_BLOCK = 1048576;

/* Relative to the served directory. */
typedef string file_name<1024>;

struct stat_result {
	int error;
	unsigned int mode;
	unsigned hyper size;
	hyper modified; /* seconds since 1970 */
};

struct read_args {
	file_name name;
	unsigned hyper offset;
	unsigned int count;
};

struct read_result {
	int error;
	opaque data<FILE_BLOCK>; /* fewer bytes than asked for at the end of the file */
};

struct write_args {
	file_name name;
	unsigned hyper offset;
	bool last; /* the file ends after these bytes */
	opaque data<FILE_BLOCK>;
};

struct list_args {
	file_name name;
	hyper cookie;       /* 0, or that of the previous result */
	unsigned int count; /* about how many bytes the result may take */
};

struct list_result {
	int error;
	file_name names<>; /* none at the end of the directory */
	hyper cookie;
};

program FILE_PROG {
	version FILE_VERS {
		stat_result FILE_STAT(file_name) = 1;
		read_result FILE_READ(read_args) = 2;
		int FILE_WRITE(write_args) = 3;
		list_result FILE_LIST(list_args) = 4;
	} = 1;
} = 0x20000f11;
