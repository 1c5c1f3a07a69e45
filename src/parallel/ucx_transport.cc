#include "parallel/ucx_transport.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <map>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "parallel/ucx_library.h"

namespace waybill {
namespace {

using Clock = std::chrono::steady_clock;

// A wait yields its core for this long, and then sleeps until UCX has news. The sleep is bounded so
// that Stop() is seen.
constexpr auto kYieldTime = std::chrono::microseconds(200);
constexpr int kSleepMilliseconds = 10;
// How long a peer that does not answer can delay the end.
constexpr auto kCloseTime = std::chrono::milliseconds(500);

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

class Ucx final : public UcxTransport {
 public:
  explicit Ucx(bool loopback_only)
      : context_(MakeContext(loopback_only), ucx_.cleanup),
        worker_(MakeWorker(), ucx_.worker_destroy) {
    Require(ucx_.worker_get_efd(worker_.get(), &events_));
  }

  ~Ucx() override { Close(/*flush=*/true); }

  std::string address() const override {
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    Require(ucx_.worker_query(worker_.get(), &attributes));
    std::string bytes(reinterpret_cast<char*>(attributes.address), attributes.address_length);
    ucx_.worker_release_address(worker_.get(), attributes.address);
    return bytes;
  }

  void Connect(int rank, std::span<const std::string> addresses) override {
    rank_ = rank;
    peers_.resize(addresses.size());
    pending_.reserve(3 * addresses.size());
    std::map<std::string, std::vector<int>> ranks_by_route;
    for (int peer = 0; peer < std::ssize(addresses); ++peer) {
      if (peer == rank) continue;
      Open(peer, addresses[peer]);
      ranks_by_route[DescribeRoute(peers_[peer].endpoint)].push_back(peer);
    }
    for (const auto& [route, ranks] : ranks_by_route) {
      spdlog::info("reaching ranks {} by UCX over {}", ranks, route);
    }
  }

  // Messages with one tag arrive in order, so the sender's rank is tag enough.
  void Hop(std::span<const Transfer> transfers) override {
    try {
      if (stopped_) throw Error("the exchange was stopped");
      const ucp_request_param_t plain = {};
      for (const auto& [peer, send, receive] : transfers) {
        Track(peer, ucx_.tag_recv_nbx(worker_.get(), receive.data(), receive.size(), peer,
                                      ~ucp_tag_t{0}, &plain));
        Track(peer,
              ucx_.tag_send_nbx(peers_[peer].endpoint, send.data(), send.size(), rank_, &plain));
      }
      for (const auto start = Clock::now(); !Reap(); Wait(start)) {
        if (stopped_) throw Error("the exchange was stopped");
      }
    } catch (const Error&) {
      Stop();
      Close(/*flush=*/false);
      throw;
    }
  }

  void Stop() override { stopped_ = true; }

 private:
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
  };

  struct Request {
    int peer;
    void* handle;
  };

  void Require(ucs_status_t status) const {
    if (status == UCS_OK) return;
    throw ConfigError(fmt::format(
        "UCX could not start ({}); check the UCX_ environment variables, such as UCX_NET_DEVICES",
        ucx_.status_string(status)));
  }

  [[noreturn]] void ThrowLost(int peer, ucs_status_t status) const {
    throw Error(fmt::format("rank {} was lost (UCX: {})", peer, ucx_.status_string(status)));
  }

  ucp_context_h MakeContext(bool loopback_only) const {
    ucp_config_t* read = nullptr;
    Require(ucx_.config_read(nullptr, nullptr, &read));
    const Owned<ucp_config_t*> config(read, ucx_.config_release);
    const auto prefer = [&](const std::string& name, const char* value) {
      if (std::getenv(("UCX_" + name).c_str()) != nullptr) return;
      Require(ucx_.config_modify(config.get(), name.c_str(), value));
    };
    prefer("MM_ERROR_HANDLING", "y");       // Or TCP silently takes shared memory's place.
    prefer("KEEPALIVE_INTERVAL", "200ms");  // Or a death over shared memory shows after 20 s.
    if (loopback_only) prefer("NET_DEVICES", "lo");
    const ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                     .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ucp_context_h context = nullptr;
    Require(ucx_.init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config.get(), &context));
    return context;
  }

  ucp_worker_h MakeWorker() const {
    const ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                            .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h worker = nullptr;
    Require(ucx_.worker_create(context_.get(), &parameters, &worker));
    return worker;
  }

