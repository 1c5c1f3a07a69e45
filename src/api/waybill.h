// waybill inside another C++ program: load a model, roll it out, and take each rollout's routes.
// This is the whole public API. It needs only the standard library.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace waybill::api {

using Token = int32_t;

enum class Device : uint8_t { kAuto, kCuda, kCpu };

// Each means what the flag of that name does, and messages call it so.
struct Options {
  Device device = Device::kAuto;
  std::string quantization;
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  double gpu_memory_utilization = 0.9;
  int threads = 0;  // 0 for all that the process may use.
};

struct Message {
  std::string role;
  std::string content;
};

struct Prompt {
  std::vector<Token> tokens;
  std::optional<uint64_t> seed;  // With one, the rollouts do not depend on what else runs.
};

// The defaults are neutral, whatever the model's generation_config.json says.
struct Sampling {
  int n = 1;                      // Rollouts of each prompt.
  std::optional<int> max_tokens;  // By default, up to the context length.
  float temperature = 1;          // 0 is greedy.
  int top_k = 0;
  float top_p = 1;
  std::vector<Token> stop_tokens;  // Besides the model's own.
};

struct Rollout {
  std::vector<Token> tokens;    // The output, with its stop token.
  std::vector<float> logprobs;  // Of each, before temperature and truncation.
  bool stopped = false;         // By a stop token, and not by a length.
  // [row][MoE layer][top_k], with a row for each token of the prompt and the output but the last.
  std::vector<uint16_t> routes;
};

// A dense model has no MoE layers, and its rollouts no routes.
struct RoutingShape {
  std::vector<int> moe_layers;  // The index of each among all layers.
  int experts = 0;
  int top_k = 0;
};

// Any number of threads may use one, and their rollouts then share steps. A call that fails throws
// a std::runtime_error, whose message names the cause. Logs go to spdlog's default logger.
class Model {
 public:
  // `model` is a checkpoint's folder or a Hugging Face name.
  explicit Model(const std::string& model, const Options& options = {});
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  RoutingShape routing_shape() const;

  // Adds what the tokenizer does, such as a BOS.
  std::vector<Token> Encode(std::string_view text) const;
  // By the model's chat template, up to the start of the assistant's reply.
  std::vector<Token> EncodeChat(std::span<const Message> messages) const;
  // Leaves special tokens out.
  std::string Decode(std::span<const Token> tokens) const;

  // Waits for them all. The result is [prompt][sampling.n].
  std::vector<std::vector<Rollout>> RollOut(std::span<const Prompt> prompts,
                                            const Sampling& sampling = {});

  // Waits for the rollouts that have begun, so that each sees one set of weights, and then takes
  // those of a checkpoint with the same shape.
  void UpdateWeights(const std::string& folder);

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace waybill::api
