#include "base/sidecar.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/files.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

class SidecarTest : public testing::Test {
 protected:
  SidecarTest() {
    WriteFile(directory_.path() / "probe.py", R"(
import os, time
from waybill.sidecar.channel import Frame, serve
serve({
    "echo": lambda request: request,
    "is_open": lambda request: Frame({"open": os.path.exists("/proc/self/fd/77")}),
    "raise": lambda request: 1 / 0,
    "exit": lambda request: os._exit(7),
    "hang": lambda request: time.sleep(1000),
}))");
    setenv("PYTHONPATH", directory_.path().c_str(), /*replace=*/1);
  }

  static nlohmann::json Call(Sidecar& sidecar, const char* name,
                             std::chrono::milliseconds timeout = 10min) {
    return sidecar.Call({{"call", name}}, {}, timeout);
  }

 private:
  TemporaryDirectory directory_;
};

TEST_F(SidecarTest, CarriesLargeFramesOutlivesAnExceptionAndInheritsNoFile) {
  ASSERT_EQ(dup2(STDERR_FILENO, 77), 77);
  Sidecar sidecar("probe", [](const std::string& how) { ADD_FAILURE() << how; });
  close(77);
  EXPECT_EQ(Call(sidecar, "is_open")["open"], false);
  EXPECT_THAT([&] { Call(sidecar, "raise"); }, ThrowsMessage<Error>(HasSubstr("ZeroDivision")));

  const std::string large(5'000'000, '\0');
  const std::array<std::string_view, 3> parts = {"a", large, "z"};
  const nlohmann::json request = {{"call", "echo"}, {"text", "é\n"}};
  std::string echoed;
  EXPECT_EQ(sidecar.Call(request, parts, 10min, echoed), request);
  EXPECT_TRUE(echoed == "a" + large + "z");
}

TEST_F(SidecarTest, ReportsADeath) {
  std::string heard;
  Sidecar sidecar("probe", [&](const std::string& how) { heard = how; });
  EXPECT_THAT([&] { Call(sidecar, "exit"); }, ThrowsMessage<Error>(HasSubstr("status 7")));
  EXPECT_EQ(heard, "exited with status 7");
  EXPECT_FALSE(sidecar.alive());
  EXPECT_THROW(Call(sidecar, "echo"), Error);
}

TEST_F(SidecarTest, KillsOneThatDoesNotAnswer) {
  Sidecar sidecar("probe");
  EXPECT_THAT([&] { Call(sidecar, "hang", 10ms); }, ThrowsMessage<Error>(HasSubstr("in time")));
  EXPECT_FALSE(sidecar.alive());
}

}  // namespace
}  // namespace waybill
