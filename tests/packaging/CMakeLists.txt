# consume.sh builds these outside the tree. The targets only give the linter their flags.
foreach(component IN ITEMS checkpoint config cuda libtorch mpi)
  if(TARGET shardopt::${component})
    add_library(use_${component} OBJECT EXCLUDE_FROM_ALL consumer/use_${component}.cpp)
    target_link_libraries(use_${component} PRIVATE shardopt::${component})
  endif()
endforeach()
