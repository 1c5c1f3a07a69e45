#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace waybill {

class Engine;
struct TraceWriterCounters;

// What /metrics reports, under FastDeploy's names, vLLM's and our own. Each choice of a request is
// one observation. Times are in seconds. Thread-safe.
class Metrics {
 public:
  static constexpr std::string_view kContentType = "text/plain; version=0.0.4; charset=utf-8";

  explicit Metrics(std::string model_name);
  ~Metrics();

  void ObserveStart(double queue_time, double time_to_first_token);
  void ObserveTimePerToken(double time);
  void ObserveSuccess(double latency);

  // In Prometheus's text format.
  std::string Render(const Engine& engine, const TraceWriterCounters& traces) const;

 private:
  struct Observed;

  std::string model_name_;
  std::unique_ptr<Observed> observed_;
};

}  // namespace waybill
