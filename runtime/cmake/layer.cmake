include(GNUInstallDirs)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # These take the standard above without passing it to nvcc.
  string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Linked by name below, so that the tests can put the emulator in its place.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

# The CPU and the GPU give the same bits only if neither compiler fuses a multiply with an add.
# nvcc must also keep denormals and round exactly, even if a parent project sets --use_fast_math.
add_library(moegraph_flags INTERFACE)
target_compile_options(moegraph_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=false;--prec-div=true;--prec-sqrt=true>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")

# Defines moegraph::<name>, a static library whose public headers are in ./include.
#
# Its host code is also the object library moegraph_<name>_host, and its .cu files are listed in
# that target's MOEGRAPH_CUDA_SOURCES property: the emulator builds them a second time, as C++.
function(moegraph_add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;CUDA_SOURCES;DEPENDS")
  set(host moegraph_${name}_host)
  set(library moegraph_${name})

  add_library(${host} OBJECT ${layer_SOURCES})
  add_library(${library} STATIC $<TARGET_OBJECTS:${host}>)
  add_library(moegraph::${name} ALIAS ${library})
  foreach(target ${host} ${library})
    target_compile_features(${target} PUBLIC cxx_std_20)
    target_include_directories(${target}
      PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE .)
    target_compile_definitions(${target} PUBLIC MOEGRAPH_WITH_CUDA=$<BOOL:${MOEGRAPH_CUDA}>)
    target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:moegraph_flags>)
  endforeach()
  target_link_libraries(${host} PRIVATE fmt::fmt-header-only)
  foreach(below ${layer_DEPENDS})
    target_link_libraries(${host} PUBLIC moegraph_${below}_host)
    target_link_libraries(${library} PUBLIC moegraph_${below})
  endforeach()

  if(MOEGRAPH_CUDA)
    list(TRANSFORM layer_CUDA_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
    set_property(TARGET ${host} PROPERTY MOEGRAPH_CUDA_SOURCES ${layer_CUDA_SOURCES})
    target_include_directories(${host} SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
    target_sources(${library} PRIVATE ${layer_CUDA_SOURCES})
    target_link_libraries(${library} PUBLIC CUDA::cudart_static)
  endif()

  if(MOEGRAPH_INSTALL)
    set_property(TARGET ${library} PROPERTY EXPORT_NAME ${name})
    install(TARGETS ${library} EXPORT moegraph-targets
      ARCHIVE COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(DIRECTORY include/ TYPE INCLUDE COMPONENT cpp PATTERN detail EXCLUDE)
  endif()
endfunction()
