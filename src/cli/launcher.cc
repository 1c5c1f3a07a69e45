#include "cli/launcher.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <exception>
#include <system_error>
#include <thread>

#include "base/errors.h"

namespace waybill {
namespace {

constexpr std::chrono::milliseconds kTick(100);
constexpr int kHeartbeat = SIGUSR1;
// After a failure. Together they stay under the five seconds.
constexpr std::chrono::milliseconds kTimeToCleanUp(2500);
constexpr std::chrono::milliseconds kTimeToFollow(2000);

sigset_t AwaitedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGCHLD, kHeartbeat}) sigaddset(&signals, signal);
  return signals;
}

// -1 after a tick without one.
int NextSignal() {
  const sigset_t signals = AwaitedSignals();
  const timespec tick{.tv_nsec = std::chrono::nanoseconds(kTick).count()};
  return sigtimedwait(&signals, nullptr, &tick);
}

bool AsksToStop(int signal) { return signal == SIGINT || signal == SIGTERM; }

[[noreturn]] void ThrowLastError(const char* doing) {
  throw std::system_error(errno, std::generic_category(), doing);
}

}  // namespace

void Lifeline::Watch(std::shared_ptr<Group> group) {
  const std::lock_guard lock(mutex_);
  group_ = std::move(group);
}

void Lifeline::SetReady() {
  const std::lock_guard lock(mutex_);
  ready_ = true;
}

void Lifeline::Run(const std::function<void(Lifeline&)>& work) {
  try {
    std::thread([this] { RunThread(); }).detach();
    work(*this);
  } catch (const std::exception& error) {
    const std::lock_guard lock(mutex_);
    Fail(error.what());
  }
  const std::lock_guard lock(mutex_);
  const std::string cause = group_ ? group_->failure().value_or("") : "";
  group_.reset();
  Exit(cause);
}

void Lifeline::RunThread() {
  Duration silence{};  // In ticks, so that Ctrl-Z on the whole job counts against nobody.
  std::optional<Instant> exit_at;
  for (;;) {
    const int signal = NextSignal();
    const std::lock_guard lock(mutex_);
    if (AsksToStop(signal)) ready_ ? group_->Stop() : Fail("a signal came during the start");
    silence = signal == kHeartbeat ? Duration() : silence + kTick;
    if (silence > timeout_ / 2) {
      kill(getppid(), SIGCONT);  // So that it can end too.
      Fail("its launcher has been silent for half of --rank-timeout");
    }
    const std::optional<std::string> cause = group_ ? group_->failure() : std::nullopt;
    if (!cause) continue;
    exit_at = exit_at.value_or(Instant::clock::now() + kTimeToCleanUp);
    if (!ready_ || Instant::clock::now() >= *exit_at) Exit(*cause);
  }
}

// Requires the lock.
void Lifeline::Fail(const std::string& cause) {
  if (!group_) Exit(fmt::format("rank {}: {}", rank_, cause));
  group_->Fail(cause);
}

void Lifeline::Exit(const std::string& cause) const {
  if (cause.empty()) _exit(0);
  const std::string report = cause.substr(0, PIPE_BUF - 1) + '\0';  // Then it is written whole.
  [[maybe_unused]] const ssize_t written = write(report_to_, report.data(), report.size());
  _exit(1);
}

Launcher::Launcher(std::chrono::duration<double> timeout) : timeout_(timeout) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC) != 0) ThrowLastError("cannot make a pipe");
  reports_ = Descriptor(ends[0]);
  report_to_ = Descriptor(ends[1]);
  std::signal(SIGCHLD, SIG_DFL);  // If it came ignored, no exit status would be kept.
  const sigset_t signals = AwaitedSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void Launcher::Start(int rank, const std::function<void(Lifeline&)>& work) {
  const pid_t launcher = getpid();
  const pid_t id = fork();
  if (id < 0) ThrowLastError("cannot start a rank's process");
  if (id > 0) return children_.push_back({rank, id});
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(1);
  prctl(PR_SET_NAME, fmt::format("waybill-{}", rank).c_str());
  Lifeline(rank, timeout_, report_to_.number()).Run(work);
}

void Launcher::Wait() {
  for (bool asked_to_stop = false; !children_.empty();) {
    const int signal = NextSignal();
    if (AsksToStop(signal) && std::exchange(asked_to_stop, true)) {
      NoteFailure("a second signal came before the ranks had finished");
      kill_at_ = Instant::clock::now();
    }
    Signal(AsksToStop(signal) ? SIGTERM : kHeartbeat);
    std::erase_if(children_, [this](Child& child) { return HasEnded(child); });
    if (kill_at_ && Instant::clock::now() >= *kill_at_) Signal(SIGKILL);
  }
  if (kill_at_) throw Error(cause_.empty() ? FirstReport() : cause_);
}

bool Launcher::HasEnded(Child& child) {
  const Instant now = Instant::clock::now();
  int status = 0;
  if (waitpid(child.id, &status, WNOHANG | WUNTRACED | WCONTINUED) != child.id) {
    // Its peers notice too, but they may all be on other nodes.
    if (child.stopped_since && now - *child.stopped_since > timeout_ / 2) {
      NoteFailure(fmt::format("rank {} was suspended for half of --rank-timeout", child.rank));
    }
    return false;
  }
  child.stopped_since = WIFSTOPPED(status) ? std::optional(now) : std::nullopt;
  if (WIFSTOPPED(status) || WIFCONTINUED(status)) return false;
  if (WIFSIGNALED(status) && !(kill_at_ && now >= *kill_at_)) {
    NoteFailure(fmt::format("rank {} was ended by signal {} ({})", child.rank, WTERMSIG(status),
                            strsignal(WTERMSIG(status))));
  } else if (status != 0) {
    NoteFailure("");
  }
  return true;
}

void Launcher::NoteFailure(std::string cause) {
  if (cause_.empty()) cause_ = std::move(cause);
  kill_at_ = kill_at_.value_or(Instant::clock::now() + kTimeToFollow);
}

void Launcher::Signal(int signal) const {
  for (const Child& child : children_) kill(child.id, signal);
}

std::string Launcher::FirstReport() const {
  std::array<char, PIPE_BUF + 1> reports{};
  const bool any = read(reports_.number(), reports.data(), PIPE_BUF) > 0;
  return any ? reports.data() : "a rank has failed without a word; see the log";
}

}  // namespace waybill
