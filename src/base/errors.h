// Bad input is refused where it enters, with one of these. A message names the flag, file or field
// as the user spelled it, the value, and the remedy.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace waybill {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Flags that make no sense, or that this machine cannot honour.
class ConfigError : public Error {
 public:
  using Error::Error;
};

// A file that is absent, broken, or describes something that waybill does not serve.
class FileError : public Error {
 public:
  using Error::Error;
};

// A fault of one request. The server answers 400 and lives on.
class RequestError : public Error {
 public:
  RequestError(std::string field, const std::string& message)
      : Error(message), field_(std::move(field)) {}

  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

}  // namespace waybill
