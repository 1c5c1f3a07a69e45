waybill_module(cli USES benchmark checkpoint cpu cuda engine model server text
               PRIVATE CLI11::CLI11 spdlog::spdlog EXCLUDE "/main\\.cc$")
# Flags are parsed once, and optimising that takes far longer.
file(GLOB flag_sources CONFIGURE_DEPENDS flags/*.cc)
set_source_files_properties(${flag_sources} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(run.cc PROPERTIES COMPILE_DEFINITIONS
                            WAYBILL_VERSION="${PROJECT_VERSION}")

add_executable(waybill main.cc)
target_link_libraries(waybill PRIVATE waybill_cli)

# The program looks for the embedded model and its sidecars where an installed copy has them.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/waybill)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/models ${PROJECT_BINARY_DIR}/share/waybill/models SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/share/waybill/python SYMBOLIC)
