// HTTP as the routes see it, free of the library that speaks it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace waybill {

constexpr std::string_view kJsonContentType = "application/json";
// The message of a 429.
constexpr std::string_view kNoConnectionLeft =
    "every connection is taken; try again later, or raise the server's ulimit -n";

struct HttpRequest {
  std::string method;
  std::string path;                            // Without the query.
  std::map<std::string, std::string> headers;  // Names are in lower case.
  std::string body;
  std::string query;     // As it was sent, without the "?".
  std::string peer;      // The client's address.
  bool surplus = false;  // It is beyond the limit on open requests, and may not stay for long.
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string_view content_type = kJsonContentType;  // Must outlive the response.
};

// The way back to one request's client. The answer is either one Send(), or any number of
// SendEvents() and then EndEvents(). Thread-safe; no call blocks, and once the client has gone,
// none has any effect. Callbacks run on the I/O thread and must be brief.
class Responder {
 public:
  virtual ~Responder() = default;

  virtual void Send(HttpResponse response) = 0;

  // Continues a stream of server-sent events. `written` runs once the socket has taken them, so a
  // caller that waits for it buffers nothing for a slow client. Requires that they are not empty.
  virtual void SendEvents(std::string events, std::function<void()> written) = 0;
  virtual void EndEvents(std::string events) = 0;

  // Runs `callback` if the client goes, or has already gone, before the answer is complete.
  virtual void OnHangUp(std::function<void()> callback) = 0;
};

// What a listener serves. The functions run on the I/O thread and must be brief.
struct HttpService {
  std::function<void(HttpRequest, std::shared_ptr<Responder>)> handle;
  // The reply to a message that cannot be read, or that has not come.
  std::function<HttpResponse(int status, const std::string& message)> refuse;
};

}  // namespace waybill
