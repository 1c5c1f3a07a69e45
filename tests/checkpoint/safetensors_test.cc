#include "checkpoint/safetensors.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <chrono>

#include "base/files.h"
#include "support/file_errors.h"
#include "support/safetensors_writer.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

std::vector<float> Values(const StoredTensor& tensor) { return tensor.ReadFloats(); }

std::vector<float> Rows(const StoredTensor& tensor, const RowRange& rows) {
  std::vector<float> values(tensor.elements() / rows.all * rows.count);
  tensor.ReadRows(rows, reinterpret_cast<std::byte*>(values.data()));
  return values;
}

class SafetensorsTest : public testing::Test {
 protected:
  fs::path Path(std::string_view name = "model.safetensors") const { return folder_.path() / name; }
  StoredTensors Open() const { return OpenCheckpoint(folder_.path()); }

  testing::AssertionResult OpenFails(std::initializer_list<std::string_view> parts) const {
    return FailsNaming([&] { Open(); }, parts);
  }

  void WriteOne() const { WriteSafetensors(Path(), {{"w", {{3, 2}, {1, 2, 3, 4, 5, 6}}}}); }

  void WriteShards() const {
    WriteSafetensors(Path("1.safetensors"), {{"a", {{1}, {1}}}, {"b", {{1}, {-1}}}});
    WriteSafetensors(Path("2.safetensors"), {{"b", {{1}, {2}}}, {"a", {{1}, {-1}}}});
    WriteIndex(R"({"a": "1.safetensors", "b": "2.safetensors"})");
  }

  void WriteIndex(const std::string& weight_map) const {
    WriteFile(Path("model.safetensors.index.json"), R"({"weight_map": )" + weight_map + "}");
  }

 private:
  TemporaryDirectory folder_;
};

TEST_F(SafetensorsTest, ReadsTensorsAndRowsBehindAHeaderOfOddLength) {
  WriteOne();
  const StoredTensor tensor = Open().at("w");
  EXPECT_EQ(tensor.offset % 2, 1);
  EXPECT_EQ(tensor.shape, (std::vector<int64_t>{3, 2}));
  EXPECT_EQ(Values(tensor), (std::vector<float>{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(Rows(tensor, {3, 1, 2}), (std::vector<float>{3, 4, 5, 6}));
  EXPECT_EQ(Rows(tensor, {2, 1, 1, /*transposed=*/true}), (std::vector<float>{2, 4, 6}));
}

TEST_F(SafetensorsTest, ReadsHalvesScalarsAndEmptyTensors) {
  WriteFile(Path(), SafetensorsBytes(R"({"h": {"dtype": "F16", "shape": [], "data_offsets": [2, 4]},
                               "e": {"dtype": "F32", "shape": [0, 9], "data_offsets": [2, 2]},
                               "b": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}})",
                                     "\xc0\x3f\x80\xc1"));
  const StoredTensors tensors = Open();
  EXPECT_EQ(Values(tensors.at("b")), std::vector{1.5f});
  EXPECT_EQ(Values(tensors.at("h")), std::vector{-2.75f});
  EXPECT_EQ(tensors.at("e").elements(), 0);
}

TEST_F(SafetensorsTest, ReadsAFileThatTheReferenceLibraryWrote) {
  const StoredTensor table = OpenCheckpoint("models/sums").at("model.embed_tokens.weight");
  EXPECT_EQ(table.dtype(), DType::kBf16);
  EXPECT_EQ(table.shape.size(), 2);
}

TEST_F(SafetensorsTest, TheIndexDecidesAndStraysAreIgnored) {
  WriteShards();
  WriteFile(Path("stray.safetensors"), "junk");
  const StoredTensors tensors = Open();
  EXPECT_EQ(Values(tensors.at("a")), std::vector{1.0f});
  EXPECT_EQ(Values(tensors.at("b")), std::vector{2.0f});
}

TEST_F(SafetensorsTest, FollowsLinksToBlobsAndNamesADanglingOne) {
  const TemporaryDirectory blobs;
  WriteShards();
  fs::rename(Path("2.safetensors"), blobs.path() / "9f86d0");
  fs::create_symlink(blobs.path() / "9f86d0", Path("2.safetensors"));
  EXPECT_EQ(Values(Open().at("b")), std::vector{2.0f});
  fs::remove(blobs.path() / "9f86d0");
  EXPECT_TRUE(OpenFails({"2.safetensors is a link", "9f86d0", "download"}));
}

