#include <gmock/gmock.h>

#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "base/errors.h"
#include "base/files.h"
#include "replay/store.h"
#include "rollouts.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

std::set<std::string> List(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

class LocalStoreTest : public testing::Test {
 protected:
  std::unique_ptr<Store> Open(ReplayConfig config = {}, const RoutingShape& shape = SmallShape()) {
    config.local_store_dir = root;
    return OpenStore(config, shape);
  }

  TemporaryDirectory directory;
  fs::path root = directory.path() / "traces";
};

TEST_F(LocalStoreTest, WritesThePickleThatPaddleReads) {
  const RoutingShape shape{
      .layers = 2, .moe_layers = {1}, .experts = 4, .top_k = 2, .max_model_len = 3};
  Open({}, shape)->Put(std::array{MakeRollout("a", {3, 1, 0, 2}, shape)});
  EXPECT_EQ(ReadTextFile(root / "a/layer_0.pdtensor"),
            "\x80\x04"
            "cnumpy\nndarray\n((J\3\0\0\0J\2\0\0\0tX\3\0\0\0<i4cbuiltins\nbytearray\nB\x18\0\0\0"
            "\3\0\0\0\1\0\0\0\0\0\0\0\2\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\x85RtR."s);
  EXPECT_THAT(List(root), ElementsAre(".meta", ".tmp", "a"));
  EXPECT_THAT(List(root / "a"), ElementsAre("layer_0.pdtensor"));
  EXPECT_THAT(List(root / ".tmp"), IsEmpty());
}

TEST_F(LocalStoreTest, FusesLayerFirst) {
  Rollout rollout = MakeRollout("a", {0, 1, 2, 3, 4, 5, 6, 7});
  rollout.choice = 1;
  Open({.use_fused_put = true, .routing_dtype = RoutingDtype::kAuto})->Put(std::array{rollout});
  EXPECT_THAT(List(root / "a@1"), ElementsAre("a@1.pdtensor"));
  EXPECT_THAT(
      ReadTextFile(root / "a@1/a@1.pdtensor"),
      EndsWith("((J\2\0\0\0J\5\0\0\0J\2\0\0\0tX\3\0\0\0|u1cbuiltins\nbytearray\nB\x14\0\0\0"
               "\0\1\4\5\xff\xff\xff\xff\xff\xff\2\3\6\7\xff\xff\xff\xff\xff\xff\x85RtR."s));
}

TEST_F(LocalStoreTest, NarrowsIdsOnlyWhereNoneLooksLikePadding) {
  const std::pair<int, std::string> cases[] = {{253, "\xfc\0"s},
                                               {254, "\xfd\0\0\0"s},
                                               {256, "\xff\0\0\0"s},
                                               {257, "\0\1\0\0"s},
                                               {512, "\xff\1\0\0"s}};
  for (const auto& [experts, bytes] : cases) {
    RoutingShape shape = SmallShape();
    shape.experts = experts;
    shape.shared_experts = 1;
    Open({.pad_to_max_len = false, .routing_dtype = RoutingDtype::kAuto}, shape)
        ->Put(std::array{MakeRollout("a", {1, 2, static_cast<ExpertId>(experts - 1), 0})});
    EXPECT_THAT(ReadTextFile(root / "a/layer_1.pdtensor"),
                EndsWith("B"s + static_cast<char>(bytes.size()) + "\0\0\0"s + bytes + "\x85RtR."))
        << experts;
  }
}

TEST_F(LocalStoreTest, PadsToALongContext) {
  RoutingShape shape = SmallShape();
  shape.max_model_len = 100'001;
  Open({}, shape)->Put(std::array{MakeRollout("a")});
  EXPECT_TRUE(ReadTextFile(root / "a/layer_1.pdtensor")
                  .ends_with("\4\0\0\0\5\0\0\0"s + std::string(800'000, '\xff') + "\x85RtR."));
}

TEST_F(LocalStoreTest, RecordsWhatTheTraceBelongsTo) {
  Rollout rollout = MakeRollout("a", {0, 1, 2, 3, 4, 5, 6, 7});
  rollout.choice = 2;
  rollout.weight_versions = {{.version = "v\"7", .start = 0, .end = 2}};
  Open()->Put(std::array{rollout});
  // The hash is Python's zlib.crc32(struct.pack("<3i", 1, 2, 3)).
  EXPECT_EQ(ReadJsonFile(root / ".meta/a@2.json"), nlohmann::json::parse(R"({
      "format_version": 1, "id": "a", "choice": 2, "start": 0, "rows": 2, "stored_rows": 5,
      "fused": false, "dtype": "int32", "num_layers": 3, "moe_layers": [1, 2], "num_experts": 8,
      "top_k": 2, "prompt_tokens": 1, "total_tokens": 3, "tokens_crc32": 2967478931,
      "token_ids": [1, 2, 3],
      "weight_versions": [{"version": "v\"7", "start": 0, "end": 2}]})"));
}

TEST_F(LocalStoreTest, KeepsTracesAtStartAndReplacesOneWhole) {
  Open()->Put(std::array{MakeRollout("a")});
  const auto fused = Open({.use_fused_put = true});
  EXPECT_THAT(List(root / "a"), ElementsAre("layer_0.pdtensor", "layer_1.pdtensor"));
  fused->Put(std::array{MakeRollout("a")});
  EXPECT_THAT(List(root / "a"), ElementsAre("a.pdtensor"));
  EXPECT_EQ(ReadJsonFile(root / ".meta/a.json")["fused"], true);
  EXPECT_THAT(List(root / ".tmp"), IsEmpty());
}

TEST_F(LocalStoreTest, NeverShowsAPartOfATrace) {
  const auto store = Open();
  store->Put(std::array{MakeRollout("a")});
  const std::string whole = ReadTextFile(root / "a/layer_1.pdtensor");
  const std::jthread writer([&] {
    for (int i = 0; i < 50; ++i) store->Put(std::array{MakeRollout(std::to_string(i))});
  });
  for (int i = 0; i < 50; ++i) {
    while (!fs::exists(root / std::to_string(i))) std::this_thread::yield();
    EXPECT_EQ(ReadTextFile(root / std::to_string(i) / "layer_1.pdtensor"), whole);
  }
}

TEST_F(LocalStoreTest, ErasesExactlyOneKey) {
  const auto store = Open();
  for (const char* key : {"x:1", "x:10"}) store->Put(std::array{MakeRollout(key)});
  store->Erase(std::array{"x:1"s, "absent"s});
  EXPECT_THAT(List(root), ElementsAre(".meta", ".tmp", "x:10"));
  EXPECT_THAT(List(root / ".meta"), ElementsAre("x:10.json"));
}

TEST_F(LocalStoreTest, LeavesOtherFilesAlone) {
  const auto store = Open();
  fs::create_directory(root / "work");
  WriteFile(root / "work/notes", "mine");
  EXPECT_THAT([&] { store->Put(std::array{MakeRollout("work")}); },
              ThrowsMessage<FileError>(HasSubstr("is not a routing trace")));
  EXPECT_THROW(store->Erase(std::array{"work"s}), FileError);
  EXPECT_EQ(ReadTextFile(root / "work/notes"), "mine");
  EXPECT_THAT(List(root / ".tmp"), IsEmpty());
}

TEST_F(LocalStoreTest, OutlivesTheRemovalOfItsFolder) {
  const auto store = Open();
  fs::remove_all(root);
  store->Put(std::array{MakeRollout("a")});
  EXPECT_TRUE(fs::exists(root / "a/layer_0.pdtensor"));
}

TEST_F(LocalStoreTest, RefusesAtStartWhatCannotWork) {
  EXPECT_THAT([&] { Open({}, {.layers = 2}); }, ThrowsMessage<ConfigError>(HasSubstr("dense")));
  RoutingShape huge = SmallShape();
  huge.max_model_len = 1 << 28;
  EXPECT_THAT([&] { Open({.use_fused_put = true}, huge); },
              ThrowsMessage<ConfigError>(HasSubstr("4294967296 bytes")));
  WriteFile(root, "a file");
  EXPECT_THAT([&] { Open(); }, ThrowsMessage<ConfigError>(HasSubstr("local_store_dir")));
}

}  // namespace
}  // namespace waybill
