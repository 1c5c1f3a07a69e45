// Each adds one command to the program, with flags that fill `line`, and returns it.
#pragma once

#include "cli/command_line.h"
#include "cli/flags/parser.h"

namespace waybill {

Flags AddServe(Flags program, CommandLine& line);
Flags AddMultiApiServer(Flags program, CommandLine& line);
Flags AddGenerate(Flags program, CommandLine& line);
Flags AddQuantize(Flags program, CommandLine& line);
Flags AddInspect(Flags program, CommandLine& line);
Flags AddTrace(Flags program, CommandLine& line);
Flags AddBench(Flags program, CommandLine& line);

}  // namespace waybill
