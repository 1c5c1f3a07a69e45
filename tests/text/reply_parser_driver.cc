// Parses replies for pytest. Each line of input is a JSON object with a `template` to take the
// syntax from, the two flags' values, and the arguments of ReplyParser; `pieces` is the text. Each
// line of output lists the parts that each piece and the end gave.
#include <iostream>
#include <nlohmann/json.hpp>

#include "text/chat_template.h"
#include "text/reply/parser.h"

namespace waybill {
namespace {

using Json = nlohmann::ordered_json;

Json Describe(const ReplyParts& parts) {
  Json calls = Json::array();
  for (const ToolCall& call : parts.calls) {
    calls.push_back(Json::array({call.name, call.arguments}));
  }
  return Json::array({parts.reasoning, parts.content, calls});
}

Json Parse(const Json& request) {
  const auto text = [&](const char* key) { return request[key].get<std::string>(); };
  const ReplySyntax own = SyntaxOf(*ChatTemplate::Load("/no/such/folder", text("template")));
  ReplyParser parser({ParseToolCallParser(text("calls")).value_or(own.calls),
                      ParseReasoningParser(text("reasoning")).value_or(own.reasoning)},
                     request["tools"], text("prompt"));
  parser.Resume(text("resumed"));
  Json news = Json::array();
  ReplyParts parts;
  for (const Json& piece : request["pieces"]) {
    parser.Push(piece.get<std::string>(), parts);
    news.push_back(Describe(std::exchange(parts, {})));
  }
  parser.Finish(text("stop"), parts);
  news.push_back(Describe(parts));
  return news;
}

}  // namespace
}  // namespace waybill

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << waybill::Parse(waybill::Json::parse(line)) << '\n';
  }
}
