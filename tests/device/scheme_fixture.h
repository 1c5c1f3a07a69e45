#pragma once

#include <ostream>
#include <string>
#include <tuple>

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

// Runs as SCHEME/SchemeTest.NAME/BACKEND.
class SchemeTest : public DeviceFixture<std::tuple<SchemeFlags, Backend>> {
 protected:
  Backend backend() const override { return std::get<Backend>(GetParam()); }

  Quantization quantization() const {
    const auto& flags = std::get<SchemeFlags>(GetParam());
    return ParseQuantization(flags.name, flags.group_size);
  }
};

}  // namespace waybill
