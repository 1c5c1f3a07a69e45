#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

#include "base/errors.h"
#include "base/files.h"
#include "parallel/placement.h"

namespace waybill {
namespace {

using Json = nlohmann::json;

// In both, `where` is the file and the path to the value.
std::vector<ExpertId> ReadRank(const Json& list, const std::string& where, int experts) {
  if (!list.is_array() || list.empty()) {
    throw FileError(fmt::format("{} must list the rank's experts, at least one", where));
  }
  std::vector<ExpertId> held;
  for (const Json& id : list) {
    const double number = id.is_number() ? id.get<double>() : -1;
    if (number < 0 || number >= experts || std::trunc(number) != number) {
      throw FileError(fmt::format(
          "{} holds {}; the model's experts are the integers 0 to {}", where,
          id.is_number() ? id.dump() : std::string("a JSON ") + id.type_name(), experts - 1));
    }
    held.push_back(id.get<ExpertId>());
  }
  std::ranges::sort(held);
  if (const auto twice = std::ranges::adjacent_find(held); twice != held.end()) {
    throw FileError(
        fmt::format("{} lists expert {} twice; put its copies on different ranks", where, *twice));
  }
  return held;
}

LayerPlacement ReadLayer(const Json& lists, const std::string& where, int experts, int ranks) {
  if (!lists.is_array() || std::ssize(lists) != ranks) {
    throw FileError(fmt::format(
        "{} must hold a list of experts for each of the {} ranks of --data-parallel-size", where,
        ranks));
  }
  LayerPlacement layer;
  std::vector<bool> placed(experts);
  for (const Json& list : lists) {
    layer.push_back(ReadRank(list, fmt::format("{}[{}]", where, layer.size()), experts));
    for (const ExpertId expert : layer.back()) placed[expert] = true;
  }
  if (const auto absent = std::ranges::find(placed, false); absent != placed.end()) {
    throw FileError(
        fmt::format("{} puts expert {} on no rank; add it to one", where, absent - placed.begin()));
  }
  return layer;
}

}  // namespace

Placement ReadPlacement(const std::filesystem::path& file, const DecoderShape& model, int ranks) {
  Json json = ReadJsonFile(file);
  const Json& layers = json["layers"];
  const auto count = layers.is_array() ? std::ssize(layers) : 0;
  if (count != model.moe_layers && count != model.moe_layers + 1) {
    throw FileError(fmt::format(
        "{}: \"layers\" lists {} layers; list the model's {} MoE layers, and then its draft layer "
        "if you wish",
        file.string(), count, model.moe_layers));
  }
  Placement placement;
  for (const Json& lists : layers) {
    const std::string where = fmt::format("{}: layers[{}]", file.string(), placement.size());
    placement.push_back(ReadLayer(lists, where, model.experts, ranks));
  }
  // A draft layer without an entry is placed as the layer before it.
  placement.resize(model.moe_layers + model.draft_layers, LayerPlacement(placement.back()));
  return placement;
}

}  // namespace waybill
