#include "engine/model_choice.h"

namespace waybill {

ModelConfig ReadChosenModel(const EngineOptions& options, bool with_draft) {
  ModelConfig config = ReadModelConfig(
      options.model, ParseQuantization(options.quantization, options.quant_group_size), with_draft);
  config.shape.fp8_cache = options.fp8_cache;
  config.int8_head = options.int8_head;
  return config;
}

}  // namespace waybill
