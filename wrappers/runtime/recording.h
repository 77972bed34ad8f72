// One recorded region: its graph, and what it takes to re-point it.
#pragma once

#include <utility>

#include "launch.h"

namespace ix {

class Recording {
 public:
  explicit Recording(Driver& driver) : driver_(driver) {}
  Recording(const Recording&) = delete;
  ~Recording() {
    if (executable_) driver_.cuGraphExecDestroy(executable_);
    if (graph_) driver_.cuGraphDestroy(graph_);
  }

  // False for a region that could not be recorded, which is remembered so that it is not tried again.
  bool usable() const { return executable_ != nullptr; }
  size_t size() const { return size_; }
  bool worn_out() const { return repoints_ >= vendor::kRepointsPerRecording; }

  void capture(CUstream stream, void (*body)(const void*), const void* context) {
    // Relaxed, so that what other threads do meanwhile, such as allocating, is not made an error.
    driver_.check(driver_.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "starting to record");
    try {
      body(context);
    } catch (...) {
      driver_.cuStreamEndCapture(stream, &graph_);
      throw;
    }
    driver_.check(driver_.cuStreamEndCapture(stream, &graph_), "recording");
  }

  // With no `capturing` stream the graph is built node by node, which nothing that another thread does can disturb.
  void add(CUstream capturing, Launch& launch, const Kernel& kernel, const Word* words, bool dependent) {
    CUgraphNode node;
    if (capturing) {
      launch.enqueue(driver_, capturing, dependent);
      CUstreamCaptureStatus status;
      const CUgraphNode* last = nullptr;
      size_t count = 0;
      driver_.check(driver_.capture_info(capturing, &status, nullptr, nullptr, &last, &count), "recording");
      if (count != 1) throw std::runtime_error("a launch was not recorded as one node");
      node = last[0];
    } else {
      node = launch.append(driver_, graph_, nodes_.empty() ? nullptr : nodes_.back().handle, dependent);
    }
    nodes_.push_back({node, &kernel, {words, for_each_param(kernel, words, [](char, const Word*) {})}});
  }

  void instantiate(const Region& region, char* const* data) {
    if (!graph_) return;  // every grid was empty
    std::unordered_map<Word, size_t> positions;
    for (Word slot : region.moving) {
      positions[slot] = operands_.size();
      operands_.push_back({slot, data[slot], {}});
    }
    for (Node& node : nodes_) {
      for_each_param(*node.kernel, node.words.data(), [&](char, Word* param) {
        if (auto found = positions.find(param[0]); found != positions.end()) {
          operands_[found->second].users.push_back(&node);
        } else if (param[0] >= 0) {  // baked in: a replay leaves the slots of the region's own results empty
          param[1] += reinterpret_cast<Word>(data[std::exchange(param[0], -1)]);
        }
      });
    }
    driver_.check(driver_.cuGraphGetNodes(graph_, nullptr, &size_), "recording");
    CUgraphExec executable;
    driver_.check(driver_.cuGraphInstantiateWithFlags(&executable, graph_, 0), "recording");
    executable_ = executable;
  }

  void replay(CUstream stream, char* const* data, Launch& launch) {
    for (Operand& operand : operands_) {
      if (operand.address == data[operand.slot]) continue;
      operand.address = data[operand.slot];
      for (Node* node : operand.users) {
        if (!node->stale) stale_.push_back(node);
        node->stale = true;
      }
    }
    Counters& counters = driver_.platform.counters;
    count(counters.repointed_nodes, stale_.size());
    repoints_ += stale_.size();
    for (; !stale_.empty(); stale_.pop_back()) {  // a node that fails stays stale for the next call
      Node& node = *stale_.back();
      launch.resolve(driver_, *node.kernel, node.words.data(), data);
      launch.repoint(driver_, executable_, node.handle);
      node.stale = false;
    }
    driver_.check(driver_.cuGraphLaunch(executable_, stream), "replaying");
    count(counters.replays);
    count(counters.replayed_nodes, size_);
  }

 private:
  struct Node {
    CUgraphNode handle;
    const Kernel* kernel;
    std::vector<Word> words;
    bool stale = false;
  };
  struct Operand {
    Word slot;
    char* address;
    std::vector<Node*> users;
  };

  Driver& driver_;
  CUgraph graph_ = nullptr;  // kept, since its nodes are the handles for re-pointing
  CUgraphExec executable_ = nullptr;
  size_t size_ = 0, repoints_ = 0;
  std::vector<Node> nodes_;
  std::vector<Operand> operands_;
  std::vector<Node*> stale_;
};

}  // namespace ix
