// Lets test_tokenizer.py call a Tokenizer: `tokenizer_driver FOLDER` answers the JSON list of calls
// on stdin with a list of results.
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

using Json = nlohmann::json;

Json Decode(const Tokenizer& tokenizer, const Json& call) {
  const auto ids = call.at("decode").get<std::vector<TokenId>>();
  const DecodeOptions options = {.skip_special_tokens = call.value("skip_special_tokens", true),
                                 .continues_text = call.value("continues_text", false)};
  Detokenizer detokenizer(tokenizer.vocabulary(), options);
  Json pieces = Json::array();
  for (const TokenId id : ids) pieces.push_back(detokenizer.Push(id));
  pieces.push_back(detokenizer.Finish());
  return {{"text", tokenizer.Decode(ids, options)}, {"pieces", pieces}};
}

Json Answer(const Tokenizer& tokenizer, const Json& call) {
  if (call == "eos_token") return tokenizer.eos_token().value_or(kNoToken);
  if (call.contains("decode")) return Decode(tokenizer, call);
  return tokenizer.Encode(call.at("encode").get<std::string>(),
                          call.value("add_special_tokens", false));
}

}  // namespace
}  // namespace waybill

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  try {
    const waybill::Tokenizer tokenizer(argv[1]);
    nlohmann::json results = nlohmann::json::array();
    for (const auto& call : nlohmann::json::parse(stdin)) {
      results.push_back(waybill::Answer(tokenizer, call));
    }
    std::cout << results.dump();
  } catch (const waybill::Error& error) {
    std::cerr << error.what();
    return 1;
  }
}
