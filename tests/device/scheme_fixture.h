#pragma once

#include <ostream>
#include <string>
#include <tuple>

#include "base/errors.h"
#include "quant/scheme.h"
#include "rig.h"
#include "support/backends.h"

namespace waybill {

// The values of --quantization and --quant-group-size.
struct SchemeFlags {
  const char* name;
  int group_size = 0;
};

inline void PrintTo(const SchemeFlags& flags, std::ostream* out) { *out << flags.name; }

// Runs as SCHEME/SchemeTest.NAME/BACKEND, and skips the schemes that a back end refuses.
class SchemeTest : public DeviceFixture<std::tuple<SchemeFlags, Backend>> {
 protected:
  Backend backend() const override { return std::get<Backend>(GetParam()); }

  Quantization quantization() const {
    const auto& flags = std::get<SchemeFlags>(GetParam());
    return ParseQuantization(flags.name, flags.group_size);
  }

  void SetUp() override {
    DeviceFixture::SetUp();
    if (IsSkipped()) return;
    try {
      device().CheckSupport(WithExperts(SmallShape(128, quantization()), 2, 2, 128, 128));
    } catch (const ConfigError& refusal) {
      GTEST_SKIP() << refusal.what();
    }
  }
};

}  // namespace waybill
