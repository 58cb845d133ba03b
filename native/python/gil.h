// Releasing the GIL, safely for daemon threads.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace tensorway {

class WithoutGil {
 public:
  WithoutGil() : state_(released_ = PyEval_SaveThread()) {}
  ~WithoutGil() { reacquire(state_); }

  // Runs `call` with the GIL, from inside a WithoutGil scope.
  template <class Call>
  static void interlude(Call call) {
    reacquire(released_);
    struct Release {
      ~Release() { released_ = PyEval_SaveThread(); }
    } at_end;
    call();
  }

 private:
  // Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding it, which would
  // abort the process here. So it waits for the exit instead, as later versions make it do.
  static void reacquire(PyThreadState* state) {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) pause();
    }
  }

  static inline thread_local PyThreadState* released_;
  PyThreadState* const state_;
};

}  // namespace tensorway
