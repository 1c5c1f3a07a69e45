#include "engine/control/together.h"

#include <fmt/format.h>

#include <algorithm>
#include <new>
#include <vector>

#include "base/errors.h"

namespace waybill::control {
namespace {

// Any other exception means a broken device, and fails the engine.
std::string ObjectionTo(const std::function<void()>& action) {
  try {
    action();
    return "";
  } catch (const RequestError& error) {
    return error.what();
  } catch (const FileError& error) {
    return error.what();
  } catch (const ConfigError& error) {
    return error.what();
  } catch (const std::bad_alloc&) {
    return "the host is out of memory; free some, or send fewer tensors at a time";
  }
}

}  // namespace

void Refuse(const std::string& message) { throw RequestError("", message); }

void Together(Group& group, const std::function<void()>& action) {
  const std::vector<std::string> all = group.Gather(ObjectionTo(action));
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return;
  const bool unanimous = std::ranges::count(all, *first) == group.ranks();
  Refuse(unanimous ? *first : fmt::format("rank {}: {}", first - all.begin(), *first));
}

bool OnAnyRank(Group& group, bool own) {
  return !std::ranges::all_of(group.Gather(own ? "yes" : ""), &std::string::empty);
}

}  // namespace waybill::control
