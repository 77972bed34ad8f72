// Reads a package's weights into memory, on several threads.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <future>
#include <numeric>

#include "host.h"

namespace ix {

class WeightReader {
 public:
  WeightReader(const std::string& path, Word start) : file_(open(path.c_str(), O_RDONLY | O_CLOEXEC)), start_(start) {
    if (file_ < 0) throw std::runtime_error("the weights cannot be read from " + path + ": " + std::strerror(errno));
  }
  WeightReader(const WeightReader&) = delete;
  ~WeightReader() { close(file_); }

  // A tensor of bytes for each storage.
  std::vector<Tensor> read() {
    for (const StorageInfo& info : package.storages) {
      for (Word at = 0; at < info.bytes; at += kChunk) chunks_.push_back({storages_.size(), at});
      storages_.push_back(allocate_bytes(info.bytes, placed(info.device)));
      total_ += info.bytes;
    }
    if (place.gpu) place.gpu->synchronize(place.stream);  // the memory may have had other uses
    std::vector<std::future<void>> threads;
    std::vector<std::atomic<uint64_t>> sums(storages_.size());
    for (Word count = std::min(kThreads, total_ / (4 * kChunk) + 1); count > 0; --count) {
      threads.push_back(std::async(std::launch::async, [&, where = place] { work(where, sums); }));
    }
    for (auto& thread : threads) thread.wait();
    for (auto& thread : threads) thread.get();
    for (size_t index = 0; index < sums.size(); ++index) {
      if (sums[index] != package.storages.data[index].checksum)
        throw std::runtime_error("this package's weights are damaged");
    }
    return std::move(storages_);
  }

 private:
  static constexpr Word kChunk = 4 << 20, kThreads = 8;

  void work(const Place& where, std::vector<std::atomic<uint64_t>>& sums) {
    auto scope = where.gpu ? where.gpu->enter() : nullptr;
    auto buffer = where.gpu ? where.gpu->allocate_pinned(std::min(kChunk, total_)) : nullptr;
    for (size_t next; (next = next_++) < chunks_.size();) {
      auto [index, at] = chunks_[next];
      const StorageInfo& info = package.storages.data[index];
      Word bytes = std::min(kChunk, info.bytes - at);
      char *target = storages_[index].data + at, *memory = info.device >= 0 ? static_cast<char*>(buffer.get()) : target;
      for (Word done = 0, got; done < bytes; done += got) {
        got = pread(file_, memory + done, bytes - done, start_ + info.offset + at + done);
        if (got <= 0) throw std::runtime_error("this package's weights are truncated");
      }
      if (info.device >= 0) where.gpu->copy(target, memory, bytes, where.stream);
      const uint64_t* words = reinterpret_cast<const uint64_t*>(memory);
      sums[index] += std::accumulate(words, words + bytes / 8, uint64_t(0));
      if (info.device >= 0) where.gpu->synchronize(where.stream);
    }
  }

  int file_;
  Word start_, total_ = 0;
  std::vector<Tensor> storages_;
  std::vector<std::pair<size_t, Word>> chunks_;
  std::atomic<size_t> next_{0};
};

}  // namespace ix
