# Each early return leaves the module unbuilt and lets the install succeed.
find_program(ADVMASK_NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  if(NOT ADVMASK_NVCC)
    message(STATUS "Leaving out the CUDA backend: nvcc was not found")
    return()
  endif()
  set(ENV{CUDACXX} ${ADVMASK_NVCC})
endif()

# enable_language would stop the build on a toolkit that does not work, so try it out first.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "Leaving out the CUDA backend: $ENV{CUDACXX} cannot build a test program. "
                  "If it rejects the host compiler, name another in CUDAHOSTCXX.")
  return()
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(WARNING "Leaving out the CUDA backend: it needs nvcc 11.8 or newer, and "
                  "${CMAKE_CUDA_COMPILER} is version ${CMAKE_CUDA_COMPILER_VERSION}")
  return()
endif()

pybind11_add_module(_cuda NO_EXTRAS bindings.cpp launch.cu)
target_include_directories(_cuda PRIVATE .)
# sm_90 is assembled from the compute_80 PTX. The kernels use nothing newer, and it saves a pass.
set(targets "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]")
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${targets}>")
# A static runtime needs no toolkit, and no driver until the first call.
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF
                                       CUDA_RUNTIME_LIBRARY Static)
