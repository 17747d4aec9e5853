// Owners of a descriptor and of mapped ranges of a sparse shared file.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>

namespace asyncdag {

inline const std::uint64_t kPageBytes = sysconf(_SC_PAGESIZE);

inline std::uint64_t round_up(std::uint64_t size, std::uint64_t unit) {
  return (size + unit - 1) / unit * unit;
}

[[noreturn]] inline void throw_errno(const char* action) {
  throw std::system_error(errno, std::generic_category(), action);
}

class Descriptor {
 public:
  // Takes a copy, so the caller keeps its own.
  explicit Descriptor(int fd) : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)) {
    if (fd_ < 0) throw_errno("cannot open another descriptor; raise `ulimit -n`");
  }
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Descriptor() { close(); }

  int get() const { return fd_; }
  void close() {
    if (fd_ >= 0) ::close(std::exchange(fd_, -1));
  }

 private:
  int fd_;
};

class Mapping {
 public:
  Mapping() = default;
  Mapping(int fd, std::uint64_t offset, std::uint64_t size) { map(fd, offset, size); }
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    if (data_) munmap(data_, size_);
  }

  void map(int fd, std::uint64_t offset, std::uint64_t size) {
    void* data =
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, offset);
    if (data == MAP_FAILED) throw_errno("cannot map the graph's memory; raise `ulimit -v`");
    // A core dump would fill every hole with a real page.
    madvise(data, size, MADV_DONTDUMP);
    data_ = static_cast<char*>(data);
    size_ = size;
  }

  char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  std::uint64_t size_ = 0;
};

// A very long range of the file, mapped on first use in segments that double in size, so that a
// process spends address space in proportion to what the graph uses.
class GrowingMapping {
 public:
  static constexpr std::uint64_t kFirstSegment = 1 << 22;

  explicit GrowingMapping(std::uint64_t file_offset) : file_offset_(file_offset) {}

  // The first position from `position` on where `size` bytes lie within one segment.
  static std::uint64_t fit(std::uint64_t position, std::uint64_t size) {
    while (segment_of(position) != segment_of(position + size - 1)) {
      position = start_of(segment_of(position) + 1);
    }
    return position;
  }

  char* at(int fd, std::uint64_t position) {
    const int index = segment_of(position);
    const std::uint64_t start = start_of(index);
    Mapping& segment = segments_[index];
    if (!segment.data()) segment.map(fd, file_offset_ + start, start_of(index + 1) - start);
    return segment.data() + (position - start);
  }

 private:
  static int segment_of(std::uint64_t position) {
    return std::bit_width(position / kFirstSegment + 1) - 1;
  }
  static std::uint64_t start_of(int segment) { return (kFirstSegment << segment) - kFirstSegment; }

  std::uint64_t file_offset_;
  std::array<Mapping, 32> segments_;
};

}  // namespace asyncdag
