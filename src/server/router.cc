#include "server/router.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <utility>

#include "checkpoint/http_client.h"
#include "server/json/writer.h"

namespace waybill {
namespace {

constexpr std::chrono::seconds kRetryInterval(1);

// A server that listens on every address gives the one by which it reaches the router.
std::string ReachableUrl(HttpClient& client, const std::string& router, const std::string& url) {
  if (!url.starts_with("http://0.0.0.0:") && !url.starts_with("http://[::]:")) return url;
  const std::string address = client.Head(router + "/health").own_address;
  if (address.empty()) return "";
  const bool v6 = address.find(':') != std::string::npos;
  return "http://" + (v6 ? "[" + address + "]" : address) + url.substr(url.rfind(':'));
}

// Returns the problem, if there is one.
std::string Register(const std::string& router, const std::string& own_url,
                     const std::string& api_key) {
  HttpClient client("");
  const std::string url = ReachableUrl(client, router, own_url);
  if (url.empty()) return "no connection";
  JsonWriter worker;
  worker.BeginObject().Key("url").String(url).Key("worker_type").String("regular");
  if (!api_key.empty()) worker.Key("api_key").String(api_key);
  HttpReply reply = client.PostJson(router + "/workers", worker.EndObject().Take());
  // miles's router has only the older route, and passes others on to the workers that it has.
  if (reply.status != 0 && !reply.Succeeded()) {
    reply = client.PostJson(router + "/add_worker?url=" + PercentEncode(url), "{}");
  }
  if (!reply.Succeeded()) return reply.Problem();
  spdlog::info("registered with the router as {}", url);
  return "";
}

}  // namespace

std::jthread RegisterWithRouter(const ServerOptions& options, std::string own_url) {
  std::string router = options.router_url;
  while (router.ends_with('/')) router.pop_back();
  return std::jthread([router, own_url = std::move(own_url),
                       api_key = options.api_key](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    for (std::string logged; !stop.stop_requested();) {
      const std::string problem = Register(router, own_url, api_key);
      if (problem.empty()) return;
      if (std::exchange(logged, problem) != problem) {
        spdlog::warn("cannot register with --router-url yet ({}); trying every second", problem);
      }
      std::condition_variable_any().wait_for(lock, stop, kRetryInterval, [] { return false; });
    }
  });
}

}  // namespace waybill
