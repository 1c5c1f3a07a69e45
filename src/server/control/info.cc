// What trainers and routers ask before they attach, in SGLang's words.
#include <array>
#include <cmath>

#include "server/control/routes.h"
#include "server/json/writer.h"

namespace waybill {
namespace {

void WriteModel(JsonWriter& json, const Backend& backend) {
  const EngineInfo& info = backend.model.info();
  const control::Weights weights = backend.engine->state().weights;
  json.Key("model_path").String(info.options.model.native());
  json.Key("tokenizer_path").String(info.options.model.native());
  json.Key("served_model_name").String(backend.model.name());
  json.Key("model_type").String(info.model_type).Key("is_generation").Bool(true);
  json.Key("weight_version").String(weights.version);
  json.Key("weight_checksum").String(weights.ChecksumText());
}

void WriteRanks(JsonWriter& json, const EngineInfo& info) {
  const ParallelOptions& parallel = info.options.parallel;
  json.Key("num_gpus").Int(parallel.ranks).Key("dp_size").Int(parallel.ranks);
  json.Key("ep_size").Int(parallel.expert_parallel ? parallel.ranks : 1);
  json.Key("tp_size").Int(1).Key("pp_size").Int(1);
  json.Key("nnodes").Int(parallel.ranks / parallel.local_ranks);
  json.Key("node_rank").Int(info.rank / parallel.local_ranks);
  json.Key("base_gpu_id").Int(0).Key("gpu_id_step").Int(1);
}

void WriteLimits(JsonWriter& json, const EngineInfo& info) {
  json.Key("context_length").Int(info.max_model_len);
  json.Key("max_running_requests").Int(info.max_num_seqs);
  json.Key("chunked_prefill_size").Int(info.max_num_batched_tokens);
  json.Key("max_total_num_tokens").Int(info.max_total_tokens);
  json.Key("mem_fraction_static").Number(info.options.gpu_memory_utilization);
  json.Key("disable_radix_cache").Bool(!info.options.prefix_caching);
}

void ServerInfo(Backend& backend, const Call& call) {
  const ServerOptions& options = backend.model.options();
  const EngineInfo& info = backend.model.info();
  JsonWriter json;
  WriteModel(json.BeginObject(), backend);
  json.Key("host").String(options.host).Key("port").Int(options.port);
  json.Key("device").String(info.on_gpu ? "cuda" : "cpu");
  json.Key("quantization").String(info.shape.quantization.name);
  WriteRanks(json, info);
  WriteLimits(json, info);
  json.Key("speculative_num_steps").Int(info.options.speculation.drafts);
  json.Key("disaggregation_mode").String("null");
  json.Key("enable_memory_saver").Bool(options.memory_saver);
  json.Key("enable_return_routed_experts").Bool(options.return_routed_experts);
  call.responder->Send({.body = json.EndObject().Take()});
}

void ModelInfo(Backend& backend, const Call& call) {
  JsonWriter json;
  WriteModel(json.BeginObject(), backend);
  call.responder->Send({.body = json.EndObject().Take()});
}

// One entry stands for all the ranks behind this port. It has the keys of both routes.
std::string LoadList(const Backend& backend) {
  const EngineInfo& info = backend.model.info();
  const EngineStats stats = backend.engine->Stats();
  const int64_t tokens = std::llround(stats.cache_usage * info.max_total_tokens);
  JsonWriter json;
  json.BeginList().BeginObject().Key("dp_rank").Int(info.rank);
  json.Key("num_running_reqs").Int(stats.running).Key("num_waiting_reqs").Int(stats.waiting);
  json.Key("num_reqs").Int(stats.running + stats.waiting);
  json.Key("num_tokens").Int(tokens).Key("num_used_tokens").Int(tokens);
  json.Key("max_total_num_tokens").Int(info.max_total_tokens);
  return json.Key("token_usage").Number(stats.cache_usage).EndObject().EndList().Take();
}

void Loads(Backend& backend, const Call& call) {
  call.responder->Send({.body = R"({"loads":)" + LoadList(backend) + "}"});
}

void OlderLoads(Backend& backend, const Call& call) {
  call.responder->Send({.body = LoadList(backend)});
}

constexpr std::array kRoutes = {
    Route{"GET", "/server_info", RouteKind::kInfo, ServerInfo},
    Route{"GET", "/get_server_info", RouteKind::kInfo, ServerInfo},
    Route{"GET", "/model_info", RouteKind::kInfo, ModelInfo},
    Route{"GET", "/get_model_info", RouteKind::kInfo, ModelInfo},
    Route{"GET", "/get_weight_version", RouteKind::kInfo, ModelInfo},
    Route{"GET", "/v1/loads", RouteKind::kInfo, Loads},
    Route{"GET", "/get_load", RouteKind::kInfo, OlderLoads},
};

}  // namespace

std::span<const Route> InfoRoutes() { return kRoutes; }

}  // namespace waybill
