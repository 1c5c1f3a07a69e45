#include "checkpoint/config_file.h"

#include <gtest/gtest.h>

#include "base/files.h"
#include "support/file_errors.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

ConfigFile Parse(std::string_view text) {
  const TemporaryDirectory folder;
  WriteFile(folder.path() / "config.json", text);
  return ConfigFile(folder.path() / "config.json");
}

TEST(ConfigFileTest, TakesNumbersHoweverTheyAreWritten) {
  const ConfigFile file = Parse(
      "\xef\xbb\xbf"
      R"({"a": 4096.0, "b": 1e3, "c": 7, "d": [1.0, 2]})");
  EXPECT_EQ(file.Int("a", 1, 4096), 4096);
  EXPECT_EQ(file.Int("b", 1, 4096), 1000);
  EXPECT_EQ(file.Number("c", 0, 10), 7.0);
  EXPECT_EQ(file.Ints("d"), (std::vector{1, 2}));
  EXPECT_EQ(file.Ints("c"), std::vector{7});
}

TEST(ConfigFileTest, NullAbsentAndEmptyKeysHaveNoValue) {
  const ConfigFile file = Parse(R"({"null": null, "": 1, "nothing": {}})");
  for (const char* key : {"null", "absent", ""}) {
    EXPECT_FALSE(file.Has(key) || file.Bool(key) || file.Int(key, 0, 1) || file.Number(key, 0, 1) ||
                 file.String(key) || file.Object(key))
        << key;
    EXPECT_TRUE(file.Ints(key).empty() && file.Strings(key).empty()) << key;
  }
  EXPECT_TRUE(file.IsNull("null"));
  EXPECT_FALSE(file.IsNull("absent"));
  EXPECT_FALSE(file.Object("nothing"));
}

TEST(ConfigFileTest, AnErrorNamesTheFileTheKeyAndTheValue) {
  const ConfigFile file = Parse(R"({"half": 1.5, "text": "12", "huge": 18446744073709551615,
                                    "list": [1, "x"], "outer": {"inner": -1}})");
  EXPECT_TRUE(FailsNaming([&] { file.Int("half", 0, 9); }, {"config.json: half is 1.5", "whole"}));
  EXPECT_TRUE(FailsNaming([&] { file.Int("text", 0, 99); }, {R"(text is "12")"}));
  EXPECT_TRUE(FailsNaming([&] { file.Int("huge", -1, 9); }, {"huge is 18446744073709551615"}));
  EXPECT_TRUE(FailsNaming([&] { file.Bool("text"); }, {"true or false"}));
  EXPECT_TRUE(FailsNaming([&] { file.String("half"); }, {"a string"}));
  EXPECT_TRUE(FailsNaming([&] { file.Object("list"); }, {"list is a list", "an object"}));
  EXPECT_TRUE(FailsNaming([&] { file.Ints("list"); }, {R"(not "x")"}));
  EXPECT_TRUE(FailsNaming([&] { file.Strings("list"); }, {"not 1"}));
  EXPECT_TRUE(FailsNaming([&] { file.Object("outer")->Number("inner", 0, 1); },
                          {"config.json: outer.inner is -1", "from 0 to 1"}));
}

TEST(ConfigFileTest, DeepNestingDoesNotOverflowTheStack) {
  const auto nested = [](int depth) {
    return R"({"a": {"b": )" + std::string(depth, '[') + std::string(depth, ']') + "}}";
  };
  const ConfigFile file = Parse(nested(100));
  EXPECT_TRUE(FailsNaming([&] { file.Object("a")->Ints("b"); }, {"a.b is a list"}));
  EXPECT_TRUE(FailsNaming([&] { Parse(nested(200'000)); }, {"config.json", "nested over 128"}));
}

}  // namespace
}  // namespace waybill
