#include "server/control/control_call.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "server/failure.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;
using Mode = control::Pause::Mode;

constexpr size_t kMaxWords = 16;
constexpr size_t kMaxVersionBytes = 200;
constexpr size_t kMaxPathBytes = 4096;

constexpr auto kPauseModes = std::to_array<std::pair<std::string_view, Mode>>({
    {"abort", Mode::kAbort},
    {"retract", Mode::kRetract},
    {"in_place", Mode::kInPlace},
    {"keep", Mode::kInPlace},
    {"wait", Mode::kWait},
});

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(text, separator)) {
    if (!part.empty()) parts.emplace_back(part.begin(), part.end());
  }
  return parts;
}

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    uint8_t byte = 0;
    const bool escaped =
        text[0] == '%' && text.size() >= 3 &&
        std::from_chars(text.data() + 1, text.data() + 3, byte, 16).ptr == text.data() + 3;
    decoded += escaped ? static_cast<char>(byte) : text[0];
    text.remove_prefix(escaped ? 3 : 1);
  }
  return decoded;
}

}  // namespace

ControlCall::ControlCall(Backend& backend, const Call& call)
    : backend_(backend), request_(call.request) {}

ControlCall::~ControlCall() = default;

const Json& ControlCall::Parsed() {
  if (!json_) json_ = std::make_unique<Json>(body().empty() ? Json() : ParseBody(body()));
  return *json_;
}

const std::string& ControlCall::JsonText() {
  Parsed();
  return body();
}

JsonField ControlCall::operator[](std::string_view key) { return JsonObject({Parsed(), ""})[key]; }

std::vector<std::string> ControlCall::Query(std::string_view key) const {
  const std::string start = std::string(key) + '=';
  std::vector<std::string> values;
  for (const std::string_view pair : Split(request_.query, '&')) {
    if (pair.starts_with(start)) values.push_back(PercentDecode(pair.substr(start.size())));
  }
  return values;
}

std::vector<std::string> ControlCall::Words(std::string_view key) {
  std::vector<std::string> texts = Query(key);
  if (texts.empty()) {
    const JsonField field = (*this)[key];
    for (const JsonField& item : field.IsList() ? field.Items(kMaxWords) : std::vector{field}) {
      texts.emplace_back(item.String(kMaxPathBytes).value_or(""));
    }
  }
  std::vector<std::string> words;
  for (const std::string& text : texts) {
    for (const std::string_view word : Split(text, ',')) words.emplace_back(word);
  }
  return words;
}

std::optional<std::string> ControlCall::Version(std::string_view key) {
  const JsonField field = (*this)[key];
  if (field.json().is_number_integer()) return field.json().dump();
  const std::string_view version = field.String(kMaxVersionBytes).value_or("");
  return version.empty() ? std::nullopt : std::optional<std::string>(version);
}

std::string ControlCall::Folder(std::string_view key) {
  const JsonField field = (*this)[key];
  const std::string_view text = field.String(kMaxPathBytes).value_or("");
  if (text.empty() || text.find('\0') != std::string_view::npos) {
    field.Refuse("must name a checkpoint's folder");
  }
  const fs::path& root = backend_.model.options().weights_root;
  if (root.empty()) return std::string(text);
  // One answer for all that fails, so that it does not tell what exists elsewhere.
  std::error_code absent;
  const fs::path folder = fs::canonical(root / text, absent);
  const fs::path within = folder.lexically_relative(fs::canonical(root, absent));
  if (folder.empty() || within.empty() || *within.begin() == "..") {
    field.Refuse("must be a folder within --weights-root");
  }
  return folder;
}

Mode ControlCall::PauseMode() {
  const std::vector<std::string> words = Words("mode");
  if (words.empty()) return Mode::kAbort;
  for (const auto& [name, mode] : kPauseModes) {
    if (name == words.back()) return mode;
  }
  throw RequestError(
      "mode",
      fmt::format("mode is {:.40?}; use abort, retract, in_place, keep or wait", words.back()));
}

control::Memory ControlCall::Tags() {
  const std::vector<std::string> tags = Words("tags");
  control::Memory memory{.weights = tags.empty(), .cache = tags.empty()};
  for (const std::string& tag : tags) {
    if (tag == "weights" || tag == "weight") {
      memory.weights = true;
    } else if (tag == "kv_cache") {
      memory.cache = true;
    } else if (tag != "cuda_graph") {  // Graphs own no memory to speak of.
      throw RequestError("tags",
                         fmt::format("tags has {:.40?}; use weights, kv_cache or cuda_graph", tag));
    }
  }
  return memory;
}

control::Outcome ControlCall::Give(const control::Command& command) const {
  return backend_.engine->Control(command, backend_.closing.get_token());
}

void ControlCall::Abort(const std::vector<JsonField>& ids) const {
  std::vector<std::string_view> names;
  for (const JsonField& id : ids) {
    if (id.IsBlank()) id.Refuse("must name a request, unless abort_all is true");
    names.push_back(*id.String());
  }
  backend_.generator.Abort(names);
}

control::Outcome ReleaseTagged(ControlCall& call) {
  return call.Give(control::Release{call.Tags()});
}

control::Outcome RestoreTagged(ControlCall& call) {
  return call.Give(control::Restore{call.Tags()});
}

void WriteOutcome(JsonWriter& json, const control::Outcome& outcome) {
  if (!outcome) return;
  json.Key("weight_version").String(outcome->weights.version);
  json.Key("checksum").String(outcome->weights.ChecksumText());
  json.Key("tensors_not_sent").BeginList();
  for (const std::string& name : outcome->tensors_not_sent) json.String(name);
  json.EndList();
}

void AnswerWithSuccess(Backend& backend, const Call& call, ControlAction action) {
  Failure verdict{.status = 200};
  control::Outcome outcome;
  try {
    ControlCall control(backend, call);
    outcome = action(control);
  } catch (const Error&) {
    verdict = CurrentFailure();
  }
  JsonWriter json;
  json.BeginObject().Key("success").Bool(verdict.status == 200);
  WriteOutcome(json.Key("message").String(verdict.message), outcome);
  call.responder->Send({.status = verdict.status, .body = json.EndObject().Take()});
}

}  // namespace waybill
