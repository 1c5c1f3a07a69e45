#include "base/files.h"

#include <gmock/gmock.h>

#include "base/errors.h"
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

TEST(FilesTest, ReportsAFullDisk) {
  EXPECT_THAT([] { WriteFile("/dev/full", "x"); }, ThrowsMessage<FileError>(HasSubstr("space")));
}

}  // namespace
}  // namespace waybill
