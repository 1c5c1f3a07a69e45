#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace waybill {

// Many POSTs to one URL at once, on one thread, each answered by server-sent events.
class Streams {
 public:
  // Receives the data of each of a stream's events.
  using Listener = std::function<void(std::string_view)>;

  Streams(std::string url, const std::string& api_key);
  ~Streams();

  void Post(const std::string& json, Listener listener);
  int open() const { return static_cast<int>(transfers_.size()); }

  // Waits for news, and hands it on. Throws Error if a request has failed, and what listeners
  // throw.
  void Advance();

 private:
  struct Transfer;

  void Close(void* handle, int code);

  std::string url_;
  std::shared_ptr<void> headers_;
  std::shared_ptr<void> multi_;
  std::map<void*, std::unique_ptr<Transfer>> transfers_;  // By their handles.
};

}  // namespace waybill
