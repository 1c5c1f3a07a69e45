# Each program is an install component of its own, with the libraries that it loads. scripts/bundle
# picks among them; programs.txt in the build folder lists them all.

function(waybill_find_programs folder result)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL EXECUTABLE)
      list(APPEND ${result} ${target})
    endif()
  endforeach()
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    waybill_find_programs(${child} ${result})
  endforeach()
  return(PROPAGATE ${result})
endfunction()

waybill_find_programs(${PROJECT_SOURCE_DIR} programs)
list(FILTER programs EXCLUDE REGEX _fuzzer$)
list(JOIN programs "\n" program_lines)
file(WRITE ${PROJECT_BINARY_DIR}/programs.txt "${program_lines}\n")

# glibc and the NVIDIA driver must be the host's own.
set(host_libraries "^ld-linux" "^lib(c|cuda|dl|m|mvec|pthread|resolv|rt|util)\\.so")
set(library_path "$ORIGIN/../lib")
if(POLICY CMP0207)  # Unset, it warns of every library that is found by a path with "." in it.
  install(CODE "cmake_policy(SET CMP0207 NEW)" ALL_COMPONENTS)
endif()

foreach(program IN LISTS programs)
  # A path that CMake means to rewrite is padded with empty entries, each of which stands for the
  # working folder. So the build has the installed path, and the toolchain's folder after it.
  set_target_properties(${program} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                        INSTALL_RPATH ${library_path} INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${program} RUNTIME_DEPENDENCY_SET ${program} RUNTIME DESTINATION bin
          COMPONENT ${program})
  install(CODE "file(RPATH_SET FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/bin/${program}\"
                     NEW_RPATH [[${library_path}]])" COMPONENT ${program})
  install(RUNTIME_DEPENDENCY_SET ${program} PRE_EXCLUDE_REGEXES ${host_libraries}
          LIBRARY DESTINATION lib COMPONENT ${program})
endforeach()

# UCX is loaded at run time, so no program names it. Shared memory and TCP are built in. It looks
# for its other transports in the folder ucx beside it, where only the one without dependencies goes.
file(GLOB ucx_libraries ${ucx_LIBDIR}/libuc[mpst].so.0*)
file(GLOB ucx_modules ${ucx_LIBDIR}/ucx/libuct_cma.so.0*)
install(FILES ${ucx_libraries} DESTINATION lib COMPONENT data)
install(FILES ${ucx_modules} DESTINATION lib/ucx COMPONENT data)

install(DIRECTORY models/sums DESTINATION share/waybill/models COMPONENT data OPTIONAL)
install(DIRECTORY python/waybill DESTINATION share/waybill/python COMPONENT data
        PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE DESTINATION . COMPONENT data)
