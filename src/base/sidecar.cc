#include "base/sidecar.h"

#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "base/errors.h"
#include "base/installation.h"

namespace waybill {
namespace {

using namespace std::chrono_literals;

constexpr int kSidecarsSocket = 3;
constexpr auto kTimeToCleanUp = 10s;

// Asio opens sockets without close-on-exec, and a client must see its connection end when the
// server closes it. The working folder is kept off the path, so that no stray file is imported.
constexpr const char* kLauncher = R"(import sys
sys.path[:] = [sys.argv[1], *filter(None, sys.path)]
import os, runpy
for fd in map(int, os.listdir("/proc/self/fd")): os.closerange(max(fd, 4), fd + 1)
runpy.run_module(sys.argv[2], run_name="__main__"))";

struct FrameSizes {
  uint64_t json = 0;
  uint64_t payload = 0;
};

// Returns 0 or an errno.
int Spawn(pid_t& process, std::string python, std::string module, int socket) {
  std::string option = "-c", launcher = kLauncher, package = SharedDataFolder() / "python";
  const std::array<char*, 6> arguments = {python.data(),  option.data(), launcher.data(),
                                          package.data(), module.data(), nullptr};
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, kSidecarsSocket);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  // In a group of its own it outlives Ctrl-C, and can serve the shutdown.
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  const int error =
      posix_spawnp(&process, python.c_str(), &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

std::string AwaitEnding(pid_t process) {
  siginfo_t info{};
  while (waitid(P_PID, process, &info, WEXITED | WNOWAIT) != 0) {
    if (errno != EINTR) return "ended";
  }
  if (info.si_code == CLD_EXITED) return fmt::format("exited with status {}", info.si_status);
  return fmt::format("was ended by signal {}", info.si_status);
}

}  // namespace

Sidecar::Sidecar(std::string module, OnDeath on_death) : module_(std::move(module)) {
  const char* const chosen = std::getenv("WAYBILL_PYTHON");
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw Error(fmt::format("cannot make a socket for the sidecar {}: {}", module_,
                            std::generic_category().message(errno)));
  }
  socket_ = ends[0];
  const int error = Spawn(process_, python, module_, ends[1]);
  close(ends[1]);
  if (error != 0) {
    close(socket_);
    throw ConfigError(
        fmt::format("cannot run {:?} for the sidecar {}: {}; set WAYBILL_PYTHON to an interpreter",
                    python, module_, std::generic_category().message(error)));
  }
  ending_ = std::async(std::launch::async, [this, on_death = std::move(on_death)] {
    std::string how = AwaitEnding(process_);
    shutdown(socket_, SHUT_RDWR);  // Ends a call even if a child of the sidecar has the other end.
    if (on_death && !end_expected_) on_death(how);
    return how;
  });
}

Sidecar::~Sidecar() {
  end_expected_ = true;
  shutdown(socket_, SHUT_RDWR);
  ending_.wait_for(kTimeToCleanUp);
  Kill();
  waitpid(process_, nullptr, 0);
  close(socket_);
}

nlohmann::json Sidecar::Call(const nlohmann::json& request,
                             std::span<const std::string_view> payload,
                             std::chrono::milliseconds timeout) {
  std::string ignored;
  return Call(request, payload, timeout, ignored);
}

nlohmann::json Sidecar::Call(const nlohmann::json& request,
                             std::span<const std::string_view> payload,
                             std::chrono::milliseconds timeout, std::string& reply_payload) {
  const Deadline deadline = std::chrono::steady_clock::now() + timeout;
  std::string text = request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  FrameSizes sizes{.json = text.size()};
  for (const std::string_view part : payload) sizes.payload += part.size();
  const std::span size_bytes(reinterpret_cast<char*>(&sizes), sizeof sizes);
  Send({size_bytes.data(), size_bytes.size()}, deadline);
  Send(text, deadline);
  for (const std::string_view part : payload) Send(part, deadline);

  Receive(size_bytes, deadline);
  text.resize(sizes.json);
  reply_payload.resize(sizes.payload);
  Receive(text, deadline);
  Receive(reply_payload, deadline);
  nlohmann::json reply = nlohmann::json::parse(text);
  if (reply.contains("error")) throw Error(reply["error"].get<std::string>());
  return reply;
}

bool Sidecar::alive() const { return ending_.wait_for(0s) != std::future_status::ready; }

void Sidecar::Kill() {
  end_expected_ = true;
  if (alive()) kill(process_, SIGKILL);
  ending_.wait();
}

void Sidecar::Send(std::string_view bytes, Deadline deadline) {
  while (!bytes.empty()) {
    AwaitSocket(POLLOUT, deadline);
    const ssize_t sent = send(socket_, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) FailAsEnded();
    if (sent > 0) bytes.remove_prefix(sent);
  }
}

void Sidecar::Receive(std::span<char> bytes, Deadline deadline) {
  while (!bytes.empty()) {
    AwaitSocket(POLLIN, deadline);
    const ssize_t received = recv(socket_, bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (received == 0 || (received < 0 && errno != EAGAIN)) FailAsEnded();
    if (received > 0) bytes = bytes.subspan(received);
  }
}

void Sidecar::AwaitSocket(short event, Deadline deadline) {
  pollfd watched{.fd = socket_, .events = event};
  for (auto now = Deadline::clock::now(); now < deadline; now = Deadline::clock::now()) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - now);
    if (poll(&watched, 1, std::min<int64_t>(left.count(), INT_MAX)) > 0) return;
  }
  Kill();  // Its late reply would be taken for that of the next call.
  throw Error(fmt::format("the sidecar {} did not answer in time, and was killed", module_));
}

void Sidecar::FailAsEnded() {
  ending_.wait_for(kTimeToCleanUp);  // For its own exit status, rather than our signal.
  Kill();
  throw Error(
      fmt::format("the sidecar {} {}; what it wrote is in the log", module_, ending_.get()));
}

}  // namespace waybill
