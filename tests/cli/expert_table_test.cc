#include "cli/expert_table.h"

#include <gmock/gmock.h>

#include <numeric>
#include <sstream>
#include <vector>

namespace waybill {
namespace {

TEST(ExpertTableTest, ColumnsLineUpWhateverTheToken) {
  const std::vector<ExpertId> experts = {1, 63, 2, 40, 5, 6};
  const std::vector<TokenRoutes> tokens = {
      {" a\n", experts}, {"专家", experts}, {"\xff\x1b", experts}, {"abcdefghijklmnopq", experts}};
  EXPECT_EQ(ExpertTable(tokens, std::vector{1, 10}, /*experts=*/64, /*top_k=*/3),
            R"(token               layer 1   layer 10
--------------------------------------
" a\n"              1 63  2   40  5  6
"专家"              1 63  2   40  5  6
"\xff\x1b"          1 63  2   40  5  6
"abcdefghijklmno    1 63  2   40  5  6
)");
}

TEST(ExpertTableTest, ManyLayersContinueInFurtherTables) {
  std::vector<int> layers(24);
  std::iota(layers.begin(), layers.end(), 0);
  std::vector<ExpertId> experts(layers.size() * 8);
  std::iota(experts.begin(), experts.end(), 100);
  const std::string table = ExpertTable(std::vector{TokenRoutes{"a", experts}}, layers, 300, 8);
  for (const ExpertId expert : experts) {
    EXPECT_THAT(table, testing::HasSubstr(std::to_string(expert)));
  }
  std::istringstream lines(table);
  for (std::string line; std::getline(lines, line);) EXPECT_LE(line.size(), 100U);
}

}  // namespace
}  // namespace waybill
