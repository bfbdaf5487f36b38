// Preloaded into a process, this makes each of its syncs take 2 ms more, as a network disk's would.
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int fd) {
  usleep(2000);
  return syscall(call, fd);
}

int fsync(int fd) { return slowly(SYS_fsync, fd); }
int fdatasync(int fd) { return slowly(SYS_fdatasync, fd); }
