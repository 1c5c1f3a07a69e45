#include "cli/run.h"

int main(int argc, char** argv) { return waybill::Run({argv + 1, argv + argc}); }
