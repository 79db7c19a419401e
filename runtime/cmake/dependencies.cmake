# Each library comes from the system if it is there, else from a pinned archive.
include(FetchContent)

# Downloads the archive and adds it to the build, or with HEADERS_ONLY just unpacks it into
# <name>_SOURCE_DIR. The download is ours so that a failure can name the package to install.
function(moegraph_fetch name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "HEADERS_ONLY" "PACKAGE;URL;SHA256" "")
  cmake_path(GET arg_URL FILENAME file)
  set(archive ${PROJECT_BINARY_DIR}/downloads/${name}-${file})
  string(TOUPPER ${name} upper_name)
  if(NOT EXISTS ${archive} AND NOT FETCHCONTENT_SOURCE_DIR_${upper_name})
    message(STATUS "${name} is not installed: fetching ${arg_URL}")
    file(DOWNLOAD ${arg_URL} ${archive}.part STATUS status INACTIVITY_TIMEOUT 30)
    list(POP_FRONT status code)
    if(NOT code EQUAL 0)
      message(FATAL_ERROR "${name} is not installed, and fetching it failed: ${status}. "
                          "On Debian and Ubuntu: sudo apt install ${arg_PACKAGE}")
    endif()
    file(RENAME ${archive}.part ${archive})
  endif()

  set(project_directory .)
  if(arg_HEADERS_ONLY)
    set(project_directory none)
  endif()
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  FetchContent_Declare(${name} URL ${archive} URL_HASH SHA256=${arg_SHA256}
    SOURCE_SUBDIR ${project_directory} SYSTEM OVERRIDE_FIND_PACKAGE)
  FetchContent_MakeAvailable(${name})
  string(TOLOWER ${name} key)
  set(${name}_SOURCE_DIR ${${key}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "The compiler has no OpenMP. g++ brings its own; for clang, on Debian and "
                      "Ubuntu: sudo apt install libomp-dev")
endif()

find_package(fmt 9 QUIET)
if(NOT fmt_FOUND)
  moegraph_fetch(fmt HEADERS_ONLY PACKAGE libfmt-dev
    URL https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
    SHA256 5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
  add_library(fmt::fmt-header-only INTERFACE IMPORTED)
  target_include_directories(fmt::fmt-header-only INTERFACE ${fmt_SOURCE_DIR}/include)
  target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
endif()

find_path(MOEGRAPH_HIGHWAY_INCLUDE_DIR hwy/highway.h)
if(NOT MOEGRAPH_HIGHWAY_INCLUDE_DIR)
  moegraph_fetch(Highway HEADERS_ONLY PACKAGE libhwy-dev
    URL https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
    SHA256 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)
  set(MOEGRAPH_HIGHWAY_INCLUDE_DIR ${Highway_SOURCE_DIR})
endif()

if(NOT MOEGRAPH_TESTS)
  return()
endif()

find_package(GTest 1.12 CONFIG QUIET)
if(NOT TARGET GTest::gmock)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  moegraph_fetch(GTest PACKAGE libgmock-dev
    URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    SHA256 8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
endif()

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  moegraph_fetch(nlohmann_json PACKAGE nlohmann-json3-dev
    URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
    SHA256 d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
endif()

# The emulator's fibers. It needs the CUDA headers too.
if(MOEGRAPH_CUDA)
  find_package(Boost 1.74 CONFIG QUIET COMPONENTS context)
  if(NOT Boost_FOUND)
    set(BOOST_INCLUDE_LIBRARIES context)
    moegraph_fetch(Boost PACKAGE libboost-context-dev
      URL https://github.com/boostorg/boost/releases/download/boost-1.87.0/boost-1.87.0-cmake.tar.xz
      SHA256 7da75f171837577a52bbf217e17f8ea576c7c246e4594d617bfde7fafd408be5)
  endif()
endif()
