#include "server/failure.h"

#include <exception>
#include <string_view>

#include "engine/engine.h"
#include "server/json/writer.h"

namespace waybill {
namespace {

std::string_view TypeOf(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

}  // namespace

std::string Failure::ToJson() const {
  JsonWriter json;
  json.BeginObject().Key("error").BeginObject();
  json.Key("message").String(message).Key("type").String(TypeOf(status)).Key("param");
  field.empty() ? json.Null() : json.String(field);
  return json.Key("code").Int(status).EndObject().EndObject().Take();
}

Failure CurrentFailure() {
  try {
    throw;
  } catch (const NotFoundError& error) {
    return {404, error.what(), error.field()};
  } catch (const RequestError& error) {
    return {400, error.what(), error.field()};
  } catch (const QueueFullError& error) {
    return {429, error.what()};
  } catch (const EngineFailedError& error) {
    return {503, error.what()};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

}  // namespace waybill
