// Renders chat templates for pytest. Each line of input is a JSON object with `folder`, `flag`,
// `now` (in microseconds) and the arguments of Render(); each line of output has `text` (null if
// there is no template), or `error` and `kind`.
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "text/chat_template.h"

namespace waybill {
namespace {

using Json = nlohmann::ordered_json;

Json Render(const Json& request) {
  const std::chrono::system_clock::time_point now(
      std::chrono::microseconds(request["now"].get<int64_t>()));
  const auto chat_template = ChatTemplate::Load(request["folder"].get<std::string>(),
                                                request["flag"], [=] { return now; });
  if (!chat_template) return nullptr;
  const auto render = [&] {
    return chat_template->Render(request["messages"], request["tools"],
                                 request["add_generation_prompt"], request["variables"]);
  };
  // Twice at once, since a server's threads share one template.
  std::future<std::string> other = std::async(std::launch::async, render);
  std::string text = render();
  if (other.get() != text) throw std::logic_error("two renderings differ");
  return text;
}

Json Answer(const Json& request) {
  try {
    return {{"text", Render(request)}};
  } catch (const RequestError& error) {
    return {{"error", error.what()}, {"kind", "request"}, {"field", error.field()}};
  } catch (const ConfigError& error) {
    return {{"error", error.what()}, {"kind", "config"}};
  } catch (const FileError& error) {
    return {{"error", error.what()}, {"kind", "file"}};
  }
}

}  // namespace
}  // namespace waybill

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << waybill::Answer(waybill::Json::parse(line)) << '\n' << std::flush;
  }
}
