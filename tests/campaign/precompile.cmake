# Included after project() in the campaign's builds, where parsing the standard headers would take a third of the time.
function(precompile_headers)
  foreach(module _native _ucx)
    target_precompile_headers(${module} PRIVATE <algorithm> <functional> <future> <map> <memory> <set> <unordered_map>)
  endforeach()
endfunction()
cmake_language(DEFER CALL precompile_headers)
