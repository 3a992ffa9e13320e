# The C++ package: the library, its headers, and what find_package(cascadekv) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/cascadekv)
install(TARGETS cascadekv EXPORT cascadekv-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/cascadekv TYPE INCLUDE)
install(EXPORT cascadekv-targets NAMESPACE cascadekv:: DESTINATION ${package_folder})

configure_file(package/cascadekv-config.cmake.in cascadekv-config.cmake @ONLY)
write_basic_package_version_file(cascadekv-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/cascadekv-config.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/cascadekv-config-version.cmake DESTINATION ${package_folder})
