#include "server/http/http_server.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <list>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "server/http/connection.h"

namespace waybill {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

// The kernel cuts it to net.core.somaxconn. The library's default is 128 with older C headers, and
// a client that finds no room tries again only after a second.
constexpr int kBacklog = 65535;
constexpr std::chrono::milliseconds kRetryInterval(1);
// When descriptors have run out, a connection that has been idle for this long makes way. It is
// also the longest that silent clients can hold up a health check.
constexpr std::chrono::milliseconds kIdleWhenFull(500);

// How many connections may be open, with descriptors to spare for checkpoints and traces.
Connections::Room RaiseFileLimit() {
  constexpr rlim_t kMaxSpare = 512;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  const size_t spare = std::min(limit.rlim_cur / 2, kMaxSpare);
  return {.capacity = limit.rlim_cur - spare, .surplus = spare / 4};
}

// Prefers IPv4, which is what most clients mean by "localhost".
tcp::endpoint Resolve(asio::io_context& context, const std::string& host, int port) {
  error_code error;
  const auto found = tcp::resolver(context).resolve(host, std::to_string(port), error);
  if (error) {
    throw ConfigError(fmt::format("--host is {:?}, which names no address ({}); try 127.0.0.1",
                                  host, error.message()));
  }
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return entry;
  }
  return *found.begin();
}

std::string FormatUrl(const tcp::endpoint& endpoint) {
  const std::string address = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address,
                     endpoint.port());
}

struct Listener {
  tcp::acceptor acceptor;
  asio::steady_timer pause;
  HttpService service;
};

}  // namespace

class HttpServer::Impl {
 public:
  explicit Impl(uint64_t max_body_bytes) : connections_(RaiseFileLimit(), max_body_bytes) {}
  ~Impl() { Stop({}); }

  std::string Listen(const std::string& host, int port, std::string_view port_flag,
                     HttpService service) {
    if (port < 0 || port > 65535) {
      throw ConfigError(fmt::format("{} is {}, but must be from 0 to 65535", port_flag, port));
    }
    const tcp::endpoint endpoint = Resolve(context_, host, port);
    try {
      Listener& listener = listeners_.emplace_back(
          tcp::acceptor(context_, endpoint), asio::steady_timer(context_), std::move(service));
      listener.acceptor.listen(kBacklog);
      std::string url = FormatUrl(listener.acceptor.local_endpoint());
      asio::post(context_, [this, &listener] { Accept(listener); });
      return url;
    } catch (const boost::system::system_error& error) {
      throw ConfigError(
          fmt::format("cannot listen on port {} of {}: {}; choose another {} or --host", port, host,
                      error.code().message(), port_flag));
    }
  }

  void OnStopSignal(std::function<void()> callback) {
    for (int signal : {SIGINT, SIGTERM}) signals_.add(signal, asio::signal_set::flags::restart);
    signals_.async_wait([this, callback = std::move(callback)](error_code error, int /*signal*/) {
      if (error) return;
      signals_.clear();
      callback();
    });
  }

  void Stop(std::chrono::milliseconds grace) {
    if (!thread_.joinable()) return;
    asio::post(context_, [this, deadline = Clock::now() + grace] {
      for (Listener& listener : listeners_) listener.acceptor.close();
      StopWhenDone(deadline);
    });
    thread_.join();
  }

 private:
  void Accept(Listener& listener) {
    if (!listener.acceptor.is_open()) return;
    if (connections_.overfull()) return AcceptLater(listener);
    listener.acceptor.async_accept([this, &listener](error_code error, tcp::socket socket) {
      if (error) return AcceptLater(listener);
      connections_.Serve(std::move(socket), listener.service);
      Accept(listener);
    });
  }

  // Once a client is waiting, makes room for it.
  void AcceptLater(Listener& listener) {
    listener.acceptor.async_wait(tcp::acceptor::wait_read, [this, &listener](error_code error) {
      if (!error) connections_.EvictIdle(kIdleWhenFull);
      listener.pause.expires_after(kRetryInterval);
      listener.pause.async_wait([this, &listener](error_code) { Accept(listener); });
    });
  }

  void StopWhenDone(Clock::time_point deadline) {
    connections_.CloseIdle();
    if (connections_.empty() || Clock::now() >= deadline) return context_.stop();
    stop_timer_.expires_after(kRetryInterval);
    stop_timer_.async_wait([this, deadline](error_code) { StopWhenDone(deadline); });
  }

  Connections connections_;  // Outlives the context, whose pending handlers own the connections.
  asio::io_context context_{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_.get_executor()};
  std::list<Listener> listeners_;
  asio::signal_set signals_{context_};
  asio::steady_timer stop_timer_{context_};
  std::thread thread_{[this] { context_.run(); }};
};

HttpServer::HttpServer(uint64_t max_body_bytes) : impl_(std::make_unique<Impl>(max_body_bytes)) {}

HttpServer::~HttpServer() = default;

std::string HttpServer::Listen(const std::string& host, int port, std::string_view port_flag,
                               HttpService service) {
  return impl_->Listen(host, port, port_flag, std::move(service));
}

void HttpServer::OnStopSignal(std::function<void()> callback) {
  impl_->OnStopSignal(std::move(callback));
}

void HttpServer::Stop(std::chrono::milliseconds grace) { impl_->Stop(grace); }

}  // namespace waybill
