// What a checkpoint's config says about the quantization of its tensors.
#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/stored_codes.h"
#include "quant/scheme.h"

namespace waybill {

struct StoredFormat {
  // How a module, such as "model.layers.3.self_attn.o_proj", is stored if it holds codes. Empty if
  // the config says nothing of quantization.
  std::function<std::optional<CodeFormat>(std::string_view module)> codes_of;
  // The name, and the schemes of the layers that hold floats.
  Quantization rest;
  // Whether the config itself asks that such layers be quantized as they load.
  bool quantizes_floats = false;
  // Whether matrices of floats are [inputs, outputs]. If empty, their shapes tell.
  std::optional<bool> transposed;

  // How the checkpoint is served, going by one down projection of a routed expert and one dense
  // module. The first is empty if experts have no modules of their own.
  Quantization Served(std::string_view expert_down, std::string_view dense) const;
};

// Reads config.json and hf_quant_config.json, if they are there. Throws FileError, which names the
// key, for whatever cannot be read exactly.
StoredFormat ReadStoredFormat(const std::filesystem::path& folder);

// How `waybill quantize` stores a matrix of that scheme, and its `quantization_config` for those
// values of --quantization and --quant-group-size.
CodeFormat OwnCodeFormat(const Scheme& scheme);
nlohmann::json OwnQuantizationConfig(const std::string& quantization, int group_size);

}  // namespace waybill
