#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace waybill::bpe {

// A compiled pattern with Unicode classes. Immutable. Every text must be valid UTF-8.
class Regex {
 public:
  // Takes the dialect of tokenizer.json. Throws FileError.
  explicit Regex(std::string_view pattern);
  static Regex Literal(std::string_view text);

  // Cuts all of `text` into matches and the gaps between them, and visits those in order. No part
  // is empty.
  using PartVisitor = std::function<void(std::string_view part, bool is_match)>;
  void Partition(std::string_view text, const PartVisitor& visit) const;

  std::string Replace(std::string_view text, std::string_view replacement) const;
  bool Finds(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace waybill::bpe
