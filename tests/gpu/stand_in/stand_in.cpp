// Settings and the trace.
#include "stand_in.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>

std::unique_lock<std::recursive_mutex> lock() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

long setting(const char* name, long otherwise) {
  const char* text = getenv((std::string("STAND_IN_") + name).c_str());
  return text ? atol(text) : otherwise;
}

static int open_trace() {
  const char* folder = getenv("STAND_IN_TRACE");
  const char* rank = getenv("RANK");
  if (!folder || !rank) return -1;
  std::string file = std::string(folder) + "/rank" + rank + ".tsv";
  return open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
}

void trace(const char* format, ...) {
  static int file = open_trace();
  if (file < 0) return;
  char line[256];
  va_list fields;
  va_start(fields, format);
  int length = std::min<int>(vsnprintf(line, sizeof line, format, fields), sizeof line - 1);
  va_end(fields);
  line[length] = '\n';
  if (write(file, line, length + 1) < 0) abort();
}

void* new_address() {
  static std::atomic<uintptr_t> next{4096};
  return reinterpret_cast<void*>(next += 16);
}

// For Python, through ctypes.
extern "C" void stand_in_note(const char* line) { trace("%s", line); }
