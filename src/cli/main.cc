#include <malloc.h>

#include "cli/run.h"

namespace {

// Left alone, glibc raises its thresholds to the largest block that was freed, and then keeps twice
// that for every thread that ever held an upload or a long reply.
void ReturnLargeBlocksWhenFreed() {
  constexpr int kLargeBytes = 1 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargeBytes);
  mallopt(M_TRIM_THRESHOLD, kLargeBytes);
}

}  // namespace

int main(int argc, char** argv) {
  ReturnLargeBlocksWhenFreed();
  return waybill::Run({argv + 1, argv + argc});
}
