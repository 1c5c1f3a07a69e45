#include "server/http/connection.h"

#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>
#include <cerrno>
#include <deque>
#include <optional>
#include <utility>

namespace waybill {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::awaitable;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Parser = http::request_parser<http::string_body>;

constexpr auto kNoThrow = asio::as_tuple(asio::deferred);
constexpr uint32_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kMaxUnparsedBytes = 1 << 20;
constexpr size_t kReadBytes = 16 << 10;
constexpr std::chrono::seconds kLinger(10);

// A whole response, or a part of a stream.
struct Piece {
  HttpResponse response;
  bool streamed = false;
  bool last = true;
  std::function<void()> written;
};

// One request's answer, on its way from any thread to the connection.
class Exchange : public Responder, public std::enable_shared_from_this<Exchange> {
 public:
  explicit Exchange(const asio::any_io_executor& executor)
      : executor_(executor), news_(executor, Clock::time_point::max()) {}

  void Send(HttpResponse response) override { Push({.response = std::move(response)}); }

  void SendEvents(std::string events, std::function<void()> written) override {
    Push({Events(std::move(events)), /*streamed=*/true, /*last=*/false, std::move(written)});
  }

  void EndEvents(std::string events) override {
    Push({.response = Events(std::move(events)), .streamed = true});
  }

  void OnHangUp(std::function<void()> callback) override {
    Post([this, callback = std::move(callback)]() mutable {
      if (state_ == State::kHungUp) callback();
      if (state_ == State::kOpen) on_hang_up_ = std::move(callback);
    });
  }

  // The rest is for the I/O thread.

  bool open() const { return state_ == State::kOpen; }

  // Nothing if the client has gone.
  awaitable<std::optional<Piece>> Next() {
    while (open() && pieces_.empty()) co_await news_.async_wait(kNoThrow);
    if (!open()) co_return std::nullopt;
    Piece piece = std::move(pieces_.front());
    pieces_.pop_front();
    co_return piece;
  }

  void Complete() { Close(State::kComplete); }

  void HangUp() {
    if (open() && on_hang_up_) on_hang_up_();
    Close(State::kHungUp);
  }

 private:
  enum class State { kOpen, kComplete, kHungUp };

  static HttpResponse Events(std::string events) {
    return {.body = std::move(events), .content_type = "text/event-stream"};
  }

  void Post(std::function<void()> task) {
    asio::post(executor_, [self = shared_from_this(), task = std::move(task)] { task(); });
  }

  void Push(Piece piece) {
    Post([this, piece = std::move(piece)]() mutable {
      if (open()) pieces_.push_back(std::move(piece));
      news_.cancel();
    });
  }

  // Drops the callbacks, since whatever they hold may hold this.
  void Close(State state) {
    if (open()) state_ = state;
    on_hang_up_ = nullptr;
    pieces_.clear();
    news_.cancel();
  }

