// Flags of FastDeploy, vLLM and SGLang that waybill has no option for. Launch scripts pass them, so
// each is either harmless, or refused with its reason.
#pragma once

#include <array>
#include <span>
#include <string_view>

namespace waybill {

struct ForeignFlag {
  const char* names;  // Separated by commas.
  bool takes_value = false;
  std::string_view refusal;  // Empty if the flag is accepted without effect.
  // Values that are accepted in spite of `refusal`.
  std::array<std::string_view, 2> neutral_values;
};

std::span<const ForeignFlag> ForeignFlags();

// Throws ConfigError, naming the flag, if it is refused with this value.
void CheckForeignFlag(const ForeignFlag& flag, std::string_view value);

// Whether FastDeploy's --graph-optimization-config leaves CUDA graphs on. Throws ConfigError.
bool ParseGraphConfig(std::string_view json);

}  // namespace waybill
