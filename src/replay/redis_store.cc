#include "replay/redis_store.h"

#include <fmt/format.h>
#include <hiredis/hiredis.h>
#include <sys/time.h>

#include <array>
#include <cerrno>
#include <mutex>
#include <string_view>
#include <vector>

#include "base/errors.h"
#include "replay/layout.h"
#include "replay/npy.h"

namespace waybill {
namespace {

constexpr timeval kSilenceLimit = {.tv_sec = 10};

using Command = std::vector<std::string>;
using Context = std::unique_ptr<redisContext, decltype(&redisFree)>;
using Reply = std::unique_ptr<void, decltype(&freeReplyObject)>;

// An error can also be one of the replies within a transaction's.
const char* ErrorIn(const redisReply& reply) {
  if (reply.type == REDIS_REPLY_ERROR) return reply.str;
  for (const redisReply* element : std::span(reply.element, reply.elements)) {
    if (const char* error = ErrorIn(*element)) return error;
  }
  return nullptr;
}

class Connection {
 public:
  explicit Connection(RedisUrl url) : url_(std::move(url)) {}

  // Sends all the commands before it reads a reply. Throws Error unless each succeeds.
  void Run(std::span<const Command> commands) {
    const std::scoped_lock lock(mutex_);
    if (!context_) Connect();
    Exchange(commands);
  }

 private:
  void Connect() {
    redisOptions options{.options = REDIS_OPT_PREFER_IP_UNSPEC,
                         .connect_timeout = &kSilenceLimit,
                         .command_timeout = &kSilenceLimit};
    REDIS_OPTIONS_SET_TCP(&options, url_.host.c_str(), url_.port);
    context_.reset(redisConnectWithOptions(&options));
    if (!context_) throw std::bad_alloc();
    if (context_->err != 0) Fail(context_->errstr);
    std::vector<Command> greeting;
    if (!url_.user.empty()) {
      greeting.push_back({"AUTH", url_.user, url_.password});
    } else if (!url_.password.empty()) {
      greeting.push_back({"AUTH", url_.password});
    }
    if (url_.database != 0) greeting.push_back({"SELECT", std::to_string(url_.database)});
    Exchange(greeting);
  }

  void Exchange(std::span<const Command> commands) {
    for (const Command& command : commands) {
      std::vector<const char*> words;
      std::vector<size_t> sizes;
      for (const std::string& word : command) {
        words.push_back(word.data());
        sizes.push_back(word.size());
      }
      if (redisAppendCommandArgv(context_.get(), words.size(), words.data(), sizes.data()) != 0) {
        Fail(context_->errstr);
      }
    }
    for (const Command& command : commands) {
      void* received = nullptr;
      if (redisGetReply(context_.get(), &received) != REDIS_OK) {
        const bool silent = context_->err == REDIS_ERR_IO && errno == EAGAIN;
        Fail(silent ? fmt::format("silent for {} s", kSilenceLimit.tv_sec) : context_->errstr);
      }
      const Reply reply(received, freeReplyObject);
      if (const char* error = ErrorIn(*static_cast<const redisReply*>(received))) {
        // A server that does not know the command quotes its arguments.
        Fail(command.front() == "AUTH" ? "the user or the password was refused" : error);
      }
    }
  }

  // Drops the connection, on which replies may still be due.
  [[noreturn]] void Fail(std::string_view cause) {
    const std::string message = fmt::format("Redis at {}:{}: {}", url_.host, url_.port, cause);
    context_.reset();
    throw Error(message);
  }

  const RedisUrl url_;
  std::mutex mutex_;
  Context context_{nullptr, redisFree};
};

std::string HashName(std::string_view key) { return fmt::format("waybill:{}", key); }

class RedisStore final : public Store {
 public:
  RedisStore(const ReplayConfig& config, const RoutingShape& shape)
      : layout_(config, shape), ttl_seconds_(config.ttl_seconds), connection_(config.redis_url) {
    connection_.Run(std::vector<Command>{Command{"PING"}});
  }

  size_t max_batch() const override { return 64; }

  void Put(std::span<const Rollout> rollouts) override {
    std::vector<Command> commands = {Command{"MULTI"}};
    for (const Rollout& rollout : rollouts) {
      const std::string name = HashName(StoreKey(rollout.id, rollout.choice));
      commands.push_back({"UNLINK", name});  // With its expiry.
      commands.push_back({"HSET", name, "meta", layout_.Metadata(rollout), "trace"});
      commands.back().push_back(Npy(rollout.trace));
      if (ttl_seconds_ > 0) commands.push_back({"EXPIRE", name, std::to_string(ttl_seconds_)});
    }
    commands.push_back({"EXEC"});
    connection_.Run(commands);
  }

  void Erase(std::span<const std::string> keys) override {
    Command command = {"UNLINK"};
    for (const std::string& key : keys) command.push_back(HashName(key));
    connection_.Run({&command, 1});
  }

 private:
  std::string Npy(const Trace& trace) const {
    const std::array shape = {trace.rows(), trace.moe_layers(), trace.top_k()};
    std::string file = NpyHeader(shape, layout_.id_type());
    AppendIds(trace, file);
    return file;
  }

  const StoreLayout layout_;
  const int ttl_seconds_;
  Connection connection_;
};

}  // namespace

std::unique_ptr<Store> OpenRedisStore(const ReplayConfig& config, const RoutingShape& shape) {
  try {
    return std::make_unique<RedisStore>(config, shape);
  } catch (const Error& error) {
    throw ConfigError(fmt::format(
        "--routing-replay-config: {}; start the server, or correct \"redis_url\"", error.what()));
  }
}

}  // namespace waybill
