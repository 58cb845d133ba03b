// Releasing the GIL, safely for daemon threads.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace tensorway {

class WithoutGil {
 public:
  WithoutGil() : state_(released_ = PyEval_SaveThread()) {}
  ~WithoutGil() {
    // Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding it, which
    // would abort the process here. So it waits for the exit instead, as later versions make it do.
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

  // Runs `call` with the GIL, from inside a WithoutGil scope.
  template <class Call>
  static void interlude(Call call) {
    {
      WithoutGil ending(released_);
    }
    struct Resume {
      ~Resume() { released_ = PyEval_SaveThread(); }
    } resume;
    call();
  }

 private:
  explicit WithoutGil(PyThreadState* state) : state_(state) {}
  static inline thread_local PyThreadState* released_;
  PyThreadState* const state_;
};

}  // namespace tensorway
