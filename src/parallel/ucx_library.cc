#include "parallel/ucx_library.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <csignal>

#include "base/errors.h"

namespace waybill {
namespace {

[[noreturn]] void ThrowUnusable() {
  throw ConfigError(
      fmt::format("expert parallelism on the CPU needs UCX, which could not be loaded ({}); "
                  "install UCX, or use a bundle from scripts/bundle, which includes it",
                  dlerror()));
}

void* Open() {
  // UCX would make SIGHUP turn on its debug log instead of ending the process.
  struct sigaction hang_up = {};
  sigaction(SIGHUP, nullptr, &hang_up);
  void* library = dlopen("libucp.so.0", RTLD_NOW);
  sigaction(SIGHUP, &hang_up, nullptr);
  if (library == nullptr) ThrowUnusable();
  return library;
}

UcxLibrary Load() {
  void* library = Open();
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) ThrowUnusable();
  };
  UcxLibrary ucx = {};
  find(ucx.config_read, "ucp_config_read");
  find(ucx.config_modify, "ucp_config_modify");
  find(ucx.config_release, "ucp_config_release");
  find(ucx.init_version, "ucp_init_version");
  find(ucx.cleanup, "ucp_cleanup");
  find(ucx.worker_create, "ucp_worker_create");
  find(ucx.worker_destroy, "ucp_worker_destroy");
  find(ucx.worker_query, "ucp_worker_query");
  find(ucx.worker_release_address, "ucp_worker_release_address");
  find(ucx.worker_progress, "ucp_worker_progress");
  find(ucx.worker_get_efd, "ucp_worker_get_efd");
  find(ucx.worker_arm, "ucp_worker_arm");
  find(ucx.ep_create, "ucp_ep_create");
  find(ucx.ep_query, "ucp_ep_query");
  find(ucx.ep_close_nbx, "ucp_ep_close_nbx");
  find(ucx.tag_send_nbx, "ucp_tag_send_nbx");
  find(ucx.tag_recv_nbx, "ucp_tag_recv_nbx");
  find(ucx.request_check_status, "ucp_request_check_status");
  find(ucx.request_cancel, "ucp_request_cancel");
  find(ucx.request_free, "ucp_request_free");
  find(ucx.status_string, "ucs_status_string");
  return ucx;
}

}  // namespace

const UcxLibrary& LoadUcx() {
  static const UcxLibrary ucx = Load();
  return ucx;
}

}  // namespace waybill
