#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "base/errors.h"

namespace waybill {

// Whether `action` throws a FileError whose message holds every one of `parts`.
inline testing::AssertionResult FailsNaming(const std::function<void()>& action,
                                            std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const FileError& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) != std::string_view::npos) continue;
      return testing::AssertionFailure() << '"' << error.what() << "\" lacks \"" << part << '"';
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace waybill
