#include "text/bpe/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <array>
#include <cctype>
#include <limits>
#include <new>
#include <optional>

#include "base/errors.h"
#include "text/utf8.h"

namespace waybill::bpe {
namespace {

PCRE2_SPTR Units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string Describe(int error) {
  std::array<char, 256> message{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
  return message.data();
}

// Oniguruma, for which the patterns are written, does not count U+180E in \s as PCRE2 does.
std::string FromOniguruma(std::string_view pattern) {
  std::string translated;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    translated += item == R"(\s)"   ? R"(\p{White_Space})"
                  : item == R"(\S)" ? R"(\P{White_Space})"
                                    : item;
    pattern.remove_prefix(item.size());
  }
  return translated;
}

// The memory of searches in one text.
class Search {
 public:
  Search(const pcre2_code* code, std::string_view text) : code_(code), text_(text) {
    if (!data_ || !context_) throw std::bad_alloc();
    // The default limit is on steps, which a long run of spaces needs many of.
    pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
  }

  // The first match that begins at or after `from`, as a view into the text.
  std::optional<std::string_view> Next(size_t from) {
    int status = Match(from, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = Match(from, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (status < 0) {
      throw RequestError("prompt", fmt::format("the tokenizer cannot split this text ({}); send "
                                               "a shorter one, or token ids",
                                               Describe(status)));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data_.get());
    return text_.substr(bounds[0], bounds[1] - bounds[0]);
  }

 private:
  int Match(size_t from, uint32_t flags) {
    return pcre2_match(code_, Units(text_), text_.size(), from, flags | PCRE2_NO_UTF_CHECK,
                       data_.get(), context_.get());
  }

  const pcre2_code* code_;
  std::string_view text_;
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::string translated = FromOniguruma(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(Units(translated), translated.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                            &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) {
    throw FileError(fmt::format("the pattern {:?} is not valid: {}", pattern, Describe(error)));
  }
  // Where the system forbids executable memory this fails, and PCRE2 interprets the pattern.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

Regex Regex::Literal(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte)) != 0) pattern += '\\';
    pattern += byte;
  }
  return Regex(pattern);
}

void Regex::Partition(std::string_view text, const PartVisitor& visit) const {
  Search search(code_.get(), text);
  size_t visited = 0;
  for (size_t from = 0; from < text.size();) {
    const std::optional<std::string_view> match = search.Next(from);
    if (!match) break;
    const size_t start = match->data() - text.data();
    if (start > visited) visit(text.substr(visited, start - visited), false);
    from = visited = start + match->size();
    if (!match->empty()) {
      visit(*match, true);
    } else if (from < text.size()) {
      from += FirstCharacter(text.substr(from)).size();
    }
  }
  if (visited < text.size()) visit(text.substr(visited), false);
}

std::string Regex::Replace(std::string_view text, std::string_view replacement) const {
  std::string replaced;
  Partition(text, [&](std::string_view part, bool is_match) {
    replaced += is_match ? replacement : part;
  });
  return replaced;
}

bool Regex::Finds(std::string_view text) const {
  return Search(code_.get(), text).Next(0).has_value();
}

}  // namespace waybill::bpe
