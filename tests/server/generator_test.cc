#include "server/generation/generator.h"

#include <gtest/gtest.h>

#include <future>
#include <latch>
#include <thread>

#include "server/openai/requests.h"

namespace waybill {
namespace {

class StalledStore : public Store {
 public:
  void Put(std::span<const Rollout> rollouts) override {
    if (rollouts.front().id == "first") entered.count_down();
    released.wait();
  }
  void Erase(std::span<const std::string> /*keys*/) override {}

  std::latch entered{1};
  std::latch released{1};
};

class Client : public Responder {
 public:
  void Send(HttpResponse response) override { promise_.set_value(response.status); }
  void SendEvents(std::string /*events*/, std::function<void()> /*written*/) override { FAIL(); }
  void EndEvents(std::string /*events*/) override { FAIL(); }
  void OnHangUp(std::function<void()> /*callback*/) override {}

  bool answered() const { return status_.wait_for(std::chrono::seconds(0)) == kReady; }
  int AwaitStatus() { return status_.get(); }

 private:
  static constexpr auto kReady = std::future_status::ready;

  std::promise<int> promise_;
  std::future<int> status_ = promise_.get_future();
};

TEST(GeneratorTest, AStalledStoreHoldsBackRepliesAndAdmission) {
  const auto engine = MakeEngine(
      {.model = "models/sums", .device = DeviceChoice::kCpu, .threads = 1, .record_routes = true});
  const EngineInfo& info = engine->info();
  const ServedModel model({}, info, std::nullopt);
  Metrics metrics("sums");
  UnknownFields unknown;
  auto owned_store = std::make_unique<StalledStore>();
  StalledStore& store = *owned_store;
  const RoutingShape& shape = model.routing_shape();
  Generator generator(*engine, model, metrics,
                      std::make_unique<TraceWriter>(std::move(owned_store),
                                                    ReplayConfig{.max_queued_bytes = 1}, shape));
  const auto start = [&](std::string_view body) {
    auto client = std::make_shared<Client>();
    generator.Start(ReadCompletionRequest(body, model, unknown), client, Generation::Clock::now());
    return client;
  };

  const auto first = start(R"({"user": "first", "prompt": [5, 6], "max_tokens": 2})");
  store.entered.wait();
  const auto second = start(R"({"prompt": [5, 6, 7, 8], "max_tokens": 2})");
  while (engine->Stats().waiting == 0) std::this_thread::yield();
  EXPECT_FALSE(first->answered());
  EXPECT_EQ(engine->Stats().prompt_tokens, 2);

  store.released.count_down();
  EXPECT_EQ(first->AwaitStatus(), 200);
  EXPECT_EQ(second->AwaitStatus(), 200);
  generator.Drain();
  EXPECT_EQ(generator.trace_counters().stored, 2);
}

}  // namespace
}  // namespace waybill
