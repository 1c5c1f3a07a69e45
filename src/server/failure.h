#pragma once

#include <string>

#include "base/errors.h"
#include "server/http/message.h"

namespace waybill {

// Why a request gets no result, in the one form that every route uses.
struct Failure {
  int status = 500;
  std::string message;
  std::string field;  // If one is at fault.

  // {"error": {"message", "type", "param", "code"}}
  std::string ToJson() const;
  HttpResponse ToResponse() const { return {.status = status, .body = ToJson()}; }
};

// A request for something that this server does not have. It gets a 404.
class NotFoundError : public RequestError {
 public:
  using RequestError::RequestError;
};

// What the exception that is being handled means to a client.
Failure CurrentFailure();

inline Failure ShuttingDown() { return {503, "the server is shutting down"}; }

}  // namespace waybill
