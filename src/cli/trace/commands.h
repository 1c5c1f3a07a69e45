// `waybill trace`, which reads the local store. Each command throws Error.
#pragma once

#include <filesystem>
#include <iosfwd>
#include <optional>
#include <string>

namespace waybill {

struct TraceOptions {
  std::string path;   // A trace's folder or, but for ShowTrace(), a whole store.
  std::string other;  // What DiffTraces() compares it with.
  double threshold = 0.999;
  std::string output = "expert-load.svg";
};

// Without the folder of a model, whose tokenizer spells the tokens, it shows their ids.
void ShowTrace(const TraceOptions& options, const std::optional<std::filesystem::path>& model,
               std::ostream& out);

// Whether every trace in `path` has its like in `other`: as long, and with every layer's overlap
// at the threshold or above.
bool DiffTraces(const TraceOptions& options, std::ostream& out);

void PlotTraces(const TraceOptions& options, std::ostream& out);

}  // namespace waybill
