find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "The Python module needs Python 3.11 or later with its headers. "
                      "On Debian and Ubuntu: sudo apt install python3-dev")
endif()

# Finds an installed Python package without importing it.
function(moegraph_find_python_package name directory)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT found)
    message(FATAL_ERROR "The Python module needs ${name}: ${Python_EXECUTABLE} -m pip install ${name}")
  endif()
  set(${directory} ${found} PARENT_SCOPE)
endfunction()

moegraph_find_python_package(torch torch_directory)
moegraph_find_python_package(nanobind nanobind_directory)
find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_directory}/cmake)

nanobind_add_module(moegraph_native NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN moegraph NOMINSIZE
  capture/cuda_pool.cpp
  capture/follow.cpp
  capture/frame.cpp
  capture/launches.cpp
  capture/manager.cpp
  capture/watch.cpp
  current_stream.cpp
  module.cpp
  ops/arguments.cpp
  ops/operands.cpp
  ops/operations.cpp
  ops/products.cpp
  ops/routing.cpp
  ops/sampling.cpp
  places.cpp
  tensors.cpp
  tools/doctor.cpp
  tools/sweep.cpp)

# The stable ABI needs libtorch_cpu alone, and `import torch` has loaded that before this module.
# So there is no rpath, and one binary serves every torch from 2.10 on, with or without CUDA.
# torch's headers are searched last, because they hold a copy of fmt that would hide ours.
target_compile_options(moegraph_native PRIVATE "-idirafter${torch_directory}/include")
target_include_directories(moegraph_native PRIVATE .)
target_compile_definitions(moegraph_native PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(moegraph_native PRIVATE
  moegraph::ops moegraph::capture moegraph_flags fmt::fmt-header-only
  ${torch_directory}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
set_target_properties(moegraph_native PROPERTIES OUTPUT_NAME _native SKIP_BUILD_RPATH ON)

# Our cudart and fmt must not meet torch's. The CPU kernels run on torch's threads, so
# --as-needed drops libgomp, of which torch brings its own copy.
target_link_options(moegraph_native PRIVATE
  LINKER:--as-needed LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_property(TARGET moegraph_native APPEND PROPERTY LINK_DEPENDS
  ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

install(TARGETS moegraph_native LIBRARY DESTINATION moegraph COMPONENT python)
