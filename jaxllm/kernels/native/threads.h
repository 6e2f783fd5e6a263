// Threads that wait by spinning. A decode step makes a call every few microseconds, sooner than a sleeper wakes.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

class Threads {
 public:
  explicit Threads(int count) : shares_(count) {
    for (int id = 1; id < count; ++id) std::thread([this, id] { serve(id); }).detach();
  }

  int64_t size() const { return shares_.size(); }

  // Calls `task` with each number below `count`. The caller works too, and never waits for a thread to start.
  void run(int64_t count, const std::function<void(int64_t)>& task) {
    std::unique_lock<std::mutex> alone(caller_, std::try_to_lock);
    if (!alone || count == 1) {
      for (int64_t at = 0; at < count; ++at) task(at);
      return;
    }
    for (size_t id = 0; id < shares_.size(); ++id) {
      shares_[id].next.store(count * id / shares_.size(), std::memory_order_relaxed);
      shares_[id].end = count * (id + 1) / shares_.size();
    }
    task_ = &task;
    ++round_;
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0, task);
    task_ = nullptr;
    for (int spins = 0; working_; ++spins) pause(spins);
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // Its own share first, which is contiguous in memory, and then whatever the others have left.
  void work(int id, const std::function<void(int64_t)>& task) {
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(id + turn) % shares_.size()];
      for (int64_t at; share.next < share.end && (at = share.next++) < share.end;) task(at);
    }
  }

  void serve(int id) {
    for (uint64_t seen = 0;;) {
      auto give_up = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
      for (int spins = 0; round_ == seen && std::chrono::steady_clock::now() < give_up; ++spins) pause(spins);
      if (round_ == seen) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [&] { return round_ != seen; });
        --sleepers_;
      }
      seen = round_;
      ++working_;
      if (const auto* task = task_.load()) work(id, *task);
      --working_;
    }
  }

  // After a moment the core is offered to others, such as XLA's own threads.
  static void pause(int spins) {
    if (spins > 200) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  std::vector<Share> shares_;
  std::atomic<const std::function<void(int64_t)>*> task_{nullptr};
  std::atomic<uint64_t> round_{0};
  std::atomic<int> working_{0}, sleepers_{0};
  std::mutex caller_, sleep_;
  std::condition_variable wake_;
};
