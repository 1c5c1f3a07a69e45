// A trace in the local store. Parts: its record; the file of each of three layers, the first of
// which also stands for a fused file.
#include "base/errors.h"
#include "cli/trace/stored_trace.h"
#include "harness.h"

namespace waybill::fuzz {

void Run(std::string_view input) {
  const auto [record, first, second, third] = Parts<4>(input);
  for (const char* name : {".meta", "key"}) std::filesystem::create_directory(Folder() / name);
  PutFile(".meta/key.json", record);
  PutFile("key/key.pdtensor", first);
  PutFile("key/layer_0.pdtensor", first);
  PutFile("key/layer_1.pdtensor", second);
  PutFile("key/layer_2.pdtensor", third);
  StoredTrace trace;
  if (!Accepts<FileError>([&] { trace = ReadStoredTrace(Folder() / "key"); })) return;
  Require(trace.tokens.size() == trace.rows + 1, "every token but the last has a row");
  Require(trace.ids.size() == trace.rows * trace.moe_layers.size() * trace.top_k, "rows are whole");
  for (const ExpertId id : trace.ids) Require(id < trace.experts, "every id is an expert's");
}

}  // namespace waybill::fuzz
