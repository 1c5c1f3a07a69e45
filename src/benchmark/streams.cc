#include "benchmark/streams.h"

#include <curl/curl.h>
#include <fmt/format.h>

#include <new>
#include <utility>

#include "base/errors.h"

namespace waybill {
namespace {

constexpr std::string_view kData = "data: ";
constexpr std::string_view kEndOfEvent = "\n\n";

size_t Append(char* bytes, size_t /*one*/, size_t count, void* text) {
  static_cast<std::string*>(text)->append(bytes, count);
  return count;
}

curl_slist* MakeHeaders(const std::string& api_key) {
  curl_slist* headers = curl_slist_append(nullptr, "Content-Type: application/json");
  if (api_key.empty()) return headers;
  if (api_key.find_first_of("\r\n") != std::string::npos) {
    curl_slist_free_all(headers);
    throw ConfigError("--api-key holds a line break; give the key alone");
  }
  return curl_slist_append(headers, ("Authorization: Bearer " + api_key).c_str());
}

}  // namespace

struct Streams::Transfer {
  // What is not an event stays, to be quoted in an error.
  void TakeEvents() {
    std::string_view rest = received;
    for (size_t end = 0; rest.starts_with(kData) && (end = rest.find(kEndOfEvent)) != rest.npos;) {
      listener(rest.substr(kData.size(), end - kData.size()));
      rest.remove_prefix(end + kEndOfEvent.size());
    }
    received.erase(0, received.size() - rest.size());
  }

  Listener listener;
  std::string received;
  std::unique_ptr<CURL, void (*)(CURL*)> handle{curl_easy_init(), curl_easy_cleanup};
};

Streams::Streams(std::string url, const std::string& api_key)
    : url_(std::move(url)),
      headers_(MakeHeaders(api_key), curl_slist_free_all),
      multi_(curl_multi_init(), curl_multi_cleanup) {
  if (!headers_ || !multi_) throw std::bad_alloc();
}

Streams::~Streams() {
  for (const auto& [handle, transfer] : transfers_) curl_multi_remove_handle(multi_.get(), handle);
}

void Streams::Post(const std::string& json, Listener listener) {
  auto transfer = std::make_unique<Transfer>(std::move(listener));
  CURL* handle = transfer->handle.get();
  if (handle == nullptr) throw std::bad_alloc();
  curl_easy_setopt(handle, CURLOPT_URL, url_.c_str());
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http");
  curl_easy_setopt(handle, CURLOPT_PROXY, "");  // It would be measured too.
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, 30L);
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers_.get());
  curl_easy_setopt(handle, CURLOPT_COPYPOSTFIELDS, json.c_str());
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, Append);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer->received);
  transfers_[handle] = std::move(transfer);
  if (curl_multi_add_handle(multi_.get(), handle) != CURLM_OK) throw std::bad_alloc();
}

void Streams::Advance() {
  int count = 0;
  CURLMcode code = curl_multi_poll(multi_.get(), nullptr, 0, /*timeout_ms=*/1000, nullptr);
  if (code == CURLM_OK) code = curl_multi_perform(multi_.get(), &count);
  if (code != CURLM_OK) throw Error(fmt::format("libcurl failed: {}", curl_multi_strerror(code)));
  for (const auto& [handle, transfer] : transfers_) transfer->TakeEvents();
  while (const CURLMsg* ended = curl_multi_info_read(multi_.get(), &count)) {
    Close(ended->easy_handle, ended->data.result);
  }
}

void Streams::Close(void* handle, int code) {
  if (code != CURLE_OK) {
    throw Error(fmt::format("POST {} failed: {}; give the http:// address of a running server",
                            url_, curl_easy_strerror(static_cast<CURLcode>(code))));
  }
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  const std::string& rest = transfers_.at(handle)->received;
  if (status != 200 || !rest.empty()) {
    throw Error(fmt::format("POST {} got status {}, and no stream: {:.500}", url_, status, rest));
  }
  curl_multi_remove_handle(multi_.get(), handle);
  transfers_.erase(handle);
}

}  // namespace waybill
