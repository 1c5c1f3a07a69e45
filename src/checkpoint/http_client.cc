#include "checkpoint/http_client.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cctype>
#include <cstdlib>
#include <exception>
#include <new>

namespace waybill {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 60;
constexpr long kMaxRedirects = 10;

// The path built into libcurl is that of the environment it was built in, which a bundle has left.
const char* CaBundle() {
  for (const char* name : {"CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (const char* path = std::getenv(name); path != nullptr && *path != '\0') return path;
  }
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return nullptr;
}

struct Transfer {
  CURL* curl;
  const HttpClient::BodySink* sink;
  uint64_t requested_offset;
  uint64_t received = 0;
  std::exception_ptr thrown;
};

size_t OnBody(char* bytes, size_t /*one*/, size_t count, void* state) {
  Transfer& transfer = *static_cast<Transfer*>(state);
  long status = 0;
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &status);
  if (status / 100 != 2) return count;
  const uint64_t start = status == 206 ? transfer.requested_offset : 0;
  try {
    (*transfer.sink)(start + transfer.received, {bytes, count});
  } catch (...) {
    transfer.thrown = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
  transfer.received += count;
  return count;
}

std::map<std::string, std::string> ReceivedHeaders(CURL* curl) {
  long redirects = 0;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_COUNT, &redirects);
  std::map<std::string, std::string> headers;
  for (int response = 0; response <= redirects; ++response) {
    curl_header* header = nullptr;
    while ((header = curl_easy_nextheader(curl, CURLH_HEADER, response, header)) != nullptr) {
      std::string name = header->name;
      for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
      headers[name] = header->value;
    }
  }
  return headers;
}

}  // namespace

std::string HttpReply::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string() : found->second;
}

std::string HttpReply::Problem() const {
  return failure.empty() ? fmt::format("HTTP status {}", status) : failure;
}

HttpClient::HttpClient(const std::string& token) : curl_(curl_easy_init(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  if (curl == nullptr) throw std::bad_alloc();
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "waybill");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 20);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  if (const char* bundle = CaBundle()) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  if (!token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
}

HttpReply HttpClient::Head(const std::string& url) {
  curl_easy_setopt(curl_.get(), CURLOPT_NOBODY, 1L);
  return Perform(url, 0, [](uint64_t, std::string_view) {});
}

HttpReply HttpClient::Get(const std::string& url, uint64_t offset, const BodySink& sink) {
  curl_easy_setopt(curl_.get(), CURLOPT_HTTPGET, 1L);
  return Perform(url, offset, sink);
}

HttpReply HttpClient::PostJson(const std::string& url, const std::string& json) {
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  curl_easy_setopt(curl_.get(), CURLOPT_HTTPGET, 1L);  // Undoes a Head().
  curl_easy_setopt(curl_.get(), CURLOPT_COPYPOSTFIELDS, json.c_str());
  curl_easy_setopt(curl_.get(), CURLOPT_HTTPHEADER, headers.get());
  HttpReply reply = Perform(url, 0, [](uint64_t, std::string_view) {});
  curl_easy_setopt(curl_.get(), CURLOPT_HTTPHEADER, nullptr);
  return reply;
}

HttpReply HttpClient::Perform(const std::string& url, uint64_t offset, const BodySink& sink) {
  CURL* curl = curl_.get();
  Transfer transfer = {.curl = curl, .sink = &sink, .requested_offset = offset};
  const std::string range = fmt::format("{}-", offset);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR,
                   url.starts_with("https:") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_RANGE, offset > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  const CURLcode code = curl_easy_perform(curl);
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);

  HttpReply reply = {.failure = code == CURLE_OK ? "" : curl_easy_strerror(code),
                     .headers = ReceivedHeaders(curl)};
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  char* address = nullptr;
  curl_easy_getinfo(curl, CURLINFO_LOCAL_IP, &address);
  if (address != nullptr) reply.own_address = address;
  return reply;
}

std::string PercentEncode(std::string_view text) {
  const std::unique_ptr<char, decltype(&curl_free)> encoded(
      curl_easy_escape(nullptr, std::string(text).c_str(), 0), curl_free);
  if (!encoded) throw std::bad_alloc();
  return encoded.get();
}

}  // namespace waybill
