// From the residual to each expert's input rows.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/rows/rows.h"
#include "device/blocks.h"

namespace waybill::cuda {

// Items in runs of `slots`, whose starts are `stride` bytes apart.
struct Runs {
  std::byte* first = nullptr;
  size_t stride = 0;
  int slots = 1;
  int item_bytes = 0;

  constexpr std::byte* At(int item) const {
    return first + item / slots * stride + Product(item % slots, item_bytes);
  }
};

// Tokens that have their experts, but no place among those experts' rows yet.
struct Records {
  Runs runs;
  RecordLayout layout;
  int top_k = 0;
};

constexpr int kNoPlace = -1;

// Until all tokens are counted, a place is a matrix and a row among that matrix's.
constexpr int kRowBits = 21;

// The rows that experts work on. An expert's rows are in the order of arrival, which may differ
// from run to run and changes no bit.
struct ExpertRows {
  RowBuffer input;
  int* counts;         // [matrix], zero before routing.
  int* places;         // [token][choice]: the row in `input`, or kNoPlace.
  float* row_weights;  // For each row of `input`.
  // From one expert's first row to the next's. With room for every token at every expert, a token
  // knows its place at once. Otherwise this is 0, and tokens wait as records.
  int stride;
};

struct RouteArguments {
  StepTable table;
  Residual residual;  // Without pending experts.
  const float* norm;
  Router router;
  int top_k;
  float* partial_logits;   // [row][group of inputs][expert], in whole tiles of experts.
  float* partial_squares;  // [row][group of inputs]. Only for ChooseAndPack().
  ExpertId* routes;        // Of the first row, in this layer.
  int route_stride;
  RowBuffer shared_input;  // For the shared experts. Optional.
  ExpertRows expert_rows;  // Has no counts if the records are to travel.
  Records records;
  int rank;

  // Of one group, and of all.
  constexpr int experts() const { return router.weights.shape.part_outputs[0]; }
  constexpr int padded_experts() const {
    return RoundUp(router.weights.shape.outputs(), kRouterTile);
  }
};

// ScoreExperts() comes first, and then one of the next two. ChooseExperts() writes the experts'
// rows if they have a stride, and else records that are to travel.
void ScoreExperts(const RouteArguments& arguments, int rows, int multiprocessors,
                  cudaStream_t stream);
void ChooseExperts(const RouteArguments& arguments, int rows, cudaStream_t stream);
void ChooseAndPack(const RouteArguments& arguments, int rows, cudaStream_t stream);

// Packs records that have arrived and been counted.
void PlaceRows(const Records& records, int count, const ExpertRows& rows, cudaStream_t stream);

// ExpertRows::places, apart for the two groups of experts. The text experts' rows come first.
struct GroupPlaces {
  int* text;
  int* image;
  int* first_image_row;
};

// Once all rows have their places.
void SplitPlaces(const ExpertRows& rows, int choices, int text_matrices, const GroupPlaces& out,
                 cudaStream_t stream);

}  // namespace waybill::cuda
