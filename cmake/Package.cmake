# The install component `api`: what find_package(waybill) finds.
include(CMakePackageConfigHelpers)

list(FIND WAYBILL_MODULES api level)
list(SUBLIST WAYBILL_MODULES 0 ${level} parts)
list(TRANSFORM parts PREPEND waybill_)
set(package_dir lib/cmake/waybill)

set_target_properties(waybill_api PROPERTIES EXPORT_NAME waybill)
install(TARGETS waybill_api ${parts} EXPORT waybillTargets
        ARCHIVE DESTINATION lib/waybill COMPONENT api)
install(FILES src/api/waybill.h DESTINATION include/waybill COMPONENT api)
install(EXPORT waybillTargets NAMESPACE waybill:: DESTINATION ${package_dir} COMPONENT api)

configure_file(cmake/waybillConfig.cmake.in package/waybillConfig.cmake @ONLY)
write_basic_package_version_file(package/waybillConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/Dependencies.cmake ${PROJECT_BINARY_DIR}/package/waybillConfig.cmake
              ${PROJECT_BINARY_DIR}/package/waybillConfigVersion.cmake
        DESTINATION ${package_dir} COMPONENT api)
target_include_directories(waybill_api INTERFACE $<INSTALL_INTERFACE:include>)
