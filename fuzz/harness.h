// What the fuzz targets share. A target catches only the errors that its parser promises, so any
// other ends the program and counts as a finding.
#pragma once

#include <array>
#include <filesystem>
#include <span>
#include <string_view>

namespace waybill::fuzz {

// Each target defines this.
void Run(std::string_view input);

// An input holds several texts with this between them. seeds.py has it too.
constexpr std::string_view kSeparator = "\n====\n";

// Those that the input lacks are empty, and the last takes all the rest.
template <size_t kCount>
std::array<std::string_view, kCount> Parts(std::string_view input) {
  std::array<std::string_view, kCount> parts;
  for (std::string_view& part : std::span(parts).first(kCount - 1)) {
    part = input.substr(0, input.find(kSeparator));
    input.remove_prefix(std::min(input.size(), part.size() + kSeparator.size()));
  }
  parts.back() = input;
  return parts;
}

// A temporary folder, the same for every input.
const std::filesystem::path& Folder();

// Replaces that file of Folder(), or removes it if there are no bytes.
void PutFile(const std::filesystem::path& name, std::string_view bytes);

// Ends the program unless the promise holds.
void Require(bool holds, std::string_view promise);

// Whether `parse` ended without an error of one of those types.
template <class Refusal, class... Others>
bool Accepts(const auto& parse) {
  try {
    if constexpr (sizeof...(Others) > 0) return Accepts<Others...>(parse);
    parse();
    return true;
  } catch (const Refusal& refusal) {
    Require(*refusal.what() != '\0', "an error has a message");
    return false;
  }
}

}  // namespace waybill::fuzz
