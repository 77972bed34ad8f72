// Runs a Program's GPU steps: plainly, into a recording, or by replay.
#include "lane.h"

namespace ix {
namespace {

// Never destroyed: programs may be dropped at any point of the process's exit.
struct Runtime {
  explicit Runtime(Platform& platform) : driver(platform) {}

  std::shared_ptr<Lane> lane(int device, CUstream stream) {
    std::lock_guard lock(mutex);
    std::weak_ptr<Lane>& known = lanes[{device, stream}];
    std::shared_ptr<Lane> lane = known.lock();
    if (!lane) known = lane = std::make_shared<Lane>(driver, device);
    return lane;
  }

  Driver driver;
  Modules modules;
  std::atomic<Word> programs{0};
  std::mutex mutex;
  std::map<std::pair<int, CUstream>, std::weak_ptr<Lane>> lanes;
};

class LoadedProgram final : public GpuProgram {
 public:
  LoadedProgram(Runtime& runtime, const Program& program)
      : driver(runtime.driver),
        program(program),
        id(++runtime.programs),
        context(driver.primary_context(program.device)),
        runtime_(runtime) {
    for (const KernelInfo& info : program.kernels) kernels.push_back(runtime.modules.load(driver, info));
  }

  // A busy lane keeps the recordings until it evicts them. They are never found again, as no id is reused.
  ~LoadedProgram() override {
    for (auto& [stream, lane] : lanes_) {
      if (!lane->try_lock()) continue;
      lane->drop_if([this](const Lane::Key& key) { return key[0] == id; });
      lane->unlock();
    }
  }

  void run(Call call) override;

  // Null once the program has met more streams than are worth an arena each.
  Lane* lane(CUstream stream) {
    std::lock_guard lock(mutex_);
    if (auto found = lanes_.find(stream); found != lanes_.end()) return found->second.get();
    if (lanes_.size() >= kMaxLanes) return nullptr;
    return (lanes_[stream] = runtime_.lane(program.device, stream)).get();
  }

  Driver& driver;
  const Program& program;
  const Word id;
  const CUcontext context;
  std::vector<Kernel> kernels;

 private:
  static constexpr size_t kMaxLanes = 16;
  Runtime& runtime_;
  std::mutex mutex_;
  std::map<CUstream, std::shared_ptr<Lane>> lanes_;
};

class GpuCall final : public Gpu {
 public:
  GpuCall(LoadedProgram& loaded, const Call& call)
      : loaded_(loaded),
        driver_(loaded.driver),
        platform_(driver_.platform),
        call_(call),
        scope_(driver_, loaded.context),
        stream_(static_cast<CUstream>(platform_.current_stream(loaded.program.device))) {}

  ~GpuCall() {
    if (lane_) lane_->unlock();
    count(platform_.counters.plain_launches, plain_launches_);
  }

  void launch(int index, bool follows, const Word* words) override {
    const Kernel& kernel = loaded_.kernels[index];
    Launch& launch = thread_launch();
    // A kernel may be told not to wait for the one before it. If that one has no work, it must follow the rest in full.
    bool has_work = launch.resolve(driver_, kernel, words, call_.data);
    bool dependent = std::exchange(chained_, has_work) && follows;
    if (!has_work) return;
    if (recording_) return recording_->add(capturing_, launch, kernel, words, dependent);
    ++plain_launches_;
    if (kernel.context == loaded_.context) return launch.enqueue(driver_, stream_, dependent);
    chained_ = false;
    DeviceScope scope(driver_, kernel.context);
    launch.enqueue(driver_, static_cast<CUstream>(platform_.current_stream(kernel.info->device)), false);
  }

  void scratch(int slot, Word bytes, int device) override {
    if (Lane* lane = can_replay() ? loaded_.lane(stream_) : nullptr; lane && lane->try_lock()) {
      lane_ = lane;
      call_.data[slot] = lane->arena(bytes);
    } else {
      call_.host->allocate(slot, bytes, device);
    }
  }

  void replay(const Region& region, void (*body)(const void*), const void* context) override {
    Recording* recording = nullptr;
    if (lane_) {
      Lane::Key& key = lane_->key;
      key.assign({loaded_.id, region.id, region.has_library_ops ? platform_.library_state(stream_) : 0});
      key.insert(key.end(), region.sizes.begin(), region.sizes.end());
      for (Word slot : region.pinned) key.push_back(reinterpret_cast<Word>(call_.data[slot]));
      recording = lane_->find(key);
      if (!recording && lane_->should_record(key)) recording = lane_->store(key, record(region, body, context));
    }
    if (recording && recording->usable()) return recording->replay(stream_, call_.data, thread_launch());
    body(context);
  }

 private:
  static Launch& thread_launch() {
    static thread_local Launch launch;
    return launch;
  }

  // Inside the caller's own capture, launches must be plain and memory must come from the caller's pool.
  bool can_replay() {
    if (stream_ == CU_STREAM_PER_THREAD || !platform_.may_skip_ops()) return false;
    CUstreamCaptureStatus status;
    return driver_.cuStreamIsCapturing(stream_, &status) == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_NONE;
  }

  // Nothing has run when this fails. If the fault was the region's own, the plain run that follows raises it.
  std::unique_ptr<Recording> record(const Region& region, void (*body)(const void*), const void* context) {
    auto recording = std::make_unique<Recording>(driver_);
    recording_ = recording.get();
    try {
      bool appends = !region.has_library_ops &&
                     std::all_of(loaded_.program.kernels.begin(), loaded_.program.kernels.end(), vendor::can_append);
      capturing_ = appends ? nullptr : lane_->capture_stream();
      if (capturing_) {
        auto capture = [&] { recording->capture(capturing_, body, context); };
        platform_.record(
            loaded_.program.device, capturing_, region.has_library_ops ? lane_->pool() : nullptr,
            [](const void* each) { (*static_cast<const decltype(capture)*>(each))(); }, &capture);
      } else {
        body(context);
      }
      recording->instantiate(region, call_.data);
      count(platform_.counters.recordings);
    } catch (const std::exception&) {
      recording = std::make_unique<Recording>(driver_);
      count(platform_.counters.failed_recordings);
    }
    recording_ = nullptr;
    return recording;
  }

  LoadedProgram& loaded_;
  Driver& driver_;
  Platform& platform_;
  const Call& call_;
  DeviceScope scope_;
  CUstream stream_;
  Lane* lane_ = nullptr;
  Recording* recording_ = nullptr;
  CUstream capturing_ = nullptr;
  Word plain_launches_ = 0;
  bool chained_ = false;  // the last work on the stream is a kernel of this call
};

void LoadedProgram::run(Call call) {
  GpuCall gpu(*this, call);
  call.gpu = &gpu;
  program.run(call);
}

}  // namespace

IX_EXPORT GpuProgram* ix_load(Platform& platform, const Program& program) {
  // Looking up the driver may wait for the host's own lock, so it is done before any lock of ours is taken.
  static std::atomic<Runtime*> shared{nullptr};
  if (!shared) {
    auto fresh = std::make_unique<Runtime>(platform);
    if (Runtime* none = nullptr; shared.compare_exchange_strong(none, fresh.get())) fresh.release();
  }
  return new LoadedProgram(*shared, program);
}

}  // namespace ix
