// Reads many small ranges of files. In Python, each of these reads would have to wait for the GIL.
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "library.h"

int headrace_read_rows(const int32_t* files, const int64_t* offsets, int64_t count, int64_t row_bytes, char* out) {
#ifdef POSIX_FADV_WILLNEED
  // This starts every read without waiting for any, so the disk works on all of them at once.
  for (int64_t row = 0; row < count; ++row) posix_fadvise(files[row], offsets[row], row_bytes, POSIX_FADV_WILLNEED);
#endif
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t done = 0; done < row_bytes;) {
      const int64_t size = pread(files[row], out + row * row_bytes + done, row_bytes - done, offsets[row] + done);
      if (size > 0) done += size;
      else if (size == 0) return ENODATA;
      else if (errno != EINTR) return errno;
    }
  }
  return 0;
}
