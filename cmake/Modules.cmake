# A module may use only those before it.
set(WAYBILL_MODULES
    base quant checkpoint text image device cpu cuda cache replay parallel model scheduler engine
    api server benchmark cli)

# Each module's headers are reached through a folder that holds nothing else, so including a module
# that is not among USES (or theirs) fails to compile.
function(waybill_expose_headers target name folder)
  set(include_dir ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${include_dir})
  file(CREATE_LINK ${folder} ${include_dir}/${name} SYMBOLIC)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${include_dir}>)
endfunction()

# waybill_module(NAME [USES module...] [PUBLIC library...] [PRIVATE library...]
#                [EXCLUDE regex | ONLY source])
# Makes the library waybill_NAME of the sources in and below the current folder.
function(waybill_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "EXCLUDE;ONLY" "USES;PUBLIC;PRIVATE")
  list(FIND WAYBILL_MODULES ${name} level)
  list(SUBLIST WAYBILL_MODULES 0 ${level} allowed)
  foreach(used IN LISTS arg_USES)
    if(NOT used IN_LIST allowed)
      message(FATAL_ERROR "${name} may not use ${used}: see the order in cmake/Modules.cmake")
    endif()
  endforeach()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
  if(arg_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${arg_EXCLUDE})
  elseif(arg_ONLY)
    set(sources ${arg_ONLY})
  endif()
  add_library(waybill_${name} STATIC ${sources})
  waybill_expose_headers(waybill_${name} ${name} ${CMAKE_CURRENT_SOURCE_DIR})
  list(TRANSFORM arg_USES PREPEND waybill_)
  target_link_libraries(waybill_${name} PUBLIC ${arg_USES} ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()
