#include "device/result_sizes.h"

#include <algorithm>

namespace waybill {

ResultSizes::ResultSizes(const DecoderShape& shape, const Step& step)
    : draws(step.draws.size()),
      probes(step.probes.size()),
      routes(Product(step.tokens.size(), shape.moe_layers, shape.top_k)) {
  for (const Draw& draw : step.draws) {
    if (draw.tops.count > 0) tops = std::max<size_t>(tops, draw.tops.first + draw.tops.count);
    kept_sets = std::max(kept_sets, Product(draw.kept_set + 1, KeptSetWords(shape.vocabulary)));
  }
}

}  // namespace waybill
