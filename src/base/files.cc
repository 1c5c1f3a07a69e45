#include "base/files.h"

#include <fmt/format.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/errors.h"
#include "base/json_text.h"

namespace waybill {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

}  // namespace

void ThrowUnreadable(const std::filesystem::path& path, int error_number) {
  std::error_code not_a_link;
  const std::filesystem::path target = std::filesystem::read_symlink(path, not_a_link);
  if (error_number == ENOENT && !not_a_link) {
    throw FileError(fmt::format("{} is a link to {}, which does not exist; download it again",
                                path.string(), target.string()));
  }
  throw FileError(fmt::format("cannot read {}: {}", path.string(),
                              std::generic_category().message(error_number)));
}

void RefuseLfsPointer(const std::filesystem::path& path, std::string_view start) {
  if (!start.starts_with("version https://git-lfs")) return;
  throw FileError(fmt::format("{} is a Git LFS pointer, not the file itself; run `git lfs pull`",
                              path.string()));
}

std::string ReadTextFile(const std::filesystem::path& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) ThrowUnreadable(path, errno);
  std::string text;
  std::array<char, 1 << 16> buffer;
  while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), file.get())) {
    text.append(buffer.data(), count);
  }
  if (std::ferror(file.get()) != 0) ThrowUnreadable(path, errno);
  RefuseLfsPointer(path, text);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw FileError(fmt::format("{} is in UTF-16; save it as UTF-8", path.string()));
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

nlohmann::json ReadJsonFile(const std::filesystem::path& path) {
  const std::string text = ReadTextFile(path);
  nlohmann::json json;
  try {
    json = ParseJson(text);
  } catch (const Error& error) {
    throw FileError(fmt::format("{} is not valid JSON ({}); mend it or download it again",
                                path.string(), error.what()));
  }
  if (!json.is_object()) {
    throw FileError(
        fmt::format("{} must hold a JSON object, not {}", path.string(), json.type_name()));
  }
  return json;
}

void WriteFile(const std::filesystem::path& path, std::string_view bytes) {
  File file(std::fopen(path.c_str(), "wbe"));
  if (file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
      std::fclose(file.release()) == 0) {
    return;
  }
  throw FileError(
      fmt::format("cannot write {}: {}", path.string(), std::generic_category().message(errno)));
}

}  // namespace waybill