  asio::any_io_executor executor_;
  asio::steady_timer news_;  // Never expires: cancelling it wakes Next().
  State state_ = State::kOpen;
  std::deque<Piece> pieces_;
  std::function<void()> on_hang_up_;
};

HttpRequest ToRequest(http::request<http::string_body> message, std::string peer, bool surplus) {
  const std::string_view target = message.target();
  const std::string_view path = target.substr(0, target.find('?'));
  HttpRequest request{.method = message.method_string(),
                      .path = std::string(path),
                      .body = std::move(message.body()),
                      .query = std::string(target.substr(std::min(path.size() + 1, target.size()))),
                      .peer = std::move(peer),
                      .surplus = surplus};
  for (const auto& field : message) {
    std::string name = field.name_string();
    for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    request.headers.emplace(std::move(name), field.value());
  }
  return request;
}

// Empty if the client has gone already.
std::string PeerOf(const tcp::socket& socket) {
  error_code gone;
  const tcp::endpoint peer = socket.remote_endpoint(gone);
  return gone ? "" : peer.address().to_string();
}

// If nothing waits to be read, the time since the client last sent something, or connected.
std::chrono::milliseconds SilenceOf(tcp::socket& socket) {
  error_code gone;
  if (socket.available(gone) > 0) return {};
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket.native_handle(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::milliseconds(info.tcpi_last_data_recv);
}

// How one answer is delimited on the wire.
struct Framing {
  bool keep_alive = false;
  bool chunked = false;  // An HTTP/1.0 stream is not, and ends with the connection.
  bool head_only = false;
};

std::string FormatHead(const Piece& piece, const Framing& framing) {
  const HttpResponse& response = piece.response;
  std::string head =
      fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n", response.status,
                  std::string_view(http::obsolete_reason(http::int_to_status(response.status))),
                  response.content_type, framing.keep_alive ? "keep-alive" : "close");
  if (!piece.streamed) {
    return head + fmt::format("Content-Length: {}\r\n\r\n", response.body.size());
  }
  if (framing.chunked) head += "Transfer-Encoding: chunked\r\n";
  return head + "Cache-Control: no-cache\r\n\r\n";
}

}  // namespace

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, const HttpService& service, Connections& all)
      : socket_(std::move(socket)), peer_(PeerOf(socket_)), service_(service), all_(all) {
    // Time in the backlog counts, or each batch of silent clients would hold up the next anew.
    all_.idle_since_[this] = Clock::now() - SilenceOf(socket_);
    ++all_.open_;
  }

  ~Connection() {
    all_.idle_since_.erase(this);
    --all_.open_;
  }

  static awaitable<void> Run(std::shared_ptr<Connection> self) {
    while (co_await self->ServeOne()) self->MarkIdle();
    self->Close();
  }

  bool has_unread_input() const {
    error_code ignored;
    return socket_.available(ignored) > 0;
  }

  // A request may be on its way, and its client must learn that it can send it again.
  void Evict() {
    const Piece piece{service_.refuse(429, std::string(kNoConnectionLeft))};
    const std::string reply = FormatHead(piece, Framing()) + piece.response.body;
    send(socket_.native_handle(), reply.data(), reply.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    Close();
  }

  void Close() {
    error_code ignored;
    std::ignore = socket_.close(ignored);
  }

 private:
  void MarkIdle() { all_.idle_since_[this] = Clock::now(); }

  // Returns whether the connection can take another request.
  awaitable<bool> ServeOne() {
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(all_.max_body_bytes_);
    if (const error_code error = co_await Read(parser)) {
      if (error != http::error::end_of_stream) co_await Refuse(error);
      co_return false;
    }
    if (!socket_.is_open()) co_return false;  // It was closed as idle while its read completed.
    const bool surplus = all_.open_requests() >= all_.room_.capacity;
    all_.idle_since_.erase(this);
    const bool modern = parser.get().version() >= 11;
    const Framing framing{.keep_alive = modern && parser.keep_alive(),
                          .chunked = modern,
                          .head_only = parser.get().method() == http::verb::head};
    const auto exchange = std::make_shared<Exchange>(socket_.get_executor());
    WatchForHangUp(exchange);
    service_.handle(ToRequest(parser.release(), peer_, surplus), exchange);
    co_return co_await Answer(*exchange, framing);
  }

  // Gives end_of_stream if the client has gone, and any other error for a faulty message.
  awaitable<error_code> Read(Parser& parser) {
    while (!parser.is_done()) {
      const bool had_header = parser.is_header_done();
      error_code error = http::error::need_more;
      if (buffer_.size() > 0) buffer_.consume(parser.put(buffer_.data(), error));
      if (error == http::error::need_more) {
        if (buffer_.size() > kMaxUnparsedBytes) co_return http::error::buffer_overflow;
        const bool had_nothing = !parser.got_some();
        if (!co_await Receive()) co_return http::error::end_of_stream;
        if (had_nothing || had_header) MarkIdle();
      } else if (error) {
        co_return error;
      } else if (!had_header && parser.is_header_done() &&
                 boost::beast::iequals(parser.get()[http::field::expect], "100-continue")) {
        co_await Write("HTTP/1.1 100 Continue\r\n\r\n", "", "");
      }
    }
    co_return error_code();
  }

  awaitable<bool> Receive() {
    const auto [error, count] =
        co_await socket_.async_read_some(buffer_.prepare(kReadBytes), kNoThrow);
    buffer_.commit(count);
    co_return !error;
  }

  awaitable<bool> Write(std::string_view prefix, std::string_view body, std::string_view suffix) {
    const std::array buffers = {asio::buffer(prefix), asio::buffer(body), asio::buffer(suffix)};
    const auto [error, count] = co_await asio::async_write(socket_, buffers, kNoThrow);
    co_return !error;
  }

  awaitable<bool> Write(const Piece& piece, const Framing& framing, bool first) {
    std::string prefix = first ? FormatHead(piece, framing) : "";
    std::string_view body = piece.response.body;
    std::string suffix;
    if (framing.head_only) {
      body = {};
    } else if (piece.streamed && framing.chunked) {
      if (!body.empty()) prefix += fmt::format("{:x}\r\n", body.size());
      if (!body.empty()) suffix = "\r\n";
      if (piece.last) suffix += "0\r\n\r\n";
    }
    co_return co_await Write(prefix, body, suffix);
  }

  // Returns whether the connection can take another request.
  awaitable<bool> Answer(Exchange& exchange, Framing framing) {
    for (bool first = true;; first = false) {
      const std::optional<Piece> piece = co_await exchange.Next();
      if (first && all_.full()) framing.keep_alive = false;  // Gives others their turn.
      if (!piece || !co_await Write(*piece, framing, first)) break;
      if (piece->last) {
        exchange.Complete();
        socket_.cancel();  // Ends the watch.
        co_return framing.keep_alive;
      }
      piece->written();
    }
    exchange.HangUp();
    co_return false;
  }

  awaitable<void> Refuse(error_code error) {
    Piece piece;
    if (error == http::error::body_limit) {
      piece.response = service_.refuse(
          413, fmt::format("the body is over the limit of {} bytes; split the request",
                           all_.max_body_bytes_));
    } else {
      piece.response = service_.refuse(error == http::error::header_limit ? 431 : 400,
                                       "the request is not valid HTTP: " + error.message());
    }
    co_await Write(piece, Framing(), /*first=*/true);
    // Closing on unread input would reset the connection, and the client would miss the reply.
    asio::steady_timer deadline(socket_.get_executor(), kLinger);
    deadline.async_wait([self = shared_from_this()](error_code) { self->Close(); });
    socket_.shutdown(tcp::socket::shutdown_send);
    while (co_await Receive()) buffer_.clear();
  }

  // A socket that turns readable with nothing to read has lost its client.
  void WatchForHangUp(const std::shared_ptr<Exchange>& exchange) {
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this(), exchange](error_code) {
      if (!exchange->open()) return;
      char byte = 0;
      const ssize_t count = recv(self->socket_.native_handle(), &byte, 1, MSG_PEEK | MSG_DONTWAIT);
      if (count < 0 && errno == EAGAIN) {
        self->WatchForHangUp(exchange);
      } else if (count <= 0) {
        exchange->HangUp();
      }
    });
  }

  tcp::socket socket_;
  const std::string peer_;
  const HttpService& service_;
  Connections& all_;
  boost::beast::flat_buffer buffer_;
};

void Connections::Serve(tcp::socket socket, const HttpService& service) {
  error_code ignored;  // A socket that is already broken fails its first read.
  std::ignore = socket.set_option(tcp::no_delay(true), ignored);
  std::ignore = socket.set_option(tcp::socket::keep_alive(true), ignored);
  const asio::any_io_executor executor = socket.get_executor();
  asio::co_spawn(executor,
                 Connection::Run(std::make_shared<Connection>(std::move(socket), service, *this)),
                 asio::detached);
}

void Connections::CloseIdle() {
  for (const auto& [connection, since] : idle_since_) {
    if (!connection->has_unread_input()) connection->Close();
  }
}

void Connections::EvictIdle(std::chrono::milliseconds duration) {
  const Clock::time_point time = Clock::now() - duration;
  for (const auto& [connection, since] : idle_since_) {
    if (since <= time && !connection->has_unread_input()) connection->Evict();
  }
}

}  // namespace waybill