TEST_F(SafetensorsTest, NamesWhatIsAbsent) {
  EXPECT_TRUE(OpenFails({"neither model.safetensors", "--load-format dummy"}));
  WriteShards();
  WriteIndex(R"({"a": "1.safetensors", "c": "2.safetensors"})");
  EXPECT_TRUE(OpenFails({R"(2.safetensors lacks "c")", "download"}));
  fs::remove(Path("1.safetensors"));
  EXPECT_TRUE(OpenFails({"1.safetensors is absent", "download"}));
  WriteIndex("[]");
  EXPECT_TRUE(OpenFails({"index.json has no weight_map"}));
}

TEST_F(SafetensorsTest, AnIndexCannotLeaveTheFolder) {
  for (const std::string shard : {R"("../x")", R"("/x")", R"("a/../../x")", R"("")", "7"}) {
    WriteIndex(R"({"a": )" + shard + "}");
    EXPECT_TRUE(OpenFails({"a file in the model's folder"})) << shard;
  }
}

TEST_F(SafetensorsTest, RefusesAFileCutAtAnyLengthOrExtended) {
  WriteOne();
  const uintmax_t size = fs::file_size(Path());
  fs::resize_file(Path(), size + 1);
  EXPECT_TRUE(OpenFails({"its header describes"}));
  for (uintmax_t length = size; length-- > 0;) {
    fs::resize_file(Path(), length);
    EXPECT_TRUE(OpenFails({"model.safetensors is not a whole", "download"})) << length;
  }
}

TEST_F(SafetensorsTest, RefusesWhatIsNoSafetensorsFile) {
  WriteFile(Path(), "version https://git-lfs.github.com/spec/v1\noid sha256:9f86d0\nsize 12\n");
  EXPECT_TRUE(OpenFails({"git lfs pull"}));
  WriteFile(Path(), "<!DOCTYPE html><title>Sign in</title>");
  EXPECT_TRUE(OpenFails({"claims a header of"}));
  fs::remove(Path());
  ASSERT_EQ(mkfifo(Path().c_str(), 0600), 0);
  EXPECT_TRUE(OpenFails({"not a regular file"}));
}

TEST_F(SafetensorsTest, RefusesHeadersThatLie) {
  const auto entry = [](const std::string& shape, const std::string& offsets) {
    return R"({"dtype": "F32", "shape": )" + shape + R"(, "data_offsets": )" + offsets + "}";
  };
  const std::vector<std::pair<std::string, std::string_view>> cases = {
      {"7", "lacks a valid"},
      {entry("[-2]", "[0, 8]"), "lacks a valid"},
      {entry("[2.0]", "[0, 8]"), "lacks a valid"},
      {entry("[2]", "[0, 8, 8]"), "lacks a valid"},
      {entry("[2]", "[18446744073709551608, 0]"), "lacks a valid"},
      {entry("[3]", "[0, 8]"), "does not match"},
      {entry("[2]", "[8, 0]"), "does not match"},
      {entry("[4611686018427387906]", "[0, 8]"), "does not match"},  // 8 bytes, modulo 2^64.
      {entry("[1]", "[4, 8]"), "gap"},
      {entry("[2]", "[0, 8]") + R"(, "v": )" + entry("[1]", "[4, 8]"), "overlap"},
      {std::string(100'000, '['), "not a JSON object"},
  };
  for (const auto& [value, fault] : cases) {
    WriteFile(Path(), SafetensorsBytes(R"({"w": )" + value + "}", "12345678"));
    EXPECT_TRUE(OpenFails({fault})) << value.substr(0, 200);
  }
}

TEST_F(SafetensorsTest, RefusesOtherTypes) {
  WriteFile(Path(),
            SafetensorsBytes(R"({"w": {"dtype": "F8_E5M2", "shape": [1], "data_offsets": [0, 1]}})",
                             "x"));
  EXPECT_TRUE(OpenFails({R"("w")", "F8_E5M2", "--quantization"}));
}

TEST_F(SafetensorsTest, AFileMayBeDeletedOnceOpen) {
  WriteOne();
  const StoredTensor tensor = Open().at("w");
  fs::remove(Path());
  EXPECT_EQ(Values(tensor).back(), 6);
}

TEST_F(SafetensorsTest, AFileThatIsCutOrRewrittenOnceOpenGivesAnError) {
  WriteOne();
  fs::last_write_time(Path(), fs::last_write_time(Path()) - std::chrono::hours(1));
  const StoredTensor tensor = Open().at("w");
  WriteOne();
  EXPECT_TRUE(FailsNaming([&] { Values(tensor); }, {"model.safetensors changed"}));
  fs::resize_file(Path(), 0);
  EXPECT_TRUE(FailsNaming([&] { Values(tensor); }, {"model.safetensors changed"}));
}

}  // namespace
}  // namespace waybill
