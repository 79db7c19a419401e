# Installs what find_package(moegraph) reads. The layers install their own files.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moegraph)
configure_file(${CMAKE_CURRENT_LIST_DIR}/moegraph-config.cmake.in moegraph-config.cmake @ONLY)
# A program written against one release keeps compiling against every later one.
write_basic_package_version_file(moegraph-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(EXPORT moegraph-targets NAMESPACE moegraph:: DESTINATION ${package_folder} COMPONENT cpp)
install(
  FILES
    ${PROJECT_BINARY_DIR}/moegraph-config.cmake ${PROJECT_BINARY_DIR}/moegraph-config-version.cmake
  DESTINATION ${package_folder} COMPONENT cpp)
