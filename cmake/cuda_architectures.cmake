# Choose the GPU architectures that a CUDA build compiles for. Each one compiles all the kernels again.

# Machine code for each common card, from the T4 and RTX 20 to the B200 and RTX 50, since a driver
# cannot compile the PTX of a toolkit that is newer than itself. 90 adds PTX, for later cards.
set(LLAMABIND_COMMON_CARDS 75-real 80-real 86-real 89-real 90 100-real 120-real)

function(choose_cuda_architectures nvcc result)
  execute_process(COMMAND "${nvcc}" --list-gpu-arch OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  list(SORT known COMPARE NATURAL)
  list(GET known 0 oldest)
  list(GET known -1 newest)

  set(cards "")
  if(NOT LLAMABIND_PORTABLE)
    # CMake's own "native" fails late and obscurely with no card, or with one that nvcc does not know.
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      RESULT_VARIABLE failed OUTPUT_VARIABLE listing ERROR_QUIET)
    if(NOT failed)
      string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${listing}")
      string(REPLACE "." "" cards "${cards}")
    endif()
  endif()

  set(chosen "")
  foreach(card ${cards})
    if(card IN_LIST known AND card MATCHES "^12.$")  # upstream ties this PTX to its own card
      list(APPEND chosen ${card}-real)
    elseif(card IN_LIST known)  # machine code, and PTX so that the build also runs on later cards
      list(APPEND chosen ${card})
    elseif(card GREATER oldest)  # the driver compiles the PTX of an earlier architecture
      foreach(architecture ${known})
        if(architecture LESS card AND architecture LESS 100)  # later PTX may be tied to its own cards
          set(earlier ${architecture})
        endif()
      endforeach()
      list(APPEND chosen ${earlier}-virtual)
    endif()
  endforeach()
  if(cards AND NOT chosen)
    message(FATAL_ERROR "This GPU has compute capability ${cards}, and ${nvcc} builds only for "
      "${oldest} to ${newest}. Install an older CUDA Toolkit, such as 12.9, or use LLAMABIND_BACKEND=vulkan.")
  elseif(NOT cards)
    foreach(entry ${LLAMABIND_COMMON_CARDS})
      string(REGEX MATCH "^[0-9]+" card ${entry})
      if(card IN_LIST known)
        list(APPEND chosen ${entry})
      endif()
    endforeach()
    if(NOT LLAMABIND_PORTABLE)
      message(WARNING "nvidia-smi shows no GPU, so this builds for all common cards, which takes several "
        "times as long. To build for one, set CUDAARCHS to its compute capability, such as 89.")
    endif()
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()
