#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace waybill {

// The whole file, without a leading byte order mark. Throws FileError, also for a dangling link or
// a Git LFS pointer.
std::string ReadTextFile(const std::filesystem::path& path);

// Throws FileError unless the file holds one JSON object.
nlohmann::json ReadJsonFile(const std::filesystem::path& path);

// Throws FileError if `start`, the first bytes of the file, is a Git LFS pointer.
void RefuseLfsPointer(const std::filesystem::path& path, std::string_view start);

// Throws the FileError that tells why `path` could not be opened, given errno.
[[noreturn]] void ThrowUnreadable(const std::filesystem::path& path, int error_number);

// Replaces the file's contents. Throws FileError.
void WriteFile(const std::filesystem::path& path, std::string_view bytes);

}  // namespace waybill
