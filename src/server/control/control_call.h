// What the control routes of every dialect share. Bad input throws RequestError.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/commands.h"
#include "server/json/fields.h"
#include "server/json/writer.h"
#include "server/routes.h"

namespace waybill {

class ControlCall {
 public:
  ControlCall(Backend& backend, const Call& call);
  ~ControlCall();

  Backend& backend() const { return backend_; }
  const std::string& body() const { return request_.body; }

  // The body, for another reader of JSON, once it is known to be within the limits.
  const std::string& JsonText();
  // A field of the JSON body, which may be empty.
  JsonField operator[](std::string_view key);
  // The values of a parameter in the query, decoded.
  std::vector<std::string> Query(std::string_view key) const;
  // From the query, or else from a string or a list in the body. Commas separate words too.
  std::vector<std::string> Words(std::string_view key);

  // A string or an integer.
  std::optional<std::string> Version(std::string_view key);
  // A folder within --weights-root.
  std::string Folder(std::string_view key);
  // From `mode` and `tags`, in any dialect's words.
  control::Pause::Mode PauseMode();
  control::Memory Tags();

  // Waits for every rank.
  control::Outcome Give(const control::Command& command) const;
  // Those requests that clients know by one of these ids.
  void Abort(const std::vector<JsonField>& ids) const;

 private:
  const Json& Parsed();

  Backend& backend_;
  const HttpRequest& request_;
  std::unique_ptr<Json> json_;
};

// What a route does, whatever the form of its reply.
using ControlAction = control::Outcome (*)(ControlCall& call);

template <class Command>
control::Outcome Just(ControlCall& call) {
  return call.Give(Command());
}

control::Outcome ReleaseTagged(ControlCall& call);
control::Outcome RestoreTagged(ControlCall& call);

// The members "weight_version", "checksum" and "tensors_not_sent", if an update was committed.
void WriteOutcome(JsonWriter& json, const control::Outcome& outcome);

// {"success": true, "message": ""} with the outcome, or a 400 with false and the cause.
void AnswerWithSuccess(Backend& backend, const Call& call, ControlAction action);

template <ControlAction kAction>
void WithSuccess(Backend& backend, const Call& call) {
  AnswerWithSuccess(backend, call, kAction);
}

}  // namespace waybill