  void Open(int peer, const std::string& address) {
    const ucp_ep_params_t parameters = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(address.data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {[](void* failed, ucp_ep_h /*endpoint*/, ucs_status_t status) {
                          static_cast<Peer*>(failed)->status = status;
                        },
                        &peers_[peer]}};
    const ucs_status_t status = ucx_.ep_create(worker_.get(), &parameters, &peers_[peer].endpoint);
    if (status == UCS_OK) return;
    throw Error(fmt::format("UCX cannot reach rank {} ({}); check UCX_NET_DEVICES and UCX_TLS",
                            peer, ucx_.status_string(status)));
  }

  // Such as "posix/memory, cma/memory".
  std::string DescribeRoute(ucp_ep_h endpoint) const {
    std::array<ucp_transport_entry_t, 16> entries = {};
    ucp_ep_attr_t attributes = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                                .transports = {entries.data(), entries.size(), sizeof entries[0]}};
    if (ucx_.ep_query(endpoint, &attributes) != UCS_OK) return "an unknown transport";
    std::set<std::string> names;
    for (const auto& entry : std::span(entries).first(attributes.transports.num_entries)) {
      names.insert(fmt::format("{}/{}", entry.transport_name, entry.device_name));
    }
    return fmt::to_string(fmt::join(names, ", "));
  }

  void Track(int peer, ucs_status_ptr_t result) {
    if (UCS_PTR_IS_ERR(result)) ThrowLost(peer, UCS_PTR_STATUS(result));
    if (result != nullptr) pending_.push_back({peer, result});
  }

  void Progress() {
    while (ucx_.worker_progress(worker_.get()) != 0) {
    }
  }

  // Frees the requests that are done, and tells whether all are. A peer that has left matters only
  // if one of them still needs it.
  bool Reap() {
    Progress();
    for (; !pending_.empty(); pending_.pop_back()) {
      const auto [peer, handle] = pending_.back();
      const ucs_status_t status = ucx_.request_check_status(handle);
      if (status == UCS_INPROGRESS) break;
      if (status != UCS_OK) ThrowLost(peer, status);
      ucx_.request_free(handle);
    }
    for (const auto [peer, handle] : pending_) {
      if (peers_[peer].status != UCS_OK && ucx_.request_check_status(handle) != UCS_OK) {
        ThrowLost(peer, peers_[peer].status);
      }
    }
    return pending_.empty();
  }

  // Never spins: ranks may outnumber cores, and the awaited one may need this core.
  void Wait(Clock::time_point start) {
    if (Clock::now() - start > kYieldTime && ucx_.worker_arm(worker_.get()) == UCS_OK) {
      pollfd news = {.fd = events_, .events = POLLIN};
      poll(&news, 1, kSleepMilliseconds);
    } else {
      std::this_thread::yield();
    }
  }

  // With `flush`, what the last hop left in UCX's buffers still reaches the peers. No hop's memory
  // is touched afterwards, since the worker makes no more progress.
  void Close(bool flush) {
    for (const Request& request : pending_) ucx_.request_cancel(worker_.get(), request.handle);
    const ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = flush ? 0U : uint32_t{UCP_EP_CLOSE_FLAG_FORCE}};
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      ucp_ep_h endpoint = std::exchange(peers_[peer].endpoint, nullptr);
      if (endpoint == nullptr) continue;
      void* closing = ucx_.ep_close_nbx(endpoint, &how);
      if (UCS_PTR_IS_PTR(closing)) pending_.push_back({peer, closing});
    }
    const auto running = [&](const Request& request) {
      return ucx_.request_check_status(request.handle) == UCS_INPROGRESS;
    };
    const auto start = Clock::now();
    while (std::ranges::any_of(pending_, running) && Clock::now() - start < kCloseTime) {
      Wait(start);
      Progress();
    }
    for (const Request& request : pending_) ucx_.request_free(request.handle);
    pending_.clear();
  }

  const UcxLibrary& ucx_ = LoadUcx();
  std::vector<Peer> peers_;  // By rank. The worker's callbacks point into it.
  Owned<ucp_context_h> context_;
  Owned<ucp_worker_h> worker_;
  int events_ = -1;  // The worker's own descriptor.
  int rank_ = 0;
  std::vector<Request> pending_;
  std::atomic<bool> stopped_ = false;
};

}  // namespace

std::unique_ptr<UcxTransport> MakeUcxTransport(bool loopback_only) {
  return std::make_unique<Ucx>(loopback_only);
}

}  // namespace waybill
