#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace waybill {

struct HttpReply {
  std::string failure;  // Why the exchange broke off; empty if it did not.
  long status = 0;      // Of the last response.
  // By lower-case name. Where redirects repeat a header, the last value stands.
  std::map<std::string, std::string> headers;
  std::string own_address;  // Of this end of the connection.

  bool Succeeded() const { return failure.empty() && status / 100 == 2; }
  std::string Header(const std::string& name) const;  // Empty if absent.
  std::string Problem() const;                        // The failure, or else the status.
};

// Blocking requests that follow redirects and give up on a stalled connection.
class HttpClient {
 public:
  // Receives the body of a successful response, piece by piece, with each piece's offset in the
  // whole resource. What it throws ends the request and is rethrown.
  using BodySink = std::function<void(uint64_t offset, std::string_view bytes)>;

  // `token`, unless empty, goes to the origin of each URL, and to no other that it redirects to.
  explicit HttpClient(const std::string& token);

  HttpReply Head(const std::string& url);
  // Asks for the bytes from `offset` on, but the server may send them all.
  HttpReply Get(const std::string& url, uint64_t offset, const BodySink& sink);
  // Drops the response's body.
  HttpReply PostJson(const std::string& url, const std::string& json);

 private:
  HttpReply Perform(const std::string& url, uint64_t offset, const BodySink& sink);

  std::unique_ptr<void, void (*)(void*)> curl_;
};

// `text` as one segment of a URL's path.
std::string PercentEncode(std::string_view text);

}  // namespace waybill
