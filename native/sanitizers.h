// What the sanitizers must be told. In a build without them, all of it is nothing.
#pragma once

#include "base.h"

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateBenignRaceSized(const char* file, int line, const volatile void* start, long bytes,
                                        const char* reason);
#endif

namespace tensorway {

// For memory that other processes write too, so that TSan cannot see what orders the accesses.
inline void expect_races([[maybe_unused]] const void* start, [[maybe_unused]] u64 bytes) {
#ifdef __SANITIZE_THREAD__
  AnnotateBenignRaceSized(__FILE__, __LINE__, start, bytes, "shared with other processes");
#endif
}

}  // namespace tensorway
