include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardopt)
get_property(components GLOBAL PROPERTY SHARDOPT_COMPONENTS)
foreach(component IN LISTS components)
  install(TARGETS shardopt_${component} EXPORT shardopt-${component}-targets)
  install(EXPORT shardopt-${component}-targets NAMESPACE shardopt:: DESTINATION ${package_dir})
endforeach()

if(TARGET shardopt_command)
  install(TARGETS shardopt_command)
endif()
install(DIRECTORY include/shardopt TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

configure_package_config_file(cmake/shardopt-config.cmake.in shardopt-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(shardopt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  cmake/FindLibTorch.cmake
  cmake/FindNCCL.cmake
  cmake/FindxxHashHeader.cmake
  ${PROJECT_BINARY_DIR}/shardopt-config.cmake
  ${PROJECT_BINARY_DIR}/shardopt-config-version.cmake
  DESTINATION ${package_dir})
