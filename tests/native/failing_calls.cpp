// Preloaded into a process, it makes system calls fail as they do at a limit or in a sandbox.
//
// Ray's own native code is spared, since it ends the process when it runs out of anything.
#include <dlfcn.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cstring>

extern "C" {
// Calls that would fail with `failing_errno` are counted, and those from `first` to `last` fail.
int failing_errno = 0, calls = 0, first_failing = 0, last_failing = 0;
int is_sandbox = 0;
}

namespace {

bool fails(int error, void* return_address, bool spares_python = false) {
  Dl_info caller;
  if (error != failing_errno || !dladdr(return_address, &caller)) return false;
  const bool is_ours = std::strstr(caller.dli_fname, "ray_asyncdag/_native");
  const bool is_pythons =
      !std::strstr(caller.dli_fname, "site-packages") && std::strstr(caller.dli_fname, "python");
  if (!is_ours && !(is_pythons && error == EMFILE && !spares_python)) return false;
  const int number = calls++;
  return number >= first_failing && number <= last_failing && (errno = error);
}

}  // namespace

// Every argument of these functions fits a register, so one signature serves them all.
#define FAILS_IF(name, condition)                                                        \
  extern "C" long name(long a, long b, long c, long d, long e, long f, long g) {         \
    static const auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name)); \
    void* const caller = __builtin_return_address(0);                                    \
    return (condition) ? -1 : real(a, b, c, d, e, f, g);                                 \
  }

constexpr int kDuplicate = 1030, kSocketLevel = 1, kPeerCredentials = 17, kPidfdOpen = 434;

FAILS_IF(mmap64, fails(ENOMEM, caller))
FAILS_IF(socket, fails(EMFILE, caller))
FAILS_IF(socketpair, fails(EMFILE, caller))
FAILS_IF(accept4, fails(EMFILE, caller))
FAILS_IF(eventfd, fails(EMFILE, caller))
FAILS_IF(epoll_create1, fails(EMFILE, caller))
FAILS_IF(timerfd_create, fails(EMFILE, caller))
FAILS_IF(open64, fails(EMFILE, caller, true))
FAILS_IF(fcntl64, int(b) == kDuplicate && fails(EMFILE, caller, true))
FAILS_IF(syscall, (a == SYS_memfd_create || a == kPidfdOpen) && fails(EMFILE, caller))
FAILS_IF(fallocate64, is_sandbox && (errno = EOPNOTSUPP))
FAILS_IF(getsockopt,
         is_sandbox&& int(b) == kSocketLevel && int(c) == kPeerCredentials && (errno = EINVAL))
