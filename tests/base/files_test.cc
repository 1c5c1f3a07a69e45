#include "base/files.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json_text.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(FilesTest, DropsAByteOrderMark) {
  const TemporaryDirectory folder;
  WriteFile(folder.path() / "a", "\xef\xbb\xbf{}");
  EXPECT_EQ(ReadTextFile(folder.path() / "a"), "{}");
}

TEST(FilesTest, NamesADanglingLinkAndItsTarget) {
  const TemporaryDirectory folder;
  std::filesystem::create_symlink("blobs/1234", folder.path() / "config.json");
  EXPECT_THAT([&] { ReadTextFile(folder.path() / "config.json"); },
              ThrowsMessage<FileError>(AllOf(HasSubstr("config.json"), HasSubstr("blobs/1234"))));
}

TEST(FilesTest, GivesTheRemedyForAnLfsPointer) {
  const TemporaryDirectory folder;
  WriteFile(folder.path() / "a", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT([&] { ReadTextFile(folder.path() / "a"); },
              ThrowsMessage<FileError>(HasSubstr("git lfs pull")));
}

TEST(FilesTest, RefusesJsonThatIsNestedTooDeepButNotBracketsInAString) {
  const auto nested = [](int lists) {
    return R"({"a": )" + std::string(lists, '[') + std::string(lists, ']') + '}';
  };
  const TemporaryDirectory folder;
  WriteFile(folder.path() / "a", nested(128));
  EXPECT_THAT([&] { ReadJsonFile(folder.path() / "a"); },
              ThrowsMessage<FileError>(HasSubstr("nested over 128 deep")));
  EXPECT_THROW(ParseJsonFlag("--flag", nested(60'000), "{}"), ConfigError);
  EXPECT_TRUE(ParseJson(nested(127)).is_object());
  EXPECT_TRUE(ParseJson(R"("\")" + std::string(999, '[') + '"').is_string());
}

TEST(FilesTest, ReportsAFullDisk) {
  EXPECT_THAT([] { WriteFile("/dev/full", "x"); }, ThrowsMessage<FileError>(HasSubstr("space")));
}

}  // namespace
}  // namespace waybill
