# Installs the library, moves the prefix, and builds and runs the C++ example against it.

function(run output)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE printed ERROR_VARIABLE complaint
    RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${ARGN}\nended with ${status}:\n${printed}${complaint}")
  endif()
  set(${output} "${printed}" PARENT_SCOPE)
endfunction()

set(prefix "${WORK}/moved prefix")
file(REMOVE_RECURSE ${WORK})
run(log ${CMAKE_COMMAND} --install ${BUILD} --component cpp --prefix ${WORK}/prefix)
file(RENAME ${WORK}/prefix ${prefix})

# No public header may need a private one, fmt or the CUDA toolkit.
file(GLOB headers ${prefix}/include/moegraph/*)
list(TRANSFORM headers REPLACE "(.+)" "#include \"\\1\"\n")
file(WRITE ${WORK}/headers.cpp ${headers})
run(included ${COMPILER} -std=c++20 -I${prefix}/include -M ${WORK}/headers.cpp)
if(included MATCHES "/fmt/|/hwy/|cuda_runtime")
  message(FATAL_ERROR "The public headers include more than the standard library:\n${included}")
endif()

run(log ${CMAKE_COMMAND} -S ${EXAMPLE} -B ${WORK}/example -G ${GENERATOR}
  -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_PREFIX_PATH=${prefix})
run(log ${CMAKE_COMMAND} --build ${WORK}/example)
run(installed ${LAUNCHER} ${WORK}/example/decode_loop)
run(in_tree ${LAUNCHER} ${IN_TREE})

# Four requests, of which one ends every second step, in buckets of 4 and 2.
set(token "[0-9]+ ")
set(expected "")
foreach(rows 4 4 3 3 2 2 1 1)
  string(REPEAT "${token}" ${rows} line)
  string(APPEND expected "${line}\n")
endforeach()
if(NOT installed MATCHES "^(${expected}2 captures, 6 replays and 4 padded rows) on ")
  message(FATAL_ERROR "The example printed:\n${installed}")
endif()

set(device cpu)
if(EMULATED)
  set(device cuda:0)
endif()
if(NOT in_tree STREQUAL "${CMAKE_MATCH_1} on ${device}\n")
  message(FATAL_ERROR "Installed, the example printed:\n${installed}and here:\n${in_tree}")
endif()
