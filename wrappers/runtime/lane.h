// What all programs that replay on one stream share: an arena, a pool and the recordings that point into them.
//
// A stream runs its work in order, so calls on it can reuse the same memory, provided that they do not interleave
// their launches. A call therefore holds the lane from its first step to its last. Nothing else guards the members.
#pragma once

#include <algorithm>
#include <chrono>
#include <string_view>
#include <thread>
#include <unordered_set>

#include "recording.h"

namespace ix {

class Lane {
 public:
  // The owning program, the region, then whatever the recording bakes in.
  using Key = std::vector<Word>;

  Lane(Driver& driver, int device) : driver_(driver), device_(device) {}
  Lane(const Lane&) = delete;
  ~Lane() { reset(); }

  // Waits about as long as a replay takes to enqueue. A caller that still finds the lane busy launches plainly.
  bool try_lock() {
    if (!busy_.exchange(true, std::memory_order_acquire)) return true;
    auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
      if (!busy_.exchange(true, std::memory_order_acquire)) return true;
    }
    return false;
  }
  void unlock() { busy_.store(false, std::memory_order_release); }

  char* arena(Word bytes) {
    if (bytes > arena_bytes_) {
      bytes = std::max(bytes, std::min(arena_bytes_ + arena_bytes_ / 2, kMaxArenaBytes));
      drop_if([](const Key&) { return true; });
      arena_.reset();
      arena_bytes_ = 0;
      arena_ = driver_.platform.allocate(device_, bytes);
      arena_bytes_ = bytes;
    }
    return static_cast<char*>(arena_.get());
  }

  Recording* find(const Key& key) {
    auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    if (found->second.recording->worn_out()) {
      drop(found);
      return nullptr;
    }
    found->second.last_used = ++clock_;
    return found->second.recording.get();
  }

  // True the second time that a thread asks: the first, plain run has made the libraries' per-thread plans.
  // Once the lane is full, recordings are rationed, so that a cycle too long to fit costs little more than launches.
  bool should_record(const Key& key) {
    ++misses_;
    if (seen_.size() >= 4 * kMaxRecordings) seen_.clear();
    size_t sighting = Hash()(key) ^ std::hash<std::thread::id>()(std::this_thread::get_id());
    if (seen_.insert(sighting).second || misses_ < misses_to_wait_) return false;
    seen_.erase(sighting);
    return true;
  }

  CUstream capture_stream() {
    if (!stream_) stream_ = driver_.take_stream(device_);
    return stream_;
  }

  Pool* pool() {
    if (!pool_) pool_ = driver_.platform.new_pool(device_);
    return pool_.get();
  }

  // Returns what is now stored under the key, which is unusable if it took the pool past its bound.
  Recording* store(const Key& key, std::unique_ptr<Recording> recording) {
    bool evicted = pool_ && pool_->reserved_bytes() > kMaxPoolBytes;
    if (evicted) {
      recording = std::make_unique<Recording>(driver_);
      reset();
    }
    while (!entries_.empty() && (entries_.size() >= kMaxRecordings || nodes_ + recording->size() > kMaxNodes)) {
      auto older = [](const auto& a, const auto& b) { return a.second.last_used < b.second.last_used; };
      drop(std::min_element(entries_.begin(), entries_.end(), older));
      evicted = true;
    }
    misses_to_wait_ = evicted ? misses_ + kMissesPerEviction : 0;
    nodes_ += recording->size();
    return (entries_[key] = {std::move(recording), ++clock_}).recording.get();
  }

  template <class Predicate>
  void drop_if(Predicate unwanted) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = unwanted(entry->first) ? drop(entry) : std::next(entry);
    }
  }

  Key key;  // the key being looked up, kept for its capacity

 private:
  static constexpr Word kMaxArenaBytes = 64 << 20;  // REPLAY_ARENA_LIMIT in codegen/planner.py
  static constexpr Word kMaxPoolBytes = 128 << 20;
  static constexpr size_t kMaxRecordings = 256, kMaxNodes = 16384;
  static constexpr Word kMissesPerEviction = 64;

  struct Hash {
    size_t operator()(const Key& key) const {
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), key.size() * sizeof(Word)});
    }
  };
  struct Entry {
    std::unique_ptr<Recording> recording;
    Word last_used;
  };
  using Entries = std::unordered_map<Key, Entry, Hash>;

  Entries::iterator drop(Entries::iterator entry) {
    nodes_ -= entry->second.recording->size();
    return entries_.erase(entry);
  }

  // Gives up the pool, with everything that may point into it.
  void reset() {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->second.recording->usable() ? drop(entry) : std::next(entry);
    }
    pool_.reset();
    if (stream_) driver_.return_stream(device_, stream_);
    stream_ = nullptr;
  }

  Driver& driver_;
  int device_;
  std::atomic<bool> busy_{false};
  std::shared_ptr<void> arena_;
  Word arena_bytes_ = 0;
  std::unique_ptr<Pool> pool_;
  CUstream stream_ = nullptr;
  Entries entries_;
  size_t nodes_ = 0;
  std::unordered_set<size_t> seen_;
  Word clock_ = 0, misses_ = 0, misses_to_wait_ = 0;
};

}  // namespace ix
