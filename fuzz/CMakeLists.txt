# With WAYBILL_FUZZ each target is a libFuzzer program. Without, it only replays inputs.
add_library(waybill_fuzz_harness OBJECT harness.cc)
target_link_libraries(waybill_fuzz_harness PUBLIC waybill_test_support)
add_library(waybill_fuzz_replay OBJECT replay.cc)
target_link_libraries(waybill_fuzz_replay PRIVATE fmt::fmt)
add_library(waybill_json_mutator OBJECT json_mutator.cc)

if(WAYBILL_FUZZ)
  # Coverage guides the fuzzer. The kernels have no parser, and would only be slowed.
  foreach(module base checkpoint text image replay parallel model scheduler engine server cli)
    target_compile_options(waybill_${module} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()

# waybill_fuzzer(NAME [JSON] library...) makes the program NAME_fuzzer of NAME.cc. JSON says that
# most of its input is that.
function(waybill_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg JSON "" "")
  set(target ${name}_fuzzer)
  add_executable(${target} ${name}.cc)
  target_link_libraries(${target} PRIVATE waybill_fuzz_harness ${arg_UNPARSED_ARGUMENTS})
  if(WAYBILL_FUZZ)
    # The linker keeps one copy of each template, so these need coverage too.
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    if(arg_JSON)
      target_link_libraries(${target} PRIVATE waybill_json_mutator)
    endif()
  else()
    target_compile_options(${target} PRIVATE -O0)
    target_link_libraries(${target} PRIVATE waybill_fuzz_replay)
  endif()
endfunction()

waybill_fuzzer(config JSON waybill_cli)
waybill_fuzzer(image waybill_image waybill_replay)
waybill_fuzzer(jinja waybill_text)
waybill_fuzzer(message waybill_engine)
waybill_fuzzer(reply waybill_text)
waybill_fuzzer(request JSON waybill_server spdlog::spdlog)
waybill_fuzzer(safetensors JSON waybill_checkpoint)
waybill_fuzzer(tokenizer JSON waybill_text)
waybill_fuzzer(trace JSON waybill_cli)
